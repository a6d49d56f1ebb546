"""The terms that a product or a reduction of a graph in parts cannot do without."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cumulon.plans.operators.gather import Access, Axis, Frame, Term
from cumulon.tiles.grid import Mask
from cumulon.tiles.parts import PartGraph


class Touched(NamedTuple):
    graph: Access
    """Which operand is the graph, and how it is read."""
    tiles: PartGraph
    """A mask of its tiles that count, by (inner, other) axis."""

    @property
    def filled_share(self) -> float:
        return float(self.tiles.entries.mean())

    def rounds(self, frame: Frame, rounds: Iterable[list[Term]]) -> Iterator[list[Term]]:
        side, mask = self.graph.operand, self._mask(frame)
        mask = mask if self.graph.rows is Axis.INNER else mask.T
        for terms in rounds:
            if kept := [t for t in terms if all(mask[at] for own, at in t.needs if own == side)]:
                yield kept

    def lineage(self, frame: Frame, accesses: Sequence[Access], wanted: Mask) -> list[Mask]:
        """The tiles of each operand that the wanted (row, column) tiles need."""
        mask, along = self._mask(frame), Axis.COLUMNS if Axis.COLUMNS in self.graph else Axis.ROWS
        lines = wanted.T if along is Axis.COLUMNS else wanted
        needed = []
        for access in accesses:
            if Axis.INNER not in access:
                needed.append(wanted)
                continue
            if along in access:
                tiles = mask & lines.any(axis=1)
            else:
                tiles = mask.astype(np.float32) @ lines.astype(np.float32) > 0
            needed.append(tiles if access.rows is Axis.INNER else tiles.T)
        return needed

    def _mask(self, frame: Frame) -> Mask:
        return self.tiles.entries_at(frame.operands[self.graph.operand].grid.rows) > 0
