"""The steps of a search from a sparse frontier, whose distances are a dense matrix of settled ones
and a sparse one of recent changes. `tiles/kernels/graphs/frontiers.py` says why."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Sized, entries, fill
from cumulon.plans.operators.gather import Access, Axis, Contraction, Fed, Frame, Term
from cumulon.plans.operators.products import Product
from cumulon.tiles.grid import Index
from cumulon.tiles.kernels.graphs import frontiers
from cumulon.tiles.kernels.graphs.frontiers import COPIES_AN_ENTRY, Entries, Offers
from cumulon.tiles.kernels.graphs.semirings import JoinedEntries
from cumulon.tiles.kernels.merge import Merge
from cumulon.tiles.memory_limit import hold
from cumulon.tiles.sparse import AnyTile


def _are_distances(inputs: Sequence[Expression], sparse: Sequence[bool], result: Form) -> bool:
    are_alike = all(expr.form == result for expr in inputs) and result[1] == np.float64
    return are_alike and min(result[0]) > 0 and [each.is_sparse for each in inputs] == [*sparse]


@dataclass(frozen=True)
class NextFrontier(Product):
    """The min-plus product of a frontier and a graph, only where it is below the distances. Its
    operands are the frontier, the settled distances, the recent ones and the graph."""

    counts_edges: bool
    """Each edge has length 1."""
    expected_density: float
    operand_counts = (4,)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        *distances, graph = inputs
        is_graph = graph.is_sparse and graph.shape == (result[0][1],) * 2
        is_density = 0 <= self.expected_density <= 1
        return is_graph and is_density and _are_distances(distances, (True, False, True), result)

    @property
    def keeps_stored_zeros(self) -> bool:
        return True

    @property
    def merge(self) -> Merge:
        return JoinedEntries("minimum")

    def density(self, expr: Expression) -> float | None:
        return self.expected_density

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 2 * entries(operands[0]) * result.shape[1] * fill(operands[-1])

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        own = (Access(side, Axis.ROWS, Axis.COLUMNS) for side in (1, 2))
        return [Access(0, Axis.ROWS, Axis.INNER), *own, Access(3, Axis.INNER, Axis.COLUMNS)]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        yield [Term(((1, at), (2, at)), at) for at in wanted]
        for k in frame.inner(part):
            yield [Term(((0, (i, k)), (3, (k, j))), (i, j)) for i, j in wanted]

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        offers: dict[Index, Offers] = {}
        latest: dict[tuple[int, Index], Entries] = {}
        for (needs, at), (left, right) in fed:
            if at not in offers:
                offers[at] = Offers(hold(left), right, self.counts_edges)
                continue
            if needs[0] not in latest:
                latest = {needs[0]: Entries(left)}
            offers[at].extend(latest[needs[0]], right)
        return {at: hold(offers.pop(at).finished()) for at in list(offers)}

    def describe(self, operands: Sequence[str]) -> str:
        frontier, settled, recent, graph = operands
        step = "next_hop" if self.counts_edges else "min_plus"
        return f"({step}({frontier}, {graph}) below {settled} and {recent})"


@dataclass(frozen=True)
class Bookkeeping(Contraction):
    """Works on matching tiles. Its result may be an operand's very tile, so it has its own job."""

    @property
    def keeps_stored_zeros(self) -> bool:
        return True

    @property
    def round_share(self) -> float:
        return 0

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return entries(operands[-1])

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(side, Axis.ROWS, Axis.COLUMNS) for side in range(len(operands))]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        sides = range(len(frame.operands))
        return ([Term([(side, at) for side in sides], at)] for at in wanted)


@dataclass(frozen=True)
class Settle(Bookkeeping):
    """Of the settled distances, the recent ones and a frontier: the next settled distances."""

    is_last: bool = False
    operand_counts = (3,)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        return _are_distances(inputs, (False, True, True), result)

    @property
    def placing_operand(self) -> int:
        """The frontier's next tile is made where this one was, and needs these distances there."""
        return 2

    def copied_share(self, frontier: Sized) -> float:
        """Of the distances, in an average iteration."""
        return 1 if self.is_last else min(math.sqrt(COPIES_AN_ENTRY * fill(frontier)), 1)

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        made = {}
        for (_, at), (settled, *changes) in fed:
            is_due = self.is_last or frontiers.is_time_to_settle(*changes)
            made[at] = hold(frontiers.with_changes(settled, *changes) if is_due else settled)
        return made

    def describe(self, operands: Sequence[str]) -> str:
        return f"settle({', '.join(operands)})"


@dataclass(frozen=True)
class StillRecent(Bookkeeping):
    """Of the recent distances and a frontier: those that `Settle` leaves for later."""

    operand_counts = (2,)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        return _are_distances(inputs, (True, True), result)

    def density(self, expr: Expression) -> float | None:
        """They grow evenly from none until they are settled, unless one frontier is enough."""
        share = fill(expr.inputs[1])
        return max(math.sqrt(share / COPIES_AN_ENTRY) - share, 0) / 2

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return entries(result)

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        return {at: hold(frontiers.still_recent(*tiles)) for (_, at), tiles in fed}

    def describe(self, operands: Sequence[str]) -> str:
        return f"still_recent({', '.join(operands)})"


@dataclass(frozen=True)
class LeastDistance(Bookkeeping):
    """For each row of a frontier, or infinity if it has no entry. The second operand marks the
    sources, where a negative distance shows a negative cycle and counts as minus infinity."""

    operand_counts = (2,)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        form = inputs[0].form
        return _are_distances(inputs, (True, True), form) and result == ((form[0][0], 1), form[1])

    @property
    def merge(self) -> Merge:
        return "minimum"

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return entries(operands[0])

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(side, Axis.ROWS, Axis.INNER) for side in (0, 1)]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        for k in frame.inner(part):
            yield [Term(((0, (i, k)), (1, (i, k))), (i, j)) for i, j in wanted]

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        made: dict[Index, AnyTile] = {}
        for (_, at), tiles in fed:
            made[at] = np.minimum(made.get(at, np.inf), frontiers.least_distances(*tiles))
        return made

    def describe(self, operands: Sequence[str]) -> str:
        return f"least_distance({', '.join(operands)})"
