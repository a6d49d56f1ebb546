"""FISCH: an index of the nodes' free intervals by size, so that a group looks only at those that
can take one of its tasks."""

import numpy as np

from cumulon.service.scheduling.static.schedule import Nodes, Placement, Schedule, earliest_together
from cumulon.tiles.grid import Floats

_ROOM, _START, _END, _NODE, _SPEED = range(5)


class Fisch(Schedule):
    def _begin(self, free_from: Floats) -> None:
        endless = np.full(len(free_from), np.inf)
        self._index = np.array([endless, free_from, endless, np.arange(len(endless)), self.speeds])
        """A column for each interval, by the work that it has room for."""

    def _place_group(self, works: Floats, ready: float) -> Placement:
        nodes, starts, done = [], [], 0
        while done < len(works):
            # One wave: at most a task for each interval, and none where a second wave ends sooner.
            first = int(self._index[_ROOM].searchsorted(work := works[done]))
            _, free, end, _, speed = self._index[:, first:]
            begins, seconds = np.maximum(free, ready), work / speed
            finishes = begins + seconds
            finishes[finishes > end] = np.inf
            again = finishes + seconds
            wave = np.flatnonzero(finishes <= again[again <= end].min(initial=np.finfo(float).max))
            # Of equals, the interval that is left with the least gap.
            wave = wave[np.lexsort((-free[wave], finishes[wave]))[: len(works) - done]]
            begun, taken = begins[wave], works[done : done + len(wave)] / speed[wave]
            nodes.append(self._take(first + wave, begun, begun + taken))
            starts.append(begun)
            done += len(wave)
        return Placement(np.concat(nodes), np.concat(starts))

    def _hold(self, count: int, seconds: float, ready: float) -> tuple[list[int], float]:
        _, free, end, _, _ = self._index
        start, found = earliest_together(free, end, 1, count, seconds, ready)
        return self._take(found[:count], start, start + seconds).tolist(), start

    def _take(self, intervals: Nodes, starts: Floats | float, ends: Floats | float) -> Nodes:
        """Returns their nodes. What is left before and after goes back into the index."""
        before, after = self._index[:, intervals], self._index[:, intervals]
        before[_END], after[_START] = starts, ends
        self._index[_ROOM, intervals] = -1
        left = np.concat([before, after], axis=1)
        left[_ROOM] = (left[_END] - left[_START]) * left[_SPEED]
        index = np.concat([self._index, left], axis=1)
        order = index[_ROOM].argsort(kind="stable")
        useless = np.count_nonzero(index[_ROOM] < max(self._least_work, 1e-9))
        self._index = index[:, order[useless:]]
        return np.asarray(before[_NODE], np.intp)
