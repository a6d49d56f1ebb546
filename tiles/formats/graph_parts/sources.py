"""The two matrices of a file of parts: the graph as its user gave it, and in the parts' order."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np
import xxhash

from cumulon.tiles.block_builder import assemble
from cumulon.tiles.caching import cached_property
from cumulon.tiles.formats.entries.parts import Entries, Labels
from cumulon.tiles.formats.entries.source import EntrySource
from cumulon.tiles.formats.graph_parts.layout import POSITION, entry_bytes
from cumulon.tiles.formats.reading.file_layout import MAX_STREAM_BYTES, FileLayout, Sizes
from cumulon.tiles.formats.reading.ranges import Bytes, read_range
from cumulon.tiles.formats.reading.read_ahead import read_ahead
from cumulon.tiles.formats.reading.reads import TileSource, range_fetch
from cumulon.tiles.formats.watched import WatchedFiles
from cumulon.tiles.grid import Grid, Index, Region, Shape, Tile, region_shape
from cumulon.tiles.io.locations import Location
from cumulon.tiles.parts import PartGraph
from cumulon.tiles.sparse import AnyTile, compact_with_zeros, sorted_entries


class StoredTile(NamedTuple):
    region: Region
    dtype: np.dtype[Any]
    start: int
    stop: int
    checksum: int

    def decode(self, content: Bytes) -> Entries:
        """Positions count from the tile's corner."""
        if xxhash.xxh3_64_intdigest(content.data) != self.checksum:
            raise ValueError("a tile does not match its checksum")
        count = len(content) // entry_bytes(self.dtype)
        places, values = np.split(content, [2 * count * POSITION.itemsize])
        # The copies are aligned, and free the range that they came in.
        rows, columns = (each.view(POSITION).astype(np.int32) for each in np.split(places, 2))
        for positions, length in zip((rows, columns), region_shape(self.region), strict=True):
            if count and not 0 <= positions.min() <= positions.max() < length:
                raise ValueError("an entry lies outside its tile")
        return Entries(rows, columns, values.view(self.dtype.newbyteorder("<")).astype(self.dtype))


@dataclass(frozen=True, eq=False)
class TileIndex:
    """Where the tiles are. They lie column after column, since most graph algorithms multiply
    by the graph from the left, and a node then reads whole columns."""

    parts: PartGraph
    dtype: np.dtype[Any]
    checksums: Tile

    @property
    def grid(self) -> Grid:
        return Grid(self.parts.cuts, self.parts.cuts)

    @cached_property
    def _stops(self) -> Tile:
        entries = self.parts.entries.T
        stops: Tile = entries.cumsum().reshape(entries.shape).T * entry_bytes(self.dtype)
        return stops

    def __getitem__(self, at: Index) -> StoredTile:
        stop, nbytes = int(self._stops[at]), int(self.parts.entries[at]) * entry_bytes(self.dtype)
        checksum = int(self.checksums[at])
        return StoredTile(self.grid.region(*at), self.dtype, stop - nbytes, stop, checksum)

    def runs(self, places: Iterable[Index], most_bytes: float) -> list[list[StoredTile]]:
        """The tiles in the same order, with those together that one request can fetch."""
        runs: list[list[StoredTile]] = []
        for tile in map(self.__getitem__, places):
            is_next = runs and runs[-1][-1].stop == tile.start
            if is_next and tile.stop - runs[-1][0].start <= most_bytes:
                runs[-1].append(tile)
            else:
                runs.append([tile])
        return runs


def _decoded(run: Sequence[StoredTile], content: Bytes) -> Iterator[tuple[Region, Entries]]:
    for tile in run:
        own = content[tile.start - run[0].start : tile.stop - run[0].start]
        yield tile.region, tile.decode(own)


@dataclass(frozen=True, eq=False)
class OrderedGraph(WatchedFiles, TileSource):
    """The graph with its vertices in the order of their parts. Any node can read any tile."""

    index: TileIndex
    on_driver: ClassVar[bool] = False

    @property
    def parts(self) -> PartGraph:
        return self.index.parts

    @property
    def shape(self) -> Shape:
        return self.index.grid.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.index.dtype

    @property
    def density(self) -> float:
        return int(self.parts.entries.sum()) / self.shape[0] ** 2

    def file_layout(self, sizes: Sizes) -> FileLayout:
        nbytes = int(self.parts.entries.sum()) * entry_bytes(self.dtype)
        request_bytes = max(min(sizes.range_bytes, nbytes / self.parts.count), 1)
        cell_bytes, is_local = nbytes / self.shape[0] ** 2, self.files[0].is_local
        return FileLayout(self.shape, cell_bytes, nbytes, is_local, request_bytes)

    def read(self, region: Region) -> AnyTile:
        (tile,) = self.tiles([region], Sizes.within(MAX_STREAM_BYTES))
        return tile

    def tiles(self, regions: Sequence[Region], sizes: Sizes) -> Generator[AnyTile, None, None]:
        (file,), overlaps = self.files, list(map(self.index.grid.overlaps, regions))
        runs = self.index.runs((o.tile for each in overlaps for o in each), sizes.range_bytes)
        fetches = (range_fetch(file, (run[0].start, run[-1].stop)) for run in runs)
        with closing(read_ahead(fetches, lambda: sizes.ahead_bytes)) as contents:
            stored = (
                sorted_entries(entries.values_or_ones(), *entries[:2], region_shape(region))
                for region, entries in chain.from_iterable(map(_decoded, runs, contents))
            )
            for region, needed in zip(regions, overlaps, strict=True):
                with file.reading():
                    pieces = [(overlap, next(stored)) for overlap in needed]
                if len(pieces) == 1 and pieces[0][1].shape == region_shape(region):
                    yield compact_with_zeros(pieces[0][1])
                else:
                    yield compact_with_zeros(assemble(region, self.dtype, pieces, sparse=True))


class TileRun(NamedTuple):
    """Neighbouring tiles of the file, as the `Stretch` and the `Parser` of a sparse file."""

    file: Location
    stored: Sequence[StoredTile]

    def read(self) -> list[Bytes]:
        return [read_range(self.file, self.stored[0].start, self.stored[-1].stop)]

    def entries(self, blocks: Iterable[Bytes], labels: Labels) -> Iterator[Entries]:
        (content,), order = blocks, np.asarray(labels[0])
        for (rows, columns), found in _decoded(self.stored, content):
            yield Entries(order[rows][found.rows], order[columns][found.columns], found.values)


@dataclass(frozen=True, eq=False, kw_only=True)
class PartitionedGraph(EntrySource):
    """The graph in its user's order, in which it loads like any sparse file. The compiler reads
    `ordered` instead wherever it can. The order travels to the nodes as the file's one label."""

    index: TileIndex
    made_from: str

    @property
    def order(self) -> Tile:
        """The user's position of each vertex of `ordered`."""
        return np.asarray(self.labels[0])

    @property
    def places(self) -> Tile:
        """The inverse of `order`."""
        places = np.empty_like(self.order)
        places[self.order] = np.arange(len(places))
        return places

    @cached_property
    def ordered(self) -> OrderedGraph:
        return OrderedGraph(self.index, files=self.files, version=self.version)
