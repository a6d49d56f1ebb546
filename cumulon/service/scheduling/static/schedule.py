"""What both kinds of static schedule do with a job."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cumulon.tiles.grid import Floats

SIMILARITY = 1.25
"""No task of a group is more than so many times as long as another."""

Nodes = NDArray[np.intp]


class Placement(NamedTuple):
    """Of each task."""

    nodes: Nodes
    starts: Floats


class Schedule(ABC):
    """A task's work is its seconds on a node of speed 1."""

    def __init__(self, speeds: ArrayLike, free_from: ArrayLike = 0.0) -> None:
        self.speeds = np.asarray(speeds, float)
        self._least_work = np.inf
        """A gap that no task so far would fit is not kept."""
        self._begin(np.broadcast_to(np.asarray(free_from, float), self.speeds.shape))

    def place(self, stages: Sequence[Floats], ready: float = 0) -> list[Placement]:
        """A job, as the work of each stage's tasks. A stage waits for all of the one before."""
        placements = []
        for works in stages:
            placed = Placement(np.empty(len(works), np.intp), np.empty(len(works)))
            self._least_work = min(self._least_work, works.min())
            for group in _similar_groups(works):
                placed.nodes[group], placed.starts[group] = self._place_group(works[group], ready)
            ready = float((placed.starts + works / self.speeds[placed.nodes]).max())
            placements.append(placed)
        return placements

    def hold(self, count: int, work: float, ready: float) -> tuple[list[int], float]:
        """Tasks that must start together, each on its own node: those nodes, and the start."""
        self._least_work = 0
        return self._hold(count, work / self.speeds.min(), ready)

    @abstractmethod
    def _begin(self, free_from: Floats) -> None: ...

    @abstractmethod
    def _place_group(self, works: Floats, ready: float) -> Placement:
        """The longest task comes first."""

    @abstractmethod
    def _hold(self, count: int, seconds: float, ready: float) -> tuple[list[int], float]: ...


def earliest_together(
    starts: Floats, ends: Floats, widths: ArrayLike, count: int, seconds: float, ready: float
) -> tuple[float, Nodes]:
    """When free intervals of so many nodes first overlap for long enough, and which do. Those that
    would be left with the least gap come first."""
    for start in np.unique(np.maximum(starts, ready)).tolist():
        fits = (starts <= start) & (ends >= start + seconds)
        if (fits * np.asarray(widths)).sum() >= count:
            found = np.flatnonzero(fits)
            return start, found[np.lexsort((-np.maximum(starts[found], ready), ends[found]))]
    raise ValueError(f"there are fewer than {count} nodes")


def _similar_groups(works: Floats) -> Iterator[Nodes]:
    """A stage is one group, refined only if its tasks are too unlike."""
    order = np.argsort(-works)
    negated, first = -works[order], 0
    while first < len(order):
        stop = int(negated.searchsorted(negated[first] / SIMILARITY, "right"))
        yield order[first:stop]
        first = stop
