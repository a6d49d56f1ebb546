"""The classes and the weights of logistic regression's samples."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cumulon.algorithms._common.arguments import align_by_ids, integer, vector
from cumulon.algorithms._common.guards import require
from cumulon.language.building import with_labels
from cumulon.language.functions import concat, where
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.needed_values import cheap_values
from cumulon.language.origins import user_line
from cumulon.language.semantics.labels import is_pandas, pandas_labels
from cumulon.language.sources import arange, full, zeros
from cumulon.language.ufuncs import isfinite
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.sparse import as_dense


def numbered(y: Any, classes: Any) -> tuple[Matrix, Any, NDArray[Any] | None]:
    """y and `classes` as numbers; and if y holds text, the names that its numbers stand for."""
    dtype = object if isinstance(y, list | tuple) else None
    values = np.empty(0) if isinstance(y, Matrix) else np.asarray(y, dtype)
    if values.dtype.kind not in "OUT" or not all(isinstance(each, str) for each in values.flat):
        return asarray(y), classes, None
    names, codes = np.unique(values.astype(str), return_inverse=True)
    if np.iterable(classes):
        if sorted(map(str, classes)) != names.tolist():
            raise BadValueError(f"{user_line()}: classes must list the labels of y, each once")
        classes = None
    return with_labels(asarray(codes), *(pandas_labels(y) if is_pandas(y) else ())), classes, names


def find_classes(given: Any, y: Matrix, as_passed: Matrix) -> Matrix:
    """The labels in y, in order. Only their number enters the program, and the run finds them. So a
    plan that was made for a placeholder fits the data."""
    if given is None:
        return _distinct(y, _count_classes(as_passed))
    if not (listed := asarray(given)).ndim:
        return _distinct(y, integer("classes", given, 2, len(y)))
    if listed.ndim > 1 or not 2 <= len(listed) <= len(y):
        raise BadValueError(
            f"{user_line()}: classes must list from 2 to {len(y):,} labels, or be their number"
        )
    found = _distinct(y, len(listed))
    are_listed = (found[:, None] == listed.drop_labels()).any(axis=1)
    return require(found, are_listed, "y holds a label that is not in classes")


def _count_classes(y: Matrix) -> int:
    """Two, unless a cheap look shows more. The run checks it."""
    if y.dtype == bool or (values := cheap_values(y.node)) is None:
        return 2
    values = as_dense(values)
    low, high = values.min(), values.max()
    if not np.isfinite([low, high]).all() or ((values == low) | (values == high)).all():
        return 2
    if ((labels := np.unique(values)) % 1).any():
        raise BadValueError(
            f"{user_line()}: y holds {len(labels):,} different numbers, some of them fractions. "
            "If they are labels and not measurements, pass classes="
        )
    return len(labels)


def _distinct(y: Matrix, count: int) -> Matrix:
    low, high = y.min(), y.max()
    message = (
        f"y must hold exactly {'two' if count == 2 else count} classes, and no NaN. For another "
        "number, pass it or the labels as classes="
    )
    if count == 2:
        both = concat([low.reshape(1), high.reshape(1)])
        return require(both, ((y == low) != (y == high)).all(), message)

    def step(old: tuple[Matrix, Matrix, Matrix]) -> tuple[Matrix, Matrix, Matrix]:
        found, last, place = old
        following = where(y > last, y, high).min()
        return where(arange(count) > place, following, found), following, place + 1

    start = zeros(count, y.dtype) + low, low, full((), 0)
    found: Matrix = iterate(step, start, count - 1).state[0]
    return require(found, (found[-2] < high) & (found[-1] == high), message)


def sample_weights(given: Any, table: Matrix, y: Matrix, classes: Matrix) -> Matrix:
    """One for each row of `table`. A class without weight would have no finite intercept."""
    weights = align_by_ids(given, table, 0).astype(float)
    weights = vector("sample_weight", weights, len(y)) if weights.ndim else zeros(len(y)) + weights
    is_valid = isfinite(weights.sum()) & (weights.min() >= 0)
    is_valid = require(is_valid, is_valid, "sample_weight holds negative values, NaN or infinity")
    has_weight = ((y[:, None] == classes) & (weights[:, None] > 0)).any(axis=0)
    is_valid = require(is_valid, has_weight, "sample_weight is 0 throughout one of the classes")
    return where(is_valid, weights, 0)
