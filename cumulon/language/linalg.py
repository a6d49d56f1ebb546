"""Linear algebra, under NumPy's names."""

from typing import Any, NamedTuple

import numpy as np

from cumulon.language.building import apply_operator, with_labels
from cumulon.language.functions import concat, where
from cumulon.language.matrix import Matrix, aligned, asarray
from cumulon.language.origins import user_line
from cumulon.language.semantics.reductions import Axes, reduced_axes
from cumulon.language.semantics.tsqr import Tsqr
from cumulon.language.sources import arange, eye, zeros
from cumulon.language.ufuncs import sqrt, square
from cumulon.plans.ir.expression import Expression
from cumulon.plans.operators import factorizations
from cumulon.plans.operators.products import Power
from cumulon.tiles.errors import BadTypeError, BadValueError, LinAlgError, real_number, whole_number

__all__ = ["cholesky", "eigh", "inv", "lstsq", "matrix_power", "norm", "qr", "solve", "svd"]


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


def matrix_power(a: Any, n: int) -> Matrix:
    """Raise a square matrix to a power: by squaring, or factor by factor if that is cheaper.

    Parameters
    ----------
    a : array_like
        A square matrix.
    n : int
        The exponent. A negative one inverts the matrix first.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.linalg.matrix_power([[1, 1], [1, 0]], 10).compute().tolist()
    [[89, 55], [55, 34]]
    """
    matrix, origin = _square(a, "matrix_power"), user_line()
    exponent = whole_number(f"{origin}: the exponent", n, -(2**63))
    if exponent < 0:
        matrix, exponent = inv(matrix), -exponent
    if exponent == 0:
        rows = matrix.labels[0]
        return with_labels(eye(matrix.shape[0], dtype=matrix.dtype), rows, rows)
    if exponent == 1:
        return matrix
    matrix, _ = aligned(matrix, 1, matrix.labels[0])
    power = apply_operator(Power(exponent), matrix.shape, matrix, dtype=matrix.dtype)
    return with_labels(power, *matrix.labels)


def solve(a: Any, b: Any) -> Matrix:
    """Solve `a @ x = b` on one primary node. A singular matrix fails the run.

    Parameters
    ----------
    a : array_like
        A square matrix.
    b : array_like
        A vector, or a right side in each column.

    Returns
    -------
    Matrix
        x, with the shape of `b`.

    Examples
    --------
    >>> cm.linalg.solve([[2, 0], [0, 4]], [2, 2]).compute()
    array([1. , 0.5])
    """
    matrix = _square(a, "solve")
    right, is_vector = _right_side(matrix, b, BadValueError)
    solution = _on_primary(factorizations.Solve(), right.shape, matrix, right)
    solution = with_labels(solution, matrix.labels[1], right.labels[1])
    return solution.ravel() if is_vector else solution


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
    matrix = _square(a, "inv")
    inverse = _on_primary(factorizations.Inverse(), matrix.shape, matrix)
    return with_labels(inverse, *matrix.labels[::-1])


def cholesky(a: Any, *, upper: bool = False) -> Matrix:
    """The lower triangular L with `L @ L.T = a`, computed on one primary node.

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
    matrix = _symmetric(a, "cholesky")
    lower = _on_primary(factorizations.Cholesky(), matrix.shape, matrix.T if upper else matrix)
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
    matrix = _symmetric(a, "eigh")
    if UPLO not in ("L", "U", "l", "u"):
        raise BadValueError(f"{user_line()}: UPLO is 'L' or 'U', not {UPLO!r}")
    n = matrix.shape[0]
    packed = _on_primary(factorizations.Eigh(), (n + 1, n), matrix.T if UPLO in "Uu" else matrix)
    return EighResult(packed[n], with_labels(packed[:n], matrix.labels[0], None))


def qr(a: Any, mode: str = "reduced") -> Any:
    """The QR factorisation, computed on all nodes.

    Parameters
    ----------
    a : array_like
        A matrix whose shorter side, squared, fits on one node.
    mode : {"reduced", "r"}
        "r" returns only R.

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
    matrix = _two_dimensional(a, "qr")
    if mode not in ("reduced", "r"):
        raise BadValueError(f"{user_line()}: mode is 'reduced' or 'r', not {mode!r}")
    rows, columns = matrix.shape
    tree = Tsqr([matrix[:, :rows].node], _real_dtype(matrix), user_line())
    q, r = _matrix(tree.q()), _matrix(tree.r)
    if rows < columns:
        r = concat([r, q.T @ matrix[:, rows:].astype(q.dtype)], axis=1)
    r = with_labels(r, None, matrix.labels[1])
    return r if mode == "r" else QRResult(with_labels(q, matrix.labels[0], None), r)


