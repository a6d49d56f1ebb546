"""Single numbers that describe a matrix: its determinant, rank and condition."""

from typing import Any, NamedTuple

import numpy as np

from cumulon.language.building import apply_operator
from cumulon.language.functions import where
from cumulon.language.linalg.decompositions import svd, svdvals
from cumulon.language.linalg.operands import real_dtype, square_matrix, two_dimensional
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.ufuncs import exp
from cumulon.plans.operators.factorizations import LogDet
from cumulon.tiles.errors import BadValueError, LinAlgError, NoLazyFormError


class SlogdetResult(NamedTuple):
    """The result of `slogdet`: the determinant is `sign * exp(logabsdet)`.

    Examples
    --------
    >>> print(cm.linalg.slogdet([[0, 1], [1, 0]]).sign.compute())
    -1.0
    """

    sign: Matrix
    logabsdet: Matrix


def slogdet(a: Any) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its size.

    It runs on one primary node, unless the matrix is triangular or the program has its `cholesky`.

    Examples
    --------
    >>> print(cm.linalg.slogdet([[2, 0], [0, 0.5]]).logabsdet.compute())
    0.0
    """
    matrix = square_matrix(a, "slogdet")
    both = apply_operator(LogDet(), (2,), matrix).astype(real_dtype(matrix))
    return SlogdetResult(both[0], both[1])


def det(a: Any) -> Matrix:
    """The determinant, which is computed as `slogdet` is.

    Examples
    --------
    >>> print(cm.linalg.det([[0, 1], [1, 0]]).compute())
    -1.0
    """
    matrix = square_matrix(a, "det")
    both = apply_operator(LogDet(), (2,), matrix)
    return (both[0] * exp(both[1])).astype(real_dtype(matrix))


def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Matrix:
    """How many singular values are above `tol`, or above `rtol` times the largest.

    Examples
    --------
    >>> print(cm.linalg.matrix_rank([[1, 2], [2, 4]]).compute())
    1
    """
    if tol is not None and rtol is not None:
        raise BadValueError(f"{user_line()}: give tol or rtol, not both")
    if (matrix := asarray(A)).ndim < 2:
        return (matrix != 0).any().astype(np.intp)
    values: Matrix = svd(matrix, compute_uv=False, hermitian=hermitian)
    if rtol is None:
        rtol = max(matrix.shape) * np.finfo(values.dtype).eps
    is_kept: Matrix = values > (rtol * values[:1] if tol is None else tol)
    return is_kept.sum()


def cond(x: Any, p: Any = None) -> Matrix:
    """The largest singular value over the smallest or, if `p` is -2, the reverse.

    Examples
    --------
    >>> print(cm.linalg.cond([[4, 0], [0, 2]]).compute())
    2.0
    """
    if p not in (None, 2, -2):
        raise NoLazyFormError(f"{user_line()}: cond needs a p of None, 2 or -2, not {p!r}")
    if not (values := svdvals(two_dimensional(x, "cond"))).size:
        raise LinAlgError(f"{user_line()}: an empty matrix has no condition number")
    ratio = values[-1] / values[0] if p == -2 else values[0] / values[-1]
    return where(values[0] == 0, np.inf, ratio)
