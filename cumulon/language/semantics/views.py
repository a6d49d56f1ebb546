"""Lets `x -= y` change a matrix and its views, although expressions are immutable."""

import math
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple
from weakref import WeakValueDictionary

from cumulon.language.semantics.patches import window_of, with_window
from cumulon.plans.ir.expression import Expression, Scope, transform
from cumulon.plans.operators.indexed.reshapes import reshaped
from cumulon.plans.operators.selections import Stack
from cumulon.plans.operators.tilewise import transpose, untransposed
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

    @classmethod
    def of_all(cls, expr: Expression) -> "_Window":
        return cls(range(expr.shape[0]), range(expr.shape[1]))

    def overlaps(self, other: "_Window") -> bool:
        return _may_meet(self.rows, other.rows) and _may_meet(self.columns, other.columns)


@dataclass(eq=False, slots=True)
class _Link:
    """How a view that is no window, such as a reshaped matrix, follows from another."""

    source: "View"
    read: Callable[[Expression], Expression]
    write: Callable[[Expression, Expression], Expression]
    """The source's new value, from its old one and the view's new one."""
    seen_writes: int


@dataclass(eq=False, slots=True)
class _Base:
    """What a matrix and its views share, as NumPy's share memory."""

    expr: Expression
    loops: Scope
    writes: list[_Window] = field(default_factory=list)
    link: _Link | None = None

    def read(self, window: _Window) -> Expression:
        expr = window_of(self.expr, window.rows, window.columns, self.expr.origin)
        return transpose(expr) if window.flipped else expr

    def catch_up(self) -> None:
        """With the writes to what it is linked to."""
        if link := self.link:
            source = link.source.expr
            if link.seen_writes < link.source._seen_writes:
                self.expr, link.seen_writes = link.read(source), link.source._seen_writes
                self.writes.append(_Window.of_all(self.expr))


class View:
    """The current value of a matrix, or of part of one."""

    __slots__ = ("__weakref__", "_base", "_expr", "_seen_writes", "_window")

    def __init__(
        self, expr: Expression, within: tuple[_Base, _Window] | None = None, is_live: bool = True
    ) -> None:
        self._base, self._window = within or (_Base(expr, OPEN_LOOPS.get()), _Window.of_all(expr))
        self._expr, self._seen_writes = expr, len(self._base.writes)
        if is_live:
            _LIVE.views[next(_LIVE.numbers)] = self

    @property
    def expr(self) -> Expression:
        base, window = self._base, self._window
        base.catch_up()
        if self._seen_writes < len(base.writes):
            if any(map(window.overlaps, base.writes[self._seen_writes :])):
                self._expr = base.read(window)
            self._seen_writes = len(base.writes)
        return self._expr

    @property
    def stride(self) -> int | None:
        """How far apart its elements would lie, if evenly, in a matrix that is in C order."""
        rows, columns, flipped = self._window
        axes = [(len(rows), rows.step * self._base.expr.shape[1]), (len(columns), columns.step)]
        axes = [axis for axis in (axes[::-1] if flipped else axes) if axis[0] > 1]
        if len(axes) == 2 and axes[0][1] != math.prod(axes[1]):
            return None
        return axes[-1][1] if axes else 1

    @property
    def is_transposed(self) -> bool:
        return self._window.flipped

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
        base, window = self._base, _Window(rows, columns, window.flipped != is_turned)
        # A row that was just written need not wait for the rest of its matrix.
        is_patched = base.writes and isinstance(untransposed(base.expr).op, Stack)
        return View(base.read(window) if is_patched else expr, (base, window))

    def reshaped(self, expr: Expression, may_copy: bool = True) -> "View":
        """`expr` holds its elements in another shape. It may be a copy where NumPy's is."""
        old, new, origin = self.expr.shape, expr.shape, expr.origin
        if old == new or (1 in old and 1 in new):
            return self.part(expr, *map(range, old))
        if may_copy and self.stride is None:
            return View(expr)
        return self.derived(
            expr,
            lambda source: reshaped(source, new, origin),
            lambda _, value: reshaped(value, old, origin),
        )

    def derived(
        self,
        expr: Expression,
        read: Callable[[Expression], Expression],
        write: Callable[[Expression, Expression], Expression],
    ) -> "View":
        """A view of all that `read` makes of this one, which is now `expr`."""
        base = _Base(expr, self._base.loops, link=_Link(self, read, write, self._seen_writes))
        return View(expr, (base, _Window.of_all(expr)))

    def write(self, expr: Expression, origin: str) -> None:
        base, window = self._base, self._window
        if len(base.loops) < len(OPEN_LOOPS.get()):
            raise BadValueError(
                f"{origin}: the step of cm.iterate is called only once, so it cannot change a "
                "matrix from outside in place. Make that matrix part of the state"
            )
        base.catch_up()
        part = transpose(expr) if window.flipped else expr
        base.expr = with_window(base.expr, window.rows, window.columns, part, origin)
        if link := base.link:
            link.source.write(link.write(link.source.expr, base.expr), origin)
            link.seen_writes = link.source._seen_writes
        base.writes.append(window)
        self._expr, self._seen_writes = expr, len(base.writes)


def live_expressions() -> list[Expression]:
    """Those of the matrices that the program still holds."""
    return _held_by(list(_LIVE.views.values()))


def replace_in_live_views(replacements: Mapping[Expression, Expression]) -> None:
    """Each by another with the same values."""
    views = list(_LIVE.views.values())
    new = iter(transform(_held_by(views), replacements.get))
    for view in views:
        view._expr, view._base.expr = next(new), next(new)


def _held_by(views: list[View]) -> list[Expression]:
    """Each view's expression and its base's. A list, since a view that catches up may add views."""
    return [expr for view in views for expr in (view.expr, view._base.expr)]


def _within(outer: range, inner: range) -> range:
    return outer[inner.start :: inner.step][: len(inner)] or range(0)


def _may_meet(first: range, second: range) -> bool:
    if not (first and second) or (first.start - second.start) % math.gcd(first.step, second.step):
        return False
    (low, high), (start, end) = (sorted((each[0], each[-1])) for each in (first, second))
    return low <= end and start <= high
