"""Packed Zarr arrays, as xarray and NetCDF store them: a scale, an offset and marks of no data."""

import base64
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.formats.exact import first_rounded, may_round, rounding_error


class Packing(NamedTuple):
    stored_dtype: np.dtype[Any]
    scale: float
    offset: float
    missing: tuple[int | float, ...]
    """The stored values that stand for NaN."""
    is_unsigned: bool
    """Some formats have only signed integers, and mark those that are meant as unsigned."""

    @property
    def dtype(self) -> np.dtype[Any]:
        if self._is_scaled or (self.missing and self.stored_dtype.kind != "f"):
            return np.dtype(np.float64)
        return self._meant_dtype

    def unpack(self, stored: NDArray[Any], file: object, first_column: int) -> NDArray[Any]:
        """The values of a block of rows, whose first column is `first_column` of the file."""
        numbers = stored.view(self._meant_dtype)
        if not (self.missing or self._is_scaled):
            return numbers
        is_missing = np.zeros(stored.shape, bool)
        for mark in self.missing:
            is_missing |= stored == mark
        numbers = np.where(is_missing, 0, numbers)
        if may_round(numbers.dtype, self.dtype) and (place := first_rounded(numbers)) is not None:
            column = first_column + place % numbers.shape[1]
            advice = "The array's scale, offset or mark of missing values makes it float64"
            raise rounding_error(file, column, numbers.flat[place], advice)
        values = numbers.astype(self.dtype, copy=False)
        if self._is_scaled:
            values = values * self.scale + self.offset
        values[is_missing] = np.nan
        return values

    @property
    def _is_scaled(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    @property
    def _meant_dtype(self) -> np.dtype[Any]:
        return np.dtype(f"u{self.stored_dtype.itemsize}") if self.is_unsigned else self.stored_dtype


def packing_of(array: Any) -> Packing:
    """From the attributes that the CF conventions define. Most arrays have none of them."""
    attributes, dtype = dict(array.attrs), array.dtype.newbyteorder("=")
    marks = [attributes.get("_FillValue"), *np.ravel(attributes.get("missing_value", [])).tolist()]
    is_packed = "scale_factor" in attributes or "add_offset" in attributes
    # In version 2, xarray keeps the mark as the array's fill value. Zarr's default for that is 0.
    is_from_xarray = "_ARRAY_DIMENSIONS" in attributes
    if (fill := array.metadata.fill_value) is not None and (
        (is_packed or is_from_xarray) if fill else (is_packed and is_from_xarray)
    ):
        marks.append(np.asarray(fill).item())
    numbers = [_as_number(mark) for mark in marks if mark is not None]
    return Packing(
        dtype,
        _one_number(attributes, "scale_factor", 1),
        _one_number(attributes, "add_offset", 0),
        tuple(number for number in numbers if not np.isnan(number)),
        dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true",
    )


def _as_number(mark: Any) -> int | float:
    if isinstance(mark, str) and mark.endswith("="):
        # In version 3, xarray writes a float's eight bytes in Base64.
        return float(struct.unpack("<d", base64.b64decode(mark))[0])
    return mark if isinstance(mark, int) else float(mark)


def _one_number(attributes: dict[str, Any], name: str, default: float) -> float:
    numbers = np.ravel(attributes.get(name, default))
    if numbers.size != 1 or numbers.dtype.kind not in "iuf":
        raise ValueError(f"its attribute {name} is not one number")
    return float(numbers[0])
