"""BLIND: nodes that are free at the same time are one block. A request splits a block into two
buddies only if it needs part of it, and buddies merge again once they are about equally free."""

import heapq
import math
from typing import NamedTuple

import numpy as np

from cumulon.service.scheduling.static.schedule import Placement, Schedule, earliest_together
from cumulon.tiles.grid import Floats

MERGING_SHARE = 0.1
"""Of the shortest task: the most time that a merge may give away."""


class _Block(NamedTuple):
    first: int
    """Its first node, a multiple of `size`, which is a power of two."""
    size: int
    start: float
    end: float


class Blind(Schedule):
    def _begin(self, free_from: Floats) -> None:
        self._speeds: list[float] = self.speeds.tolist()
        self._tails: dict[tuple[int, int], _Block] = {}
        """The buddy lists: blocks that are free for ever, by first node and size."""
        self._gaps: set[_Block] = set()
        for node, start in enumerate(free_from.tolist()):
            self._free(_Block(node, 1, start, math.inf), 0)

    def _place_group(self, works: Floats, ready: float) -> Placement:
        speeds, lengths, longest = self._speeds, works.tolist(), float(works[0])
        nodes, starts = list[int](), list[float]()
        # Of equals, the block that is left with the least gap.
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
                parts = [(finish, rank, half) for half in _halves(block)]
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

    def _hold(self, count: int, seconds: float, ready: float) -> tuple[list[int], float]:
        blocks = sorted([*self._tails.values(), *self._gaps])
        _, sizes, free, ends = np.array(blocks).T
        start, found = earliest_together(free, ends, sizes, count, seconds, ready)
        nodes: list[int] = []
        for block in (blocks[at] for at in found.tolist()):
            pieces = [block]
            while pieces and len(nodes) < count:
                self._remove(piece := pieces.pop())
                if piece.size > count - len(nodes):
                    pieces += (parts := _halves(piece))[::-1]
                else:
                    nodes += range(piece.first, piece.first + piece.size)
                    parts = [piece._replace(end=start), piece._replace(start=start + seconds)]
                for part in parts:
                    self._free(part)
        return nodes, start

    def _free(self, block: _Block, merging_seconds: float | None = None) -> None:
        if block.end < math.inf:
            if (block.end - block.start) * self._speeds[block.first] >= max(self._least_work, 1e-9):
                self._gaps.add(block)
            return
        while merging_seconds is not None:
            buddy = self._tails.get((block.first ^ block.size, block.size))
            if not buddy or abs(buddy.start - block.start) > merging_seconds:
                break
            if self._speeds[buddy.first] != self._speeds[block.first]:
                break
            self._remove(buddy)
            start = max(block.start, buddy.start)
            block = _Block(min(block.first, buddy.first), 2 * block.size, start, math.inf)
        self._tails[block[:2]] = block

    def _remove(self, block: _Block) -> None:
        if block.end < math.inf:
            self._gaps.discard(block)
        else:
            del self._tails[block[:2]]


def _halves(block: _Block) -> list[_Block]:
    half = block.size // 2
    return [block._replace(first=block.first + offset, size=half) for offset in (0, half)]
