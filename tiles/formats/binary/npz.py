"""NumPy's and SciPy's .npz archives, which the driver reads whole when opened."""

from collections.abc import Sequence
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from scipy.sparse import coo_array, load_npz

from cumulon.tiles.errors import BadTypeError, TooLargeError
from cumulon.tiles.formats.binary.npy import read_header
from cumulon.tiles.formats.exact import check_sums
from cumulon.tiles.formats.limits import MAX_NPZ_BYTES
from cumulon.tiles.formats.opened import OpenedMatrix, check_sparse_shape, stack_files
from cumulon.tiles.formats.options import Options
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import ArraySource, check_supported
from cumulon.tiles.sparse import is_hypersparse, whole_sparse
from cumulon.tiles.units import format_bytes

INDPTR_PIECE = 2**20


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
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


def _open_npz(file: Location, options: Options) -> OpenedMatrix:
    with file.open() as stream, ZipFile(stream) as archive:
        names = _needed_names(file, archive, options)
        _check_headers(file, archive, names)
        if len(names) > 1:
            return OpenedMatrix(ArraySource(_read_sparse(file, stream)))
        with archive.open(f"{names[0]}.npy") as member:
            return OpenedMatrix(ArraySource(np.lib.format.read_array(member, allow_pickle=False)))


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
        matrix = _load_entries(stream)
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
    check_sums(f"the matrix file {file}", matrix)
    if matrix.ndim == 1:
        return matrix.toarray()
    return whole_sparse(matrix)


def _load_entries(stream: IO[bytes]) -> Any:
    """As `load_npz`, but a hypersparse CSR or CSC matrix comes as COO. Its `indptr`, which
    would take far more memory than its entries, is read a piece at a time."""
    with np.load(stream, allow_pickle=False) as arrays:
        kind, shape = arrays["format"].astype(str).item(), tuple(arrays["shape"].tolist())
        rows = shape[kind == "csc"] if kind in ("csr", "csc") and len(shape) == 2 else 0
        if rows > INDPTR_PIECE and is_hypersparse((rows,), len(values := arrays["data"])):
            with arrays.zip.open("indptr.npy") as member:
                places = _entry_rows(member, rows, len(values)), arrays["indices"]
            return coo_array((values, places[::-1] if kind == "csc" else places), shape=shape)
    stream.seek(0)
    return load_npz(stream)


def _entry_rows(indptr: IO[bytes], rows: int, entries: int) -> Any:
    """The row of each entry of a CSR matrix, from the .npy file of its `indptr`."""
    header, found, last = read_header(indptr), [], 0
    if header.shape != (rows + 1,) or header.dtype.kind not in "iu":
        raise ValueError("its indptr does not have a whole number for each row")
    for first in range(0, rows + 1, INDPTR_PIECE):
        content = indptr.read(min(INDPTR_PIECE, rows + 1 - first) * header.dtype.itemsize)
        starts = np.frombuffer(content, header.dtype).astype(np.int64)
        counts, last = np.diff(starts, prepend=last), starts[-1]
        if counts.min() < 0 or last > entries:
            raise ValueError("its indptr does not rise to the number of its entries")
        filled = np.flatnonzero(counts)
        found.append(np.repeat((filled + first - 1).astype(np.int32), counts[filled]))
    return np.concat(found)
