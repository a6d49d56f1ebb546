"""The places where a plan may sync, and the sets of them that a search tries."""

from collections.abc import Iterable
from functools import cache
from itertools import combinations, product
from typing import NamedTuple, TypeVar

import numpy as np

from cumulon.optimizer.model.timeline import make_timeline
from cumulon.plans.lowering.template import Template

Item = TypeVar("Item")

LOOP_PERIODS = (1, 2, 4, 8)
PERIODS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
"""Of the regular patterns tried on long programs. At 32 a run makes an unplanned sync."""
PATTERN_ENDS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
LONE_SYNCS = 32
MOVE_REACH = 3
MAX_NEIGHBOURS = 256


class Sync(NamedTuple):
    job: int
    """Its number, from 1."""
    every: int = 1
    """In a loop, after every how many of its runs."""


Syncs = tuple[Sync, ...]
"""Rising, with at most one for a job."""


class SyncPlaces:
    def __init__(self, choices: Iterable[Sync]) -> None:
        self.choices: Syncs = tuple(sorted(choices))
        self._ranks = {sync: rank for rank, sync in enumerate(self.choices)}
        self.with_one_more, self.nearby = cache(self._with_one_more), cache(self._nearby)

    @classmethod
    def of(cls, template: Template) -> "SyncPlaces":
        """The last job is followed by the closing sync anyway. In a loop, only its state cuts the
        lineage."""
        occurrences = make_timeline(template).occurrences
        turns = {o.job.number: o.turn for o in occurrences}
        states = set(template.aliases.values())
        return cls(
            {
                Sync(job.number, every)
                for job in (occurrence.job for occurrence in occurrences[:-1])
                if (job.runs == 1 or job.output in states) and not template.is_always_synced(job)
                for every in LOOP_PERIODS
                if every == 1 or 2 * every <= turns[job.number]
            }
        )

    def all_sets(self) -> list[Syncs]:
        sizes = range(len(self.choices) + 1)
        sets = (syncs for size in sizes for syncs in combinations(self.choices, size))
        return [syncs for syncs in sets if len({sync.job for sync in syncs}) == len(syncs)]

    def patterns(self) -> list[Syncs]:
        """No sync, lone syncs, and regular ones that stop part way, since hits come early."""
        looped = {sync.job for sync in self.choices if sync.every > 1}
        plain = tuple(sync for sync in self.choices if sync.job not in looped)
        sets: list[Syncs] = [(), *((sync,) for sync in spread_out(self.choices, LONE_SYNCS))]
        for period, end in product(PERIODS, PATTERN_ENDS):
            regular = plain[period - 1 : round(end * len(plain)) : period]
            in_loops = (s for s in self.choices if s.job in looped and s.every == period)
            sets.append(tuple(sorted((*regular, *in_loops))))
        return list(dict.fromkeys(sets))

    def _with_one_more(self, syncs: Syncs) -> list[Syncs]:
        taken = {sync.job for sync in syncs}
        free = spread_out([s for s in self.choices if s.job not in taken], MAX_NEIGHBOURS // 2)
        return [tuple(sorted((*syncs, sync))) for sync in free]

    def _nearby(self, syncs: Syncs) -> list[Syncs]:
        """With one sync removed, moved, merged with the next, or added; or with all moved."""
        changed = [syncs[:at] + syncs[at + 1 :] for at in range(len(syncs))]
        for at, step in product(range(len(syncs)), range(-MOVE_REACH, MOVE_REACH + 1)):
            moved = self._moved(syncs[at : at + 1], step)
            changed.append(syncs[:at] + moved + syncs[at + 1 :])
            if step > 0:
                changed.append(syncs[:at] + moved + syncs[at + 2 :])
        changed = spread_out(changed, MAX_NEIGHBOURS // 2)
        changed += [self._moved(syncs, step) for step in (-1, 1)]
        sets = (tuple(sorted({sync.job: sync for sync in each}.values())) for each in changed)
        return [
            each for each in dict.fromkeys([*sets, *self.with_one_more(syncs)]) if each != syncs
        ]

    def _moved(self, syncs: Syncs, step: int) -> Syncs:
        ranks = (self._ranks[sync] + step for sync in syncs)
        return tuple(self.choices[rank] for rank in ranks if 0 <= rank < len(self.choices))


def spread_out(items: list[Item] | tuple[Item, ...], most: int) -> list[Item]:
    if len(items) <= most:
        return list(items)
    return [items[round(at)] for at in np.linspace(0, len(items) - 1, most)]
