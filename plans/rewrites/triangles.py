"""Spares a general factorisation where the program shows that a matrix is triangular, or has its
Cholesky factor anyway."""

from collections.abc import Sequence

import numpy as np

from cumulon.plans.ir.expression import Expression, all_expressions, transform
from cumulon.plans.ir.leaves import Arange, Eye
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.plans.operators.factorizations import Cholesky, Inverse, LogDet, LogProduct, Solve
from cumulon.plans.operators.fitting import Guard
from cumulon.plans.operators.panels.elimination import Substitute
from cumulon.plans.operators.reductions import reduce
from cumulon.plans.operators.selections import diagonal
from cumulon.plans.operators.tilewise import Transpose, Ufunc, cast, transpose, ufunc, untransposed
from cumulon.plans.rewrites.common import Rewritten

_DOUBLE = np.dtype(float)
_KEEPS_LOWER = {"less_equal": True, "greater_equal": False}


def use_triangles(roots: Sequence[Expression], thresholds: Thresholds) -> Rewritten:
    factors = {
        untransposed(expr.inputs[0]): expr
        for expr in all_expressions(roots)
        if isinstance(expr.op, Cholesky) and expr.shape[0] > thresholds.max_unpanelled_side
    }
    notes = []

    def simplify(old: Expression, expr: Expression) -> Expression:
        if not isinstance(expr.op, Solve | Inverse | LogDet):
            return expr
        matrix, origin = expr.inputs[0], expr.origin
        if not matrix.shape[0] == matrix.shape[1] >= thresholds.min_triangle_side:
            return expr
        if found := _as_triangle(matrix):
            notes.append(f"{origin}: {expr.op.name} uses that the matrix is triangular")
            return _with_triangle(expr, *found)
        if isinstance(expr.op, LogDet) and (factor := factors.get(untransposed(old.inputs[0]))):
            notes.append(f"{origin}: took the determinant from the Cholesky factor")
            source = untransposed(matrix)
            is_flipped = isinstance(factor.inputs[0].op, Transpose)
            return _from_factor(
                expr, factor.with_inputs([transpose(source) if is_flipped else source])
            )
        return expr

    return Rewritten(transform(roots, simplify), notes)


def takes_panels(expr: Expression, thresholds: Thresholds) -> bool:
    """Whether this one operation will become many jobs."""
    is_direct = isinstance(expr.op, Cholesky | Substitute)
    if not is_direct and not (
        isinstance(expr.op, Solve | Inverse) and _as_triangle(expr.inputs[0])
    ):
        return False
    return expr.inputs[0].shape[0] > thresholds.max_unpanelled_side


def _as_triangle(expr: Expression) -> tuple[Expression, bool] | None:
    """A matrix with the same triangle, and whether that is the lower."""
    if isinstance(expr.op, Transpose):
        found = _as_triangle(expr.inputs[0])
        return found and (transpose(found[0]), not found[1])
    if isinstance(expr.op, Cholesky):
        return expr, True
    if expr.op != Ufunc("where", (None, None, 0)) or expr.inputs[1].form != expr.form:
        return None
    # As `tril` and `triu` write it: the column's number against the row's.
    test, values = expr.inputs
    places = test.inputs[0] if test.inputs else test
    is_counting = places.op == Arange(0, 1) and places.form == (
        (1, expr.shape[1]),
        np.dtype(np.int64),
    )
    if not is_counting or test.inputs != (places, transpose(places)):
        return None
    lower = _KEEPS_LOWER.get(test.op.signature())
    return None if lower is None else (values, lower)


def _with_triangle(expr: Expression, triangle: Expression, lower: bool) -> Expression:
    if isinstance(expr.op, LogDet):
        return _log_product(diagonal(triangle, expr.origin), expr)
    if isinstance(expr.op, Solve):
        rows = transpose(expr.inputs[1])
    else:
        rows = Expression(Eye(), (), triangle.shape, _DOUBLE, expr.origin)
    op, form = Substitute(lower), (expr.shape[::-1], expr.dtype)
    if not op.admits((triangle, rows), form):
        return expr
    return transpose(Expression(op, (triangle, rows), *form, expr.origin))


def _from_factor(log_det: Expression, factor: Expression) -> Expression:
    """The factor is of one triangle, so the other must be its mirror image."""
    origin, matrix = log_det.origin, factor.inputs[0]
    squares = ufunc("square", [cast(diagonal(factor, origin), _DOUBLE, origin)], origin)
    matrix = cast(matrix, factor.dtype, origin)
    gaps = ufunc("absolute", [ufunc("subtract", [matrix, transpose(matrix)], origin)], origin)
    tolerance = float(np.finfo(factor.dtype).eps) ** 0.5
    limit = ufunc("multiply", [_largest(diagonal(matrix, origin)), tolerance], origin)
    is_symmetric = ufunc("logical_not", [ufunc("greater", [_largest(gaps), limit], origin)], origin)
    guard = Guard(
        "so large a determinant is taken from the program's Cholesky factor, but the matrix is not "
        "symmetric. For that of one triangle mirrored, write 2 * np.log(np.diag(L)).sum()"
    )
    return Expression(guard, (_log_product(squares, log_det), is_symmetric), *log_det.form, origin)


def _log_product(row: Expression, like: Expression) -> Expression:
    return Expression(LogProduct(), (row,), *like.form, like.origin)


def _largest(expr: Expression) -> Expression:
    if expr.shape[0] > 1:
        expr = reduce("max", expr, expr.dtype, expr.origin)
    return reduce("max", transpose(expr), expr.dtype, expr.origin)
