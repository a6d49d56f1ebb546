"""The stages of a run without a hit. Each ends before the next begins."""

from collections import Counter
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from cumulon.plans.lowering.jobs import Job
from cumulon.plans.physical.run_history import RunHistory
from cumulon.plans.plan import SyncPeriods

MAX_JOBS_IN_A_BATCH = 64


class StageKind(Enum):
    LOAD = auto()
    JOB = auto()
    SYNC = auto()
    UNPLANNED_SYNC = auto()
    FORCED_SYNC = auto()
    READ_CONDITION = auto()
    CLOSING_SYNC = auto()
    DELIVER = auto()


class Stage(NamedTuple):
    kind: StageKind
    instances: tuple[int, ...]
    job: int = 0

    @property
    def makes_tiles(self) -> bool:
        """After a hit, the recovery finishes such a stage. Any other is simply run again."""
        return self.kind in (StageKind.LOAD, StageKind.JOB)

    @property
    def is_sync(self) -> bool:
        return self.is_sync_in_mid_run or self.kind is StageKind.CLOSING_SYNC

    @property
    def is_sync_in_mid_run(self) -> bool:
        return self.kind in (StageKind.SYNC, StageKind.UNPLANNED_SYNC, StageKind.FORCED_SYNC)

    @property
    def is_batch(self) -> bool:
        """Several tiny jobs in one task, whose tiles are in the inventory before they exist."""
        return self.kind is StageKind.JOB and len(self.instances) > 1


class StageSequence:
    """Hands out stages in groups. The history advances only between groups."""

    def __init__(
        self,
        history: RunHistory,
        syncs: SyncPeriods,
        verdicts: list[bool],
        is_tiny: Callable[[Job], bool],
    ) -> None:
        """A `READ_CONDITION` stage must add to `verdicts`. Known ones need no stage."""
        self._history, self.syncs, self._verdicts = history, syncs, verdicts
        self._is_tiny = is_tiny
        self._runs: Counter[int] = Counter()

    def __iter__(self) -> Iterator[list[Stage]]:
        history, template, checks = self._history, self._history.template, 0
        yield [Stage(StageKind.LOAD, tuple(range(len(template.inputs))))]
        while (step := history.advance()) is not None:
            if isinstance(step, Job):
                yield self._from_job(step)
                continue
            converged = False
            if step.verdict is not None:
                if checks == len(self._verdicts):
                    yield [Stage(StageKind.READ_CONDITION, (history.bound[step.verdict],))]
                converged, checks = self._verdicts[checks], checks + 1
            if loaded := history.decide(converged):
                yield [Stage(StageKind.LOAD, tuple(loaded))]
        outputs = tuple(dict.fromkeys(history.bound[m] for m in template.outputs.values()))
        yield [Stage(StageKind.CLOSING_SYNC, outputs), Stage(StageKind.DELIVER, outputs)]

    def _from_job(self, job: Job) -> list[Stage]:
        history = self._history
        instances = [len(history.instances) - 1]
        while self._is_tiny(job) and job.number not in self.syncs:
            following = history.certain_next_job()
            if not (
                following and self._is_tiny(following) and len(instances) < MAX_JOBS_IN_A_BATCH
            ):
                break
            while not isinstance(history.advance(), Job):
                history.decide(False)
            job = following
            instances.append(len(history.instances) - 1)
        stages = [Stage(StageKind.JOB, tuple(instances), job.number)]
        self._runs[job.number] += 1
        if job.number in self.syncs and self._runs[job.number] % self.syncs[job.number] == 0:
            stages.append(Stage(StageKind.SYNC, (instances[-1],), job.number))
        elif history.template.is_always_synced(job):
            stages.append(Stage(StageKind.UNPLANNED_SYNC, (instances[-1],)))
        return stages
