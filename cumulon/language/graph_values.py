"""An operator's values as JSON: one that JSON lacks is an object whose only key names its kind."""

import base64
import math
from typing import Any

import numpy as np
from scipy.sparse import coo_array, csr_array

DTYPES = {
    name: np.dtype(name)
    for name in ["bool", "float16", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
}


def encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        return {"scalar": [value.dtype.name, encode(value.item())]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, range | slice):
        return {type(value).__name__: [value.start, value.stop, value.step]}
    if isinstance(value, np.ndarray):
        little = np.asarray(value, value.dtype.newbyteorder("<"))
        return {
            "array": [value.dtype.name, value.shape, base64.b64encode(little.tobytes()).decode()]
        }
    if isinstance(value, coo_array | csr_array):
        value = value.tocsr()
        return {"csr": [value.shape, *map(encode, (value.data, value.indices, value.indptr))]}
    return list(map(encode, value)) if isinstance(value, tuple | list) else value


def decode(value: Any) -> Any:
    """Raises ValueError, TypeError or LookupError for what `encode` could not have made."""
    match value:
        case {"scalar": [str(dtype), number]} if isinstance(number := decode(number), int | float):
            return DTYPES[dtype].type(number)
        case {"float": "nan" | "inf" | "-inf" as text}:
            return float(text)
        case {"range": [int(start), int(stop), int(step)]}:
            return range(start, stop, step)
        case {"slice": [start, stop, step]}:
            return slice(start, stop, step)
        case {"array": [str(dtype), list(shape), str(text)]}:
            content = base64.b64decode(text, validate=True)
            return (
                np.frombuffer(content, DTYPES[dtype].newbyteorder("<")).reshape(shape).astype(dtype)
            )
        case {"csr": [[int(rows), int(columns)], data, indices, starts]}:
            array = csr_array((decode(data), decode(indices), decode(starts)), (rows, columns))
            # SciPy's kernels trust the indices.
            array.check_format(full_check=True)
            if (np.diff(array.indptr) < 0).any():
                raise ValueError("a sparse matrix's rows do not follow each other")
            array.sum_duplicates()
            return array
        case dict():
            raise ValueError(f"{str(value)[:60]} is not a value")
    return tuple(map(decode, value)) if isinstance(value, list) else value
