"""`X[mask]` for a lazy mask, whose length is found only once something needs it.

Until then, element-wise steps also apply to the whole matrix. So `X[mask] += 1` and
`X[mask] = np.log(Y[mask])` are a `where`, and compute nothing.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from cumulon.language.matrix import Matrix, apply, asarray
from cumulon.language.origins import user_line
from cumulon.tiles.errors import BadTypeError, TooLargeError

MAX_STEPS = 8
"""A `where` discards the integer faults of only so many steps and casts."""
_NEED_COUNTS = "power", "left_shift", "right_shift"


class Postponed(NamedTuple):
    whole: Matrix
    """It has the values wherever the mask holds."""
    mask: Matrix
    axis: int | None
    """The axis of unknown length; None if the mask covers every axis, and so gives a vector."""
    select: Callable[[], Matrix]
    origin: str
    steps: int = 0

    def is_for(self, matrix: Matrix, mask: Matrix) -> bool:
        has_mask = (self.mask.shape, self.mask.node) == (mask.shape, mask.node)
        return has_mask and self.whole.shape == matrix.shape


def fits_any_length(shape: tuple[int, ...], whole: Matrix, axis: int | None) -> bool:
    """Whether that shape broadcasts to what a mask selects, however much that is."""
    if axis is None:
        return shape in ((), (1,))
    lengths = (1, 1, *shape)[-2:]
    return len(shape) <= 2 and lengths[axis] == 1 and lengths[~axis] in (1, whole.shape[~axis])


def postponed(value: Any) -> Postponed | None:
    return value.postponed if isinstance(value, Masked) else None


def _in_place(name: str, function: np.ufunc) -> Callable[..., Matrix]:
    def method(self: "Masked", other: Any) -> Matrix:
        result = postponed(self._applied_later(function.__name__, (self, other)))
        if not (result and np.can_cast(result.whole.dtype, dtype := self.dtype, "same_kind")):
            changed: Matrix = getattr(Matrix, name)(self, other)
            return changed
        self.postponed = result._replace(
            whole=result.whole.astype(dtype), select=cache(lambda: result.select().astype(dtype))
        )
        return self

    return method


class Masked(Matrix):
    """It becomes a plain matrix when one of `Matrix`'s own attributes is first read."""

    __slots__ = ("postponed",)

    def __init__(self, postponed: Postponed) -> None:
        self.postponed: Postponed | None = postponed

    def __getattr__(self, name: str) -> Any:
        if name not in Matrix.__slots__ or not self.postponed:
            raise AttributeError(f"'Matrix' object has no attribute {name!r}")
        try:
            selected = self.postponed.select()
        except (BadTypeError, TooLargeError) as error:
            # The line to change is the one with the mask.
            raise type(error)(str(error).replace(user_line(), self.postponed.origin, 1)) from None
        super().__init__(selected.node, selected.shape, selected.labels)
        self.postponed = None
        return getattr(self, name)

    @property
    def dtype(self) -> np.dtype[Any]:
        return (self.postponed.whole if self.postponed else self.node).dtype

    def _applied_later(self, name: str, arguments: Sequence[Any]) -> Matrix | None:
        if not (own := self.postponed):
            return None
        found = list(map(postponed, arguments))
        for argument, other in zip(arguments, found, strict=True):
            if other and (other.axis != own.axis or not other.is_for(own.whole, own.mask)):
                return None
            if not (other or fits_any_length(np.shape(argument), own.whole, own.axis)):
                return None
        if (steps := 1 + max(each.steps for each in found if each)) > MAX_STEPS:
            return None
        # No `where` discards the error of a negative exponent or shift.
        if name in _NEED_COUNTS and found[-1] and found[-1].whole.dtype.kind == "i":
            return None
        # The operands may change in place before the selection is made.
        kept = [other or _as_it_is(each) for each, other in zip(arguments, found, strict=True)]
        whole = apply(name, [each.whole if isinstance(each, Postponed) else each for each in kept])

        def select() -> Matrix:
            return apply(name, [e.select() if isinstance(e, Postponed) else e for e in kept])

        return Masked(own._replace(whole=whole, select=cache(select), steps=steps))

    __iadd__, __isub__ = _in_place("__iadd__", np.add), _in_place("__isub__", np.subtract)
    __imul__, __ipow__ = _in_place("__imul__", np.multiply), _in_place("__ipow__", np.power)
    __itruediv__ = _in_place("__itruediv__", np.divide)
    __ifloordiv__ = _in_place("__ifloordiv__", np.floor_divide)
    __imod__, __iand__ = _in_place("__imod__", np.remainder), _in_place("__iand__", np.bitwise_and)
    __ior__, __ixor__ = _in_place("__ior__", np.bitwise_or), _in_place("__ixor__", np.bitwise_xor)


def _as_it_is(operand: Any) -> Any:
    return operand if np.isscalar(operand) else asarray(operand).copy()
