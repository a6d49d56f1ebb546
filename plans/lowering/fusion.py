"""Decides which expressions are stored, each by its own job. The others are fused into a job.

Only shapes and densities enter the decision, never the tiling or the cluster, so a job keeps its
number in every plan.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cumulon.plans.ir.expression import Expression, all_expressions, count_uses, fill
from cumulon.plans.ir.leaves import Generated, Input, Leaf, Random
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.plans.operators.factorizations import Banded
from cumulon.plans.operators.gather import Gather
from cumulon.plans.operators.graphs.frontiers import Bookkeeping, NextFrontier
from cumulon.plans.operators.indexed.picks import PickAlong
from cumulon.plans.operators.iterations import Window
from cumulon.plans.operators.loops import Loop, LoopResult
from cumulon.plans.operators.ordering.sorts import SortBands
from cumulon.plans.operators.ordering.summaries import Summary
from cumulon.plans.operators.panels.elimination import Residual, Substitute
from cumulon.plans.operators.panels.mosaics import Mosaic, Submatrix
from cumulon.plans.operators.products import Gram, Product, TwoSided, is_free_product
from cumulon.plans.operators.reductions import Reduction
from cumulon.plans.operators.row_passes import RowPass
from cumulon.plans.operators.selections import Diagonal, Take
from cumulon.plans.operators.sparsify import Sparsify
from cumulon.plans.operators.tilewise import AtEntries, TileWise, Transpose, transpose, untransposed
from cumulon.tiles.kernels.integers import DIVISIONS

MAX_REPEATED_STEPS = 4
"""Every task that reads an operand repeats the steps fused into that read."""
CHEAP_STEPS = ("add", "subtract", "multiply")
MAX_REPEATED_USES = 3
MAX_NESTING = 3
MAX_NESTED_INNER = 8192
"""A gather inside another holds its whole inner axis at once: at most this many entries a row."""
MAX_STREAMED_PICKS = 256
MAX_GENERATED_USES = 16
MAX_SUBMATRICES = 64
MAX_OVERSIZED_STEPS = 16
MAX_GUARDED_STEPS = 16
"""Bounds the work that is repeated, so that an unrolled loop does not grow quadratically."""
_OWN_JOB = (
    Banded,
    RowPass,
    Summary,
    SortBands,
    Sparsify,
    Residual,
    Substitute,
    Bookkeeping,
    NextFrontier,
)


class _Use(NamedTuple):
    pipeline: tuple[Expression, ...]
    """The stored expression, then the gathers that this use lies inside."""
    sides: tuple[int, ...] = ()
    transposed: bool = False
    followed: bool = False
    """By element-wise steps."""
    broadcast: bool = False
    streams: bool = False
    """The innermost gather reads each tile once, so work fused here is not repeated."""


def stored_expressions(outputs: Sequence[Expression], thresholds: Thresholds) -> set[Expression]:
    """The expressions that get a job, and the inputs and loop states that others need whole."""
    exprs = all_expressions(outputs)
    step_counts = _fused_step_counts(exprs, count_uses(outputs), thresholds)
    oversized = _oversized(exprs, thresholds)
    stored, guarded = set(outputs), _guarded_steps(exprs, outputs)
    uses: dict[Expression, set[_Use]] = {expr: set() for expr in exprs}
    for expr in reversed(exprs):
        own_uses = uses.pop(expr)
        if isinstance(expr.op, Window):
            # A fused operand would be computed for whole tiles, of which few rows are used.
            stored.update((expr, untransposed(expr.inputs[0])))
        if isinstance(expr.op, Loop):
            stored.update(expr.inputs)
        elif isinstance(expr.op, Leaf | LoopResult):
            if _is_worth_storing(expr, own_uses, thresholds):
                stored.add(expr)
        else:
            if expr in stored or (
                expr not in guarded
                and _must_store(expr, own_uses, step_counts[expr], expr in oversized, thresholds)
            ):
                stored.add(expr)
                own_uses = {_Use((expr,))}
            for side, operand in enumerate(expr.inputs):
                uses[operand].update(_use_of_operand(expr, side, use) for use in own_uses)
    return stored


def _guarded_steps(exprs: list[Expression], outputs: Sequence[Expression]) -> set[Expression]:
    """The steps from a partial integer function, such as a // b, to the branches of `where` that
    are its only uses. They must run in the job of each `where`, which discards their faults."""
    needed = set(outputs)
    for expr in reversed(exprs):
        if expr in needed or not isinstance(expr.op, TileWise | Transpose):
            needed.add(expr)
            branches = expr.op.branches if isinstance(expr.op, TileWise) else ()
            needed.update(o for side, o in enumerate(expr.inputs) if side not in branches)
    lengths: dict[Expression, int] = {}
    for expr in exprs:
        before = [lengths[operand] for operand in expr.inputs if operand in lengths]
        if expr not in needed and (before or _is_partial(expr)):
            lengths[expr] = 1 + max(before, default=0)
    return {expr for expr, length in lengths.items() if length <= MAX_GUARDED_STEPS}


def _is_partial(step: Expression) -> bool:
    """Whether ordinary small operands can leave an integer step without a value."""
    op = step.op.inner if isinstance(step.op, AtEntries) else step.op
    name, kind = op.signature(), step.dtype.kind
    is_narrowing = name == "cast" and not np.can_cast(step.inputs[-1].dtype, step.dtype)
    return kind in "iu" and (name in DIVISIONS or is_narrowing or (name, kind) == ("subtract", "u"))


def _is_worth_storing(leaf: Expression, uses: set[_Use], thresholds: Thresholds) -> bool:
    often = len(uses) > MAX_GENERATED_USES or any(_is_in_deeper_loop(leaf, use) for use in uses)
    fits = leaf.nbytes < thresholds.oversized_expensive_bytes
    return isinstance(leaf.op, Random) and often and fits


def _must_store(
    expr: Expression, uses: set[_Use], step_count: int, is_oversized: bool, thresholds: Thresholds
) -> bool:
    if isinstance(expr.op, Transpose | Submatrix) or _is_read_in_parts(expr, uses, step_count):
        return False
    is_shared = len(uses) > 1 and not _is_cheap_to_repeat(expr, uses, thresholds)
    if not is_oversized and (is_shared or any(_is_in_deeper_loop(expr, use) for use in uses)):
        return True
    if isinstance(expr.op, Gather):
        return not all(_can_fuse(expr, use, is_oversized, thresholds) for use in uses)
    repeated = [use for use in uses if use.broadcast or (use.sides and not use.streams)]
    if not repeated or is_oversized:
        return False
    # Each task would otherwise fetch a share of every operand of the step.
    ends = (use.pipeline[-1] for use in repeated if use.sides and not use.followed)
    is_shared_out = not expr.is_sparse and any(_is_shared_out(end, thresholds) for end in ends)
    return step_count > MAX_REPEATED_STEPS or is_shared_out


def _is_read_in_parts(step: Expression, uses: set[_Use], step_count: int) -> bool:
    """Whether it is a few steps of which each use, as a panel of a factor, takes another part."""
    is_short = isinstance(step.op, TileWise) and step_count <= MAX_REPEATED_STEPS
    return (is_short and len(uses) <= MAX_SUBMATRICES) and all(
        isinstance(use.pipeline[-1].op, Submatrix)
        and not (use.broadcast or _is_in_deeper_loop(step, use))
        for use in uses
    )


def _is_cheap_to_repeat(step: Expression, uses: set[_Use], thresholds: Thresholds) -> bool:
    """Whether each use does as well to read the step's one large operand, and to make the step
    in the cache, as to read its result."""
    if step.nbytes < thresholds.min_repeated_step_bytes or len(uses) > MAX_REPEATED_USES:
        return False
    if step.op.signature() not in CHEAP_STEPS or step.dtype.kind != "f" or step.is_sparse:
        return False
    whole = [operand for operand in step.inputs if operand.shape == step.shape]
    is_of_input = len(whole) == 1 and isinstance(whole[0].op, Input) and not whole[0].is_sparse
    return is_of_input and all(
        not use.broadcast and (not use.sides or isinstance(use.pipeline[-1].op, Reduction))
        for use in uses
    )


def _is_shared_out(expr: Expression, thresholds: Thresholds) -> bool:
    """Whether it is a sparse product whose dense side is large, and about as large as the result.
    If each task read all of that side, more nodes would only add traffic."""
    dense = [operand for operand in expr.inputs if not operand.is_sparse]
    if not isinstance(expr.op, TwoSided) or len(dense) != 1:
        return False
    is_long = 2 * expr.op.inner(expr.inputs) >= max(expr.shape)
    return is_long and dense[0].nbytes >= thresholds.min_shared_out_bytes


def _is_in_deeper_loop(expr: Expression, use: _Use) -> bool:
    return len(use.pipeline[0].scope) > len(expr.scope)


def _can_fuse(gather: Expression, use: _Use, is_oversized: bool, thresholds: Thresholds) -> bool:
    op = gather.op
    if use.broadcast or isinstance(op, _OWN_JOB) or (isinstance(op, TwoSided) and op.split):
        return False
    if not use.sides:
        return not (use.followed and _has_long_inner_axis(gather, thresholds))
    if len(use.sides) >= MAX_NESTING:
        return False
    if isinstance(op, Mosaic):
        return isinstance(use.pipeline[-1].op, Diagonal)
    if isinstance(op, Take):
        # A small part of a large matrix is cut out once, so that tasks need not hold the rest.
        max_bytes = max(thresholds.oversized_bytes, 2 * gather.nbytes)
        return op.is_slice and gather.inputs[0].nbytes <= max_bytes
    if is_oversized:
        return True
    nests = isinstance(op, Product | Reduction) and not isinstance(op, Gram)
    return nests and use.streams and _can_nest(gather, thresholds)


def _use_of_operand(expr: Expression, side: int, use: _Use) -> _Use:
    if isinstance(expr.op, Gather):
        is_tall = isinstance(expr.op, RowPass) and side < expr.op.tall
        streams = is_tall or isinstance(expr.op, Reduction | Sparsify) or _is_one_pass(expr, side)
        # A few elements of each column take one pass, as a reduction does.
        streams |= isinstance(expr.op, PickAlong) and expr.shape[0] <= MAX_STREAMED_PICKS
        return _Use((*use.pipeline, expr), (*use.sides, side), streams=streams)
    if isinstance(expr.op, Transpose):
        return use._replace(transposed=not use.transposed)
    broadcast = use.broadcast or expr.inputs[side].shape != expr.shape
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
        expr, flipped, through_steps = stack.pop(0)
        if isinstance(expr.op, Transpose):
            stack.append((expr.inputs[0], not flipped, through_steps))
        elif isinstance(expr.op, TileWise):
            stack += [(below, flipped, True) for below in expr.inputs if below.shape == expr.shape]
        elif is_free_product(expr) and (through_steps or width == 1):
            factor = transpose(expr.inputs[side]) if flipped else expr.inputs[1 - side]
            if factor == matrix:
                return True
    return False


def _has_long_inner_axis(expr: Expression, thresholds: Thresholds) -> bool:
    """Such a gather has too few output tiles to run in parallel, so its job must be able to split
    the inner axis and leave partial results."""
    op = expr.op
    if not (isinstance(op, Gather) and op.merge):
        return False
    is_small = sum(operand.nbytes for operand in expr.inputs) < thresholds.min_parallel_bytes
    is_long = op.inner(expr.inputs) > max(expr.shape) and not is_small
    return is_long or _is_shared_out(expr, thresholds)


def _can_nest(gather: Expression, thresholds: Thresholds) -> bool:
    assert isinstance(gather.op, Gather)
    densest = fill(max(gather.inputs[-2:], key=lambda operand: operand.shape[0] * operand.shape[1]))
    inner = gather.op.inner(gather.inputs)
    return inner * densest <= MAX_NESTED_INNER and not _has_long_inner_axis(gather, thresholds)


def _fused_step_counts(
    exprs: list[Expression], uses: Counter[Expression], thresholds: Thresholds
) -> dict[Expression, int]:
    """How many steps fusing an expression would bring along, counted up to one past the limit.

    A gather that steps can follow counts as too many, so that they join its job and run once.
    """
    too_many = MAX_REPEATED_STEPS + 1
    step_counts: dict[Expression, int] = {}

    def is_stored_anyway(operand: Expression, expr: Expression) -> bool:
        is_broadcast = isinstance(expr.op, TileWise) and operand.shape != expr.shape
        is_shared = uses[operand] > expr.inputs.count(operand) or operand.scope != expr.scope
        return is_shared or (is_broadcast and step_counts[operand] == too_many)

    for expr in exprs:
        if isinstance(expr.op, TileWise | Transpose):
            below = sum(step_counts[o] for o in expr.inputs if not is_stored_anyway(o, expr))
            step_counts[expr] = min(too_many, below + isinstance(expr.op, TileWise))
        elif isinstance(expr.op, Gather) and not isinstance(expr.op, _OWN_JOB):
            step_counts[expr] = 0 if _has_long_inner_axis(expr, thresholds) else too_many
        else:
            step_counts[expr] = 0
    return step_counts


class _Recomputation(NamedTuple):
    """What it takes to compute a matrix that is not stored: its operands' bytes, and the steps."""

    nbytes: int
    steps: int
    is_expensive: bool


def _oversized(exprs: list[Expression], thresholds: Thresholds) -> set[Expression]:
    made: dict[Expression, _Recomputation] = {}
    for expr in exprs:
        if isinstance(expr.op, Generated):
            made[expr] = _Recomputation(0, 0, isinstance(expr.op, Random))
            continue
        is_product = isinstance(expr.op, Product)
        if not (
            isinstance(expr.op, TileWise | Transpose)
            or (is_product and _can_nest(expr, thresholds))
        ):
            continue
        below = [
            made.get(operand, _Recomputation(operand.nbytes, 0, False)) for operand in expr.inputs
        ]
        cost = _Recomputation(
            sum(operand.nbytes for operand in below),
            sum(operand.steps for operand in below) + (not isinstance(expr.op, Transpose)),
            is_product or any(operand.is_expensive for operand in below),
        )
        min_bytes = (
            thresholds.oversized_expensive_bytes
            if cost.is_expensive
            else thresholds.oversized_bytes
        )
        large = expr.nbytes > max(min_bytes, thresholds.oversized_ratio * cost.nbytes)
        if large and cost.steps <= MAX_OVERSIZED_STEPS:
            made[expr] = cost
    return set(made)
