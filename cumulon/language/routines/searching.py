"""Functions that look each element up among other values."""

from functools import reduce
from typing import Any

import numpy as np

from cumulon.language.functions import where
from cumulon.language.matrix import Matrix, asarray, has_lazy_items
from cumulon.language.origins import user_line
from cumulon.language.routines.sorting import sort
from cumulon.language.routines.stacking import full_like
from cumulon.language.ufuncs import isnan, logical_or, minimum
from cumulon.tiles.errors import BadValueError

MAX_COMPARED_VALUES = 32
"""`isin` compares each element with so many known values, in one pass. More are searched."""


def searchsorted(a: Any, v: Any, side: str = "left") -> Matrix:
    """For each element of `v`, how many of the sorted vector `a` are less.

    With `side="right"`, equal ones count too. It takes a pass over `v` for each halving of `a`.

    Examples
    --------
    >>> cm.searchsorted([10, 20, 30], [20, 25]).compute()
    array([1, 2])
    """
    ordered, values = asarray(a).drop_labels(), asarray(v)
    if ordered.ndim != 1:
        raise BadValueError(f"{user_line()}: searchsorted needs a vector, not {ordered.shape}")
    if side not in ("left", "right"):
        raise BadValueError(f"{user_line()}: side is 'left' or 'right', not {side!r}")
    count = full_like(values, 0, np.intp)
    for power in reversed(range(len(ordered).bit_length())):
        more = minimum(count + 2**power, len(ordered))
        last = ordered[more - 1]
        # NaN comes last in a sort.
        if side == "left":
            is_before = (last < values) | (isnan(values) & ~isnan(last))
        else:
            is_before = (last <= values) | isnan(values)
        count = where(is_before, more, count)
    return count


def isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Matrix:
    """Whether each element is among `test_elements`, or with `invert` is not.

    `assume_unique` and `kind` are NumPy's hints for speed, and change nothing.

    Examples
    --------
    >>> cm.isin(cm.arange(3), [2, 0]).compute()
    array([ True, False,  True])
    """
    values, wanted = asarray(element), asarray(test_elements).drop_labels().ravel()
    if not wanted.size:
        found = full_like(values, False, bool)
    elif wanted.size <= MAX_COMPARED_VALUES and _is_at_hand(test_elements):
        found = reduce(logical_or, (values == each for each in np.ravel(test_elements)))
    else:
        ordered = sort(wanted)
        found = ordered[minimum(searchsorted(ordered, values), wanted.size - 1)] == values
    return ~found if invert else found


def _is_at_hand(data: Any) -> bool:
    return not (isinstance(data, Matrix) or has_lazy_items(data) or hasattr(data, "tocsr"))
