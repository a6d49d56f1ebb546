"""Writes a file of parts, with the entries of only one part in memory at a time."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import pairwise
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from cumulon.tiles.formats.entries.parts import Entries
from cumulon.tiles.formats.entries.repeats import RepeatRule, Run, combined
from cumulon.tiles.formats.entries.sorting import Keys
from cumulon.tiles.formats.graph_parts import layout
from cumulon.tiles.formats.graph_parts.buckets import Buckets
from cumulon.tiles.formats.graph_parts.layout import CHECKSUM, COUNT, POSITION, Footer
from cumulon.tiles.grid import Grid, Tile
from cumulon.tiles.ids import IdColumn
from cumulon.tiles.io.files import format_document


class Contents(NamedTuple):
    batches: Iterable[Entries]
    dtype: np.dtype[Any]
    rule: RepeatRule
    part_of: Tile
    """For each vertex."""
    ids: Sequence[bytes]
    """From `encoded_ids`."""
    made_from: str


def encoded_ids(ids: IdColumn | None) -> bytes:
    if ids is None:
        return b""
    table = pa.table({ids.name or "": ids.read()})
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def write_parts(file: IO[bytes], contents: Contents) -> int:
    """Returns how many entries repeated another. Parts with no vertices are left out."""
    order, sizes = contents.part_of.argsort(kind="stable"), np.bincount(contents.part_of)
    cuts = (0, *sizes[sizes > 0].cumsum().tolist())
    entries, checksums, repeats = _write_tiles(file, contents, order, Keys(Grid(cuts, cuts)))
    arrays = order.astype(COUNT), entries, checksums
    index = b"".join([*(array.tobytes() for array in arrays), *contents.ids])
    ids_bytes, checksum = tuple(map(len, contents.ids)), xxhash.xxh3_64_hexdigest(index)
    footer = Footer(contents.made_from, contents.dtype.name, cuts, ids_bytes, checksum)
    text = format_document(layout.DOCUMENT_KIND, layout.FORMAT_VERSION, footer).encode()
    file.write(index)
    file.write(text + len(text).to_bytes(layout.LENGTH_BYTES, "little"))
    return repeats


def _write_tiles(
    file: IO[bytes], contents: Contents, order: Tile, keys: Keys
) -> tuple[Tile, Tile, int]:
    """The entries and the checksum of each tile, and the repeats."""
    count, position_of, repeats = keys.grid.counts[0], np.empty_like(order), 0
    position_of[order] = np.arange(len(order))
    entries, checksums = np.zeros((count, count), COUNT), np.zeros((count, count), CHECKSUM)

    def as_given(found: Tile) -> tuple[Tile, Tile]:
        rows, columns = keys.positions(found)
        return order[rows], order[columns]

    with closing(Buckets(count, [np.dtype(np.int64), contents.dtype])) as columns:
        for batch in contents.batches:
            moved = keys.of(Entries(position_of[batch.rows], position_of[batch.columns], None)).keys
            columns.add((moved >> keys.tile_shift) % count, moved, batch.values_or_ones())
        for column in range(count):
            listed = Run(*columns.read(column))
            run = combined(listed, contents.rule, as_given)
            repeats += len(listed.keys) - len(run.keys)
            ends = run.keys.searchsorted(np.arange(count + 1) * count << keys.tile_shift)
            entries[:, column] = np.diff(ends)
            arrays = [each.astype(POSITION, copy=False) for each in keys.in_tile(run.keys)]
            arrays.append(run.values_or_ones().astype(contents.dtype.newbyteorder("<"), copy=False))
            for row, (start, stop) in enumerate(pairwise(ends.tolist())):
                file.write(tile := b"".join(array[start:stop].tobytes() for array in arrays))
                checksums[row, column] = xxhash.xxh3_64_intdigest(tile)
    return entries, checksums, repeats
