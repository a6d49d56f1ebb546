"""Reductions that keep several numbers for each column."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from cumulon.plans.ir.expression import Sized
from cumulon.plans.operators.gather import Access, Axis, Fed, Frame, Term
from cumulon.plans.operators.reductions import Reduction
from cumulon.tiles.block_builder import assemble
from cumulon.tiles.grid import Index, Region, Tile
from cumulon.tiles.sparse import AnyTile

State = TypeVar("State")


@dataclass(frozen=True)
class Summary(Reduction, ABC, Generic[State]):
    """Each tile of the first operand is added to a state of its columns, from the top down. So it
    can be made from a product tile by tile, and is never stored."""

    @property
    def other_axes(self) -> Sequence[tuple[Axis, Axis]]:
        """What the rows and columns of each further operand follow."""
        return ()

    @abstractmethod
    def start(self, frame: Frame, columns: slice) -> State: ...

    @abstractmethod
    def add(self, state: State, rows: slice, blocks: Sequence[AnyTile]) -> None:
        """`blocks` has the part of each operand that goes with those rows."""

    @abstractmethod
    def finish(self, state: State) -> Tile:
        """All rows of the result, in the state's columns."""

    def partial(self, finished: Tile, rows: slice) -> Tile:
        """What `merge` needs for a tile with those rows."""
        return finished[rows].copy()

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(number, *axes) for number, axes in enumerate(self._axes)]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        columns, grids = dict.fromkeys(j for _, j in wanted), [o.grid for o in frame.operands]

        def term(k: int, j: int) -> Term:
            regions = enumerate(self._regions(frame, k, j))
            return Term([(n, o.tile) for n, at in regions for o in grids[n].overlaps(at)], (k, j))

        return ([term(k, j) for j in columns] for k in frame.inner(part))

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, Tile]:
        grid = frame.result.grid
        states = {j: self.start(frame, grid.region(0, j)[1]) for j in {j for _, j in wanted}}
        for (_, (k, j)), tiles in fed:
            regions, blocks = self._regions(frame, k, j), []
            for (own, dtype, sparse), region in zip(frame.operands, regions, strict=True):
                pieces = [(overlap, tiles.pop(0)) for overlap in own.overlaps(region)]
                blocks.append(
                    assemble(region, dtype, pieces, sparse) if pieces[1:] else pieces[0][1]
                )
            self.add(states[j], regions[0][0], blocks)
            del blocks
        finished = {j: self.finish(states.pop(j)) for j in list(states)}
        rows = {i: grid.region(i, 0)[0] for i, _ in wanted}
        if frame.parts > 1:
            return {(i, j): self.partial(finished[j], rows[i]) for i, j in wanted}
        return {(i, j): finished[j][rows[i]].copy() for i, j in wanted}

    @property
    def _axes(self) -> list[tuple[Axis, Axis]]:
        return [(Axis.INNER, Axis.COLUMNS), *self.other_axes]

    def _regions(self, frame: Frame, k: int, j: int) -> list[Region]:
        spans = dict(zip(self._axes[0], frame.operands[0].grid.region(k, j), strict=True))
        ends = ((axes, o.grid.shape) for axes, o in zip(self._axes, frame.operands, strict=True))
        return [
            (spans.get(down, slice(0, height)), spans.get(across, slice(0, width)))
            for (down, across), (height, width) in ends
        ]
