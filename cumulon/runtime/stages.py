"""The stages of a run without a hit. Each ends before the next begins."""

from collections import Counter
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from cumulon.plans.history import History
from cumulon.plans.jobs import Job

Syncs = Mapping[int, int]
"""For a job's number, after every how many of its runs it is synced."""


class Kind(Enum):
    LOAD = auto()
    JOB = auto()
    SYNC = auto()
    SMALL_SYNC = auto()
    JUDGE = auto()
    CLOSING_SYNC = auto()
    DELIVER = auto()


class Stage(NamedTuple):
    kind: Kind
    instances: tuple[int, ...]
    job: int = 0

    @property
    def makes_tiles(self) -> bool:
        """After a hit, repairs finish such a stage. Any other is simply done again."""
        return self.kind in (Kind.LOAD, Kind.JOB)


class Itinerary:
    """Hands out stages in groups, between which the history moves on."""

    def __init__(self, history: History, syncs: Syncs) -> None:
        self.verdict = False
        """To be set during a `JUDGE` stage."""
        self._history, self._syncs = history, syncs

    def __iter__(self) -> Iterator[list[Stage]]:
        history, template = self._history, self._history.template
        runs: Counter[int] = Counter()
        yield [Stage(Kind.LOAD, tuple(range(len(template.inputs))))]
        while (step := history.advance()) is not None:
            if isinstance(step, Job):
                kinds = [Kind.JOB]
                runs[step.number] += 1
                if step.number in self._syncs and runs[step.number] % self._syncs[step.number] == 0:
                    kinds.append(Kind.SYNC)
                elif template.is_always_synced(step):
                    kinds.append(Kind.SMALL_SYNC)
                yield [Stage(kind, (len(history.instances) - 1,), step.number) for kind in kinds]
                continue
            self.verdict = False
            if step.verdict is not None:
                yield [Stage(Kind.JUDGE, (history.bound[step.verdict],))]
            yield [Stage(Kind.LOAD, tuple(history.decide(self.verdict)))]
        outputs = tuple(dict.fromkeys(history.bound[m] for m in template.outputs.values()))
        yield [Stage(Kind.CLOSING_SYNC, outputs), Stage(Kind.DELIVER, outputs)]
