"""A tile on disk: an Arrow IPC file of its arrays with a checksum, mapped into memory when read."""

import errno
import json
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from cumulon.tiles.errors import RunError
from cumulon.tiles.grid import Tile
from cumulon.tiles.sparse import AnyTile, arrays_of, from_entries, is_sparse


def write_tile(tile: AnyTile, path: Path, stamp: str | None = None) -> None:
    """The file appears whole or not at all. `stamp` says which tile it is, under the checksum."""
    import pyarrow as pa

    arrays = arrays_of(tile)
    raw = [array.reshape(-1).view(np.uint8) for array in arrays]
    dtypes = [array.dtype.name for array in arrays]
    facts = {"shape": list(map(int, tile.shape)), "dtypes": dtypes, "stamp": stamp}
    form = json.dumps(facts | {"format": tile.format} if is_sparse(tile) else facts)
    schema = pa.schema(
        [("bytes", pa.uint8())], {"form": form, "xxh3": _checksum(form.encode(), raw)}
    )
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with pa.OSFile(str(draft), "wb") as file, pa.ipc.new_file(file, schema) as writer:
            for part in raw:
                column = pa.Array.from_buffers(pa.uint8(), len(part), [None, pa.py_buffer(part)])
                writer.write_batch(pa.record_batch([column], schema=schema))
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise RunError(
            f"cannot store a tile in {path.parent}: {error}. If the disk is full, free some of it, "
            "or put TMPDIR and the work directory on a larger one"
        ) from None


def read_tile(path: Path, stamp: str | None = None) -> AnyTile | None:
    """None if the file is gone, damaged or has another stamp. Such a file is removed."""
    import pyarrow as pa

    try:
        with pa.memory_map(str(path)) as file:
            reader = pa.ipc.open_file(file)
            metadata = reader.schema.metadata
            batches = [reader.get_batch(n) for n in range(reader.num_record_batches)]
        for batch in batches:
            batch.validate()
        raw = [np.frombuffer(b.column(0).buffers()[1] or b"", np.uint8, len(b)) for b in batches]
        if _checksum(metadata[b"form"], raw).encode() != metadata[b"xxh3"]:
            raise ValueError
        if (form := json.loads(metadata[b"form"])).get("stamp") != stamp:
            raise ValueError
    except (OSError, ValueError, TypeError, LookupError, pa.ArrowException) as error:
        if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise RunError(f"cannot read the tile {path}: {error}") from None
        path.unlink(missing_ok=True)
        return None
    arrays = [part.view(dtype) for part, dtype in zip(raw, form["dtypes"], strict=True)]
    if len(arrays) == 1:
        return arrays[0].reshape(form["shape"])
    if form.get("format") == "coo":
        tile = from_entries(arrays[0], arrays[2], arrays[1], tuple(form["shape"]))
        tile.has_canonical_format = True
        return tile
    from scipy.sparse import csr_array

    return csr_array((arrays[0], arrays[1], arrays[2]), shape=tuple(form["shape"]))


def _checksum(form: bytes, parts: list[Tile]) -> str:
    checksum = xxhash.xxh3_64(form)
    for part in parts:
        checksum.update(part.data)
    return checksum.hexdigest()
