"""Lines an argument up with the data by their ids. Inside an algorithm, all goes by position."""

from typing import Any

from cumulon.language.matrix import Matrix, aligned, asarray


def matched(value: Any, data: Matrix, *axes: int | None) -> Matrix:
    """`value` without ids, and with each axis in the order of the axis of `data` listed for it."""
    matrix = asarray(value)
    for own, axis in zip(range(matrix.ndim), axes, strict=False):
        # The caller complains of a wrong length.
        if axis is not None and matrix.shape[own] == data.shape[axis]:
            matrix, _ = aligned(matrix, own, data.labels[axis])
    return matrix.drop_labels()
