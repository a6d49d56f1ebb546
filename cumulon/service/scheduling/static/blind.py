"""BLIND: nodes that are free at the same time are one block. A request splits a block into two
buddies only if it needs part of it, and buddies merge again once they are about equally free."""

import math
from typing import NamedTuple

import numpy as np

from cumulon.service.scheduling.static.schedule import Schedule, earliest_together
from cumulon.tiles.grid import Floats


class Block(NamedTuple):
    first: int
    """Its first node, a multiple of `size`, which is a power of two."""
    size: int
    start: float
    end: float


class Blind(Schedule):
    def _begin(self, free_from: Floats) -> None:
        self._speeds: list[float] = self.speeds.tolist()
        self._tails: dict[tuple[int, int], Block] = {}
        """The buddy lists: blocks with no later reservation, by first node and size."""
        self._gaps: set[Block] = set()
        for node, start in enumerate(free_from.tolist()):
            self._free(Block(node, 1, start, math.inf), 0)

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
                    pieces += (parts := halves(piece))[::-1]
                else:
                    nodes += range(piece.first, piece.first + piece.size)
                    parts = [piece._replace(end=start), piece._replace(start=start + seconds)]
                for part in parts:
                    self._free(part)
        return nodes, start

    def _free(self, block: Block, merging_seconds: float | None = None) -> None:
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
            block = Block(min(block.first, buddy.first), 2 * block.size, start, math.inf)
        self._tails[block[:2]] = block

    def _remove(self, block: Block) -> None:
        if block.end < math.inf:
            self._gaps.discard(block)
        else:
            del self._tails[block[:2]]


def halves(block: Block) -> list[Block]:
    half = block.size // 2
    return [block._replace(first=block.first + offset, size=half) for offset in (0, half)]
