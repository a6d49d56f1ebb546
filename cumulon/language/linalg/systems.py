"""Square systems of equations."""

from typing import Any

from cumulon.language.building import apply_operator, with_labels
from cumulon.language.functions import diag
from cumulon.language.linalg.decompositions import cholesky
from cumulon.language.linalg.operands import (
    mirrored,
    on_primary,
    real_dtype,
    right_side,
    square_matrix,
    symmetric_matrix,
)
from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.plans.operators import factorizations
from cumulon.plans.operators.indexed.checks import Finite
from cumulon.plans.operators.panels.elimination import Substitute
from cumulon.tiles.errors import BadValueError


def solve(
    a: Any,
    b: Any,
    *,
    lower: bool = False,
    assume_a: str | None = None,
    check_finite: bool | None = None,
) -> Matrix:
    """Solve `a @ x = b`. A singular matrix fails the run.

    A positive definite or triangular system is solved on all nodes, and any other on one primary
    node. The compiler knows a result of `cholesky`, `tril` or `triu` to be triangular.

    Parameters
    ----------
    a : array_like
        A square matrix.
    b : array_like
        A vector, or a right side in each column.
    lower : bool
        Whether "pos" and "sym" read the lower triangle of `a`, and not the upper.
    assume_a : {"gen", "pos", "sym", "lower triangular", "upper triangular"}, optional
        What is known of `a`, as in SciPy. "pos" is positive definite, and "sym" symmetric.
    check_finite : bool, optional
        Whether NaN or infinity in what is read fails the run. By default it does with `assume_a`,
        as in SciPy, and otherwise spreads, as in NumPy.

    Returns
    -------
    Matrix
        x, with the shape of `b`.

    Examples
    --------
    >>> cm.linalg.solve([[2, 0], [0, 4]], [2, 2]).compute()
    array([1. , 0.5])
    """
    matrix = square_matrix(a, "solve")
    check = assume_a is not None if check_finite is None else check_finite
    if assume_a in ("pos", "positive definite"):
        right, _ = right_side(matrix, b, BadValueError)
        factor = cho_factor(matrix.astype(real_dtype(matrix, right)), lower)
        return cho_solve(factor, b, check_finite=check)
    if assume_a in ("lower triangular", "upper triangular"):
        return solve_triangular(matrix, b, lower="lower" in assume_a, check_finite=check)
    if assume_a in ("sym", "symmetric", "her", "hermitian"):
        matrix = symmetric_matrix(matrix, "solve")
        matrix = mirrored(matrix if lower else matrix.T)
    elif assume_a not in (None, "gen", "general"):
        raise BadValueError(
            f"{user_line()}: assume_a is 'gen', 'pos', 'sym', 'lower triangular' or "
            f"'upper triangular', not {assume_a!r}"
        )
    right, is_vector = right_side(matrix, b, BadValueError)
    if check:
        matrix, right = _finite(matrix), _finite(right)
    solution = on_primary(factorizations.Solve(), right.shape, matrix, right)
    solution = with_labels(solution, matrix.labels[1], right.labels[1])
    return solution.ravel() if is_vector else solution


def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Matrix:
    """Solve `a @ x = b` for a triangular `a`, on all nodes. A zero on its diagonal fails the run.

    Parameters
    ----------
    a : array_like
        A square matrix, of which only one triangle is read.
    b : array_like
        A vector, or a right side in each column.
    trans : {0, 1, 2, "N", "T", "C"}
        Any but 0 and "N" solves `a.T @ x = b`.
    lower : bool
        Whether to read the lower triangle, and not the upper.
    unit_diagonal : bool
        Whether to take the diagonal as ones, without reading it.
    overwrite_b : bool
        SciPy's, which changes nothing: `b` is kept.
    check_finite : bool
        Whether NaN or infinity in what is read, or in the solution, fails the run.

    Returns
    -------
    Matrix
        x, with the shape of `b`.

    Examples
    --------
    >>> cm.linalg.solve_triangular([[2, 0], [1, 4]], [2, 9], lower=True).compute()
    array([1., 2.])
    """
    matrix = square_matrix(a, "solve_triangular")
    if trans in (1, 2, "T", "C"):
        matrix, lower = matrix.T, not lower
    elif trans not in (0, "N"):
        raise BadValueError(f"{user_line()}: trans is 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    right, is_vector = right_side(matrix, b, BadValueError)
    op, dtype = Substitute(bool(lower), bool(unit_diagonal)), real_dtype(matrix, right)
    rows = apply_operator(op, right.T.shape, matrix, right.T, dtype=dtype)
    if check_finite:
        # Any such element reaches the solution, but for an infinity on the diagonal. So the
        # triangle need not be read again.
        rows = _finite(rows) if unit_diagonal else _finite(rows, diag(matrix.drop_labels()))
    solution = with_labels(rows.T, matrix.labels[1], right.labels[1])
    return solution.ravel() if is_vector else solution


def cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Matrix, bool]:
    """The `cholesky` factor of the upper or `lower` triangle, and `lower`, for `cho_solve`.

    NaN or infinity in `a` reaches the factor, and it is `cho_solve` that checks for them.

    Examples
    --------
    >>> cm.linalg.cho_factor([[4, 2], [2, 10]])[0].compute().tolist()
    [[2.0, 1.0], [0.0, 3.0]]
    """
    return cholesky(a, upper=not lower), lower


def cho_solve(
    c_and_lower: tuple[Any, bool], b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Matrix:
    """Solve `a @ x = b` on all nodes, given a Cholesky factor of `a` and whether it is the lower.

    Examples
    --------
    >>> cm.linalg.cho_solve(cm.linalg.cho_factor([[4, 2], [2, 10]]), [8, 22]).compute()
    array([1., 2.])
    """
    if not isinstance(c_and_lower, tuple | list) or len(c_and_lower) != 2:
        raise BadValueError(f"{user_line()}: cho_solve needs a pair, as in (L, True)")
    factor, lower = square_matrix(c_and_lower[0], "cho_solve"), c_and_lower[1]
    factor = factor if lower else factor.T
    halfway = solve_triangular(factor, b, lower=True, check_finite=False)
    return solve_triangular(factor, halfway, "T", lower=True, check_finite=check_finite)


def _finite(value: Matrix, *others: Matrix) -> Matrix:
    checked = apply_operator(Finite(), value.shape, value, *others, dtype=value.dtype)
    return with_labels(checked, *value.labels)


def inv(a: Any) -> Matrix:
    """Invert a matrix on one primary node. A singular matrix fails the run.

    Parameters
    ----------
    a : array_like
        A square matrix.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.linalg.inv([[2, 0], [0, 4]]).compute().tolist()
    [[0.5, 0.0], [0.0, 0.25]]
    """
    matrix = square_matrix(a, "inv")
    inverse = on_primary(factorizations.Inverse(), matrix.shape, matrix)
    return with_labels(inverse, *matrix.labels[::-1])
