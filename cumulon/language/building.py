"""Helpers with which `linalg` and the algorithms build their results."""

import numpy as np
from numpy.typing import DTypeLike

from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.semantics.labels import AxisLabels
from cumulon.plans.ir.expression import Expression, Operator
from cumulon.tiles.sources import as_matrix


def apply_operator(
    op: Operator, shape: tuple[int, ...], *operands: Matrix, dtype: DTypeLike = float
) -> Matrix:
    inputs = tuple(operand.node for operand in operands)
    return Matrix(Expression(op, inputs, as_matrix(shape), np.dtype(dtype), user_line()), shape)


def with_labels(matrix: Matrix, *labels: AxisLabels) -> Matrix:
    return Matrix(matrix.node, matrix.shape, labels)
