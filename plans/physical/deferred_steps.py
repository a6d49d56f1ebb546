"""Lets `where` discard an integer fault, as in where(b != 0, a // b, 0).

A step that fails is put off, and so are the steps that use it. The `where` at their end then
computes them only at the elements that it takes. Data without a fault never comes here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cumulon.plans.ir.expression import post_order
from cumulon.plans.lowering.jobs import Step
from cumulon.plans.operators.tilewise import TileWise
from cumulon.tiles.errors import from_numpy
from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels.elementwise import apply_sparse
from cumulon.tiles.sparse import AnyTile


@dataclass(frozen=True, eq=False)
class Deferred:
    step: Step
    operands: Sequence["Deferred | AnyTile"]
    sparse: Sequence[bool]

    def compute(self) -> AnyTile:
        tiles = {
            id(operand): operand
            for each in post_order([self], Deferred._waits_for)
            for operand in each.operands
            if not isinstance(operand, Deferred)
        }
        positions = {key: position for position, key in enumerate(tiles)}
        zero_sets = [
            tuple(positions[id(self.operands[at])] for at in group)
            for group in self.step.zero_sets
            if all(id(self.operands[at]) in tiles for at in group)
        ]

        def function(arrays: list[Tile]) -> Tile:
            return self._from_arrays(dict(zip(tiles, np.broadcast_arrays(*arrays), strict=True)))

        return apply_sparse(function, list(tiles.values()), zero_sets)

    def _waits_for(self) -> list["Deferred"]:
        return [operand for operand in self.operands if isinstance(operand, Deferred)]

    def _always_waits_for(self) -> list["Deferred"]:
        assert isinstance(self.step.op, TileWise)
        branches = self.step.op.branches
        needed = (operand for at, operand in enumerate(self.operands) if at not in branches)
        return [operand for operand in needed if isinstance(operand, Deferred)]

    def _from_arrays(self, arrays: dict[int, Tile]) -> Tile:
        """`arrays` has the same elements of every tile that is read, by the tile's id."""
        known = dict(arrays)
        for each in post_order([self], Deferred._always_waits_for):
            op = each.step.op
            assert isinstance(op, TileWise)
            values = [known.get(id(operand), np.empty(0)) for operand in each.operands]
            for at, operand in enumerate(each.operands):
                if id(operand) not in known:
                    is_taken = op.takes_branch(at, values)
                    values[at] = np.zeros(is_taken.shape, operand.step.dtype)
                    taken = {key: array[is_taken] for key, array in arrays.items()}
                    values[at][is_taken] = operand._from_arrays(taken)
            try:
                known[id(each)] = op.apply(values, each.sparse)
            except (ValueError, OverflowError) as error:
                raise from_numpy(error, each.step.origin) from None
        return known[id(self)]
