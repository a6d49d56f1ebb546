"""Products of several matrices."""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any

from cumulon.language.building import apply_operator, with_labels
from cumulon.language.linalg.operands import square_matrix, two_dimensional
from cumulon.language.linalg.systems import inv
from cumulon.language.matrix import Matrix, aligned, asarray
from cumulon.language.origins import user_line
from cumulon.language.sources import eye
from cumulon.plans.operators.products import Power
from cumulon.tiles.errors import BadValueError, whole_number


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
    matrix, origin = square_matrix(a, "matrix_power"), user_line()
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


def multi_dot(arrays: Iterable[Any]) -> Matrix:
    """The product of two or more matrices, of which the first and the last may be vectors.

    As for `@`, the compiler finds the cheapest order.

    Examples
    --------
    >>> print(cm.linalg.multi_dot([[1, 2], cm.eye(2), [3, 4]]).compute())
    11.0
    """
    if len(factors := list(arrays)) < 2:
        raise BadValueError(f"{user_line()}: multi_dot needs at least two matrices")
    first, *middle, last = factors
    inner = [two_dimensional(each, "multi_dot") for each in middle]
    product: Matrix = reduce(operator.matmul, [*inner, asarray(last)], asarray(first))
    return product
