"""The rewrite that moves a product, or a sum, inside the sums and scalings of its operand.

(X - mean) @ V becomes X @ V - mean @ V, which keeps a sparse X sparse, and (A @ B).sum(axis=1)
becomes A @ B.sum(axis=1): a sum is a product with ones. A difference is opened only if it has no
plain dense term, since the two products could then cancel to rounding error.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cumulon.plans.ir.expression import Expression, all_expressions, transform
from cumulon.plans.ir.leaves import Eye, Full
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.plans.operators.products import MatMul, is_free_product, matmul, matmul_with_flags
from cumulon.plans.operators.reductions import is_sum, reduce
from cumulon.plans.operators.tilewise import (
    Constant,
    DiagonalProduct,
    Transpose,
    Ufunc,
    as_diagonal_product,
    cast,
    transpose,
    ufunc,
    untransposed,
)
from cumulon.plans.rewrites.centring import with_full_lines_centred
from cumulon.plans.rewrites.common import Rewritten, as_regrouped, expression_flops, is_mostly_zeros
from cumulon.plans.rewrites.sharing import second_triangle_flops, streamed_expressions
from cumulon.tiles.units import format_flops, format_shape

MIN_SAVED_SHARE = 0.03
"""Smaller savings are not worth a job, nor a change in rounding."""
MAX_DEPTH = 5


class _Candidate(NamedTuple):
    expr: Expression
    flops: float
    """The flops that it adds, minus its share of those that it saves."""
    has_dense_term: bool = False
    has_sparse_term: bool = False


def distribute_products(roots: Sequence[Expression], thresholds: Thresholds) -> Rewritten:
    shares, streamed = _shares(roots), streamed_expressions(roots)
    notes = []

    def distribute(old: Expression, expr: Expression) -> Expression:
        # Booleans saturate, and half precision overflows too soon.
        if expr.dtype.name not in ("bool", "float16") and (is_free_product(expr) or is_sum(expr)):
            written, best = expression_flops(expr), _Distributor(expr, shares).best()
            if best is not None and old in streamed:
                written += second_triangle_flops(expr, thresholds)
                best = best._replace(
                    flops=best.flops + second_triangle_flops(best.expr, thresholds)
                )
            if (
                best is not None
                and written - best.flops
                > max(thresholds.min_saved_flops, MIN_SAVED_SHARE * written)
                and best.expr.shape == expr.shape
                and best.expr.is_sparse >= expr.is_sparse
            ):
                notes.append(
                    f"{expr.origin}: moved a {format_shape(expr.shape)} "
                    f"{'sum' if is_sum(expr) else 'product'} inside its operand, saving "
                    f"{format_flops(written - best.flops)}"
                )
                expr = best.expr
        if not isinstance(old.op, Transpose):
            shares[untransposed(expr)] = shares[old]
        return expr

    return Rewritten(transform(roots, distribute), notes)


def _shares(roots: Sequence[Expression]) -> dict[Expression, float]:
    """The share of each expression's cost that one use can save: 0 if another use needs it."""
    exprs = all_expressions(roots)
    uses: Counter[Expression] = Counter()
    needed = set(roots)
    for expr in reversed(exprs):
        passes_on = isinstance(expr.op, Transpose) or _linear_name(expr)
        opens = is_free_product(expr) or is_sum(expr) or (passes_on and expr not in needed)
        for operand in expr.inputs:
            uses[operand] += uses[expr] if isinstance(expr.op, Transpose) else 1
            if not opens:
                needed.add(operand)
    return {expr: 0 if expr in needed else 1 / uses[expr] for expr in exprs}


def _linear_name(expr: Expression) -> str | None:
    """The linear operation that this is, if any. diag(v) is a multiple of the identity."""
    if not isinstance(expr.op, Ufunc):
        return None
    if expr.op.name == "where":
        is_diag = expr.op.constants == (None, None, 0) and _is_identity(expr.inputs[0])
        return "multiply" if is_diag else None
    return expr.op.name if expr.op.name in _LINEAR else None


