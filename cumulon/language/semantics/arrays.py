"""Turns what a user hands to `asarray` into a NumPy or SciPy array, and a dtype."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cumulon.language.origins import user_line
from cumulon.language.semantics.labels import is_pandas
from cumulon.tiles.errors import (
    BadTypeError,
    BadValueError,
    CumulonError,
    NoLazyTypeError,
    from_numpy,
)
from cumulon.tiles.formats.exact import check_sums, first_rounded, may_round, rounding_problem
from cumulon.tiles.kernels.integers import require_fit
from cumulon.tiles.sources import check_supported
from cumulon.tiles.sparse import whole_sparse


def copy_of(data: Any, dtype: DTypeLike | None) -> Any:
    """The copy is the source from which lost tiles are made again, so it must not change."""
    if np.ma.is_masked(data):
        raise NoLazyTypeError(f"{user_line()}: the array has masked values; fill them first")
    try:
        if hasattr(data, "tocsr"):
            data = data.copy()
            if hasattr(data, "check_format"):
                # SciPy's constructors take any indices, and compiled kernels trust them.
                data.check_format(full_check=True)
            check_sums(f"{user_line()}: the sparse array", data)
            return whole_sparse(data) if data.ndim == 2 else data.toarray()
        if is_pandas(data) and dtype is None:
            return _from_pandas(data)
        if dtype is not None and np.dtype(dtype).kind in "iu":
            require_fit(np.asarray(data), np.dtype(dtype))
        return np.array(data, dtype)
    except CumulonError:
        raise
    except (ValueError, TypeError, OverflowError) as error:
        raise from_numpy(error, user_line()) from None


def _from_pandas(data: Any) -> Any:
    """pandas gives objects for a mix of booleans and numbers, and for its own nullable types."""
    table = (data if data.ndim == 2 else data.to_frame()).infer_objects()
    dtypes = []
    for name, kind in table.dtypes.items():
        plain = getattr(kind, "numpy_dtype", getattr(kind, "subtype", kind))
        if not isinstance(plain, np.dtype) or plain.kind not in "biuf":
            raise BadTypeError(
                f"{user_line()}: the column {name!r} holds {kind}, not numbers. Drop it, or encode "
                "it with pandas.get_dummies"
            )
        dtypes.append(plain)
    common = np.result_type(bool, *set(dtypes))
    has_gaps = table.isna().any(axis=None)
    if has_gaps and common.kind != "f":
        common = np.dtype(float)
    for at, plain in enumerate(dtypes):
        if may_round(plain, common):
            _require_exact(table.columns[at], table.iloc[:, at].dropna().to_numpy(plain))
    return np.array(data.to_numpy(common, na_value=np.nan) if has_gaps else data, common)


def _require_exact(name: object, integers: Any) -> None:
    if (row := first_rounded(integers)) is not None:
        raise BadValueError(
            f"{user_line()}: in the column {name!r}, {rounding_problem(integers[row])}. Drop the "
            "column, or round it on purpose with the table's .astype(float)"
        )


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        parsed = np.dtype(dtype)
    except TypeError as error:
        raise from_numpy(error, user_line()) from None
    check_supported(f"{user_line()}: the matrix", (), parsed)
    return parsed.newbyteorder("=")
