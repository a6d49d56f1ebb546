"""The new value of a matrix that is written at index arrays, or under a mask."""

import math
from typing import Any

import numpy as np

from cumulon.language.building import apply_operator
from cumulon.language.functions import where
from cumulon.language.matrix import Matrix, aligned
from cumulon.language.origins import user_line
from cumulon.language.sources import arange, eye, full
from cumulon.language.subscripts.keys import (
    Indices,
    axis_along,
    flat_positions,
    is_diagonal,
    positions_of,
)
from cumulon.language.subscripts.masked import fits_any_length
from cumulon.language.subscripts.reading import as_rows
from cumulon.plans.ir.expression import Expression
from cumulon.plans.ir.leaves import Eye, Full
from cumulon.plans.operators.indexed.checks import Unwrapped
from cumulon.plans.operators.indexed.picks import PickRows
from cumulon.plans.operators.indexed.scatters import LAST, Scatter
from cumulon.plans.operators.selections import diagonal
from cumulon.plans.operators.tilewise import TileWise

MIN_SPARSE_ELEMENTS, MAX_SPARSE_SHARE = 2**20, 0.02
"""So small a share of so large a matrix is scattered into a sparse one."""
MAX_DIAGONAL_STEPS = 4


def spread(value: Matrix, shape: tuple[int, ...]) -> Matrix:
    """Broadcast to that shape."""
    if isinstance(op := value.node.op, Full):
        return full(shape, op.value, value.dtype)
    if value.size == math.prod(shape):
        return value.reshape(shape)
    return where(full(shape, True), value, value.dtype.type(0))


def under_mask(matrix: Matrix, mask: Matrix, value: Matrix) -> Matrix:
    """The value where the mask holds, and elsewhere the matrix. All go by position."""
    mask, zero = mask.drop_labels(), matrix.dtype.type(0)
    chosen: Any = value.drop_labels()
    if isinstance(op := value.node.op, Full):
        chosen = matrix.dtype.type(op.value)
    elif matrix.node.is_sparse and mask.node.is_sparse and value.shape == matrix.shape:
        # The compiler then works out the value only at the mask's entries.
        chosen = where(mask, chosen, zero)
    return where(mask, chosen, matrix.drop_labels())


def with_diagonal(matrix: Matrix, value: Matrix) -> Matrix:
    """An element-wise step. The value is one number, or has one for each element."""
    rows, columns = matrix.shape
    mask = eye(rows, columns, dtype=bool)
    if matrix.node.is_sparse:
        mask = Matrix.from_leaf(Eye(sparse=True), matrix.shape, mask.dtype)
    if rows < columns and value.ndim:
        value = value[:, None]
    elif rows == columns and value.ndim:
        own = diagonal(matrix.node, user_line())
        expr = _in_whole(value.node, own, MAX_DIAGONAL_STEPS)
        value = Matrix(expr, expr.shape)
    return under_mask(matrix, mask, value)


def _in_whole(expr: Expression, own: Expression, steps: int) -> Expression:
    """Steps on a matrix's `own` diagonal, as steps on the matrix, which then has no second use."""
    if expr == own:
        return own.inputs[0]
    if not (steps and isinstance(expr.op, TileWise)):
        return expr
    return expr.op.of([_in_whole(each, own, steps - 1) for each in expr.inputs], expr.origin)


def with_values(
    matrix: Matrix, indices: dict[int, Indices], value: Matrix, shape: tuple[int, ...]
) -> Matrix:
    """The value broadcasts to `shape`, which is that of what the indices select."""
    if len(indices) == 2:
        if is_diagonal(matrix, indices[0], indices[1]):
            return with_diagonal(matrix, value)
        axis = axis_along(matrix, indices[0], indices[1])
        if axis is not None and len(shape) == 1 and not matrix.node.is_sparse:
            return _with_one_in_each_line(matrix, indices[axis], value, axis)
    target = Target(matrix, indices, shape)
    values = target.values(value)
    adds_dense_lines = not values.node.is_sparse and value.node.op != Full(0)
    if target.is_flat or (matrix.node.is_sparse and adds_dense_lines):
        is_hit = target.scattered("add", full(values.shape, True))
        if not isinstance(value.node.op, Full):
            value = target.scattered(LAST, values)
        return under_mask(matrix, is_hit, value)
    owners = _last_positions(target.positions, matrix.shape[target.axis])
    if value.size == 1 or isinstance(value.node.op, Full):
        value = spread(value, ())
    elif len(values) == 1:
        value = target.oriented(values.node)
    elif matrix.ndim == 1 or not fits_any_length(value.shape, matrix, target.axis):
        value = target.oriented(PickRows().of(values.node, owners.node, user_line()))
    return under_mask(matrix, target.oriented((owners >= 0).node), value)


