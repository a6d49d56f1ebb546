"""What the rewrites share: the cost of a graph, and the form of their result."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cumulon.plans.ir.expression import Expression, all_expressions, fill
from cumulon.plans.operators.products import Gram, MatMul, is_symmetric_product, matmul, moved
from cumulon.plans.operators.tilewise import Transpose, transpose, untransposed
from cumulon.plans.rewrites.chains import Bracketing, Factor

MAX_USEFUL_DENSITY = 0.5
"""Above this, a matrix gains nothing from being kept sparse."""


class Rewritten(NamedTuple):
    roots: list[Expression]
    notes: Iterable[str] = ()
    """A sentence on each change, starting with the user's line."""


def is_mostly_zeros(node: Expression) -> bool:
    return fill(node) <= MAX_USEFUL_DENSITY


def node_flops(node: Expression) -> float:
    """Over all its expected runs."""
    if is_symmetric_product(node):
        return Gram().flops(node.inputs[1:], node) * node.runs
    return node.op.flops(node.inputs, node) * node.runs


def graph_flops(roots: Sequence[Expression]) -> float:
    return sum(map(node_flops, all_expressions(roots)))


def can_regroup(part: Expression, whole: Expression) -> bool:
    """Integers overflow and booleans saturate, so their products cannot move to another dtype. A
    product over an empty axis is zeros, which make NaN of a later factor's infinity."""
    base = untransposed(part)
    has_duties = moved(base.op) not in (MatMul(), moved(whole.op))
    if has_duties or (isinstance(base.op, MatMul) and not base.inputs[0].shape[1]):
        return False
    return part.dtype == whole.dtype or part.dtype.kind == whole.dtype.kind == "f"


def signed_numbers(
    factors: Iterable[Expression], numbers: dict[Expression, int]
) -> tuple[int, ...]:
    """Number matrices from 1, as they are first seen. A transpose gets the negative."""
    found = []
    for factor in factors:
        flipped = isinstance(factor.op, Transpose)
        number = numbers.setdefault(factor.inputs[0] if flipped else factor, len(numbers) + 1)
        found.append(-number if flipped else number)
    return tuple(found)


def either_way(numbers: tuple[int, ...]) -> tuple[int, ...]:
    """The same for a product and its transpose."""
    return max(numbers, tuple(-number for number in reversed(numbers)))


def describe_factors(factors: Sequence[Expression]) -> tuple[Factor, ...]:
    return tuple(
        Factor(*node.shape, node.density, node.runs, number)
        for node, number in zip(factors, signed_numbers(factors, {}), strict=True)
    )


def multiply_out(factors: Sequence[Expression], order: Bracketing, like: Expression) -> Expression:
    from_start = list(factors)
    for start, middle, _, mirrored in order.merges:
        left = from_start[start]
        right = transpose(left) if mirrored else from_start[middle]
        from_start[start] = matmul(left, right, like.origin, like.dtype, moved(like.op))
    return from_start[0]
