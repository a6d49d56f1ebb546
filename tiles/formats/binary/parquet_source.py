"""Reads the row groups of one Parquet file: small ones whole, and large ones page by page."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from cumulon.tiles.errors import CumulonError
from cumulon.tiles.formats.binary.parquet_columns import Column, as_rows
from cumulon.tiles.formats.binary.parquet_pages import PageRuns
from cumulon.tiles.formats.opened import FileSource
from cumulon.tiles.formats.reading.file_layout import FileLayout, Sizes, gap_bytes
from cumulon.tiles.formats.reading.ranges import Bytes, FetchedFile, Span, read_range
from cumulon.tiles.formats.reading.reads import Block, Read, hull, range_fetch, split_span
from cumulon.tiles.formats.reading.spool import Kept, Spool
from cumulon.tiles.grid import Region, overlapping
from cumulon.tiles.io.locations import Location

_FOOTER_END_BYTES = 8
_BUFFER_BYTES = 2**18
_COLUMN_READER_BYTES = 3 * 2**20
"""About what PyArrow holds for each column: a dictionary, and a page before and after unzipping."""


@dataclass(frozen=True, eq=False)
class ParquetSource(FileSource):
    file: Location
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    leaves: range | tuple[int, ...]
    """Of each chosen column, its place among the chunks of a row group."""
    list_lengths: dict[int, int]
    """By leaf."""
    row_cuts: NDArray[np.int64]
    footer_bytes: int
    stored_bytes: int
    """Of the chosen columns."""

    @classmethod
    def of(
        cls, file: Location, metadata: Any, columns: Sequence[Column], dtype: np.dtype[Any]
    ) -> "ParquetSource":
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        row_cuts = np.cumsum([0, *(group.num_rows for group in groups)], dtype=np.int64)
        leaves = tuple(column.leaf for column in columns)
        run = range(min(leaves, default=0), max(leaves, default=-1) + 1)
        footer_bytes = metadata.serialized_size + _FOOTER_END_BYTES
        stored_bytes = file.size_bytes - footer_bytes
        if len(leaves) < metadata.num_columns:
            stored_bytes = sum(g.column(at).total_compressed_size for g in groups for at in leaves)
        return cls(
            file,
            (int(row_cuts[-1]), sum(column.width for column in columns)),
            dtype,
            run if leaves == tuple(run) else leaves,
            {c.leaf: c.list_length for c in columns if c.list_length is not None},
            row_cuts,
            footer_bytes,
            stored_bytes,
        )

    def reads(self, regions: Sequence[Region], sizes: Sizes) -> Iterator[Read]:
        footer = read_range(
            self.file, self.file.size_bytes - self.footer_bytes, self.file.size_bytes
        )
        return _reads(self, footer, regions, sizes)

    def file_layout(self, sizes: Sizes) -> FileLayout:
        (rows, width), count = self.shape, max(len(self.leaves), 1)
        groups = max(len(self.row_cuts) - 1, 1)
        chunk_bytes = self.stored_bytes / groups / count
        widest = max(self.list_lengths.values(), default=1)
        request_bytes: float = sizes.range_bytes
        if is_paged := _is_paged(rows / groups * self.dtype.itemsize, width, widest, count, sizes):
            request_bytes = chunk_bytes / math.ceil(
                max(chunk_bytes, 1) / _slice_bytes(count, sizes)
            )
        return FileLayout(
            (rows, width),
            self.dtype.itemsize,
            self.stored_bytes,
            self.file.is_local,
            request_bytes,
            self.row_cuts,
            np.array(self.column_cuts) if self.list_lengths else None,
            stops_anywhere=is_paged,
            opening_requests=1,
        )

    @property
    def column_cuts(self) -> list[int]:
        """Where each chosen column starts in the matrix, and then its width."""
        return [0, *accumulate(self.list_lengths.get(leaf, 1) for leaf in self.leaves)]


def _slice_bytes(columns: int, sizes: Sizes) -> int:
    """Of one range of a column chunk, when all the columns are read side by side."""
    return sizes.side_by_side(columns, sizes.held_bytes / 2)


def _is_paged(column_bytes: float, width: int, widest: int, count: int, sizes: Sizes) -> bool:
    """Whether to read a row group by pages, since its whole chunks would hold too much at once."""
    fits = column_bytes * width <= sizes.held_bytes
    return column_bytes * widest > (sizes.range_bytes if fits else _slice_bytes(count, sizes))


class _Chunk(NamedTuple):
    start: int
    stop: int
    data_start: int
    """After the dictionary, if the footer says where that is."""
    group: int
    leaf: int
    column: int
    """The first in the matrix."""
    width: int

    def spans(self, most_bytes: int) -> list[Span]:
        """A large dictionary is held for long, so it is a range of its own."""
        if self.start + most_bytes / 2 < self.data_start < self.stop:
            return [
                (self.start, self.data_start),
                *split_span(self.data_start, self.stop, most_bytes),
            ]
        return split_span(self.start, self.stop, most_bytes)


def _reads(
    source: ParquetSource, footer: Bytes, regions: Sequence[Region], sizes: Sizes
) -> Iterator[Read]:
    by_group: dict[int, list[Region]] = {}
    for region in regions:
        for group in overlapping(source.row_cuts, region[0]):
            by_group.setdefault(group, []).append(region)
    decoder, cuts = _Decoder(source, footer, sizes), source.column_cuts
    batch: list[_Chunk] = []
    start = stop = 0
    for group, reached in by_group.items():
        across = {(columns.start, columns.stop) for _, columns in reached}
        chosen = {at for ends in across for at in overlapping(cuts, slice(*ends))}
        widths = {at: width for at in chosen if (width := cuts[at + 1] - cuts[at])}
        chunks = sorted(
            decoder.chunk(group, source.leaves[at], cuts[at], widths[at]) for at in widths
        )
        column_bytes = len(decoder.rows_of(group)) * source.dtype.itemsize
        if not column_bytes:
            continue
        if _is_paged(column_bytes, sum(widths.values()), max(widths.values()), len(chunks), sizes):
            if batch:
                yield decoder.whole_read(batch, (start, stop))
                batch = []
            yield decoder.paged_read(chunks, hull(reached)[0])
            continue
        for chunk in chunks:
            is_near = start <= chunk.start <= stop + gap_bytes(source.file.is_local)
            if batch and not (is_near and chunk.stop - start <= sizes.range_bytes):
                yield decoder.whole_read(batch, (start, stop))
                batch = []
            start, stop = (start, max(stop, chunk.stop)) if batch else (chunk.start, chunk.stop)
            batch.append(chunk)
    if batch:
        yield decoder.whole_read(batch, (start, stop))


class _View:
    """The file that PyArrow reads. What stands behind it changes from one call to the next."""

    closed = False

    def __init__(self) -> None:
        self.read_at: Callable[[int, int], Any] = lambda _start, _count: b""
        self._position = 0

    def show_bytes(self, start: int, content: Any) -> None:
        shown = memoryview(content)
        self.read_at = lambda at, count: shown[at - start : at - start + count]

    def show_file(self, file: FetchedFile) -> None:
        def read_at(start: int, count: int) -> Any:
            file.seek(start)
            return file.read(count)

        self.read_at = read_at

    def seek(self, position: int, whence: int = 0) -> None:
        # With the footer given, the file's size matters only as a bound.
        self._position = 2**62 if whence else position

    def tell(self) -> int:
        return self._position

    def read(self, count: int) -> Any:
        content = self.read_at(self._position, count)
        self._position += len(content)
        return content

    def close(self) -> None:
        pass


class _Decoder:
    def __init__(self, source: ParquetSource, footer: Bytes, sizes: Sizes) -> None:
        self._source, self._sizes, self._view = source, sizes, _View()
        with source.file.reading():
            self._metadata = pq.read_metadata(pa.BufferReader(footer.tobytes()))
            # With a buffer, PyArrow reads a page at a time and not a whole chunk.
            self._reader = pq.ParquetFile(
                self._view,
                metadata=self._metadata,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            ).reader
        self._names = [path[0] for path in self._reader.column_paths]

    def rows_of(self, group: int) -> range:
        return range(*self._source.row_cuts[group : group + 2].tolist())

    def chunk(self, group: int, leaf: int, column: int, width: int) -> _Chunk:
        facts = self._metadata.row_group(group).column(leaf)
        start = min(facts.dictionary_page_offset or facts.data_page_offset, facts.data_page_offset)
        return _Chunk(
            start,
            start + facts.total_compressed_size,
            facts.data_page_offset,
            group,
            leaf,
            column,
            width,
        )

    def whole_read(self, chunks: Sequence[_Chunk], span: Span) -> Read:
        """Chunks that lie side by side in the file, in one range."""

        def decode(contents: Iterator[Bytes], _: Spool) -> Iterator[Block]:
            file = FetchedFile(self._source.file, [span], partial(next, contents))
            for _group, together in groupby(chunks, lambda chunk: chunk.group):
                yield from self._decode_chunks(file, sorted(together, key=lambda c: c.column))

        return Read([range_fetch(self._source.file, span)], decode)

    def paged_read(self, chunks: Sequence[_Chunk], wanted: slice) -> Read:
        """The chunks of one row group, in ranges that go down all of them at the same pace."""
        file, slice_bytes = self._source.file, _slice_bytes(len(chunks), self._sizes)
        if file.is_local:
            return Read([], lambda *_: self._decode_from_disk(chunks, wanted, slice_bytes))
        spans = [chunk.spans(slice_bytes) for chunk in chunks]
        order: list[tuple[float, int, Span]] = []
        for owner, (chunk, own) in enumerate(zip(chunks, spans, strict=True)):
            # A dictionary comes just before its first pages. Ties go in the order of decoding.
            first = int(len(own) > 1 and own[1][0] == chunk.data_start)
            shares = (max(place - first, 0) / (len(own) - first) for place in range(len(own)))
            order += zip(shares, repeat(owner), own)
        order.sort()

        def decode(contents: Iterator[Bytes], spool: Spool) -> Iterator[Block]:
            arriving, queues = iter(order), [deque[Kept]() for _ in chunks]

            def next_content(owner: int) -> Kept:
                while not queues[owner]:
                    queues[next(arriving)[1]].append(spool.keep(next(contents)))
                return queues[owner].popleft()

            files = [
                FetchedFile(file, own, partial(next_content, n)) for n, own in enumerate(spans)
            ]
            return self._decode_abreast(chunks, files, wanted, slice_bytes // 2, spool)

        return Read([range_fetch(file, span) for _, _, span in order], decode)

    def _decode_from_disk(
        self, chunks: Sequence[_Chunk], wanted: slice, run_bytes: int
    ) -> Iterator[Block]:
        """Each page is read when it is needed."""
        with (file := self._source.file).reading(), file.open() as opened:
            fits = (
                len(chunks) * _COLUMN_READER_BYTES
                <= self._sizes.ahead_bytes + self._sizes.held_bytes
            )
            if fits and wanted.start <= self.rows_of(chunks[0].group).start:
                # PyArrow alone is quicker, but it cannot skip pages.
                ordered = sorted(chunks, key=lambda chunk: chunk.column)
                yield from self._decode_chunks(FetchedFile(file, opened=opened), ordered)
                return
            files = [FetchedFile(file, opened=opened) for _ in chunks]
            yield from self._decode_abreast(chunks, files, wanted, run_bytes, None)

    def _decode_abreast(
        self,
        chunks: Sequence[_Chunk],
        files: Sequence[FetchedFile],
        wanted: slice,
        run_bytes: int,
        spool: Spool | None,
    ) -> Iterator[Block]:
        """Always from the column that is furthest behind, about `run_bytes` of it at a time."""
        rows = self.rows_of(chunks[0].group)
        rows = range(max(rows.start, wanted.start), min(rows.stop, wanted.stop))
        step = max(run_bytes // self._source.dtype.itemsize, 1)
        columns = [
            self._decode_chunks(file, [chunk])
            if chunk.leaf in self._source.list_lengths
            else self._decode_pages(PageRuns(file, chunk.start, spool), chunk, rows, step)
            for chunk, file in zip(chunks, files, strict=True)
        ]
        reached = [(0, number) for number in range(len(columns))]
        while reached[0][0] < rows.stop:
            block = next(columns[number := reached[0][1]])
            heapq.heapreplace(reached, (block.row + len(block.values), number))
            yield block

    def _decode_chunks(self, file: FetchedFile, chunks: Sequence[_Chunk]) -> Iterator[Block]:
        """Of one row group, in the order of the matrix."""
        rows = self.rows_of(chunks[0].group)
        batch_rows = max(self._sizes.range_bytes // 8 // sum(chunk.width for chunk in chunks), 1)
        breaks = [
            n for n, (a, b) in enumerate(pairwise(chunks), 1) if a.column + a.width != b.column
        ]
        row, batches = rows.start, None
        while row < rows.stop:
            with self._naming(chunks[0].group, row):
                self._view.show_file(file)
                batches = batches or self._batches(batch_rows, chunks)
                batch = _next_batch(batches, row)
                blocks = [
                    self._block(batch, chunks[a:b], row) for a, b in pairwise([0, *breaks, None])
                ]
            row += batch.num_rows
            del batch
            while blocks:
                yield blocks.pop(0)

    def _decode_pages(
        self, pages: PageRuns, chunk: _Chunk, wanted: range, step: int
    ) -> Iterator[Block]:
        rows = self.rows_of(chunk.group)
        with self._naming(chunk.group, row := rows.start):
            row += pages.skip(wanted.start - row)

        def next_block() -> Block:
            nonlocal row
            with self._naming(chunk.group, first := row):
                content, count = pages.take(min(step, wanted.stop - row))
                self._view.show_bytes(chunk.start, content)
                batch = _next_batch(self._batches(count, [chunk]), row)
                row += count
                if batch.num_rows != count or row > rows.stop:
                    raise ValueError("its pages do not have the rows that they claim")
                return self._block(batch, [chunk], first)

        while row < wanted.stop:
            # No variable holds the block, since every column waits here at once.
            yield next_block()

    def _batches(self, batch_rows: int, chunks: Sequence[_Chunk]) -> Iterator[Any]:
        leaves = list(dict.fromkeys(chunk.leaf for chunk in chunks))
        batches: Iterator[Any] = self._reader.iter_batches(
            batch_rows, [chunks[0].group], leaves, use_threads=False
        )
        return batches

    def _block(self, batch: Any, chunks: Sequence[_Chunk], row: int) -> Block:
        names = [self._names[chunk.leaf] for chunk in chunks]
        widths, source = [chunk.width for chunk in chunks], self._source
        values = as_rows(source.file, batch, names, widths, source.dtype, row)
        return Block(row, chunks[0].column, values)

    @contextmanager
    def _naming(self, group: int, row: int) -> Iterator[None]:
        with self._source.file.reading():
            try:
                yield
            except CumulonError:
                raise
            except (OSError, ValueError, EOFError, LookupError, TypeError) as error:
                raise ValueError(f"in row group {group}, from row {row:,} on: {error}") from None


def _next_batch(batches: Iterator[Any], row: int) -> Any:
    if (batch := next(batches, None)) is None:
        raise ValueError(f"it ends early, at row {row:,}")
    return batch
