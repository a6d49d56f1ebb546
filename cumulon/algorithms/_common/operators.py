"""Operations that only the algorithms use."""

import numpy as np

from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.plans.ir.expression import Expression, Operator
from cumulon.tiles.sources import as_matrix


def applied(op: Operator, shape: tuple[int, ...], *operands: Matrix) -> Matrix:
    nodes = tuple(operand.node for operand in operands)
    return Matrix(Expression(op, nodes, as_matrix(shape), np.dtype(float), user_line()), shape)


def squared_times(X: Matrix, V: Matrix) -> Matrix:
    """X.T @ (X @ V), in that order: X.T @ X would round away X's small singular values."""
    # The compiler brackets no product across an element-wise step.
    return X.T @ +(X @ V)
