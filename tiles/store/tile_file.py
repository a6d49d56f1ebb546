"""A tile on disk: an Arrow IPC file of its arrays with a checksum, mapped into memory when read."""

import errno
import json
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from cumulon.tiles.errors import RunError
from cumulon.tiles.grid import Tile
from cumulon.tiles.sparse import AnyTile, arrays_of, from_entries, is_sparse


def write_tile(tile: AnyTile, path: Path) -> None:
    """The file appears whole or not at all."""
    import pyarrow as pa

    form, parts = to_parts(tile)
    text, draft = json.dumps(form).encode(), path.with_name(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with pa.OSFile(str(draft), "wb") as file:
            write_parts(file, parts, {b"form": text, b"xxh3": checksum(text, parts).encode()})
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise RunError(
            f"cannot store a tile in {path.parent}: {error}. If the disk is full, free some of it, "
            "or put TMPDIR on a larger one"
        ) from None


def read_tile(path: Path) -> AnyTile | None:
    """None if the file is gone or damaged. Such a file is removed."""
    import pyarrow as pa

    try:
        with pa.memory_map(str(path)) as file:
            tile = decode_tile(file)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise RunError(f"cannot read the tile {path}: {error}") from None
        tile = None
    if tile is None:
        path.unlink(missing_ok=True)
    return tile


def decode_tile(file: Any) -> AnyTile | None:
    """From an Arrow file or its bytes. None if it is damaged."""
    import pyarrow as pa

    try:
        metadata, parts = read_parts(file)
        is_intact = checksum(metadata[b"form"], parts).encode() == metadata[b"xxh3"]
    except (OSError, ValueError, TypeError, LookupError, pa.ArrowException):
        return None
    return from_parts(json.loads(metadata[b"form"]), parts) if is_intact else None


def to_parts(tile: AnyTile) -> tuple[dict[str, Any], list[Tile]]:
    """Its form, and the bytes of each of its arrays."""
    arrays = arrays_of(tile)
    form = {"shape": list(map(int, tile.shape)), "dtypes": [array.dtype.name for array in arrays]}
    parts = [array.reshape(-1).view(np.uint8) for array in arrays]
    return form | {"format": tile.format} if is_sparse(tile) else form, parts


def from_parts(form: Mapping[str, Any], parts: Sequence[Tile]) -> AnyTile:
    arrays = [part.view(dtype) for part, dtype in zip(parts, form["dtypes"], strict=True)]
    if len(arrays) == 1:
        return arrays[0].reshape(form["shape"])
    if form.get("format") == "coo":
        tile = from_entries(arrays[0], arrays[2], arrays[1], tuple(form["shape"]))
        tile.has_canonical_format = True
        return tile
    from scipy.sparse import csr_array

    return csr_array((arrays[0], arrays[1], arrays[2]), shape=tuple(form["shape"]))


def write_parts(file: Any, parts: Sequence[Tile], metadata: dict[bytes, bytes]) -> None:
    import pyarrow as pa

    schema = pa.schema([("bytes", pa.uint8())], metadata)
    with pa.ipc.new_file(file, schema) as writer:
        for part in parts:
            column = pa.Array.from_buffers(pa.uint8(), len(part), [None, pa.py_buffer(part)])
            writer.write_batch(pa.record_batch([column], schema=schema))


def read_parts(file: Any) -> tuple[dict[bytes, bytes], list[Tile]]:
    """The metadata, and views of the bytes."""
    import pyarrow as pa

    reader = pa.ipc.open_file(file)
    batches = [reader.get_batch(n) for n in range(reader.num_record_batches)]
    for batch in batches:
        batch.validate()
    parts = [np.frombuffer(b.column(0).buffers()[1] or b"", np.uint8, len(b)) for b in batches]
    return reader.schema.metadata, parts


def checksum(text: bytes, parts: Sequence[Tile]) -> str:
    hashed = xxhash.xxh3_64(text)
    for part in parts:
        hashed.update(part.data)
    return hashed.hexdigest()