_LINEAR = ("add", "subtract", "negative", "multiply", "divide")


def _is_identity(expr: Expression) -> bool:
    return expr.op == Eye(0) and expr.shape[0] == expr.shape[1]


def _has_zeros(term: Expression | Constant) -> bool:
    """Whether opening it may reach a sparse matrix or an identity, whose zeros do no work."""
    level = {term} if isinstance(term, Expression) else set()
    for _ in range(2 * MAX_DEPTH):
        bases = set(map(untransposed, level))
        if any(expr.is_sparse or isinstance(expr.op, Eye) for expr in bases):
            return True
        opened = (expr for expr in bases if is_free_product(expr) or _linear_name(expr))
        level = {operand for expr in opened for operand in expr.inputs}
    return False


class _SearchState(NamedTuple):
    """How far into an operand the search has gone."""

    opens_other_side: bool = False
    share: float = 1
    """The share of the current operand's cost that this product would save."""
    depth: int = 0
    product: MatMul = MatMul()
    """The kind of product to make."""
    spreads_nan: bool = False
    """Whether another term already takes a NaN of the other operand to all of its column."""


class _Distributor:
    """Finds the cheapest form of one product or sum."""

    def __init__(self, root: Expression, shares: dict[Expression, float]) -> None:
        self._root, self._shares = root, shares
        self._dtype, self._origin = root.dtype, root.origin
        self._start = _SearchState(
            product=matmul_with_flags(root.op, is_sum=is_sum(root) and root.dtype == np.float32)
        )

    def best(self) -> _Candidate | None:
        if is_sum(self._root):
            (operand,) = self._root.inputs
            opened = self._opened(transpose(operand), self._ones(operand.shape[0]), self._start)
            return opened and _flipped(opened)
        left, right = self._root.inputs
        both_sides = True
        if self._dtype.kind == "f":
            safe_left, safe_right = with_full_lines_centred(left), with_full_lines_centred(right)
            if safe_left != left and safe_right != right:
                both_sides = bool(safe_left and safe_right)
                if safe_left and safe_right:
                    for old, new in ((left, safe_left), (right, safe_right)):
                        self._shares[untransposed(new)] = self._shares.get(untransposed(old), 1)
                    left, right = safe_left, safe_right
        from_right = self._opened(transpose(right), transpose(left), self._start)
        options = (
            self._opened(left, right, self._start._replace(opens_other_side=both_sides)),
            from_right and _flipped(from_right),
        )
        return min(filter(None, options), key=_flops, default=None)

    def _times(self, a: Expression | Constant, v: Expression, search: _SearchState) -> _Candidate:
        """a @ v, where `a` may be broadcast."""
        if isinstance(a, Expression) and isinstance(filled := untransposed(a).op, Full):
            a = filled.value
        if not isinstance(a, Expression) or a.shape[1] != v.shape[0]:
            sums = self._column_sums(v, search)
            product = self._apply("multiply", a, sums)
            return (
                product
                if _is_plain_number(a) or isinstance(sums.expr.op, Full)
                else _regrouped(product)
            )
        if _is_identity(untransposed(a)):
            return self._through_identity(v, search)
        plain = self._plain(a, v, search)
        if (opened := self._opened(a, v, search)) is None:
            is_cheap = is_mostly_zeros(a) or a.shape[0] == 1 or is_free_product(untransposed(a))
            return plain._replace(has_dense_term=not is_cheap, has_sparse_term=is_mostly_zeros(a))
        # Either way the terms are those that opening has found.
        cheaper = min(plain, opened, key=_flops)
        return opened._replace(expr=cheaper.expr, flops=cheaper.flops)

    def _through_identity(self, v: Expression, search: _SearchState) -> _Candidate:
        """eye @ v. The zeros of a dense identity turn a column with NaN or infinity into NaN."""
        filled, origin = untransposed(v).op, self._origin
        is_finite = v.dtype.kind != "f" or (isinstance(filled, Full) and np.isfinite(filled.value))
        if is_finite or search.spreads_nan:
            return _Candidate(cast(v, self._dtype, origin), 0, has_sparse_term=True)
        sums = reduce("sum", v, np.dtype(float), origin)
        one_or_nan = ufunc("add", [ufunc("multiply", [sums, 0], origin), 1], origin)
        # Unlike a product, a quotient stays sparse and still fills absent entries with NaN.
        option = self._apply("divide", v, one_or_nan)
        return option._replace(flops=option.flops + expression_flops(sums), has_sparse_term=True)

    def _through_diagonal(
        self, entries: Expression, v: Expression, search: _SearchState
    ) -> _Candidate | None:
        """diag(entries) @ v"""
        if 1 not in entries.shape:
            return None
        column = transpose(entries) if entries.shape[1] > 1 else entries
        if v.op == Full(1) and column.shape == v.shape:
            return _Candidate(cast(column, self._dtype, self._origin), 0, has_sparse_term=True)
        return self._apply("multiply", self._through_identity(v, search), column)

    def _column_sums(self, v: Expression, search: _SearchState) -> _Candidate:
        if isinstance(filled := untransposed(v).op, Full) and self._fits(filled.value * v.shape[0]):
            value, count = (np.array(x).astype(self._dtype) for x in (filled.value, v.shape[0]))
            total = Full(np.multiply(value, count).item())
            return _Candidate(Expression(total, (), (1, v.shape[1]), self._dtype, self._origin), 0)
        depth = search.depth if search.opens_other_side else MAX_DEPTH
        below = _SearchState(share=0, depth=depth, product=search.product)
        sums = self._times(transpose(v), self._ones(v.shape[0]), below)
        return _Candidate(transpose(sums.expr), sums.flops)

    def _plain(self, a: Expression, v: Expression, search: _SearchState) -> _Candidate:
        """With `a` left as it is."""
        if v.op == Full(1) and v.shape[1] == 1:
            expr = reduce("sum", transpose(a), self._dtype, self._origin)
            return _Candidate(transpose(expr), expression_flops(expr))
        expr = matmul(a, v, self._origin, self._dtype, search.product)
        plain = _Candidate(expr, expression_flops(expr))
        if search.opens_other_side and (
            other := self._opened(transpose(v), transpose(a), _SearchState(product=search.product))
        ):
            return min(plain, _flipped(other), key=_flops)
        return plain

    def _opened(self, a: Expression, v: Expression, search: _SearchState) -> _Candidate | None:
        base = untransposed(a)
        if search.depth >= MAX_DEPTH or base.dtype != self._dtype:
            return None
        share = search.share * self._shares.get(base, 1)
        option: _Candidate | None = None
        if is_free_product(base) and (search.depth or v.op == Full(1)):
            if not base.inputs[0].shape[1]:
                return None
            search = search._replace(product=matmul_with_flags(search.product, base.op))
            left, right = base.inputs if base is a else map(transpose, base.inputs[::-1])
            inner = self._plain(right, v, search)
            outer = self._plain(left, inner.expr, _SearchState(product=search.product))
            flops = inner.flops + outer.flops
            option = _Candidate(
                as_regrouped(outer.expr), flops, has_sparse_term=is_mostly_zeros(base)
            )
        elif name := _linear_name(base):
            assert isinstance(base.op, Ufunc)
            operands = base.inputs if base is a else tuple(map(transpose, base.inputs))
            deeper = search._replace(share=share, depth=search.depth + 1)
            if base.op.name == "where":
                option = self._through_diagonal(operands[1], v, deeper)
            else:
                if isinstance(base.op, DiagonalProduct):
                    deeper = deeper._replace(
                        product=matmul_with_flags(deeper.product, keeps_nan=True)
                    )
                option = self._linear(name, base.op.arguments(operands), a, v, deeper)
        return option and option._replace(flops=option.flops - share * expression_flops(base))

    def _linear(
        self,
        name: str,
        arguments: list[Expression | Constant],
        a: Expression,
        v: Expression,
        search: _SearchState,
    ) -> _Candidate | None:
        if name in ("add", "subtract", "negative"):
            if not all(map(_has_zeros, arguments)):
                search = search._replace(spreads_nan=True)
            option = self._apply(name, *(self._times(term, v, search) for term in arguments))
            allowed = name == "negative" or (option.has_sparse_term and not option.has_dense_term)
            return option if allowed else None
        for order in (1, -1) if name == "multiply" else (1,):
            matrix, scale = arguments[::order]
            if not isinstance(matrix, Expression) or matrix.shape[1] != v.shape[0]:
                continue
            if not isinstance(scale, Expression) or scale.shape[1] != v.shape[0]:
                return self._scaled(name, matrix, scale, v, search)
            if scale.shape[0] != a.shape[0]:
                return self._with_scaled(name, matrix, transpose(scale), v, search)
        return None

    def _scaled(
        self,
        name: str,
        matrix: Expression,
        scale: Expression | Constant,
        v: Expression,
        search: _SearchState,
    ) -> _Candidate:
        """Scales by a number or a column, applied to the result or, if cheaper, to a thinner v."""
        after = self._apply(name, self._times(matrix, v, search), scale)
        if not _is_plain_number(scale):
            if name == "multiply" and after.expr.is_sparse and not matrix.is_sparse:
                # As in (c * eye) @ S, where the zeros that met the scale were dense ones.
                after = after._replace(expr=as_diagonal_product(after.expr))
            after = _regrouped(after)
        is_number = not isinstance(scale, Expression) or scale.shape == (1, 1)
        if is_number and 2 * v.shape[0] < matrix.shape[0] and v.op != Full(1):
            return min(after, self._with_scaled(name, matrix, scale, v, search), key=_flops)
        return after

    def _with_scaled(
        self,
        name: str,
        matrix: Expression,
        scale: Expression | Constant,
        v: Expression,
        search: _SearchState,
    ) -> _Candidate:
        if not _is_plain_number(scale):
            # The scale may put NaN where the matrix has zeros.
            product = matmul_with_flags(
                search.product, keeps_nan=name == "divide" and _has_zeros(matrix)
            )
            search = search._replace(product=product, spreads_nan=False)
        is_ones = name == "multiply" and v.op == Full(1)
        if is_ones and isinstance(scale, Expression) and scale.shape == v.shape:
            return self._times(matrix, cast(scale, self._dtype, self._origin), search)
        scaled = self._apply(name, v, scale)
        option = self._times(matrix, scaled.expr, search)
        return option._replace(flops=option.flops + scaled.flops)

    def _apply(self, name: str, *arguments: _Candidate | Expression | Constant) -> _Candidate:
        options = [argument for argument in arguments if isinstance(argument, _Candidate)]
        values = [a.expr if isinstance(a, _Candidate) else a for a in arguments]
        expr = ufunc(
            name,
            [
                cast(x, self._dtype, self._origin)
                if isinstance(x, Expression)
                else self._dtype.type(x)
                for x in values
            ],
            self._origin,
        )
        return _Candidate(
            expr,
            expression_flops(expr) + sum(map(_flops, options)),
            any(option.has_dense_term for option in options),
            any(option.has_sparse_term for option in options),
        )

    def _fits(self, value: float) -> bool:
        return self._dtype.kind == "f" or abs(value) <= np.iinfo(self._dtype).max

    def _ones(self, length: int) -> Expression:
        return Expression(Full(1), (), (length, 1), self._dtype, self._origin)


def _is_plain_number(value: Expression | Constant) -> bool:
    """Whether it is a constant that neither makes nor hides NaN and infinity."""
    return not isinstance(value, Expression) and bool(np.isfinite(float(value)) and value)


def _regrouped(option: _Candidate) -> _Candidate:
    return option._replace(expr=as_regrouped(option.expr))


def _flops(option: _Candidate) -> float:
    return option.flops


def _flipped(option: _Candidate) -> _Candidate:
    return option._replace(expr=transpose(option.expr))
