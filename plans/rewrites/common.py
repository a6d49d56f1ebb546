"""What the rewrites share: the cost of a graph, and the form of their result."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cumulon.plans.ir.expression import Expression, all_expressions, fill
from cumulon.plans.operators.products import (
    Gram,
    MatMul,
    is_symmetric_product,
    matmul,
    matmul_with_flags,
)
from cumulon.plans.operators.tilewise import Transpose, transpose, untransposed
from cumulon.plans.rewrites.chains import Bracketing, Factor

MAX_USEFUL_DENSITY = 0.5
"""Above this, a matrix gains nothing from being kept sparse."""


class Rewritten(NamedTuple):
    roots: list[Expression]
    notes: Iterable[str] = ()
    """A sentence on each change, starting with the user's line."""


class RegroupedOrigin(str):
    """The origin of a product that multiplies by a sum where the program multiplied by its terms.
    Rewrites hand an origin on to whatever takes an expression's place, and so this mark too."""


def as_regrouped(product: Expression) -> Expression:
    if isinstance(product.op, Transpose):
        return transpose(as_regrouped(product.inputs[0]))
    return dataclasses.replace(product, origin=RegroupedOrigin(product.origin))


def is_mostly_zeros(expr: Expression) -> bool:
    return fill(expr) <= MAX_USEFUL_DENSITY


def expression_flops(expr: Expression) -> float:
    """The flops of all its expected runs."""
    if is_symmetric_product(expr):
        return Gram().flops(expr.inputs[1:], expr) * expr.runs
    return expr.op.flops(expr.inputs, expr) * expr.runs


def graph_flops(roots: Sequence[Expression]) -> float:
    return sum(map(expression_flops, all_expressions(roots)))


def can_regroup(part: Expression, whole: Expression) -> bool:
    """Integers overflow and booleans saturate, so their products cannot move to another dtype. A
    product over an empty axis is zeros, which make NaN of a later factor's infinity."""
    base = untransposed(part)
    has_other_flags = matmul_with_flags(base.op) not in (MatMul(), matmul_with_flags(whole.op))
    if has_other_flags or (isinstance(base.op, MatMul) and not base.inputs[0].shape[1]):
        return False
    return part.dtype == whole.dtype or part.dtype.kind == whole.dtype.kind == "f"


def signed_ids(factors: Iterable[Expression], numbers: dict[Expression, int]) -> tuple[int, ...]:
    """Number matrices from 1, as they are first seen. A transpose gets the negative."""
    found = []
    for factor in factors:
        flipped = isinstance(factor.op, Transpose)
        number = numbers.setdefault(factor.inputs[0] if flipped else factor, len(numbers) + 1)
        found.append(-number if flipped else number)
    return tuple(found)


def transpose_invariant_key(numbers: tuple[int, ...]) -> tuple[int, ...]:
    """The same for a product and its transpose."""
    return max(numbers, tuple(-number for number in reversed(numbers)))


def describe_factors(factors: Sequence[Expression]) -> tuple[Factor, ...]:
    return tuple(
        Factor(*expr.shape, expr.density, expr.runs, number)
        for expr, number in zip(factors, signed_ids(factors, {}), strict=True)
    )


def multiply_out(factors: Sequence[Expression], order: Bracketing, like: Expression) -> Expression:
    from_start = list(factors)
    for start, middle, _, mirrored in order.merges:
        left = from_start[start]
        right = transpose(left) if mirrored else from_start[middle]
        from_start[start] = matmul(left, right, like.origin, like.dtype, matmul_with_flags(like.op))
    return from_start[0]
