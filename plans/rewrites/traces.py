"""The rewrite that chooses where to cut a chain of which only the diagonal is used."""

from collections.abc import Sequence

from cumulon.plans.ir.expression import Expression, count_uses, fill, transform
from cumulon.plans.operators.products import is_free_product, matmul
from cumulon.plans.operators.reductions import is_sum, reduce
from cumulon.plans.operators.selections import Diagonal, diagonal
from cumulon.plans.operators.tilewise import Transpose, transpose, untransposed
from cumulon.plans.rewrites.chains import bracket, is_cheaper
from cumulon.plans.rewrites.common import (
    Rewritten,
    as_regrouped,
    can_regroup,
    describe_factors,
    multiply_out,
)

MAX_FACTORS = 8


def cut_diagonal_chains(roots: Sequence[Expression]) -> Rewritten:
    """diag(L @ R) needs the halves L and R but not their product, and trace(L @ R) is
    trace(R @ L), so the chain may also be rotated."""
    uses = count_uses(roots)
    new: dict[Expression, Expression] = {}
    notes = []

    def factors_of(product: Expression) -> list[Expression]:
        factors: list[Expression] = []
        stack = [(product, False)]
        while stack and len(factors) + len(stack) <= MAX_FACTORS:
            expr, flipped = stack.pop()
            inside = uses[expr] == 1 and expr.dtype == product.dtype and can_regroup(expr, product)
            if inside and isinstance(expr.op, Transpose):
                stack.append((expr.inputs[0], not flipped))
            elif inside and is_free_product(expr):
                stack += [(operand, flipped) for operand in expr.inputs[:: 1 if flipped else -1]]
            else:
                factors.append(transpose(new[expr]) if flipped else new[expr])
        return [] if stack else factors

    def cut(old: Expression, expr: Expression) -> Expression:
        row = untransposed(old.inputs[0]) if is_sum(old) else old
        # Another diagonal might overflow a dtype that is narrower than the sum's.
        is_trace = row is not old and (old.shape, old.dtype) == ((1, 1), row.dtype)
        is_trace = is_trace and uses[row] == uses[old.inputs[0]] == 1
        if isinstance(row.op, Diagonal) and (is_trace or row is old):
            factors = factors_of(row.inputs[0])
            if len(factors) > 2:
                product = _best_cut(factors, is_trace, row.inputs[0])
                is_as_written = product == new[row.inputs[0]]
                product = new[row.inputs[0]] if is_as_written else as_regrouped(product)
                expr = diagonal(product, row.origin)
                if is_trace:
                    if not is_as_written:
                        notes.append(f"{row.origin}: rotated a product under its trace")
                    expr = reduce("sum", transpose(expr), old.dtype, old.origin)
        new[old] = expr
        return expr

    return Rewritten(transform(roots, cut), notes)


def _best_cut(factors: list[Expression], rotate: bool, like: Expression) -> Expression:
    best: tuple[float, list[Expression]] | None = None
    for turn in range(len(factors) if rotate else 1):
        turned = factors[turn:] + factors[:turn]
        for middle in range(len(factors) - 1, 0, -1):
            flops, halves = 0.0, []
            for half in (turned[:middle], turned[middle:]):
                order = bracket(describe_factors(half))
                flops += order.flops
                halves.append(multiply_out(half, order, like))
            flops += (
                2 * halves[0].shape[0] * halves[0].shape[1] * min(map(fill, halves)) * like.runs
            )
            if best is None or is_cheaper(flops, best[0]):
                best = flops, halves
    assert best is not None
    left, right = best[1]
    return matmul(left, right, like.origin, like.dtype)
