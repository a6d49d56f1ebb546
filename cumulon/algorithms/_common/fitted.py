"""What the results' `predict` and `transform` share."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from cumulon.algorithms._common.arguments import align_by_ids, with_shape
from cumulon.language.building import with_labels
from cumulon.language.matrix import Matrix, aligned, asarray
from cumulon.language.origins import user_line
from cumulon.language.semantics.labels import AxisLabels, known
from cumulon.tiles.errors import BadValueError


class Fitted:
    """A base for named tuples, whose methods also work once the fields are arrays. Arrays have no
    ids, so the instance keeps those, with whatever else the fields do not say."""

    _labels: Mapping[tuple[str, tuple[int, ...]], tuple[AxisLabels, ...]] = {}
    """By each field's name and shape."""

    def __init__(self, *_: Any, **__: Any) -> None:
        fields = self._asdict()  # type: ignore[attr-defined]
        self._labels = {
            (name, value.shape): value.labels
            for name, value in fields.items()
            if isinstance(value, Matrix)
        }

    def _replace(self, /, **fields: Any) -> Self:
        changed: Self = super()._replace(**fields)  # type: ignore[misc]
        vars(changed).update(vars(self))
        return changed

    def _lazy(self, name: str) -> Matrix:
        """That field, with its ids."""
        if isinstance(value := getattr(self, name), Matrix):
            return value
        matrix = asarray(value)
        return with_labels(matrix, *self._labels.get((name, matrix.shape), matrix.labels))


def new_rows(name: str, value: Any, fitted: Matrix, axis: int = -1) -> Matrix:
    """A matrix with the columns along that axis of `fitted`, in its order and with its ids."""
    matrix, columns = asarray(value), fitted.shape[axis]
    if matrix.shape[1:] != (columns,) or not matrix.size:
        raise BadValueError(
            f"{user_line()}: {name} must be a matrix with rows, and {columns:,} columns as in the "
            f"fit, not of shape {matrix.shape}"
        )
    return in_fitted_order(matrix, 1, fitted.labels[axis])


def masked_rows(
    name: str, value: Any, mask: Any, fitted: Matrix, axis: int = -1
) -> tuple[Matrix, Matrix | None]:
    """`new_rows`, and where any mask of them is not zero, in the same order and without ids."""
    table = new_rows(name, given := asarray(value), fitted, axis)
    if mask is None:
        return table, None
    mask = with_shape("mask", align_by_ids(mask, given, 0, 1), given.shape)
    return table, new_rows(
        "mask", with_labels(mask, *given.labels), fitted, axis
    ).drop_labels() != 0


def in_fitted_order(matrix: Matrix, axis: int, fitted: AxisLabels) -> Matrix:
    if not (ids := known(fitted)):
        return matrix
    # Elsewhere, X[:, ::-1] meets X by position, since both are parts of one axis.
    if known(matrix.labels[axis]) is not ids:
        matrix, _ = aligned(matrix, axis, dataclasses.replace(ids, source=copy.copy(ids.source)))
    return with_labels(matrix, *(ids if at == axis else matrix.labels[at] for at in range(2)))
