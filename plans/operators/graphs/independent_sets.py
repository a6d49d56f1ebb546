"""One round of growing an independent set in order of rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Sized, entries
from cumulon.plans.operators.gather import Access, Axis, Fed, Frame, Term
from cumulon.plans.operators.products import Product
from cumulon.tiles.grid import Index, Tile
from cumulon.tiles.kernels.graphs.independent_sets import NO_RANK, swept
from cumulon.tiles.kernels.graphs.semirings import Semiring, join_product
from cumulon.tiles.memory_limit import hold
from cumulon.tiles.sparse import AnyTile

_LOWEST = Semiring("minimum", "first")


@dataclass(frozen=True)
class FirstInRank(Product):
    """The nodes that rank before all their neighbours. Its operands are a row of ranks, a row of
    flags and a symmetric graph. A tile with a flag set also takes, in order, each node that only
    nodes of the same tile had held up. That finds the same set in fewer rounds."""

    operand_counts = (3,)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        ranks, flags, graph = inputs
        n = graph.shape[0]
        row, flag = (1, n), np.dtype(bool)
        forms: list[Form] = [(row, np.dtype(np.int64)), (row, flag), ((n, n), flag), (row, flag)]
        is_dense = not (ranks.is_sparse or flags.is_sparse)
        return n > 0 and is_dense and [ranks.form, flags.form, graph.form, result] == forms

    @property
    def merge(self) -> None:
        """A sweep needs the ranks of all its neighbours."""
        return None

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 2 * entries(operands[-1])

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [
            Access(0, Axis.ROWS, Axis.INNER),
            Access(1, Axis.ROWS, Axis.COLUMNS),
            Access(2, Axis.INNER, Axis.COLUMNS),
        ]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        """Each tile's own edges come last, when it knows of all others."""
        for k in frame.inner(part):
            if terms := [Term(((0, (i, k)), (2, (k, j))), (i, j)) for i, j in wanted if j != k]:
                yield terms
        yield from ([Term(((0, at), (2, (at[1], at[1])), (1, at)), at)] for at in wanted)

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        widths = np.diff(frame.result.grid.columns)
        lowest = {at: hold(np.full((1, widths[at[1]]), NO_RANK)) for at in wanted}
        made: dict[Index, Tile] = {}
        for (_, at), (ranks, edges, *flags) in fed:
            if flags and flags[0].any():
                made[at] = swept(ranks[0], lowest.pop(at)[0], edges)[None]
                continue
            join_product(_LOWEST, lowest[at], ranks, edges, True)
            if flags:
                made[at] = ranks < lowest.pop(at)
        return made

    def describe(self, operands: Sequence[str]) -> str:
        return f"first_in_rank({', '.join(operands)})"
