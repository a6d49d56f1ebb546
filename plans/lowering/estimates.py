"""The expected entries of a graph's sparse matrices, from the row and column counts of its data.

They size tiles, tasks, disks and prices. They never change which jobs there are: those follow from
`Expression.density`, and so from the one number for each input that a plan stores.
"""

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

from cumulon.plans.ir.expression import Expression, all_expressions, fill
from cumulon.plans.ir.leaves import Input
from cumulon.plans.ir.sketches import Sketch, product, stacked, union
from cumulon.plans.operators.loops import Loop, LoopResult
from cumulon.plans.operators.products import (
    Gram,
    MaskedProduct,
    Power,
    TwoSided,
    is_symmetric_product,
    power_by_squaring,
)
from cumulon.plans.operators.selections import Stack, Take
from cumulon.plans.operators.tilewise import TileWise, Transpose
from cumulon.tiles.kernels.sparse_products import sampled_product_entries
from cumulon.tiles.sources import ArraySource, Source
from cumulon.tiles.sparse import AnyTile, is_hypersparse

AGREEING_RATIO = 1.15

SOURCE_SKETCHES: WeakKeyDictionary[Source, Sketch] = WeakKeyDictionary()
"""Each input is counted once. A persisted matrix has the estimate that it was made with."""


class Estimates:
    def __init__(self, roots: Sequence[Expression], always: bool = False) -> None:
        """Counting takes a pass over each input, so unless `always` it is done only if it could
        change a density."""
        self.sketches: dict[Expression, Sketch] = {}
        """For expressions that depend on data. The others count as evenly filled."""
        exprs = [expr for expr in all_expressions(roots) if expr.is_sparse and min(expr.shape)]
        for expr in exprs if always or any(map(_depends_on_counts, exprs)) else ():
            if sketch := _sketch(expr, self.sketches):
                self.sketches[expr] = _corrected(expr, sketch)

    def density(self, expr: Expression) -> float | None:
        return self.sketches[expr].density if expr in self.sketches else expr.density


def estimated_density(expr: Expression) -> float | None:
    return Estimates([expr]).density(expr) if expr.is_sparse else None


def _depends_on_counts(expr: Expression) -> bool:
    if isinstance(op := expr.op, Input):
        return op.source is not None and op.assumed_density is not None
    return isinstance(op, TwoSided | Gram | Power | Take)


def _sketch(expr: Expression, known: Mapping[Expression, Sketch]) -> Sketch | None:
    op, inputs = expr.op, expr.inputs
    if isinstance(op, Input):
        if isinstance(op.source, ArraySource) and op.source not in SOURCE_SKETCHES:
            SOURCE_SKETCHES[op.source] = Sketch.of(op.source.array)
        return SOURCE_SKETCHES.get(op.source) if op.source else None
    if isinstance(op, LoopResult):
        loop = inputs[0].op
        assert isinstance(loop, Loop)
        last = known.get(loop.operands(inputs[0]).following[op.slot])
        return last if last and last.density > fill(expr) else None
    if not any(operand in known for operand in inputs):
        return None
    sketches = [known.get(each) or Sketch.even(each.shape, fill(each)) for each in inputs]
    match op:
        case Transpose():
            return sketches[0].transposed()
        case TwoSided():
            return product(sketches[0], sketches[1], is_symmetric_product(expr))
        case Gram():
            return product(sketches[0].transposed(), sketches[0], is_symmetric=True)
        case Power():
            return power_by_squaring(sketches[0], op.exponent, product)
        case MaskedProduct():
            return sketches[0]
        case Take():
            return sketches[0].taken(op.rows)
        case Stack():
            return stacked(sketches)
        case TileWise():
            # Upper bounds, as operands often share their pattern.
            groups = ({inputs[at]: sketches[at] for at in group} for group in op.zero_sets(inputs))
            bounds = (union([s.broadcast(expr.shape) for s in group.values()]) for group in groups)
            return min(bounds, key=lambda sketch: sketch.entries)
    return None


def _corrected(expr: Expression, sketch: Sketch) -> Sketch:
    """Counts cannot show that rows share their columns, as in a mesh or in blocks. Where a
    product's operands are at hand, a sample of its rows does."""
    if not isinstance(expr.op, TwoSided | Gram):
        return sketch
    left, right = _pattern(expr.inputs[0]), _pattern(expr.inputs[-1])
    if left is None or right is None:
        return sketch
    entries = sampled_product_entries(left.T if isinstance(expr.op, Gram) else left, right)
    # A sample has its own noise, so the counts stand unless it clearly contradicts them.
    agrees = entries / AGREEING_RATIO <= sketch.entries <= entries * AGREEING_RATIO
    return sketch if agrees else sketch.with_entries(entries)


def _pattern(expr: Expression) -> AnyTile | None:
    """An input's array, if the expression has no entries but that array's."""
    is_transposed = False
    while not isinstance(op := expr.op, Input):
        if isinstance(op, Transpose):
            expr, is_transposed = expr.inputs[0], not is_transposed
            continue
        groups = op.zero_sets(expr.inputs) if isinstance(op, TileWise) else ()
        operands = {expr.inputs[at] for group in groups for at in group}
        if [operand.shape for operand in operands] != [expr.shape]:
            return None
        (expr,) = operands
    if not isinstance(op.source, ArraySource) or is_hypersparse(expr.shape, op.source.array.nnz):
        return None
    return op.source.array.T if is_transposed else op.source.array
