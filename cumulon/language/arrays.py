"""Copies what a user hands to `asarray` into a NumPy or SciPy array."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cumulon.language.labels import is_pandas
from cumulon.language.origins import user_line
from cumulon.tiles.errors import BadTypeError, CumulonError, from_numpy
from cumulon.tiles.integers import require_fit
from cumulon.tiles.sparse import whole_sparse


def copy_of(data: Any, dtype: DTypeLike | None) -> Any:
    """The copy is the source from which lost tiles are made again, so it must not change."""
    if np.ma.is_masked(data):
        raise BadTypeError(f"{user_line()}: the array has masked values; fill them first")
    if isinstance(data, list | tuple) and any(hasattr(item, "node") for item in data[:100]):
        raise BadTypeError(
            f"{user_line()}: join lazy matrices with cm.concat, as in cm.concat([a[None], b[None]])"
        )
    try:
        if hasattr(data, "tocsr"):
            return whole_sparse(data.copy()) if data.ndim == 2 else data.toarray()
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
    table = data if data.ndim == 2 else data.to_frame()
    dtypes = []
    for name, kind in table.infer_objects().dtypes.items():
        plain = getattr(kind, "numpy_dtype", getattr(kind, "subtype", kind))
        if not isinstance(plain, np.dtype) or plain.kind not in "biuf":
            raise BadTypeError(
                f"{user_line()}: the column {name!r} holds {kind}, not numbers. Drop it, or encode "
                "it with pandas.get_dummies"
            )
        dtypes.append(plain)
    common = np.result_type(bool, *set(dtypes))
    if not table.isna().any(axis=None):
        return np.array(data, common)
    return np.array(data.to_numpy(common if common.kind == "f" else float, na_value=np.nan))
