"""A pack: some tiles of one instance in one Arrow IPC file, with an index at its start.

The index names the run and each tile's position. It also has the verdicts of the run's loops so
far, without which an instance's number means nothing. So a pack can be read on its own.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.sparse import AnyTile
from cumulon.tiles.store.tile_file import (
    checksum,
    from_parts,
    read_parts,
    to_parts,
    write_parts,
)
from cumulon.tiles.store.tile_store import TileKey

_MAGIC_BYTES, _PREFIX_BYTES = 8, 16
"""Before the schema come Arrow's magic, a marker and the schema's length."""


class Pack(NamedTuple):
    name: str
    instance: int
    tiles: NDArray[np.int32]
    """A row (layer, row, column) for each."""
    content: bytes | None = None
    """Only on its way through the driver."""


class PackIndex(NamedTuple):
    run: str
    verdicts: list[bool]
    pack: Pack


def encode(
    run: str, verdicts: Sequence[bool], tiles: Mapping[TileKey, AnyTile]
) -> tuple[Pack, Any]:
    """The pack and a buffer of its bytes. The name follows from the contents."""
    import pyarrow as pa

    forms, parts = zip(*map(to_parts, tiles.values()), strict=True)
    flat = [part for each in parts for part in each]
    index = {
        "run": run,
        "verdicts": "".join(str(int(verdict)) for verdict in verdicts),
        "instance": int(next(iter(tiles)).matrix),
        "tiles": [list(map(int, key[1:])) for key in tiles],
        "forms": forms,
        "xxh3": checksum(b"", flat),
    }
    text, stream = json.dumps(index).encode(), pa.BufferOutputStream()
    write_parts(stream, flat, {b"index": text, b"xxh3": checksum(text, []).encode()})
    return _pack_of(index, text), stream.getvalue()


def index_bytes(head: bytes) -> int:
    """How many bytes `read_index` needs of the pack that begins with `head`."""
    return _PREFIX_BYTES + int.from_bytes(head[_PREFIX_BYTES - 4 : _PREFIX_BYTES], "little")


def read_index(head: bytes) -> PackIndex | None:
    """None if it is damaged."""
    import pyarrow as pa

    try:
        index, text = _checked(pa.ipc.read_schema(pa.py_buffer(head)[_MAGIC_BYTES:]).metadata)
    except (OSError, ValueError, TypeError, LookupError, pa.ArrowException):
        return None
    verdicts = [mark == "1" for mark in index["verdicts"]]
    return PackIndex(index["run"], verdicts, _pack_of(index, text))


def decode(name: str, content: bytes) -> dict[TileKey, AnyTile] | None:
    """None if the bytes are damaged, or are those of another pack."""
    import pyarrow as pa

    try:
        metadata, parts = read_parts(pa.BufferReader(content))
        index, text = _checked(metadata)
    except (OSError, ValueError, TypeError, LookupError, pa.ArrowException):
        return None
    if _pack_of(index, text).name != name or checksum(b"", parts) != index["xxh3"]:
        return None
    # Copies, so that one tile does not keep the whole pack in memory.
    copies = (part.copy() for part in parts)
    return {
        TileKey(index["instance"], *at): from_parts(form, [next(copies) for _ in form["dtypes"]])
        for at, form in zip(index["tiles"], index["forms"], strict=True)
    }


def _checked(metadata: Mapping[bytes, bytes]) -> tuple[dict[str, Any], bytes]:
    if checksum(text := metadata[b"index"], []).encode() != metadata[b"xxh3"]:
        raise ValueError
    return json.loads(text), text


def _pack_of(index: Mapping[str, Any], text: bytes) -> Pack:
    name = "{}-{}-{}-{}-{}.arrow".format(index["instance"], *index["tiles"][0], checksum(text, []))
    return Pack(name, index["instance"], np.array(index["tiles"], np.int32))
