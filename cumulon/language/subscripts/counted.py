"""`X[i]` and `X[i * 64 : (i + 1) * 64]` for a loop's counter, which read only those rows' tiles."""

from typing import Any

from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.semantics.counters import index_window
from cumulon.language.semantics.views import OPEN_LOOPS
from cumulon.language.sources import arange
from cumulon.language.subscripts.writing import with_values
from cumulon.plans.ir.expression import Expression
from cumulon.plans.operators.iterations import Window


def through_windows(matrix: Matrix, key: Any) -> tuple[Matrix, tuple[Any, ...]] | None:
    """A view of what the counters pick, and the key that is left to apply to it. None for a key
    without a counter."""
    items, view = [*(key if isinstance(key, tuple) else [key])], matrix
    places = [at for at, item in enumerate(items) if item is not None and item is not Ellipsis]
    if not OPEN_LOOPS.get() or len(places) > matrix.ndim:
        return None
    dots = next((at for at, item in enumerate(items) if item is Ellipsis), len(items))
    for number, at in enumerate(places):
        axis, item = number if at < dots else matrix.ndim - len(places) + number, items[at]
        if window := index_window(item, matrix.shape[axis], user_line()):
            start, items[at] = (item.start, slice(None)) if isinstance(item, slice) else (item, 0)
            view = _view(view, axis, window, start.copy())
    return None if view is matrix else (view, tuple(items))


def _view(matrix: Matrix, axis: int, window: Window, start: Matrix) -> Matrix:
    shape, labels, origin = [*matrix.shape], [*matrix.labels], user_line()
    shape[axis], labels[axis] = window.size, None

    def read(whole: Expression) -> Expression:
        return window.of(whole, origin, axis + 2 - matrix.ndim)

    def write(whole: Expression, new: Expression) -> Expression:
        value, rows = Matrix(new, tuple(shape)), start + arange(window.size)
        return with_values(Matrix(whole, matrix.shape), {axis: rows}, value, value.shape).node

    return Matrix(matrix._view.derived(read(matrix.node), read, write), tuple(shape), labels)
