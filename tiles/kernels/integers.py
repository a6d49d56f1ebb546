"""Element-wise steps on integers that give the true value or raise, where NumPy's would wrap."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cumulon.tiles.grid import Tile
from cumulon.tiles.sparse import AnyTile, is_sparse

DIVISIONS = ("floor_divide", "remainder", "fmod", "reciprocal")
MAX_EXPONENT = 65
"""A larger power or shift of anything but 0, 1 and -1 overflows every dtype too."""

# For each ufunc that can overflow: its value in real numbers, and a bound on that from the largest
# magnitudes of its arguments.
_RULES: dict[str, tuple[Callable[..., Any], Callable[..., int]]] = {
    "add": (np.add, lambda a, b: a + b),
    "subtract": (np.subtract, lambda a, b: a + b),
    "multiply": (np.multiply, lambda a, b: a * b),
    "square": (np.square, lambda a: a * a),
    "negative": (np.negative, lambda a: a),
    "absolute": (np.absolute, lambda a: a),
    "floor_divide": (np.divide, lambda a, _: a),
    "power": (np.power, lambda a, b: a ** min(b, MAX_EXPONENT)),
    "left_shift": (
        lambda a, b: a * np.exp2(np.minimum(b, MAX_EXPONENT)),
        lambda a, b: a << min(b, MAX_EXPONENT),
    ),
}


def overflow(what: str, dtype: np.dtype[Any]) -> OverflowError:
    wider = ".astype(float)" if dtype == np.int64 else ".astype('int64') or .astype(float)"
    return OverflowError(f"{what} does not fit {dtype}. Convert the operands first, with {wider}")


def extremes(tile: AnyTile) -> tuple[int, int]:
    """Bounds on a tile of integers. They include zero."""
    values = tile.data if is_sparse(tile) else tile
    low = int(values.min(initial=0)) if values.dtype.kind == "i" else 0
    return low, int(values.max(initial=0))


def magnitude(tile: AnyTile) -> int:
    low, high = extremes(tile)
    return max(-low, high)


def require_fit(values: AnyTile, dtype: np.dtype[Any]) -> None:
    """Before a cast. One to integers may drop a fraction, and nothing else."""
    if dtype.kind not in "iu" or values.dtype.kind not in "iuf" or np.can_cast(values.dtype, dtype):
        return
    stored, limits = values.data if is_sparse(values) else values, np.iinfo(dtype)
    for value in (stored.min(initial=0).item(), stored.max(initial=0).item()):
        if not limits.min - 1 < value < limits.max + 1:
            raise OverflowError(
                f"{value} does not fit {dtype}. Give .astype a wider dtype, or first replace such "
                "values with cm.where or cm.clip"
            )


def can_fail(name: str) -> bool:
    """Whether NumPy's function of that name can give an integer that is not the true value."""
    return name in _RULES or name in (*DIVISIONS, "right_shift", "gcd", "lcm", "where")


def require_true_result(name: str, arguments: Sequence[Any], dtype: np.dtype[Any]) -> None:
    """Before NumPy's function of that name is applied, with a result of that integer dtype."""
    limits = np.iinfo(dtype)
    if name == "where":
        for value in arguments[1:]:
            if isinstance(value, int) and not limits.min <= value <= limits.max:
                raise overflow(f"the constant {value}", dtype)
        return
    arrays = [np.asarray(argument) for argument in arguments]
    if not all(array.size for array in arrays):
        return
    if name in DIVISIONS and not arrays[-1].all():
        raise OverflowError(
            "an integer is divided by zero. Replace the zeros with cm.where, or convert the "
            "operands first, with .astype(float)"
        )
    if name.endswith("_shift") and arrays[1].min() < 0:
        raise ValueError("an integer is shifted by a negative count")
    if name in ("gcd", "lcm"):
        real = _gcd_or_lcm(name, *arrays)
    elif name in _RULES:
        in_reals, bound = _RULES[name]
        if dtype.kind == "u" and name == "subtract":
            if np.less(*arrays).any():
                raise overflow("a negative difference", dtype)
            return
        largest = 0 if dtype.kind == "u" and name == "negative" else limits.max
        if bound(*map(magnitude, arrays)) <= largest:
            return
        real = in_reals(*(array.astype(float) for array in arrays))
    else:
        return
    # A result that has wrapped is off by a multiple of 2**bits, which rounding cannot explain.
    if not (np.abs(real - getattr(np, name)(*arguments)) < 2.0 ** (limits.bits - 1)).all():
        raise overflow(f"a result of {name}", dtype)


def _gcd_or_lcm(name: str, first: Tile, second: Tile) -> Tile:
    divisor: Tile = np.abs(np.gcd(first, second).astype(float))
    return divisor if name == "gcd" else np.abs(first / np.maximum(divisor, 1) * second)
