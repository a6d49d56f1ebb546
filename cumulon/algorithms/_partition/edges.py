"""A graph's edges on the driver, in batches that can be gone through several times."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from cumulon.language.matrix import Matrix
from cumulon.plans.ir.leaves import Input
from cumulon.tiles.formats.entries.parts import Entries, parse_parts
from cumulon.tiles.formats.entries.repeats import RepeatRule
from cumulon.tiles.formats.entries.source import EntrySource
from cumulon.tiles.grid import Tile
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import ArraySource

BATCH_ENTRIES = 2**21


class Edges:
    """A large file is parsed for each pass. Any other graph is computed, and held."""

    def __init__(self, G: Matrix) -> None:
        source = G.node.op.source if isinstance(G.node.op, Input) else None
        self.n_vertices, self.file = len(G), source if isinstance(source, EntrySource) else None
        if self.file:
            self.count, self.rule = self.file.entries, self.file.rule
        else:
            self._held = (source.array if isinstance(source, ArraySource) else G.compute()).tocoo()
            self.count, self.rule = int(self._held.nnz), RepeatRule("")

    def __iter__(self) -> Iterator[Entries]:
        if self.file:
            listed = Counter[Location]()
            for number, entries in parse_parts(self.file.parts, self.file.labels):
                listed[self.file.parts[number].stretch.file] += entries.listed
                yield entries
            self.file.check_counts(listed)
            return
        arrays = self._held.row, self._held.col, self._held.data
        for start in range(0, self.count, BATCH_ENTRIES):
            yield Entries(*(array[start : start + BATCH_ENTRIES] for array in arrays))

    def both_ways(self) -> Iterator[tuple[Tile, Tile]]:
        """Each edge from either end. A self-loop is never cut, so it is left out."""
        for rows, columns, *_ in self:
            joins_two = rows != columns
            rows, columns = rows[joins_two].astype(np.int32), columns[joins_two].astype(np.int32)
            yield np.concat([rows, columns]), np.concat([columns, rows])
