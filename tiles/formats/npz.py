"""NumPy's and SciPy's .npz archives, which the driver reads whole when opened."""

from collections.abc import Sequence
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from scipy.sparse import csr_array, load_npz

from cumulon.tiles.errors import BadTypeError, TooLargeError
from cumulon.tiles.formats.limits import MAX_NPZ_BYTES
from cumulon.tiles.formats.locations import Location
from cumulon.tiles.formats.npy import read_header
from cumulon.tiles.formats.opened import Opened, check_sparse_shape, stack_files
from cumulon.tiles.formats.options import Options
from cumulon.tiles.sources import ArraySource, check_supported
from cumulon.tiles.units import format_bytes


def open_files(location: Location, files: list[Location], options: Options) -> Opened:
    total_bytes = 0
    for file in files:
        with file.reading(), file.open() as stream, ZipFile(stream) as archive:
            names = _needed_names(file, archive, options)
            total_bytes += sum(archive.getinfo(f"{name}.npy").file_size for name in names)
            if total_bytes > MAX_NPZ_BYTES:
                raise TooLargeError(
                    f"the matrix file {location} is larger than the limit for .npz of "
                    f"{format_bytes(MAX_NPZ_BYTES)}. Save it as .npy, Parquet or Zarr"
                )
    return stack_files(files, lambda file: _open_npz(file, options))


def _needed_names(file: Location, archive: ZipFile, options: Options) -> list[str]:
    """One dense array, or the several that make up a sparse one."""
    names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if options.array is None and {"format", "shape", "data"} <= set(names):
        return names
    return [options.chosen_array(names, file)]


def _open_npz(file: Location, options: Options) -> Opened:
    with file.open() as stream, ZipFile(stream) as archive:
        names = _needed_names(file, archive, options)
        _check_headers(file, archive, names)
        if len(names) > 1:
            return Opened(ArraySource(_read_sparse(file, stream)))
        with archive.open(f"{names[0]}.npy") as member:
            return Opened(ArraySource(np.lib.format.read_array(member, allow_pickle=False)))


def _check_headers(file: Location, archive: ZipFile, names: Sequence[str]) -> None:
    for name in names:
        with archive.open(f"{name}.npy") as member:
            header = read_header(member)
        if len(names) == 1 or header.dtype.hasobject:
            check_supported(f"the matrix file {file}", header.shape, header.dtype)
        header.check_complete(archive.getinfo(f"{name}.npy").file_size)


def _read_sparse(file: Location, stream: IO[bytes]) -> Any:
    stream.seek(0)
    try:
        matrix: Any = load_npz(stream)
    except (KeyError, NotImplementedError, AttributeError) as error:
        raise BadTypeError(
            f"the matrix file {file} is not a SciPy sparse matrix: {error}. "
            "Choose one of its arrays with array="
        ) from None
    check_supported(f"the matrix file {file}", matrix.shape, matrix.dtype)
    check_sparse_shape(file, matrix.shape)
    if hasattr(matrix, "check_format"):
        # SciPy's compiled code trusts the indices, and crashes on wrong ones.
        matrix.check_format(full_check=True)
    if matrix.ndim == 1:
        return matrix.toarray()
    summed = csr_array(matrix)
    summed.sum_duplicates()
    return summed
