"""Takes from a matrix by index arrays, with the operator that reads the least."""

from typing import Any

from cumulon.language.matrix import Matrix, aligned
from cumulon.language.origins import user_line
from cumulon.language.semantics.indexing import require_two_dimensions
from cumulon.language.subscripts.keys import (
    Indices,
    axis_along,
    common_shape,
    counts_up,
    flat_positions,
    is_diagonal,
    positions_of,
)
from cumulon.plans.ir.expression import Expression
from cumulon.plans.operators.indexed.picks import PickAlong, PickElements, PickRows
from cumulon.plans.operators.selections import diagonal
from cumulon.plans.operators.tilewise import transpose


def taken(matrix: Matrix, indices: dict[int, Indices]) -> Matrix:
    """A copy. `indices` has them for one axis or both."""
    if len(indices) == 2:
        return _at_pairs(matrix, indices[0], indices[1])
    ((axis, index),) = indices.items()
    require_two_dimensions(matrix.ndim - 1 + index.ndim, user_line())
    if index.ndim == 2:
        return at_flat(matrix, positions_of(index, matrix.size))
    if not isinstance(index, Matrix):
        return matrix[(*[slice(None)] * axis, index)]
    positions = as_column(positions_of(index, matrix.shape[axis]))
    expr = PickRows().of(as_rows(matrix, axis), positions, user_line())
    shape = (*matrix.shape[:axis], *index.shape, *matrix.shape[axis + 1 :])
    labels = (*matrix.labels[:axis], *index.labels, *matrix.labels[axis + 1 :])
    is_turned = axis == matrix.ndim - 1 and index.ndim == 1
    return Matrix(transpose(expr) if is_turned else expr, shape, labels)


def as_rows(matrix: Matrix, axis: int) -> Expression:
    """Its expression, with that axis down the rows."""
    return transpose(matrix.node) if axis == matrix.ndim - 1 else matrix.node


def as_column(vector: Matrix) -> Expression:
    return transpose(vector.node) if vector.ndim else vector.node


def _at_pairs(matrix: Matrix, rows: Indices, columns: Indices) -> Matrix:
    shape = common_shape(rows, columns)
    if not rows.ndim:
        return taken(taken(matrix, {0: rows}), {0: columns})
    if not columns.ndim:
        return taken(taken(matrix, {1: columns}), {0: rows})
    if rows.shape[1:] == (1,) and columns.shape[:-1] in ((), (1,)):
        return _block(matrix, rows.reshape(-1), columns.reshape(-1))
    if is_diagonal(matrix, rows, columns):
        return Matrix(diagonal(matrix.node, user_line()), shape, matrix.labels[:1])
    if (axis := axis_along(matrix, rows, columns)) is None:
        return at_flat(matrix, flat_positions(matrix, rows, columns))
    positions = positions_of((rows, columns)[axis], matrix.shape[axis])
    if positions.ndim == 2:
        return along(matrix, positions, axis)
    key: Any = (slice(None), None) if axis else None
    return along(matrix, positions[key], axis).reshape(shape).copy()


def _block(matrix: Matrix, *indices: Indices) -> Matrix:
    for axis, index in enumerate(indices):
        if not counts_up(index, matrix.shape[axis]):
            matrix = taken(matrix, {axis: index})
    return matrix.copy()


def along(matrix: Matrix, positions: Matrix, axis: int) -> Matrix:
    """From each line along that axis, what the same line of the positions names."""
    positions, shared = aligned(positions, 1 - axis, matrix.labels[1 - axis])
    expr = PickAlong().of(as_rows(matrix, axis), as_rows(positions, axis), user_line())
    if axis:
        return Matrix(transpose(expr), positions.shape, (shared, positions.labels[1]))
    return Matrix(expr, positions.shape, (positions.labels[0], shared))


def at_flat(matrix: Matrix, positions: Matrix) -> Matrix:
    """The positions are counted row after row, and are in range."""
    # Tasks divide the rows of both, so a vector goes as a column.
    source, down = (transpose(e) if e.shape[0] == 1 else e for e in (matrix.node, positions.node))
    expr = PickElements().of(source, down, user_line())
    is_turned = expr.shape != positions.node.shape
    return Matrix(transpose(expr) if is_turned else expr, positions.shape, positions.labels)
