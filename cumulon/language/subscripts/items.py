"""`X[key]` for a key with arrays, `X[key] = value` and `ufunc.at(X, key, value)`."""

from functools import cache
from typing import Any

import numpy as np

from cumulon.language.matrix import Matrix, aligned, apply, asarray
from cumulon.language.origins import user_line
from cumulon.language.semantics.counters import has_moving_slice
from cumulon.language.semantics.indexing import is_basic
from cumulon.language.semantics.patches import densified
from cumulon.language.sources import full
from cumulon.language.subscripts.counted import through_windows
from cumulon.language.subscripts.keys import Indices, Subscript, parse
from cumulon.language.subscripts.masked import Masked, Postponed, fits_any_length, postponed
from cumulon.language.subscripts.reading import taken
from cumulon.language.subscripts.writing import Target, spread, under_mask, with_values
from cumulon.plans.ir.expression import Expression
from cumulon.plans.ir.leaves import Full
from cumulon.tiles.errors import BadValueError, NoLazyFormError

_JOINED_BY = {"subtract": "add", "logical_or": "add", "logical_and": "minimum"}
_JOINED_BY |= {name: name for name in ("add", "multiply", "minimum", "maximum")}
_JOINED_BY |= {"logical_xor": "add"}
"""For `ufunc.at`: how the values of one position are joined before they meet the matrix."""


def get_item(matrix: Matrix, key: Any) -> Matrix:
    if counted := through_windows(matrix, key):
        return counted[0][counted[1]]
    subscript = parse(matrix, key)
    part, arrays = subscript.part, subscript.arrays
    if (mask := subscript.mask) is not None:
        copies = Subscript(part.copy(), {axis: each.copy() for axis, each in arrays.items()}, ())
        select = cache(lambda: taken(copies.part, copies.indices()))
        if not any(isinstance(each, Matrix) for each in arrays.values()):
            return select()
        return Masked(Postponed(copies.part, mask, subscript.masked_axis, select, user_line()))
    result = taken(part, subscript.indices())
    if result.shape and not any(each.ndim for each in arrays.values()):
        result = _as_view(result, part, {axis: each.copy() for axis, each in arrays.items()})
    return result[subscript.new_axes] if None in subscript.new_axes else result


def _as_view(line: Matrix, matrix: Matrix, indices: dict[int, Indices]) -> Matrix:
    """An integer gives a view, even a lazy one."""

    def read(whole: Expression) -> Expression:
        return taken(Matrix(whole, whole.shape), indices).node

    def write(whole: Expression, new: Expression) -> Expression:
        value = Matrix(new, line_shape)
        return with_values(Matrix(whole, whole.shape), indices, value, line_shape).node

    line_shape = line.shape
    return Matrix(matrix._view.derived(line.node, read, write), line.shape, line.labels)


def set_item(matrix: Matrix, key: Any, value: Any) -> None:
    if has_moving_slice(key) and (counted := through_windows(matrix, key)):
        matrix, key = counted
    if all(map(is_basic, key if isinstance(key, tuple) else (key,))):
        _set_all(matrix._part(key), value)
        return
    subscript = parse(matrix, key)
    part, mask = subscript.part, subscript.mask
    if mask is not None and (whole := _for_whole(value, subscript, mask)) is not None:
        write(part, under_mask(part, mask, whole))
        return
    indices = subscript.indices()
    shape, fitted = _for_selection(_as_matrix(value, part.dtype), subscript, indices)
    write(part, with_values(part, indices, fitted, shape))


def write(matrix: Matrix, value: Matrix) -> None:
    """A dense matrix stays dense."""
    expr = value.node if matrix.node.is_sparse else densified(value.node, user_line())
    matrix._view.write(expr, user_line())


def _set_all(part: Matrix, value: Any) -> None:
    # Python ends `x[1:] += y` by assigning the view, which has already changed x.
    if isinstance(value, Matrix) and value._view.is_same(part._view):
        return
    fitted = _fitted(_as_matrix(value, part.dtype), part)
    if part.node.is_sparse and fitted.node.op == Full(0):
        write(part, under_mask(part, full((), True), fitted))
    else:
        write(part, spread(fitted, part.shape))


def _for_whole(value: Any, subscript: Subscript, mask: Matrix) -> Matrix | None:
    """The value for all of the matrix, if that takes no knowledge of what the mask selects."""
    part, axis = subscript.part, subscript.masked_axis
    if (later := postponed(value)) and later.axis == axis and later.is_for(part, mask):
        value = later.whole
    elif not fits_any_length(np.shape(value), part, axis):
        return None
    return _fitted(_as_matrix(value, part.dtype), part)


def _for_selection(
    value: Matrix, subscript: Subscript, indices: dict[int, Indices]
) -> tuple[tuple[int, ...], Matrix]:
    """The shape that the indices select, and the value, so that it broadcasts to that."""
    selection = taken(subscript.part, indices)
    if None not in (key := subscript.new_axes):
        return selection.shape, _fitted(value, selection)
    with_new_axes = selection[key]
    whole = spread(_fitted(value, with_new_axes), with_new_axes.shape)
    return selection.shape, whole.reshape(selection.shape)


def _as_matrix(value: Any, dtype: Any) -> Matrix:
    return full((), value, dtype) if np.isscalar(value) else asarray(value, dtype)


def _fitted(value: Matrix, target: Matrix) -> Matrix:
    """In the order of the target's ids, and with no more dimensions."""
    given = value.shape
    while value.ndim > target.ndim and value.shape[0] == 1:
        value = value.reshape(value.shape[1:])
    ends = list(zip(value.shape[::-1], target.shape[::-1], strict=False))
    if value.ndim > target.ndim or any(length not in (1, room) for length, room in ends):
        raise BadValueError(f"{user_line()}: cannot assign shape {given} to shape {target.shape}")
    for axis in range(-value.ndim, 0):
        if value.shape[axis] == target.shape[axis]:
            value, _ = aligned(value, axis, target.labels[axis])
    return value.drop_labels()


def apply_at(name: str, matrix: Any, key: Any, value: Any = None) -> None:
    """As `ufunc.at`, where each repeat of an index counts."""
    if not isinstance(matrix, Matrix) or name not in _JOINED_BY:
        raise NoLazyFormError
    dtype, given = matrix.dtype, _as_matrix(value, bool if name.startswith("logical") else None)
    kind = apply(name, [full((), 0, dtype), given]).dtype.kind
    # NumPy would round after each repeat.
    if kind != dtype.kind and not {dtype.kind, given.dtype.kind} <= {"i", "u"}:
        raise NoLazyFormError
    subscript = parse(matrix, key)
    part, indices = subscript.part, subscript.indices()
    if not indices:
        part = matrix._part(key)
        write(part, apply(name, [part, _fitted(given, part)]).astype(dtype))
        return
    shape, fitted = _for_selection(given, subscript, indices)
    target = Target(part, indices, shape)
    write(part, _joined(name, part.drop_labels(), target, target.values(fitted)).astype(dtype))


def _joined(name: str, matrix: Matrix, target: Target, values: Matrix) -> Matrix:
    joined_by = _JOINED_BY[name]
    if name == "logical_xor":
        return apply(name, [matrix, target.total("add", values, np.dtype(int)) % 2 == 1])
    if matrix.dtype.kind == "b" or joined_by in ("minimum", "maximum"):
        return apply(name, [matrix, target.scattered(joined_by, values.astype(matrix.dtype))])
    wide = float if matrix.dtype.kind == "f" else np.uint64 if matrix.dtype == np.uint64 else int
    return apply(name, [matrix, target.total(joined_by, values, np.dtype(wide))])