def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """The singular value decomposition, computed on all nodes.

    Parameters
    ----------
    a : array_like
        A matrix whose shorter side, squared, fits on one node.
    full_matrices : bool
        Must be False if `compute_uv` is true.
    compute_uv : bool
        False returns only S.

    Returns
    -------
    U, S, Vh : Matrix
        A named tuple. In each row of Vh, the entry of largest magnitude is positive.

    Examples
    --------
    >>> cm.linalg.svd([[3, 0], [0, 4], [0, 0]], full_matrices=False).S.compute()
    array([4., 3.])
    """
    matrix = _two_dimensional(a, "svd")
    if full_matrices and compute_uv:
        raise BadValueError(f"{user_line()}: svd needs full_matrices=False")
    rows, n = matrix.shape
    if rows < n:
        if not compute_uv:
            return svd(matrix.T, compute_uv=False)
        v, values, uh = svd(matrix.T, full_matrices=False)
        signs = leading_signs(v)
        return SVDResult(uh.T * signs, values, (v * signs).T)
    tree = Tsqr([matrix.node], _real_dtype(matrix), user_line()) if rows > n else None
    core = _matrix(tree.r) if tree else matrix
    if not compute_uv:
        return _on_primary(factorizations.Svd(False), (1, n), core)[0]
    packed = _on_primary(factorizations.Svd(True), (2 * n + 1, n), core)
    u = _matrix(tree.q(packed[:n].node)) if tree else packed[:n]
    vh = with_labels(packed[n : 2 * n], None, matrix.labels[1])
    return SVDResult(with_labels(u, matrix.labels[0], None), packed[2 * n], vh)


def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Matrix, Matrix, Matrix, Matrix]:
    """The x that minimises the norm of `a @ x - b`, computed on all nodes.

    Parameters
    ----------
    a : array_like
        A matrix whose shorter side, squared, fits on one node.
    b : array_like
        A vector, or a right side in each column.
    rcond : float, optional
        Singular values below this share of the largest count as zero. The default is at the
        level of rounding, whatever the units of a tall or square matrix's columns.

    Returns
    -------
    x, residuals, rank, singular_values : Matrix
        No shape can depend on data, so a tall matrix has residuals even if its rank is not full.

    Examples
    --------
    >>> x, *_ = cm.linalg.lstsq([[1, 0], [1, 1], [1, 2]], [1, 3, 5])
    >>> x.compute()
    array([1., 2.])
    """
    matrix, origin = _two_dimensional(a, "lstsq"), user_line()
    right, is_vector = _right_side(matrix, b, LinAlgError)
    (rows, columns), count = matrix.shape, right.shape[1]
    labels = matrix.labels[1], right.labels[1]
    dtype, double = _real_dtype(matrix, right), np.dtype(float)
    ignores_units = rcond is None and rows >= columns
    if rcond is None:
        rcond = float(np.finfo(np.float64).eps) * max(rows, columns)
    if rows >= columns:
        r = _matrix(Tsqr([matrix.node, right.node], double, origin).r)
        core, right = r[:, :columns], r[:, columns:]
    else:
        tree = Tsqr([matrix.T.node], double, origin)
        core = _matrix(tree.r).T
    n = core.shape[1]
    op = factorizations.LeastSquares(real_number(f"{origin}: rcond", rcond), ignores_units)
    packed = _on_primary(op, (n + 2, count), core, right.astype(double))
    x = packed[:n] if rows >= columns else _matrix(tree.q(packed[:n].node))
    x = with_labels(x, *labels)
    return (
        (x.ravel() if is_vector else x).astype(dtype),
        with_labels(packed[n], labels[1]).astype(dtype) if rows > columns else zeros(0, dtype),
        packed[n + 1, :1].sum().astype(np.intc),
        svd(core[:n], compute_uv=False).astype(dtype),
    )


