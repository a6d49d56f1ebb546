"""Square systems of equations."""

from typing import Any

from cumulon.language.building import apply_operator, with_labels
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
from cumulon.plans.operators.panels.elimination import Substitute
from cumulon.tiles.errors import BadValueError


def solve(a: Any, b: Any, *, lower: bool = False, assume_a: str | None = None) -> Matrix:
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
    if assume_a in ("pos", "positive definite"):
        right, _ = right_side(matrix, b, BadValueError)
        return cho_solve(cho_factor(matrix.astype(real_dtype(matrix, right)), lower), b)
    if assume_a in ("lower triangular", "upper triangular"):
        return solve_triangular(matrix, b, lower=assume_a == "lower triangular")
    if assume_a in ("sym", "symmetric", "her", "hermitian"):
        matrix = symmetric_matrix(matrix, "solve")
        matrix = mirrored(matrix if lower else matrix.T)
    elif assume_a not in (None, "gen", "general"):
        raise BadValueError(
            f"{user_line()}: assume_a is 'gen', 'pos', 'sym', 'lower triangular' or "
            f"'upper triangular', not {assume_a!r}"
        )
    right, is_vector = right_side(matrix, b, BadValueError)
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
    overwrite_b, check_finite : bool
        SciPy's, which change nothing: `b` is kept, and NaN spreads.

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
    solution = with_labels(rows.T, matrix.labels[1], right.labels[1])
    return solution.ravel() if is_vector else solution


def cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Matrix, bool]:
    """The `cholesky` factor of the upper or `lower` triangle, and `lower`, for `cho_solve`.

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
    return solve_triangular(factor, solve_triangular(factor, b, lower=True), "T", lower=True)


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
