"""A tile on disk: an Arrow IPC file of its arrays, mapped into memory when read."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cumulon.tiles.errors import RunError
from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.sparse import AnyTile, is_sparse


class Spilled(NamedTuple):
    path: Path
    shape: Shape
    dtypes: tuple[np.dtype[Any], ...]
    """Of a dense tile, or of a sparse one's values, columns and row starts."""
    checksum: int

    def read(self) -> AnyTile | None:
        """None if the file is gone or damaged."""
        import pyarrow as pa

        try:
            with pa.memory_map(str(self.path)) as file:
                reader = pa.ipc.open_file(file)
                raw = [reader.get_batch(n).column(0).to_numpy() for n in range(len(self.dtypes))]
        except (OSError, ValueError, IndexError, pa.ArrowException):
            return None
        if _checksum(raw) != self.checksum:
            return None
        arrays = tuple(part.view(dtype) for part, dtype in zip(raw, self.dtypes, strict=True))
        if len(arrays) == 1:
            return arrays[0].reshape(self.shape)
        from scipy.sparse import csr_array

        values, columns, starts = arrays
        return csr_array((values, columns, starts), shape=self.shape)


def spill(tile: AnyTile, path: Path) -> Spilled:
    import pyarrow as pa

    arrays = (tile.data, tile.indices, tile.indptr) if is_sparse(tile) else (tile,)
    raw = [array.reshape(-1).view(np.uint8) for array in arrays]
    schema = pa.schema([("bytes", pa.uint8())])
    try:
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, schema) as writer:
            for part in raw:
                writer.write_batch(pa.record_batch([pa.array(part)], schema=schema))
    except OSError as error:
        path.unlink(missing_ok=True)
        raise RunError(
            f"a node's memory is full and it cannot spill to {path.parent}: {error}. Free some "
            "disk, or point TMPDIR at a larger one"
        ) from None
    return Spilled(path, tile.shape, tuple(array.dtype for array in arrays), _checksum(raw))


def _checksum(parts: list[Tile]) -> int:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part.data, checksum)
    return checksum
