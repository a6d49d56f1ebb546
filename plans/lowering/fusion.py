"""Decides which nodes are stored, each by a job. All others are fused into a neighbour.

Only shapes and densities enter the decision, never the tiling or the cluster, so job numbers stay
put.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from cumulon.plans.ir.expression import Expression, all_expressions, count_uses, fill
from cumulon.plans.ir.leaves import Generated, Leaf, Random
from cumulon.plans.operators.factorizations import Banded
from cumulon.plans.operators.gather import Gather
from cumulon.plans.operators.loops import Loop, LoopResult
from cumulon.plans.operators.products import Gram, MatMul, Product, is_free_product
from cumulon.plans.operators.reductions import Reduction
from cumulon.plans.operators.selections import Take
from cumulon.plans.operators.tilewise import TileWise, Transpose, transpose

MAX_REPEATED_STEPS = 4
"""Every task that reads an operand repeats the steps fused into that read."""
MAX_NESTING = 3
MAX_NESTED_INNER = 8192
"""A gather inside another holds its whole inner axis at once: at most this many entries a row."""
MAX_GENERATED_USES = 16
MIN_SHARED_BYTES = 2**20
"""Work on less than this is not worth a second job to share it out."""

# A matrix far larger than what it is made from, such as a sparse matrix less its mean, is made
# again for each use. It takes a larger one if that needs a product or random numbers.
OVERSIZED_RATIO = 4
OVERSIZED_BYTES = 2**23
OVERSIZED_DEAR_BYTES = 2**30
MAX_OVERSIZED_STEPS = 16


class _Use(NamedTuple):
    pipeline: tuple[Expression, ...]
    """The stored node, then the gathers that this use lies inside."""
    sides: tuple[int, ...] = ()
    transposed: bool = False
    followed: bool = False
    """By element-wise steps."""
    broadcast: bool = False
    streams: bool = False
    """The innermost gather reads each tile once, so work fused here is not repeated."""


def stored_nodes(outputs: Sequence[Expression]) -> set[Expression]:
    """Those that get a job, and the inputs and loop states that others need whole."""
    nodes = all_expressions(outputs)
    weights, oversized = _weights(nodes, count_uses(outputs)), _oversized(nodes)
    stored = set(outputs)
    uses: dict[Expression, set[_Use]] = {node: set() for node in nodes}
    for node in reversed(nodes):
        mine = uses.pop(node)
        if isinstance(node.op, Loop):
            stored.update(node.inputs)
        elif isinstance(node.op, Leaf | LoopResult):
            if _is_worth_keeping(node, mine):
                stored.add(node)
        else:
            if node in stored or _must_store(node, mine, weights[node], node in oversized):
                stored.add(node)
                mine = {_Use((node,))}
            for side, operand in enumerate(node.inputs):
                uses[operand].update(_use_of_operand(node, side, use) for use in mine)
    return stored


def _is_worth_keeping(leaf: Expression, uses: set[_Use]) -> bool:
    often = len(uses) > MAX_GENERATED_USES or any(_is_in_deeper_loop(leaf, use) for use in uses)
    return isinstance(leaf.op, Random) and often and leaf.nbytes < OVERSIZED_DEAR_BYTES


def _must_store(node: Expression, uses: set[_Use], weight: int, is_oversized: bool) -> bool:
    if isinstance(node.op, Transpose):
        return False
    if not is_oversized and (len(uses) > 1 or any(_is_in_deeper_loop(node, use) for use in uses)):
        return True
    if isinstance(node.op, Gather):
        return not all(_can_join(node, use, is_oversized) for use in uses)
    repeated = any(use.broadcast or (use.sides and not use.streams) for use in uses)
    return repeated and weight > MAX_REPEATED_STEPS and not is_oversized


def _is_in_deeper_loop(node: Expression, use: _Use) -> bool:
    return len(use.pipeline[0].scope) > len(node.scope)


def _can_join(gather: Expression, use: _Use, is_oversized: bool) -> bool:
    op = gather.op
    if use.broadcast or isinstance(op, Banded) or (isinstance(op, MatMul) and op.split):
        return False
    if not use.sides:
        return not (use.followed and _is_long_inside(gather))
    if len(use.sides) >= MAX_NESTING:
        return False
    if isinstance(op, Take):
        # A small part of a large matrix is cut out once, so that tasks need not hold the rest.
        most_bytes = max(OVERSIZED_BYTES, 2 * gather.nbytes)
        return op.is_slice and gather.inputs[0].nbytes <= most_bytes
    if is_oversized:
        return True
    nests = isinstance(op, Product | Reduction) and not isinstance(op, Gram)
    return nests and use.streams and _fits_inside(gather)


def _use_of_operand(node: Expression, side: int, use: _Use) -> _Use:
    if isinstance(node.op, Gather):
        streams = isinstance(node.op, Reduction) or _is_one_pass(node, side)
        return _Use((*use.pipeline, node), (*use.sides, side), streams=streams)
    if isinstance(node.op, Transpose):
        return use._replace(transposed=not use.transposed)
    broadcast = use.broadcast or node.inputs[side].shape != node.shape
    return use._replace(followed=True, broadcast=broadcast)


def _is_one_pass(product: Expression, side: int) -> bool:
    """Whether this is X.T @ f(X @ v), with f on `side`: each band of X can then serve both."""
    if not is_free_product(product):
        return False
    matrix, operand = transpose(product.inputs[1 - side]), product.inputs[side]
    width = operand.shape[side]
    if width > 1 and 2 * width > matrix.shape[side]:
        return False
    stack = [(operand, False, False)]
    for _ in range(MAX_OVERSIZED_STEPS):
        if not stack:
            break
        node, flipped, through_steps = stack.pop(0)
        if isinstance(node.op, Transpose):
            stack.append((node.inputs[0], not flipped, through_steps))
        elif isinstance(node.op, TileWise):
            stack += [(below, flipped, True) for below in node.inputs if below.shape == node.shape]
        elif is_free_product(node) and (through_steps or width == 1):
            factor = transpose(node.inputs[side]) if flipped else node.inputs[1 - side]
            if factor == matrix:
                return True
    return False


def _is_long_inside(node: Expression) -> bool:
    """It has too few output tiles to share out, so it must be free to leave partial results."""
    op = node.op
    if not (isinstance(op, Gather) and op.merge):
        return False
    is_small = sum(operand.nbytes for operand in node.inputs) < MIN_SHARED_BYTES
    return op.inner(node.inputs) > max(node.shape) and not is_small


def _fits_inside(gather: Expression) -> bool:
    assert isinstance(gather.op, Gather)
    densest = fill(max(gather.inputs[-2:], key=lambda operand: operand.shape[0] * operand.shape[1]))
    inner = gather.op.inner(gather.inputs)
    return inner * densest <= MAX_NESTED_INNER and not _is_long_inside(gather)


def _weights(nodes: list[Expression], uses: Counter[Expression]) -> dict[Expression, int]:
    """How many steps fusing a node would bring along, counted up to one past the limit.

    A gather that steps can follow counts as too many, so that they join its job and run once.
    """
    too_many = MAX_REPEATED_STEPS + 1
    weights: dict[Expression, int] = {}

    def is_stored_anyway(operand: Expression, node: Expression) -> bool:
        is_broadcast = isinstance(node.op, TileWise) and operand.shape != node.shape
        is_shared = uses[operand] > node.inputs.count(operand) or operand.scope != node.scope
        return is_shared or (is_broadcast and weights[operand] == too_many)

    for node in nodes:
        if isinstance(node.op, TileWise | Transpose):
            below = sum(weights[o] for o in node.inputs if not is_stored_anyway(o, node))
            weights[node] = min(too_many, below + isinstance(node.op, TileWise))
        elif isinstance(node.op, Gather) and not isinstance(node.op, Banded):
            weights[node] = 0 if _is_long_inside(node) else too_many
        else:
            weights[node] = 0
    return weights


class _Making(NamedTuple):
    """What a matrix that is not stored is made from."""

    nbytes: int
    steps: int
    is_dear: bool


def _oversized(nodes: list[Expression]) -> set[Expression]:
    made: dict[Expression, _Making] = {}
    for node in nodes:
        if isinstance(node.op, Generated):
            made[node] = _Making(0, 0, isinstance(node.op, Random))
            continue
        is_product = isinstance(node.op, Product)
        if not (isinstance(node.op, TileWise | Transpose) or (is_product and _fits_inside(node))):
            continue
        below = [made.get(operand, _Making(operand.nbytes, 0, False)) for operand in node.inputs]
        making = _Making(
            sum(operand.nbytes for operand in below),
            sum(operand.steps for operand in below) + (not isinstance(node.op, Transpose)),
            is_product or any(operand.is_dear for operand in below),
        )
        least_bytes = OVERSIZED_DEAR_BYTES if making.is_dear else OVERSIZED_BYTES
        large = node.nbytes > max(least_bytes, OVERSIZED_RATIO * making.nbytes)
        if large and making.steps <= MAX_OVERSIZED_STEPS:
            made[node] = making
    return set(made)
