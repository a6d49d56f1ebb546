"""Reads many tiles of a source, in an order that is known in advance."""

from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice

import numpy as np

from cumulon.tiles.formats.reading.file_layout import Sizes
from cumulon.tiles.formats.reading.read_ahead import Fetch, read_ahead
from cumulon.tiles.formats.reading.reads import Block, RangeSource, Read, TileSource
from cumulon.tiles.formats.reading.spool import Kept, Spool
from cumulon.tiles.grid import Region, Tile, region_shape
from cumulon.tiles.sources import Source
from cumulon.tiles.sparse import AnyTile


class TileStream:
    """For one thread. Each region is taken at most once, in about the given order.

    Each range of the file is fetched once. What it holds for a later region waits in memory, and
    beyond the bound in the temporary folder.
    """

    def __init__(self, source: Source, regions: Sequence[Region], memory_bytes: float) -> None:
        """`memory_bytes` bounds what it holds besides the tiles that were taken."""
        self._source, self._regions = source, regions
        ends = [(rows.start, rows.stop, across.start, across.stop) for rows, across in regions]
        table = np.array(ends, np.int64).reshape(-1, 4)
        self._by_top = np.argsort(table[:, 0], kind="stable")
        self._tops, self._bottoms, self._lefts, self._rights = table[self._by_top].T.copy()
        self._tallest = int((self._bottoms - self._tops).max(initial=0))
        self._pieces = defaultdict[int, list[tuple[int, int, Kept]]](list)
        self._taken: set[int] = set()
        self._failure: BaseException | None = None
        sizes = Sizes.within(memory_bytes)
        self._spool = Spool(sizes.held_bytes)
        wanted = [region for region in regions if all(region_shape(region))]
        self._blocks = _blocks(source, wanted, sizes, self._spool)
        self._tiles = source.tiles(regions, sizes) if isinstance(source, TileSource) else None

    def take(self, number: int) -> AnyTile:
        if self._tiles:
            assert number == len(self._taken)
            self._taken.add(number)
            return next(self._tiles)
        if not isinstance(self._source, RangeSource):
            return self._source.read(self._regions[number])
        assert number not in self._taken
        self._taken.add(number)
        if self._failure:
            raise self._failure
        try:
            return self._assemble(number)
        except BaseException as error:
            self._failure = error
            raise

    def close(self) -> None:
        """Stop reading, and free what was not taken."""
        self._blocks.close()
        if self._tiles:
            self._tiles.close()
        self._pieces.clear()

    def _assemble(self, number: int) -> Tile:
        tile = np.empty(region_shape(self._regions[number]), self._source.dtype)
        missing, pieces = tile.size, self._pieces.pop(number, [])
        while pieces:
            row, column, kept = pieces.pop()
            missing -= _paste(Block(row, column, kept[:]), tile)
            del kept
        while missing:
            own, is_whole_block = self._share_out(next(self._blocks), number)
            if own and is_whole_block and own.values.size == tile.size:
                return np.require(own.values, tile.dtype, ["C", "A", "W"])
            if own:
                missing -= _paste(own, tile)
            del own
        return tile

    def _share_out(self, block: Block, number: int) -> tuple[Block | None, bool]:
        """Keep the parts of other regions. Returns this region's, and whether that is all."""
        own = None
        for other, part in self._parts(block):
            if other == number:
                own = part
            elif other not in self._taken:
                self._pieces[other].append((*part[:2], self._spool.keep(part.values)))
        return own, own is not None and own.values.size == block.values.size

    def _parts(self, block: Block) -> Iterator[tuple[int, Block]]:
        """For each region that has some of the block: its number, and that part, placed in it."""
        top, left, values = block
        bottom, right = top + values.shape[0], left + values.shape[1]
        near = slice(*self._tops.searchsorted([top - self._tallest + 1, bottom]))
        meets = (self._bottoms[near] > top) & (self._lefts[near] < right)
        for number in self._by_top[near][meets & (self._rights[near] > left)].tolist():
            rows, columns = self._regions[number]
            row, column = max(rows.start, top), max(columns.start, left)
            part = values[row - top : rows.stop - top, column - left : columns.stop - left]
            yield number, Block(row - rows.start, column - columns.start, part)


def _paste(block: Block, tile: Tile) -> int:
    """Returns the cells that it has filled."""
    row, column, values = block
    tile[row : row + values.shape[0], column : column + values.shape[1]] = values
    return values.size


def _blocks(
    source: Source, regions: Sequence[Region], sizes: Sizes, spool: Spool
) -> Generator[Block, None, None]:
    assert isinstance(source, RangeSource)

    def fetches() -> Iterator[Fetch]:
        """Each read goes through the queue itself, before what it has fetched."""
        for read in source.reads(regions, sizes):
            yield Fetch(partial(Read._make, read))
            yield from read.fetches

    # Many files leave the spool empty, and more ranges on their way hide more latency.
    ahead = read_ahead(fetches(), lambda: sizes.ahead_bytes + spool.spare_bytes / 2)
    with closing(ahead) as results:
        for read in results:
            contents = islice(results, len(read.fetches))
            yield from read.decode(contents, spool)
            deque(contents, maxlen=0)
