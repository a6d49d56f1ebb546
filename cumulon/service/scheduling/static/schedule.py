"""The base class of the static schedules: a calendar of when each node is free."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cumulon.tiles.grid import Floats

Nodes = NDArray[np.intp]


class Schedule(ABC):
    """Reserves nodes for jobs. Work is measured in seconds on a node of speed 1."""

    _least_work = 0.0
    """Gaps with room for less work than this are dropped."""

    def __init__(self, speeds: ArrayLike, free_from: ArrayLike = 0.0) -> None:
        self.speeds = np.asarray(speeds, float)
        self._begin(np.broadcast_to(np.asarray(free_from, float), self.speeds.shape))

    def hold(self, count: int, work: float, ready: float) -> tuple[list[int], float]:
        """Reserves `count` nodes together, as early as possible. Returns them and the start."""
        return self._hold(count, work / self.speeds.min(), ready)

    @abstractmethod
    def _begin(self, free_from: Floats) -> None: ...

    @abstractmethod
    def _hold(self, count: int, seconds: float, ready: float) -> tuple[list[int], float]: ...


def earliest_together(
    starts: Floats, ends: Floats, node_counts: ArrayLike, count: int, seconds: float, ready: float
) -> tuple[float, Nodes]:
    """The first time at which `count` nodes are free for `seconds`, and the intervals that are free
    then, tightest fit first. Each interval covers `node_counts` nodes."""
    for start in np.unique(np.maximum(starts, ready)).tolist():
        fits = (starts <= start) & (ends >= start + seconds)
        if (fits * np.asarray(node_counts)).sum() >= count:
            found = np.flatnonzero(fits)
            return start, found[np.lexsort((-np.maximum(starts[found], ready), ends[found]))]
    raise ValueError(f"there are fewer than {count} nodes")