def norm(x: Any, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Matrix:
    """A vector or matrix norm.

    Parameters
    ----------
    x : array_like
        A vector or a matrix.
    ord : number, "fro" or "nuc", optional
        The order, as in NumPy. By default, the root of the sum of squares.
    axis : int or tuple of int, optional
        One axis gives vector norms along it; by default all axes.
    keepdims : bool
        Whether the reduced axes stay, with length 1.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.linalg.norm([[3, 4], [0, 2]], axis=1).compute()
    array([5., 2.])
    """
    matrix, origin = asarray(x), user_line()
    if matrix.dtype.kind != "f":
        matrix = matrix.astype(float)
    axes = reduced_axes(axis, matrix.ndim, origin)
    if ord is None or (len(axes), ord) in ((1, 2), (2, "fro"), (2, "f")):
        return sqrt(square(matrix).sum(axes, keepdims=keepdims))
    if len(axes) == 1 and not isinstance(ord, str):
        return _vector_norm(matrix, ord, axes, keepdims)
    if len(axes) != 2 or ord not in (1, -1, 2, -2, np.inf, -np.inf, "nuc"):
        raise BadValueError(f"{origin}: no norm of order {ord!r} over {len(axes)} axes")
    if ord in (2, -2, "nuc"):
        sizes = svd(matrix, compute_uv=False)
    else:
        sizes = abs(matrix).sum(axes[0 if ord in (1, -1) else 1])
    total = _vector_norm(sizes, 1 if ord == "nuc" else ord * np.inf, (0,), False)
    return total.reshape(1, 1) if keepdims else total


def _vector_norm(matrix: Matrix, ord: float, axes: tuple[int, ...], keepdims: bool) -> Matrix:
    sizes = abs(matrix)
    if ord == -np.inf:
        return sizes.min(axes, keepdims=keepdims)
    if ord == np.inf and matrix.shape[axes[0]]:
        return sizes.max(axes, keepdims=keepdims)
    if ord in (1, np.inf):
        return sizes.sum(axes, keepdims=keepdims)
    power = real_number(f"{user_line()}: ord", ord)
    if power == 0:
        return (matrix != 0).sum(axes, matrix.dtype, keepdims=keepdims)
    return (sizes**power).sum(axes, keepdims=keepdims) ** (1 / power)


def leading_signs(columns: Matrix) -> Matrix:
    """`factorizations.leading_signs`, for vectors too long for one node."""
    if not columns.size:
        return zeros(columns.shape[1], columns.dtype)
    least = (1 - factorizations.SIGN_TOLERANCE) * norm(columns, np.inf, axis=0)
    first = (abs(columns) >= least).argmax(axis=0)
    is_negative = ((arange(columns.shape[0])[:, None] == first) & (columns < 0)).any(axis=0)
    return where(is_negative, -1, 1).astype(columns.dtype)


def _on_primary(op: factorizations.Banded, shape: tuple[int, ...], *operands: Matrix) -> Matrix:
    return apply_operator(op, shape, *operands, dtype=_real_dtype(*operands))


def _matrix(expr: Expression) -> Matrix:
    return Matrix(expr, expr.shape)


def _real_dtype(*matrices: Matrix) -> np.dtype[Any]:
    dtypes = {matrix.dtype.name for matrix in matrices}
    if "float16" in dtypes:
        raise BadTypeError(f"{user_line()}: linalg takes no float16; convert it with .astype")
    return np.dtype(np.float32 if dtypes == {"float32"} else float)


def _two_dimensional(a: Any, name: str) -> Matrix:
    matrix = asarray(a)
    if matrix.ndim != 2:
        raise LinAlgError(f"{user_line()}: {name} needs a matrix, not shape {matrix.shape}")
    return matrix


def _square(a: Any, name: str) -> Matrix:
    matrix = asarray(a)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise LinAlgError(f"{user_line()}: {name} needs a square matrix, not {matrix.shape}")
    return matrix


def _symmetric(a: Any, name: str) -> Matrix:
    matrix = _square(a, name)
    return aligned(matrix, 1, matrix.labels[0], strict=False)[0]


def _right_side(matrix: Matrix, b: Any, error: type[Exception]) -> tuple[Matrix, bool]:
    """As columns in the order of the matrix's rows, and whether it was a vector."""
    right = asarray(b)
    if right.shape[:1] != matrix.shape[:1]:
        raise error(f"{user_line()}: cannot solve {matrix.shape} for a right side of {right.shape}")
    right, _ = aligned(right, 0, matrix.labels[0])
    return (right[:, None], True) if right.ndim == 1 else (right, False)
