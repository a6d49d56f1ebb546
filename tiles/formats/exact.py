"""Finds the values that loading would change, so that they are refused.

A fraction becomes the nearest float. A whole number may be an id or a count, so it must stay exact.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.errors import BadValueError, OutOfRangeError

EXACT_BELOW = 2**53
"""float64 holds every whole number below this, and only some of the larger ones."""


def is_rounded(number: Any) -> bool:
    """Whether an int or a Decimal is so large that float64 changes it."""
    return bool(abs(number) >= EXACT_BELOW and float(number) != number)


def may_round(stored: np.dtype[Any], loaded: np.dtype[Any]) -> bool:
    """Of NumPy's promotions, only that of a 64-bit integer to a float loses digits."""
    return stored.kind in "iu" and stored.itemsize == 8 and loaded.kind == "f"


def first_rounded(integers: NDArray[Any]) -> int | None:
    """The flat position of the first 64-bit integer that float64 changes."""
    if max(int(integers.max(initial=0)), -int(integers.min(initial=0))) <= EXACT_BELOW:
        return None
    # The largest integers round up to a float that does not convert back.
    reals = np.minimum(integers.astype(np.float64), np.nextafter(np.iinfo(integers.dtype).max, 0))
    changed = np.flatnonzero(reals.astype(integers.dtype) != integers)
    return int(changed[0]) if changed.size else None


def rounding_problem(number: object) -> str:
    return f"{number} would change as float64, which holds whole numbers exactly up to 2^53"


def rounding_error(file: object, column: object, number: object, advice: str) -> BadValueError:
    return BadValueError(
        f"the matrix file {file}, column {column!r}: {rounding_problem(number)}. {advice}"
    )


def check_sums(what: str, matrix: Any) -> None:
    """Refuse a SciPy matrix whose repeated entries add up to more than its integers hold."""
    from scipy.sparse import coo_array

    if matrix.dtype.kind not in "iu" or getattr(matrix, "has_canonical_format", True):
        return
    limits, entries = np.iinfo(matrix.dtype), matrix.tocoo()
    reals = entries.data.astype(np.float64)
    if abs(reals).sum() < limits.max:
        return
    sums = coo_array((reals, entries.coords), shape=matrix.shape)
    sums.sum_duplicates()
    fits = float(limits.min) <= sums.data.min() and sums.data.max() < float(limits.max + 1)
    if sums.nnz < len(reals) and not fits:
        raise OutOfRangeError(f"{what} repeats an entry, and the sum does not fit {matrix.dtype}")
