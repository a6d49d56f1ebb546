"""Norms of vectors and matrices."""

from typing import Any

import numpy as np

from cumulon.language.linalg.decompositions import svd
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.semantics.reductions import Axes, reduced_axes
from cumulon.language.ufuncs import sqrt, square
from cumulon.tiles.errors import BadValueError, real_number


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
    matrix, origin = _real(x), user_line()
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


def vector_norm(x: Any, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Matrix:
    """The norm of the elements along those axes, or by default all, taken as one vector.

    Examples
    --------
    >>> print(cm.linalg.vector_norm([[1, -2], [3, 4]], ord=1).compute())
    10.0
    """
    matrix = _real(x)
    axes = reduced_axes(axis, matrix.ndim, user_line())
    if ord == 2:
        return norm(matrix, None, axes, keepdims)
    return _vector_norm(matrix, ord, axes, keepdims)


def matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Matrix:
    """The `norm` of a matrix.

    Examples
    --------
    >>> print(cm.linalg.matrix_norm([[1, -2], [3, 4]], ord=1).compute())
    6.0
    """
    return norm(x, ord, (-2, -1), keepdims)


def _real(x: Any) -> Matrix:
    matrix = asarray(x)
    return matrix if matrix.dtype.kind == "f" else matrix.astype(float)


def _vector_norm(matrix: Matrix, ord: float, axes: tuple[int, ...], keepdims: bool) -> Matrix:
    sizes = abs(matrix)
    if ord == -np.inf:
        return sizes.min(axes, keepdims=keepdims)
    if ord == np.inf and all(matrix.shape[at] for at in axes):
        return sizes.max(axes, keepdims=keepdims)
    if ord in (1, np.inf):
        return sizes.sum(axes, keepdims=keepdims)
    power = real_number(f"{user_line()}: ord", ord)
    if power == 0:
        return (matrix != 0).sum(axes, matrix.dtype, keepdims=keepdims)
    return (sizes**power).sum(axes, keepdims=keepdims) ** (1 / power)
