"""The Cholesky, eigenvalue, QR and singular value decompositions."""

from typing import Any, NamedTuple

from cumulon.language.building import with_labels
from cumulon.language.functions import concat, where
from cumulon.language.linalg.operands import (
    matrix_of,
    mirrored,
    on_primary,
    real_dtype,
    symmetric_matrix,
    two_dimensional,
)
from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.semantics.tsqr import Tsqr
from cumulon.language.sources import arange, zeros
from cumulon.plans.operators import factorizations
from cumulon.tiles.errors import BadValueError, NoLazyFormError


class EighResult(NamedTuple):
    """The result of `eigh`: ascending eigenvalues, and an eigenvector in each column.

    Examples
    --------
    >>> cm.linalg.eigh([[2, 1], [1, 2]]).eigenvalues.compute()
    array([1., 3.])
    """

    eigenvalues: Matrix
    eigenvectors: Matrix


class QRResult(NamedTuple):
    """The result of `qr`: orthonormal columns, and an upper triangular matrix.

    Examples
    --------
    >>> cm.linalg.qr([[3], [4]]).R.compute()
    array([[5.]])
    """

    Q: Matrix
    R: Matrix


class SVDResult(NamedTuple):
    """The result of `svd` or `rsvd`: left vectors, descending singular values and right vectors.

    Examples
    --------
    >>> cm.linalg.svd([[3], [4]], full_matrices=False).S.compute()
    array([5.])
    """

    U: Matrix
    S: Matrix
    Vh: Matrix


