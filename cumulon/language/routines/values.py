"""Functions that test, round or find the elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cumulon.language.building import apply_operator, with_labels
from cumulon.language.functions import where
from cumulon.language.matrix import Matrix, apply, asarray
from cumulon.language.needed_values import Need, needed_values
from cumulon.language.origins import user_line
from cumulon.language.sources import full
from cumulon.language.ufuncs import isfinite, isinf, isnan, rint
from cumulon.plans.operators.sparsify import Sparsify
from cumulon.tiles.errors import BadTypeError, BadValueError, real_number, whole_number
from cumulon.tiles.grid import Tile
from cumulon.tiles.sparse import can_be_sparse

MAX_DECIMALS = 308
USUAL_ENTRIES = 10
MAX_DENSE_MASK = 2**26
"""`nonzero` stores a matrix with more elements sparse."""


def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Matrix:
    """Replace NaN, and the infinities by default with the dtype's largest numbers.

    Examples
    --------
    >>> cm.nan_to_num([np.nan, np.inf, 1], posinf=9).compute()
    array([0., 9., 1.])
    """
    result = matrix = asarray(x)
    if matrix.dtype.kind == "f":
        largest = np.finfo(matrix.dtype).max
        result = where(isnan(matrix), nan, result)
        result = where(matrix == np.inf, largest if posinf is None else posinf, result)
        result = where(matrix == -np.inf, -largest if neginf is None else neginf, result)
    if copy:
        return result.astype(matrix.dtype)
    matrix[...] = result
    return matrix


def round(a: Any, decimals: int = 0) -> Matrix:
    """Round to so many decimal places. A half goes to the even neighbour.

    Examples
    --------
    >>> cm.round([0.25, 1.26], 1).compute()
    array([0.2, 1.3])
    """
    matrix = asarray(a)
    places = whole_number(f"{user_line()}: decimals", decimals, -MAX_DECIMALS, MAX_DECIMALS)
    if matrix.dtype.kind in "iu" and places >= 0:
        return matrix.copy()
    if not places:
        return apply("rint", [matrix])
    if matrix.dtype.kind in "iu":
        # Real numbers would change the last digits of a large integer.
        unit, wide = 10**-places, matrix.astype(np.result_type(matrix.dtype.kind + "8"))
        if unit > np.iinfo(wide.dtype).max:
            return matrix * 0
        tens, rest = wide // unit, wide % unit
        is_up = (rest > unit // 2) | ((rest == unit // 2) & (tens % 2 == 1))
        return asarray((tens + is_up) * unit, matrix.dtype)
    if places < 0:
        return (rint(matrix.astype(float) / 10.0**-places) * 10.0**-places).astype(matrix.dtype)
    scaled = matrix * 10.0**places
    # A number that overflows here has no such digits to round.
    return where(isfinite(scaled), rint(scaled) / 10.0**places, matrix)


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Matrix:
    """For each element, the choice of the first condition that holds, or else `default`.

    Examples
    --------
    >>> x = cm.arange(4)
    >>> cm.select([x < 1, x < 3], [7, x], -1).compute()
    array([ 7,  1,  2, -1])
    """
    if not len(condlist) or len(condlist) != len(choicelist):
        raise BadValueError(f"{user_line()}: select needs conditions, and a choice for each")
    choices = [c if type(c) in (int, float) else asarray(c) for c in (*choicelist, default)]
    dtype = np.result_type(*(getattr(choice, "dtype", choice) for choice in choices))
    result = asarray(choices.pop(), dtype)
    for condition in reversed([asarray(each) for each in condlist]):
        if condition.dtype.kind != "b":
            raise BadTypeError(f"{user_line()}: a condition is boolean, not {condition.dtype}")
        result = where(condition, choices.pop(), result)
    return result


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Matrix:
    """Whether `abs(a - b)` is at most `atol + rtol * abs(b)`, for each element.

    Examples
    --------
    >>> cm.isclose([1, 2], [1 + 1e-9, 3]).compute()
    array([ True, False])
    """
    # A Python number takes the precision of the other side.
    first, second = (
        asarray(x, np.result_type(asarray(other).dtype, x) if type(x) is float else None)
        for x, other in ((a, b), (b, a))
    )
    if second.dtype.kind != "f":
        second = second.astype(float)
    is_near = (abs(first - second) <= atol + rtol * abs(second)) & ~isinf(second)
    is_close: Matrix = is_near | (first == second)
    return is_close | (isnan(first) & isnan(second)) if equal_nan else is_close


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Matrix:
    """Whether `isclose` holds for every element, as a lazy boolean.

    Examples
    --------
    >>> bool(cm.allclose([1, 2], [1 + 1e-9, 2]))
    True
    """
    return isclose(a, b, rtol, atol, equal_nan).all()


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Matrix:
    """Whether the shapes and all elements are equal, as a lazy boolean.

    Examples
    --------
    >>> bool(cm.array_equal(cm.arange(2), [0, 1]))
    True
    """
    first, second = asarray(a1), asarray(a2)
    if first.shape != second.shape:
        return full((), False)
    # Differences keep a sparse matrix sparse, where equality would not.
    differs = first != second
    if equal_nan:
        differs = where(isnan(first) & isnan(second), False, differs)
    return ~differs.any()


def sparse(a: Any, density: float | None = None) -> Matrix:
    """The same values, stored sparse. A product below it is made piece by piece, and not stored.

    Parameters
    ----------
    a : array_like
        A matrix that is mostly zeros, such as a product with its small elements set to zero.
    density : float, optional
        The share of elements that plans assume not to be zero. It never changes the result. By
        default there are ten of them for each row or column, whichever are more, and at most 0.1.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.sparse(cm.eye(3), density=1 / 3).compute().nnz
    3
    """
    matrix = asarray(a)
    if density is not None:
        density = real_number(f"{user_line()}: density", density, 0, 1)
    if not (matrix.size and can_be_sparse(matrix.dtype)) or (
        matrix.node.is_sparse and density is None
    ):
        return matrix.copy()
    if density is None:
        density = min(USUAL_ENTRIES / min(matrix.node.shape), 0.1)
    result = apply_operator(Sparsify(density), matrix.shape, matrix, dtype=matrix.dtype)
    return with_labels(result, *matrix.labels)


def nonzero(a: Any) -> tuple[Tile, ...]:
    """The positions of the elements that are not zero, as a NumPy array for each axis.

    Their number depends on the data, so this computes a small matrix at once, and keeps it.

    Examples
    --------
    >>> cm.nonzero(cm.arange(3))
    (array([1, 2]),)
    """
    matrix = asarray(a)
    if not matrix.ndim:
        raise BadValueError(f"{user_line()}: nonzero needs a vector or a matrix")
    if matrix.size > MAX_DENSE_MASK and matrix.ndim == 2 and not matrix.node.is_sparse:
        # The count comes first, so that the size guard knows what the entries will take.
        count = needed_values((matrix != 0).sum().node, Need.SHAPE).item()
        matrix = sparse(matrix != 0, count / matrix.size)
    rows, columns = needed_values(matrix.node, Need.SHAPE).nonzero()
    if matrix.node.is_sparse:
        order = np.lexsort((columns, rows))
        rows, columns = rows[order].astype(np.intp), columns[order].astype(np.intp)
    return (rows, columns)[-matrix.ndim :]


def flatnonzero(a: Any) -> Tile:
    """`nonzero`, with the positions counted row after row.

    Examples
    --------
    >>> cm.flatnonzero(cm.eye(2))
    array([0, 3])
    """
    matrix = asarray(a)
    matrix = matrix if matrix.ndim else matrix[None]
    return np.ravel_multi_index(nonzero(matrix), matrix.shape)


def argwhere(a: Any) -> Tile:
    """`nonzero`, with a row for each position.

    Examples
    --------
    >>> cm.argwhere(cm.eye(2)).tolist()
    [[0, 0], [1, 1]]
    """
    matrix = asarray(a)
    return np.column_stack(nonzero(matrix if matrix.ndim else matrix[None]))[:, : matrix.ndim]
