"""Opens and checks a file of parts."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import xxhash

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats import limits
from cumulon.tiles.formats.entries.parts import Part
from cumulon.tiles.formats.entries.repeats import RepeatRule
from cumulon.tiles.formats.graph_parts import layout
from cumulon.tiles.formats.graph_parts.layout import CHECKSUM, COUNT, Footer, entry_bytes
from cumulon.tiles.formats.graph_parts.sources import PartitionedGraph, TileIndex, TileRun
from cumulon.tiles.formats.opened import OpenedMatrix
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.reading.ranges import Bytes, read_range
from cumulon.tiles.ids import ArrowIds, id_type
from cumulon.tiles.io.files import parse_document
from cumulon.tiles.io.locations import Location
from cumulon.tiles.parts import PartGraph
from cumulon.tiles.sparse import can_be_sparse

MAX_FOOTER_BYTES = 2**16
_DTYPES = {d.name: d for d in map(np.dtype, "?bBhHiIqQefd") if can_be_sparse(d)}


def open_files(location: Location, files: Sequence[Location], options: Options) -> OpenedMatrix:
    if len(files) > 1:
        raise BadValueError(f"{location} has several graphs in parts, which cannot be stacked")
    with (file := files[0]).reading():
        footer, footer_start = _footer(file)
        tiles_bytes = footer_start - sum(footer.section_bytes)
        _require(tiles_bytes >= 0, "it is cut short")
        content = read_range(file, tiles_bytes, footer_start)
        is_intact = xxhash.xxh3_64_hexdigest(content.data) == footer.xxh3
        _require(is_intact, "its index does not match its checksum")
        order, counts, checksums, *ids = np.split(content, [*accumulate(footer.section_bytes[:-1])])
        length, count, dtype = footer.cuts[-1], len(footer.cuts) - 1, _DTYPES[footer.dtype]
        order, entries = order.view(COUNT), counts.view(COUNT).reshape(count, count).copy()
        is_inside = 0 <= order.min() <= order.max() < length
        _require(is_inside and np.bincount(order, minlength=length).all(), "it has no valid order")
        is_filled = sum(entries.ravel().tolist()) * entry_bytes(dtype) == tiles_bytes
        _require(is_filled and entries.min() >= 0, "its index does not match its size")
        labels = [_ids(each, length) for each in ids]
    parts = PartGraph(footer.cuts, entries)
    index = TileIndex(parts, dtype, checksums.view(CHECKSUM).reshape(count, count).copy())
    source = PartitionedGraph(
        (length, length),
        dtype,
        _stretches(file, index),
        RepeatRule(str(file)),
        (pa.array(order.astype(np.int64)),),
        index=index,
        made_from=footer.made_from,
    )
    return OpenedMatrix(source, labels[0], labels[-1])


def _require(is_true: object, fault: str) -> None:
    if not is_true:
        raise ValueError(fault)


def _footer(file: Location) -> tuple[Footer, int]:
    """With its first byte."""
    end = read_range(file, max(file.size_bytes - MAX_FOOTER_BYTES, 0), file.size_bytes).tobytes()
    nbytes = int.from_bytes(end[-layout.LENGTH_BYTES :], "little") + layout.LENGTH_BYTES
    _require(layout.LENGTH_BYTES < nbytes <= len(end), "it does not end like a file of parts")
    text = end[-nbytes : -layout.LENGTH_BYTES]
    footer = parse_document(text, str(file), layout.DOCUMENT_KIND, layout.FORMAT_VERSION, Footer)
    cuts, ids_bytes = footer.cuts, footer.ids_bytes
    rises = 1 < len(cuts) <= layout.MAX_PARTS + 1 and all(a < b for a, b in pairwise(cuts))
    has_ids = len(ids_bytes) in (1, 2) and min(ids_bytes) >= 0
    _require(rises and not cuts[0] and has_ids and footer.dtype in _DTYPES, "its footer is invalid")
    return footer, file.size_bytes - nbytes


def _ids(content: Bytes, length: int) -> ArrowIds | None:
    if not len(content):
        return None
    table = pa.ipc.open_stream(content.tobytes()).read_all()
    table.validate(full=True)
    is_column = table.shape == (length, 1) and id_type(kind := table[0].type) == kind
    _require(is_column, "its ids do not fit its vertices")
    return ArrowIds(table[0].combine_chunks(), table.column_names[0] or None)


def _stretches(file: Location, index: TileIndex) -> tuple[Part, ...]:
    filled = ((row, column) for column, row in np.argwhere(index.parts.entries.T).tolist())
    runs = (TileRun(file, run) for run in index.runs(filled, limits.BLOCK_BYTES))
    size = entry_bytes(index.dtype)
    return tuple(Part(r, r, (r.stored[-1].stop - r.stored[0].start) // size) for r in runs)
