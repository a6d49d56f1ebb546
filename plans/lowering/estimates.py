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
    MatMul,
    Power,
    is_symmetric_product,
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
        """Of the nodes that depend on data. Entries of the others are taken to be spread evenly."""
        nodes = [node for node in all_expressions(roots) if node.is_sparse and min(node.shape)]
        for node in nodes if always or any(map(_depends_on_counts, nodes)) else ():
            if sketch := _sketch(node, self.sketches):
                self.sketches[node] = _corrected(node, sketch)

    def density(self, node: Expression) -> float | None:
        return self.sketches[node].density if node in self.sketches else node.density


def estimated_density(node: Expression) -> float | None:
    return Estimates([node]).density(node) if node.is_sparse else None


def _depends_on_counts(node: Expression) -> bool:
    if isinstance(op := node.op, Input):
        return op.source is not None and op.assumed_density is not None
    return isinstance(op, MatMul | Gram | Power | Take)


def _sketch(node: Expression, known: Mapping[Expression, Sketch]) -> Sketch | None:
    op, inputs = node.op, node.inputs
    if isinstance(op, Input):
        if isinstance(op.source, ArraySource) and op.source not in SOURCE_SKETCHES:
            SOURCE_SKETCHES[op.source] = Sketch.of(op.source.array)
        return SOURCE_SKETCHES.get(op.source) if op.source else None
    if isinstance(op, LoopResult):
        loop = inputs[0].op
        assert isinstance(loop, Loop)
        last = known.get(loop.operands(inputs[0]).following[op.slot])
        return last if last and last.density > fill(node) else None
    if not any(operand in known for operand in inputs):
        return None
    sketches = [known.get(each) or Sketch.even(each.shape, fill(each)) for each in inputs]
    match op:
        case Transpose():
            return sketches[0].transposed()
        case MatMul():
            return product(sketches[0], sketches[1], is_symmetric_product(node))
        case Gram():
            return product(sketches[0].transposed(), sketches[0], is_symmetric=True)
        case Power():
            return _power(sketches[0], op.exponent)
        case MaskedProduct():
            return sketches[0]
        case Take():
            return sketches[0].taken(op.rows)
        case Stack():
            return stacked(sketches)
        case TileWise():
            # Upper bounds, as operands often share their pattern.
            groups = ({inputs[at]: sketches[at] for at in group} for group in op.zero_sets(inputs))
            bounds = (union([s.broadcast(node.shape) for s in group.values()]) for group in groups)
            return min(bounds, key=lambda sketch: sketch.entries)
    return None


def _corrected(node: Expression, sketch: Sketch) -> Sketch:
    """Counts cannot show that rows share their columns, as in a mesh or in blocks. Where a
    product's operands are at hand, a sample of its rows does."""
    if not isinstance(node.op, MatMul | Gram):
        return sketch
    left, right = _pattern(node.inputs[0]), _pattern(node.inputs[-1])
    if left is None or right is None:
        return sketch
    entries = sampled_product_entries(left.T if isinstance(node.op, Gram) else left, right)
    # A sample has its own noise, so the counts stand unless it clearly contradicts them.
    agrees = entries / AGREEING_RATIO <= sketch.entries <= entries * AGREEING_RATIO
    return sketch if agrees else sketch.with_entries(entries)


def _pattern(node: Expression) -> AnyTile | None:
    """An input's array, if the node has no entries but that array's."""
    is_transposed = False
    while not isinstance(op := node.op, Input):
        if isinstance(op, Transpose):
            node, is_transposed = node.inputs[0], not is_transposed
            continue
        groups = op.zero_sets(node.inputs) if isinstance(op, TileWise) else ()
        operands = {node.inputs[at] for group in groups for at in group}
        if [operand.shape for operand in operands] != [node.shape]:
            return None
        (node,) = operands
    if not isinstance(op.source, ArraySource) or is_hypersparse(node.shape, op.source.array.nnz):
        return None
    return op.source.array.T if is_transposed else op.source.array


def _power(base: Sketch, exponent: int) -> Sketch:
    power = base
    for bit in bin(exponent)[3:]:
        power = product(power, power)
        if bit == "1":
            power = product(power, base)
    return power
