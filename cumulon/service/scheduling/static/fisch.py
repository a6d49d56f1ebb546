"""FISCH: an index of the nodes' free intervals, sorted by how much work fits into them."""

import numpy as np

from cumulon.service.scheduling.static.schedule import Nodes, Schedule, earliest_together
from cumulon.tiles.grid import Floats

ROOM, START, END, NODE, SPEED = range(5)


class Fisch(Schedule):
    def _begin(self, free_from: Floats) -> None:
        endless = np.full(len(free_from), np.inf)
        self._index = np.array([endless, free_from, endless, np.arange(len(endless)), self.speeds])
        """A column for each free interval, with the rows named above, sorted by `ROOM`."""

    def _hold(self, count: int, seconds: float, ready: float) -> tuple[list[int], float]:
        _, free, end, _, _ = self._index
        start, found = earliest_together(free, end, 1, count, seconds, ready)
        return self._take(found[:count], start, start + seconds).tolist(), start

    def _take(self, intervals: Nodes, starts: Floats | float, ends: Floats | float) -> Nodes:
        """Books the intervals and returns their nodes. The time left over is indexed again."""
        before, after = self._index[:, intervals], self._index[:, intervals]
        before[END], after[START] = starts, ends
        self._index[ROOM, intervals] = -1
        left = np.concat([before, after], axis=1)
        left[ROOM] = (left[END] - left[START]) * left[SPEED]
        index = np.concat([self._index, left], axis=1)
        order = index[ROOM].argsort(kind="stable")
        useless = np.count_nonzero(index[ROOM] < max(self._least_work, 1e-9))
        self._index = index[:, order[useless:]]
        return np.asarray(before[NODE], np.intp)
