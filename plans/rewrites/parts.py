"""Moves all work on a partitioned graph into the order of its parts.

Most operators treat the positions along an axis alike: they give the same result, reordered, for
operands that are reordered. Such an operator *ties* axes of its operands and its result together,
and a loop ties those of its state. All axes that are tied to the graph's take the parts' order.
A matrix is reordered only where it enters or leaves that set, which is mostly outside any loop.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from cumulon.plans.ir.expression import Expression, all_expressions, transform
from cumulon.plans.ir.leaves import Eye, Full, Input
from cumulon.plans.operators.gather import Axis, Gather
from cumulon.plans.operators.graphs.frontiers import Bookkeeping
from cumulon.plans.operators.indexed.picks import Pick, PickRows
from cumulon.plans.operators.indexed.scatters import LAST, Scatter
from cumulon.plans.operators.loops import Loop, LoopResult, Variable
from cumulon.plans.operators.ordering.sorts import Sorted
from cumulon.plans.operators.products import Power, Product
from cumulon.plans.operators.reductions import Fold, Locate
from cumulon.plans.operators.selections import Diagonal, Selection, Take
from cumulon.plans.operators.sparsify import Sparsify
from cumulon.plans.operators.tilewise import TileWise, Transpose, transpose
from cumulon.plans.rewrites.common import Rewritten
from cumulon.tiles.formats.graph_parts.sources import PartitionedGraph
from cumulon.tiles.sources import ArraySource

RESULT = -1
Ties = dict[tuple[int, int], Hashable]
"""For an axis of an operand or of the `RESULT`, a name that it shares with those tied to it."""
Orders = tuple[PartitionedGraph | None, ...]
"""For a matrix's rows and columns: the graph in whose order they are, or None for the user's."""
_AS_GIVEN: Orders = (None, None)


def in_order_of_parts(roots: Sequence[Expression]) -> Rewritten:
    if not any(map(graph_in_parts, all_expressions(roots))):
        return Rewritten(list(roots))
    exprs = all_expressions(roots := transform(roots, _without_own_order))
    axes, new, reorder = _TiedAxes(exprs, roots), dict[Expression, Expression](), _Reordering()
    for expr in exprs:
        if graph_in_parts(expr) and any(axes.orders(expr)):
            new[expr] = _as_stored(expr)
        else:
            new[expr] = expr.with_inputs(
                reorder(new[operand], axes.orders(operand), axes.orders(expr, side))
                for side, operand in enumerate(expr.inputs)
            )
    return Rewritten([reorder(new[r], axes.orders(r), _AS_GIVEN) for r in roots], axes.notes)


def graph_in_parts(expr: Expression) -> PartitionedGraph | None:
    source = expr.op.source if isinstance(expr.op, Input) else None
    return source if isinstance(source, PartitionedGraph) and expr.shape[0] > 1 else None


def _as_stored(graph: Expression) -> Expression:
    leaf = graph.op
    assert isinstance(leaf, Input) and isinstance(leaf.source, PartitionedGraph)
    ordered = replace(leaf, source=leaf.source.ordered, token=f"{leaf.token} in parts")
    return replace(graph, op=ordered)


def _without_own_order(_: Expression, expr: Expression) -> Expression:
    """G[order][:, order] is the graph as it is stored."""
    match expr:
        case Expression(
            Take(name), (Expression(Transpose(), (Expression(Take() as take, (G,)),)),)
        ):
            graph = graph_in_parts(G)
            if graph and name == take.name and np.array_equal(take.rows, graph.order):
                return transpose(_as_stored(G))
    return expr


def _ties(expr: Expression) -> Ties:
    op, sides = expr.op, [(RESULT, expr), *enumerate(expr.inputs)]
    if isinstance(op, Power) or graph_in_parts(expr):
        return {(side, axis): 0 for side, _ in sides for axis in (0, 1)}
    if isinstance(op, TileWise | Variable):
        every = ((side, each.shape, axis) for side, each in sides for axis in (0, 1))
        return {
            (side, axis): axis for side, shape, axis in every if shape[axis] == expr.shape[axis]
        }
    if isinstance(op, Transpose):
        return {(RESULT, 0): 0, (RESULT, 1): 1, (0, 0): 1, (0, 1): 0}
    if isinstance(op, Loop):
        return {(at, axis): (at % op.slots, axis) for at in range(3 * op.slots) for axis in (0, 1)}
    if isinstance(op, LoopResult):
        return {(RESULT, axis): (op.slot, axis) for axis in (0, 1)}
    if isinstance(op, Sorted):
        return {(RESULT, 1): 1, (0, 1): 1} if expr.shape[1] == expr.inputs[0].shape[1] else {}
    if not (isinstance(op, Gather) and (alike := _axes_treated_alike(op))):
        return {}
    ties: Ties = {
        (side, axis): follows
        for side, *both, _ in op.accesses(expr.inputs)
        for axis, follows in enumerate(both)
        if follows in alike
    }
    own = enumerate((Axis.ROWS, Axis.COLUMNS))
    return ties | {(RESULT, axis): follows for axis, follows in own if follows in ties.values()}


def _axes_treated_alike(op: Gather) -> set[Axis]:
    if isinstance(op, Product | Fold | Sparsify | Diagonal | Bookkeeping):
        return {Axis.ROWS, Axis.COLUMNS, Axis.INNER}
    if isinstance(op, Pick):
        return {Axis.ROWS, Axis.COLUMNS}
    if isinstance(op, Scatter) and op.name != LAST:
        return {Axis.COLUMNS, Axis.INNER}
    return {Axis.COLUMNS} if isinstance(op, Selection | Locate | Scatter) else set()


class _TiedAxes:
    """The sets of axes that are tied together, as a union-find structure."""

    def __init__(self, exprs: Sequence[Expression], roots: Sequence[Expression]) -> None:
        self._ties, self._parents = cache(_ties), dict[Hashable, Hashable]()
        for expr in exprs:
            for (side, axis), name in self._ties(expr).items():
                if side != RESULT and (other := self._set(expr.inputs[side], RESULT, axis)):
                    self._parents[self._root((expr, name))] = other
                elif isinstance(expr.op, LoopResult):
                    self._parents[self._root((expr, name))] = self._root((expr.inputs[0], name))
        self._graphs: dict[Hashable, PartitionedGraph] = {}
        for expr in exprs:
            if graph := graph_in_parts(expr):
                self._graphs.setdefault(self._set(expr, RESULT, 0), graph)
        self.notes = list(self._give_up_costly_orders(exprs, roots))

    def orders(self, expr: Expression, side: int = RESULT) -> Orders:
        """Those in which the expression makes its result, or takes that operand."""
        return tuple(self._graphs.get(self._set(expr, side, axis)) for axis in (0, 1))

    def _set(self, expr: Expression, side: int, axis: int) -> Hashable:
        """None for an axis that is tied to nothing, and so is in the user's order."""
        ties = self._ties(expr)
        return self._root((expr, ties[side, axis])) if (side, axis) in ties else None

    def _root(self, item: Hashable) -> Hashable:
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = item = self._parents.get(parent, parent)
        return item

    def _give_up_costly_orders(
        self, exprs: Sequence[Expression], roots: Sequence[Expression]
    ) -> Iterator[str]:
        """Loading the graph in the user's order is quicker than reordering a matrix of its size."""
        uses = [(o, (expr, side)) for expr in exprs for side, o in enumerate(expr.inputs)]
        for matrix, user in [*uses, *((root, None) for root in roots)]:
            made, wanted = self.orders(matrix), self.orders(*user) if user else _AS_GIVEN
            if matrix.shape[0] != matrix.shape[1]:
                continue
            own = graph_in_parts(matrix)
            if _must_move(matrix, made, wanted) or (own and made[0] not in (own, None)):
                for expr, side in filter(None, [(matrix, RESULT), user]):
                    for axis in (0, 1):
                        self._graphs.pop(self._set(expr, side, axis), None)
                yield (
                    f"{(user[0] if user else matrix).origin}: this needs a matrix of the graph's "
                    "size in another order than that of its parts, so the parts are not used"
                )


def _must_move(expr: Expression, made: Orders, wanted: Orders) -> bool:
    is_identity = isinstance(expr.op, Eye) and not expr.op.diagonal and wanted[0] is wanted[1]
    return made != wanted and not (isinstance(expr.op, Full) or is_identity)


class _Reordering:
    """Each graph's order, and its inverse, become one more input of the program."""

    def __init__(self) -> None:
        self._positions = cache(_positions)

    def __call__(self, expr: Expression, made: Orders, wanted: Orders) -> Expression:
        for axis in (0, 1) if _must_move(expr, made, wanted) else ():
            steps = ((made[axis], True), (wanted[axis], False))
            for graph, is_back in steps if made[axis] is not wanted[axis] else ():
                if graph:
                    rows, positions = (
                        transpose(expr) if axis else expr,
                        self._positions(graph, is_back),
                    )
                    rows = PickRows().of(rows, positions, expr.origin)
                    expr = transpose(rows) if axis else rows
        return expr


def _positions(graph: PartitionedGraph, is_back: bool) -> Expression:
    positions = graph.places if is_back else graph.order
    leaf = Input("places" if is_back else "order", ArraySource(positions[:, None]))
    return Expression(leaf, (), (len(positions), 1), positions.dtype)
