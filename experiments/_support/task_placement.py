"""FISCH and BLIND as their paper uses them, placing every task of a job on any node.

The queue only reserves whole nodes with `Schedule.hold`. `place` works on the same index of free
intervals.
"""

import heapq
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cumulon.service.scheduling.static.blind import Blind, halves
from cumulon.service.scheduling.static.fisch import ROOM, Fisch
from cumulon.service.scheduling.static.schedule import Nodes, Schedule
from cumulon.tiles.grid import Floats

SIMILARITY = 1.25
"""No task of a group is more than this many times as long as another."""
MERGING_SHARE = 0.1
"""The most time that merging two of BLIND's blocks may waste, as a share of the shortest task."""


class Placement(NamedTuple):
    """The node and start time of each task."""

    nodes: Nodes
    starts: Floats


class TaskPlacer(Schedule):
    _least_work = np.inf

    def place(self, stages: Sequence[Floats], ready: float = 0) -> list[Placement]:
        """Places a job, given the work of each stage's tasks. Stages run one after another."""
        placements = []
        for works in stages:
            placed = Placement(np.empty(len(works), np.intp), np.empty(len(works)))
            self._least_work = min(self._least_work, works.min())
            for group in _similar_groups(works):
                placed.nodes[group], placed.starts[group] = self._place_group(works[group], ready)
            ready = float((placed.starts + works / self.speeds[placed.nodes]).max())
            placements.append(placed)
        return placements

    @abstractmethod
    def _place_group(self, works: Floats, ready: float) -> Placement:
        """The longest task comes first."""


class FischPlacer(TaskPlacer, Fisch):
    def _place_group(self, works: Floats, ready: float) -> Placement:
        nodes, starts, done = [], [], 0
        while done < len(works):
            # One wave: at most a task for each interval, and none where a second wave ends sooner.
            first = int(self._index[ROOM].searchsorted(work := works[done]))
            _, free, end, _, speed = self._index[:, first:]
            begins, seconds = np.maximum(free, ready), work / speed
            finishes = begins + seconds
            finishes[finishes > end] = np.inf
            again = finishes + seconds
            wave = np.flatnonzero(finishes <= again[again <= end].min(initial=np.finfo(float).max))
            # Ties go to the interval that is left with the smallest gap.
            wave = wave[np.lexsort((-free[wave], finishes[wave]))[: len(works) - done]]
            begun, taken = begins[wave], works[done : done + len(wave)] / speed[wave]
            nodes.append(self._take(first + wave, begun, begun + taken))
            starts.append(begun)
            done += len(wave)
        return Placement(np.concat(nodes), np.concat(starts))


class BlindPlacer(TaskPlacer, Blind):
    def _place_group(self, works: Floats, ready: float) -> Placement:
        speeds, lengths, longest = self._speeds, works.tolist(), float(works[0])
        nodes, starts = list[int](), list[float]()
        # Ties go to the block that is left with the smallest gap.
        queue = [
            (finish, -block.start, block)
            for block in (*self._tails.values(), *self._gaps)
            if (finish := max(block.start, ready) + longest / speeds[block.first]) <= block.end
        ]
        heapq.heapify(queue)
        made = set()
        while wanted := len(lengths) - len(nodes):
            finish, rank, block = heapq.heappop(queue)
            self._remove(block)
            if block.size > wanted:
                parts = [(finish, rank, half) for half in halves(block)]
            else:
                start, speed = max(block.start, ready), speeds[block.first]
                end = start + lengths[len(nodes)] / speed
                nodes += range(block.first, block.first + block.size)
                starts += [start] * block.size
                self._free(block._replace(end=start))
                parts = [(end + longest / speed, -end, block._replace(start=end))]
            for part in parts:
                self._free(part[2])
                made.add(part[2])
                if part[0] <= block.end:
                    heapq.heappush(queue, part)
        for block in sorted(made):
            if self._tails.get(block[:2]) == block:
                self._remove(block)
                self._free(block, MERGING_SHARE * self._least_work)
        return Placement(np.array(nodes), np.array(starts))


PLACERS: dict[str, type[TaskPlacer]] = {"fisch": FischPlacer, "blind": BlindPlacer}


def _similar_groups(works: Floats) -> Iterator[Nodes]:
    """A stage is one group, and is divided only if its tasks differ too much in length."""
    order = np.argsort(-works)
    negated, first = -works[order], 0
    while first < len(order):
        stop = int(negated.searchsorted(negated[first] / SIMILARITY, "right"))
        yield order[first:stop]
        first = stop
