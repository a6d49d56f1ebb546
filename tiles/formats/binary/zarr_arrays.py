"""Zarr arrays of version 2 or 3: metadata is read when opened, the chunks by the nodes."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.storage import FsspecStore, LocalStore, StorePath, WrapperStore

from cumulon.tiles.errors import BadTypeError, BadValueError
from cumulon.tiles.formats.binary.zarr_packing import Packing, packing_of
from cumulon.tiles.formats.conventions import ALL_CHUNKS_WRITTEN, as_table
from cumulon.tiles.formats.opened import ColumnAsVector, FileSource, OpenedMatrix, stack_files
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.row_cache import read_cached
from cumulon.tiles.grid import Region, Tile, region_shape
from cumulon.tiles.io.confined_files import ConfinedFileSystem
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import check_supported

# A file names its own codecs, and some of those that are installed, such as pickle, run code.
_SAFE_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "pcodec", "zfpy", "zlib", "zstd"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
    *("bytes", "sharding_indexed", "transpose"),
}


_MAX_BAND_BYTES = 2**28


@dataclass(frozen=True)
class ZarrSource(FileSource):
    """A matrix; or a vector or scalar, as one column."""

    folder: Location
    stored_shape: tuple[int, ...]
    packing: Packing
    chunk_rows: int
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def shape(self) -> tuple[int, ...]:
        return as_table(self.stored_shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.packing.dtype

    @property
    def row_cuts(self) -> NDArray[np.int64]:
        return np.append(np.arange(0, self.shape[0], self.chunk_rows), self.shape[0])

    def read(self, region: Region) -> Tile:
        # Tiles much shorter than a chunk would each decode all of it.
        band_bytes = self.chunk_rows * self.shape[1] * self.dtype.itemsize
        if 3 * region_shape(region)[0] < self.chunk_rows and band_bytes <= _MAX_BAND_BYTES:
            return read_cached(self, region)
        return self._read_chunks(region)

    def decode(self, blocks: range) -> Iterator[Tile]:
        cuts = self.row_cuts[blocks.start : blocks.stop + 1].tolist()
        for start, stop in pairwise(cuts):
            yield self._read_chunks((slice(start, stop), slice(0, self.shape[1])))

    def _read_chunks(self, region: Region) -> Tile:
        with self.folder.reading():
            array = _checked(self.folder, _open_node(self.folder))
            if (array.shape, packing_of(array)) != (self.stored_shape, self.packing):
                raise self.folder.changed()
            if 0 in region_shape(region):
                return np.empty(region_shape(region), self.dtype)
            if array.attrs.get(ALL_CHUNKS_WRITTEN):
                array = _requiring_chunks(array)
            try:
                block = array[region[: array.ndim]]
            except (ValueError, RuntimeError, EOFError) as error:
                rows, columns = (f"{axis.start:,} to {axis.stop - 1:,}" for axis in region)
                raise ValueError(f"a chunk in rows {rows}, columns {columns}: {error}") from None
            stored = np.ascontiguousarray(block, self.packing.stored_dtype)
            return self.packing.unpack(
                stored.reshape(region_shape(region)), self.folder, region[1].start
            )


class _CompleteStore(WrapperStore[Any]):
    """Zarr would read a missing chunk as the fill value."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if (content := await self._store.get(key, prototype, byte_range)) is None:
            raise ValueError(
                f"its file {key} is missing. If that is on purpose, delete the array's "
                f"attribute {ALL_CHUNKS_WRITTEN!r}"
            )
        return content


def _requiring_chunks(array: Any) -> Any:
    path = StorePath(_CompleteStore(array.store), array.path)
    return zarr.Array(zarr.AsyncArray(array.metadata, path))


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    return stack_files(files, lambda folder: _open_zarr(folder, options))


def _open_zarr(folder: Location, options: Options) -> OpenedMatrix:
    node = _open_node(folder)
    if isinstance(node, zarr.Group):
        if options.array is not None and options.array in node:
            name = options.array
        else:
            members = node.members(max_depth=None)
            names = sorted(name for name, member in members if isinstance(member, zarr.Array))
            name = options.chosen_array(names, folder)
        folder = folder.child(name)
        node = _open_node(folder)
    elif options.array is not None:
        raise BadValueError(f"array= does not apply to {folder}: it is one array, not a group")
    array = _checked(folder, node)
    source = ZarrSource(folder, array.shape, packing_of(array), (*array.chunks, 1)[0])
    return OpenedMatrix(
        source if array.ndim == 2 else ColumnAsVector(source, array.shape, source.dtype)
    )


def _open_node(folder: Location) -> Any:
    if folder.is_local and not isinstance(folder.filesystem, ConfinedFileSystem):
        return zarr.open(LocalStore(folder.path, read_only=True), mode="r")
    mapper = folder.filesystem.get_mapper(folder.path)
    return zarr.open(FsspecStore.from_mapper(mapper, read_only=True), mode="r")


def _checked(folder: Location, node: Any) -> Any:
    if not isinstance(node, zarr.Array):
        raise BadValueError(f"the matrix file {folder} is a Zarr group, not an array")
    check_supported(f"the matrix file {folder}", node.shape, node.dtype)
    metadata = node.metadata.to_dict()
    for codec in _codec_names([metadata.get(key) for key in ("codecs", "filters", "compressor")]):
        if codec.removeprefix("numcodecs.") not in _SAFE_CODECS:
            raise BadTypeError(
                f"the matrix file {folder} uses the codec {codec!r}, which cumulon does not run"
            )
    return node


def _codec_names(description: object) -> Iterator[str]:
    if isinstance(description, dict):
        yield from (name for key in ("id", "name") if isinstance(name := description.get(key), str))
        description = list(description.values())
    if isinstance(description, list | tuple):
        for item in description:
            yield from _codec_names(item)