def _last_positions(positions: Matrix, length: int) -> Matrix:
    """For each line of an axis, the last place in a column of positions that names it, or less
    than zero."""
    if len(positions) == 1:
        return where(arange(length)[:, None] == positions, 0, -1)
    places = arange(len(positions))[:, None]
    return apply_operator(Scatter("maximum", False), (length, 1), positions, places, dtype=int)


def _with_one_in_each_line(matrix: Matrix, index: Indices, value: Matrix, axis: int) -> Matrix:
    """As in `P[np.arange(n), y] = 0`, which is an element-wise step."""
    positions, _ = aligned(positions_of(index, matrix.shape[axis]), 0, matrix.labels[1 - axis])
    numbers = arange(matrix.shape[axis])
    if axis == 0:
        return under_mask(matrix, numbers[:, None] == positions, value)
    return under_mask(matrix, numbers == positions[:, None], value.reshape(-1, 1))


class Target:
    """The elements or the whole lines of a matrix that some indices name."""

    def __init__(self, matrix: Matrix, indices: dict[int, Indices], shape: tuple[int, ...]) -> None:
        self._matrix, self._shape = matrix, shape
        self.is_flat, self.axis = len(indices) == 2, min(indices)
        if self.is_flat:
            positions = flat_positions(matrix, *_in_order_of_lines(matrix, indices))
        else:
            positions = positions_of(indices[self.axis], matrix.shape[self.axis])
        self.positions = positions.drop_labels().reshape(positions.size, 1)

    def values(self, value: Matrix) -> Matrix:
        """With a row for each position."""
        whole, count = spread(value, self._shape).drop_labels(), len(self.positions)
        if self.is_flat or self._matrix.ndim == 1:
            return spread(value if isinstance(value.node.op, Full) else whole.ravel(), (count, 1))
        return (whole.T if self.axis else whole).reshape(count, self._matrix.shape[1 - self.axis])

    def oriented(self, lines: Expression) -> Matrix:
        """From rows that stand for the matrix's lines."""
        result = Matrix(lines, lines.shape)
        if self._matrix.ndim == 1:
            return result.reshape(len(result))
        return result.T if self.axis else result

    def scattered(self, name: str, values: Matrix) -> Matrix:
        """With the matrix's shape."""
        matrix, operands = self._matrix, (self.positions.node, values.node)
        is_few = matrix.size >= MIN_SPARSE_ELEMENTS and values.size < MAX_SPARSE_SHARE * matrix.size
        is_sparse = matrix.node.is_sparse or (is_few and min(matrix.node.shape) > 1)
        op = Scatter(name, self.is_flat, is_sparse and name in ("add", LAST))
        shape = as_rows(matrix, self.axis).shape
        return self.oriented(Expression(op, operands, shape, values.dtype, user_line()))

    def total(self, name: str, values: Matrix, dtype: np.dtype[Any]) -> Matrix:
        """The sum or the product at each place, in a dtype of 64 bits."""
        totals, op = self.scattered(name, values.astype(dtype)), values.node.op
        is_small = values.dtype.itemsize <= 4 or (isinstance(op, Full) and abs(op.value) < 2**31)
        if dtype.kind == "f" or (name == "add" and is_small):
            return totals
        return unwrapped(totals, self.scattered(name, values.astype(float)))


def _in_order_of_lines(matrix: Matrix, indices: dict[int, Indices]) -> list[Indices]:
    """An index with ids that goes through every line is matched with the matrix, as in a read."""
    pair = [indices[0], indices[1]]
    if (axis := axis_along(matrix, *pair)) is not None and isinstance(index := pair[axis], Matrix):
        pair[axis], _ = aligned(index, 0 if axis else -1, matrix.labels[1 - axis])
    return pair


def unwrapped(totals: Matrix, reals: Matrix) -> Matrix:
    expr = Unwrapped().of([totals.node, reals.node], user_line())
    return Matrix(expr, totals.shape, totals.labels)