def cholesky(a: Any, *, upper: bool = False) -> Matrix:
    """The lower triangular L with `L @ L.T = a`. A large one is computed on all nodes.

    Parameters
    ----------
    a : array_like
        A symmetric positive definite matrix.
    upper : bool
        Whether to read the upper triangle of `a` and return L.T.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.linalg.cholesky([[4, 2], [2, 10]]).compute().tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    matrix = symmetric_matrix(a, "cholesky")
    lower = on_primary(factorizations.Cholesky(), matrix.shape, matrix.T if upper else matrix)
    lower = with_labels(lower, matrix.labels[0], None)
    return lower.T if upper else lower


def eigh(a: Any, UPLO: str = "L") -> EighResult:
    """The eigenvalues and eigenvectors of a symmetric matrix, computed on one primary node.

    Parameters
    ----------
    a : array_like
        A square matrix.
    UPLO : {"L", "U"}
        Whether to read its lower or its upper triangle.

    Returns
    -------
    eigenvalues, eigenvectors : Matrix
        A named tuple, in ascending order. Each column is an eigenvector, whose entry of largest
        magnitude is positive.

    Examples
    --------
    >>> cm.linalg.eigh([[2, 1], [1, 2]]).eigenvalues.compute()
    array([1., 3.])
    """
    matrix = symmetric_matrix(a, "eigh")
    n = matrix.shape[0]
    packed = on_primary(factorizations.Eigh(), (n + 1, n), _as_lower(matrix, UPLO))
    return EighResult(packed[n], with_labels(packed[:n], matrix.labels[0], None))


def eigvalsh(a: Any, UPLO: str = "L") -> Matrix:
    """The ascending eigenvalues of a symmetric matrix, computed on one primary node.

    Examples
    --------
    >>> cm.linalg.eigvalsh([[2, 1], [1, 2]]).compute()
    array([1., 3.])
    """
    matrix = symmetric_matrix(a, "eigvalsh")
    return on_primary(factorizations.Eigvalsh(), matrix.shape[:1], _as_lower(matrix, UPLO))


def _as_lower(matrix: Matrix, UPLO: str) -> Matrix:
    if UPLO not in ("L", "U", "l", "u"):
        raise BadValueError(f"{user_line()}: UPLO is 'L' or 'U', not {UPLO!r}")
    return matrix.T if UPLO in "Uu" else matrix


def qr(a: Any, mode: str = "reduced") -> Any:
    """The QR factorisation, computed on all nodes.

    Parameters
    ----------
    a : array_like
        A matrix whose shorter side, squared, fits on one node.
    mode : {"reduced", "r", "complete"}
        "r" returns only R. "complete" is only for a matrix that is not tall.

    Returns
    -------
    Q, R : Matrix
        A named tuple. The diagonal of R is never negative.

    Examples
    --------
    >>> Q, R = cm.linalg.qr([[3], [4]])
    >>> R.compute()
    array([[5.]])
    """
    matrix = two_dimensional(a, "qr")
    rows, columns = matrix.shape
    if mode not in ("reduced", "r") and (mode != "complete" or rows > columns):
        raise NoLazyFormError(f"{user_line()}: qr needs the mode 'reduced' or 'r', not {mode!r}")
    tree = Tsqr([matrix[:, :rows].node], real_dtype(matrix), user_line())
    q, r = matrix_of(tree.q()), matrix_of(tree.r)
    if rows < columns:
        r = concat([r, q.T @ matrix[:, rows:].astype(q.dtype)], axis=1)
    r = with_labels(r, None, matrix.labels[1])
    return r if mode == "r" else QRResult(with_labels(q, matrix.labels[0], None), r)


def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """The singular value decomposition, computed on all nodes.

    Parameters
    ----------
    a : array_like
        A matrix whose shorter side, squared, fits on one node.
    full_matrices : bool
        Must be False for the vectors of a matrix that is not square.
    compute_uv : bool
        False returns only S.
    hermitian : bool
        Whether the matrix is symmetric, and only its lower triangle is read.

    Returns
    -------
    U, S, Vh : Matrix
        A named tuple. In each row of Vh, the entry of largest magnitude is positive.

    Examples
    --------
    >>> cm.linalg.svd([[3, 0], [0, 4], [0, 0]], full_matrices=False).S.compute()
    array([4., 3.])
    """
    matrix = mirrored(symmetric_matrix(a, "svd")) if hermitian else two_dimensional(a, "svd")
    rows, n = matrix.shape
    if full_matrices and compute_uv and rows != n:
        raise NoLazyFormError(f"{user_line()}: svd needs full_matrices=False")
    if rows < n:
        if not compute_uv:
            return svd(matrix.T, compute_uv=False)
        v, values, uh = svd(matrix.T, full_matrices=False)
        signs = leading_signs(v)
        return SVDResult(uh.T * signs, values, (v * signs).T)
    tree = Tsqr([matrix.node], real_dtype(matrix), user_line()) if rows > n else None
    core = matrix_of(tree.r) if tree else matrix
    if not compute_uv:
        return on_primary(factorizations.Svd(False), (1, n), core)[0]
    packed = on_primary(factorizations.Svd(True), (2 * n + 1, n), core)
    u = matrix_of(tree.q(packed[:n].node)) if tree else packed[:n]
    vh = with_labels(packed[n : 2 * n], None, matrix.labels[1])
    return SVDResult(with_labels(u, matrix.labels[0], None), packed[2 * n], vh)


def svdvals(x: Any) -> Matrix:
    """The descending singular values, computed on all nodes.

    Examples
    --------
    >>> cm.linalg.svdvals([[3, 0], [0, 4], [0, 0]]).compute()
    array([4., 3.])
    """
    values: Matrix = svd(x, compute_uv=False)
    return values


def leading_signs(columns: Matrix) -> Matrix:
    """`factorizations.leading_signs`, for vectors too long for one node."""
    if not columns.size:
        return zeros(columns.shape[1], columns.dtype)
    least = (1 - factorizations.SIGN_TOLERANCE) * abs(columns).max(axis=0)
    first = (abs(columns) >= least).argmax(axis=0)
    is_negative = ((arange(columns.shape[0])[:, None] == first) & (columns < 0)).any(axis=0)
    return where(is_negative, -1, 1).astype(columns.dtype)
