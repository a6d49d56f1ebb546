"""One end of each column's sort. Each row of values is followed by a row of their positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cumulon.plans.ir.expression import Expression, Form
from cumulon.plans.operators.gather import Axis, Frame
from cumulon.plans.operators.ordering.summaries import Summary
from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels.ordering.leaders import Leaders, LeadersOfParts, Ranks, line_groups
from cumulon.tiles.kernels.ordering.neighbors import Neighbors
from cumulon.tiles.kernels.ordering.sorting import as_pairs, pair_dtype
from cumulon.tiles.sparse import AnyTile, as_csr, as_dense, is_sparse

MAX_SHARED_RANKS = 2048
"""Each tile of a partial result has all ranks, so more of them are left to one task a column."""


class _State(NamedTuple):
    first_column: int
    groups: list[tuple[slice, Leaders]]


@dataclass(frozen=True)
class TopK(Summary[_State]):
    length: int
    descending: bool = False
    from_end: bool = False

    def of(self, expr: Expression, origin: str) -> Expression:
        shape = 2 * self.length, expr.shape[1]
        return Expression(self, (expr,), shape, pair_dtype(expr.dtype), origin)

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.length, self.descending, self.from_end)

    @property
    def merge(self) -> LeadersOfParts | None:
        return LeadersOfParts(self.ranks) if self.length <= MAX_SHARED_RANKS else None

    @property
    def column_bytes(self) -> float:
        # The leaders, as many that wait, and the pairs.
        return 3 * 16 * self.length

    @property
    def element_operations(self) -> float:
        return 0.5

    def start(self, frame: Frame, columns: slice) -> _State:
        groups = line_groups(columns.stop - columns.start, frame.operands[0].grid.rows[1])
        return _State(columns.start, [(lines, Leaders(self.ranks)) for lines in groups])

    def add(self, state: _State, rows: slice, blocks: Sequence[AnyTile]) -> None:
        tile = as_csr(blocks[0].T) if is_sparse(blocks[0]) else blocks[0].T
        for lines, leaders in state.groups:
            leaders.add(tile[lines], rows.start)

    def finish(self, state: _State) -> Tile:
        return np.concat([as_pairs(*leaders.settle()) for _, leaders in state.groups]).T

    def partial(self, finished: Tile, rows: slice) -> Tile:
        return LeadersOfParts.partial(finished, rows)

    def describe(self, operands: Sequence[str]) -> str:
        return f"{self.name}({operands[0]}, {self.length})"


@dataclass(frozen=True)
class Nearest(TopK):
    """The least distances from each query to the rows of a matrix, as half their squares. The
    operands are a lower bound on each, the matrix and the queries."""

    is_cosine: bool = False
    skips_self: bool = False
    """Whether the queries are the matrix's own rows."""
    operand_counts = (3,)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        bounds, (rows, features), (queries, width) = inputs[0], inputs[1].shape, inputs[2].shape
        return (
            (self.name, self.descending, self.from_end) == ("nearest", False, False)
            and (bounds.shape, bounds.dtype.kind, width) == ((rows, queries), "f", features)
            and min(self.length, queries, features) > 0
            and self.length <= rows - self.skips_self
            and result == ((2 * self.length, queries), np.dtype(float))
        )

    @property
    def other_axes(self) -> Sequence[tuple[Axis, Axis]]:
        return (Axis.INNER, Axis.WHOLE), (Axis.COLUMNS, Axis.WHOLE)

    def add(self, state: _State, rows: slice, blocks: Sequence[AnyTile]) -> None:
        bounds, matrix, queries = as_dense(blocks[0]).T, blocks[1], blocks[2]
        if is_sparse(matrix) or is_sparse(queries):
            matrix, queries = as_csr(matrix), as_csr(queries)
        for lines, leaders in state.groups:
            own_start = state.first_column + lines.start if self.skips_self else None
            search = Neighbors(leaders, queries[lines], self.is_cosine, own_start)
            search.add(bounds[lines], matrix, rows.start)
