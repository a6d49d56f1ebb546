"""Lets `x -= y` change a matrix and its views, although expressions are immutable."""

import math
import threading
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from cumulon.plans.ir.expression import Expression, Scope, transform
from cumulon.plans.ir.leaves import Full
from cumulon.plans.operators.selections import Take, stack
from cumulon.plans.operators.tilewise import transpose, ufunc
from cumulon.tiles.errors import BadValueError

OPEN_LOOPS: ContextVar[Scope] = ContextVar("open loops", default=())
"""The calls of `iterate` whose step is being traced."""


class _Live(threading.local):
    """The views that this thread has made and that still exist, oldest first."""

    def __init__(self) -> None:
        self.views, self.numbers = WeakValueDictionary[int, "View"](), count()


_LIVE = _Live()


class _Window(NamedTuple):
    rows: range
    columns: range
    flipped: bool = False

    def overlaps(self, other: "_Window") -> bool:
        return _may_meet(self.rows, other.rows) and _may_meet(self.columns, other.columns)


@dataclass(eq=False, slots=True)
class _Base:
    """What a matrix and its views share, as NumPy's share memory."""

    expr: Expression
    loops: Scope
    writes: list[_Window] = field(default_factory=list)


class View:
    """The current value of a matrix, or of part of one."""

    __slots__ = ("__weakref__", "_base", "_expr", "_seen_writes", "_window")

    def __init__(
        self, expr: Expression, within: tuple[_Base, _Window] | None = None, is_live: bool = True
    ) -> None:
        rows, columns = map(range, expr.shape)
        self._base, self._window = within or (_Base(expr, OPEN_LOOPS.get()), _Window(rows, columns))
        self._expr, self._seen_writes = expr, len(self._base.writes)
        if is_live:
            _LIVE.views[next(_LIVE.numbers)] = self

    @property
    def expr(self) -> Expression:
        base, window = self._base, self._window
        if self._seen_writes < len(base.writes):
            if any(map(window.overlaps, base.writes[self._seen_writes :])):
                origin = base.expr.origin
                rows = Take.of_rows(window.rows).of(base.expr, origin)
                flipped = Take.of_rows(window.columns).of(transpose(rows), origin)
                self._expr = flipped if window.flipped else transpose(flipped)
            self._seen_writes = len(base.writes)
        return self._expr

    @property
    def is_contiguous(self) -> bool:
        """Whether this row or column would be contiguous, if its matrix were in C order."""
        rows, columns, _ = self._window
        if len(rows) > 1:
            return rows.step == 1 and self._base.expr.shape[1] == 1
        return len(columns) <= 1 or columns.step == 1

    def is_same(self, other: "View") -> bool:
        return self._base is other._base and self._window == other._window

    def transposed(self) -> "View":
        window = self._window._replace(flipped=not self._window.flipped)
        return View(transpose(self.expr), (self._base, window))

    def part(self, expr: Expression, rows: range, columns: range) -> "View":
        """`expr` holds those rows and columns, perhaps turned from a column into a row."""
        window = self._window
        is_turned = expr.shape != (len(rows), len(columns))
        if window.flipped:
            rows, columns = columns, rows
        rows, columns = _within(window.rows, rows), _within(window.columns, columns)
        return View(expr, (self._base, _Window(rows, columns, window.flipped != is_turned)))

    def write(self, expr: Expression, origin: str) -> None:
        base, window = self._base, self._window
        if len(base.loops) < len(OPEN_LOOPS.get()):
            raise BadValueError(
                f"{origin}: the step of cm.iterate is called only once, so it cannot change a "
                "matrix from outside in place. Make that matrix part of the state"
            )
        part = transpose(expr) if window.flipped else expr
        if part.is_sparse and not base.expr.is_sparse and part.shape != base.expr.shape:
            # One sparse part would make the whole matrix sparse.
            part = ufunc("add", [part, Expression(Full(0), (), (1, 1), part.dtype, origin)], origin)
        band = Take.of_rows(window.rows).of(base.expr, origin)
        band = transpose(_with_rows(transpose(band), window.columns, transpose(part), origin))
        base.expr = _with_rows(base.expr, window.rows, band, origin)
        base.writes.append(window)
        self._expr, self._seen_writes = expr, len(base.writes)


def live_expressions() -> list[Expression]:
    """Those of the matrices that the program still holds."""
    return [expr for view in _LIVE.views.values() for expr in (view.expr, view._base.expr)]


def replace_in_live_views(replacements: Mapping[Expression, Expression]) -> None:
    """Each by another with the same values."""
    views = list(_LIVE.views.values())
    old = [expr for view in views for expr in (view.expr, view._base.expr)]
    new = iter(transform(old, replacements.get))
    for view in views:
        view._expr, view._base.expr = next(new), next(new)


def _within(outer: range, inner: range) -> range:
    return outer[inner.start :: inner.step][: len(inner)] or range(0)


def _may_meet(first: range, second: range) -> bool:
    if not (first and second) or (first.start - second.start) % math.gcd(first.step, second.step):
        return False
    (low, high), (start, end) = (sorted((each[0], each[-1])) for each in (first, second))
    return low <= end and start <= high


def _with_rows(whole: Expression, rows: range, part: Expression, origin: str) -> Expression:
    length = whole.shape[0]
    if rows == range(length):
        return part
    if not rows:
        return whole
    if rows == range(rows[0], rows[-1] + 1):
        above, below = (
            Take.of_rows(rest).of(whole, origin)
            for rest in (range(rows[0]), range(rows[-1] + 1, length))
        )
        return stack([expr for expr in (above, part, below) if expr.shape[0]], origin)
    order = np.arange(length)
    order[np.arange(rows.start, rows.stop, rows.step)] = np.arange(length, length + len(rows))
    return Take.of_rows(order).of(stack([whole, part], origin), origin)
