"""Sorts, and the largest elements. A slice of a sort computes only the ranks that it takes."""

from typing import Any

import numpy as np

from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.routines.shapes import along, one_axis
from cumulon.language.sources import zeros
from cumulon.plans.operators.ordering.sorts import Sorted
from cumulon.plans.operators.tilewise import transpose
from cumulon.tiles.errors import BadTypeError, BadValueError, from_numpy, whole_number


def sort(
    a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Matrix:
    """A sorted copy, with NaN last. An `axis` of None sorts all elements into a vector.

    Examples
    --------
    >>> cm.sort([[3, 1, 2], [0, 9, 5]]).compute().tolist()
    [[1, 2, 3], [0, 5, 9]]
    """
    _check_as_numpy(np.sort, kind=kind, stable=stable)
    return _sorted(Sorted(gives_positions=False), a, axis)


def argsort(
    a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Matrix:
    """The positions that would sort. Equal elements keep their order, whatever the `kind`.

    Examples
    --------
    >>> cm.argsort([3, 1, 3, 0]).compute()
    array([3, 1, 0, 2])
    """
    _check_as_numpy(np.argsort, kind=kind, stable=stable)
    matrix = asarray(a)
    return _sorted(Sorted(gives_positions=True), matrix if matrix.ndim else matrix[None], axis)


def partition(a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect") -> Matrix:
    """`sort`, which is a partition at every `kth`. Slice it to compute less.

    Examples
    --------
    >>> cm.partition([3, 1, 2, 0], 1)[:2].compute()
    array([0, 1])
    """
    return _checked_partition(sort(a, axis), kth, axis, kind)


def argpartition(a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect") -> Matrix:
    """`argsort`, which is a partition at every `kth`. Slice it to compute less.

    Examples
    --------
    >>> cm.argpartition([3, 1, 2, 0], 1)[:2].compute()
    array([3, 1])
    """
    return _checked_partition(argsort(a, axis), kth, axis, kind)


def topk(a: Any, k: int, axis: int = -1, largest: bool = True) -> tuple[Matrix, Matrix]:
    """The `k` largest or smallest elements along an axis, found in one pass.

    Parameters
    ----------
    a : array_like
        A vector or a matrix. A product and the element-wise steps after it need not be stored.
    k : int
        How many, up to the length of the axis.
    axis : int
        The axis to search along.
    largest : bool
        Whether the best elements are the largest. Either way, NaN comes last.

    Returns
    -------
    values, indices : Matrix
        Best first. Of equal elements, the one with the lower index is first.

    Examples
    --------
    >>> cm.compute(*cm.topk([4, 9, 1, 9], 3))
    (array([9, 9, 4]), array([1, 3, 0]))
    """
    matrix = asarray(a)
    k = whole_number(f"{user_line()}: k", k, 0, matrix.shape[one_axis(matrix, axis)])
    if not isinstance(largest, bool | np.bool_):
        raise BadTypeError(f"{user_line()}: largest is True or False, not {largest!r}")
    values, indices = (
        along(_sorted(Sorted(gives_positions, bool(largest)), matrix, axis), axis, slice(k)).copy()
        for gives_positions in (False, True)
    )
    return values, indices


def _sorted(op: Sorted, a: Any, axis: int | None) -> Matrix:
    matrix = asarray(a)
    matrix, axis = (matrix.ravel(), 0) if axis is None else (matrix, one_axis(matrix, axis))
    labels = [None if at == axis else each for at, each in enumerate(matrix.labels)]
    if not matrix.size:
        expr = zeros(matrix.shape, np.intp if op.gives_positions else matrix.dtype).node
    elif axis == matrix.ndim - 1:
        expr = transpose(op.of(transpose(matrix.node), user_line()))
    else:
        expr = op.of(matrix.node, user_line())
    return Matrix(expr, matrix.shape, labels)


def _check_as_numpy(function: Any, *arguments: Any, **options: Any) -> None:
    try:
        function(np.zeros(1), *arguments, **options)
    except (ValueError, TypeError) as error:
        raise from_numpy(error, user_line()) from None


def _checked_partition(result: Matrix, kth: Any, axis: int | None, kind: str) -> Matrix:
    ranks, length = np.asarray(kth), result.shape[axis or 0]
    _check_as_numpy(np.partition, np.zeros_like(ranks), kind=kind)
    if result.size and (outside := ranks[(ranks < -length) | (ranks >= length)]).size:
        raise BadValueError(f"{user_line()}: kth {outside[0]} is out of bounds for length {length}")
    return result
