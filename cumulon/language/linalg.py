"""Linear algebra, under NumPy's names."""

from typing import Any

from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.sources import eye
from cumulon.plans.graph import Node
from cumulon.plans.operators import Power
from cumulon.tiles.errors import LinAlgError, whole_number

__all__ = ["matrix_power"]


def matrix_power(a: Any, n: int) -> Matrix:
    """A square matrix to a power of 0 or more: by squaring, or factor by factor if cheaper."""
    matrix, origin = asarray(a), user_line()
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise LinAlgError(f"{origin}: matrix_power needs a square matrix, not {matrix.shape}")
    exponent = whole_number(f"{origin}: the exponent", n, 0)
    if exponent == 0:
        return eye(matrix.shape[0], dtype=matrix.dtype)
    if exponent == 1:
        return matrix
    node = Node(Power(exponent), (matrix.node,), matrix.node.shape, matrix.dtype, origin)
    return Matrix(node, matrix.shape)
