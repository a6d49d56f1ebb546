"""A node's two steps in loading a large sparse file."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial

import numpy as np

from cumulon.plans.physical.bounded_evaluation import TileTooLargeError
from cumulon.runtime.protocol import Assemble, Parse, ParseReport, ReplicationTargets
from cumulon.runtime.routes import Route
from cumulon.runtime.worker.run_tiles import RunTiles
from cumulon.tiles.cores import using_cores
from cumulon.tiles.formats.entries.parts import Entries, Labels, labels_in, parse_parts
from cumulon.tiles.formats.entries.repeats import RepeatedEntryError
from cumulon.tiles.formats.entries.sorting import (
    Keys,
    cut_into_pieces,
    in_batches,
    tiles_from_pieces,
)
from cumulon.tiles.grid import Tile
from cumulon.tiles.memory_limit import OverLimitError
from cumulon.tiles.store.tile_store import TileKey

FETCHED_AHEAD_PIECES = 4


class Parsing:
    """Gives each piece of a wanted group with its key, and then has the report."""

    def __init__(self, work: Parse, labels: Labels) -> None:
        self._work, self._labels, self._keys = work, labels, Keys(work.grid)
        self._pieces, self._listed = list[TileKey](), [0] * len(work.parts)
        self._counts = np.zeros(work.groups[-1], np.int64)

    @property
    def report(self) -> ParseReport:
        tiles = np.flatnonzero(self._counts)
        return ParseReport(self._pieces, tiles, self._counts[tiles], self._listed)

    def __iter__(self) -> Iterator[tuple[TileKey, Tile]]:
        work = self._work
        cut = partial(cut_into_pieces, keys=self._keys, groups=work.groups)
        batches = in_batches(self._entries(), self._keys, work.batch_entries)
        for number, (counts, pieces) in enumerate(map(cut, batches)):
            self._counts += counts
            while pieces:
                group, piece = pieces.popitem()
                self._pieces.append(key := work.first_key._replace(row=number, column=group))
                if group in work.wanted_groups:
                    yield key, piece

    def _entries(self) -> Iterator[Entries]:
        for number, entries in parse_parts(self._work.parts, self._labels):
            self._listed[number] += entries.listed
            yield entries


def parse_on_node(address: str, tiles: RunTiles, work: Parse) -> ParseReport:
    arrays = (tiles.obtain(key, Route(address, work.keeper)).result() for key in work.labels)
    for key, piece in (parsing := Parsing(work, list(map(labels_in, arrays)))):
        tiles.require_running()
        tiles.store.put(key, piece)
    return parsing.report


def assemble_tiles(tiles: RunTiles, work: Assemble, targets: ReplicationTargets) -> list[int]:
    """Returns the repeated entries of each tile."""

    def pieces() -> Iterator[Tile]:
        coming = deque[Future[Tile]]()
        for key, holder in work.pieces:
            coming.append(tiles.obtain(key, Route(holder, None)))
            if len(coming) > FETCHED_AHEAD_PIECES:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()

    numbers = [key.row * work.grid.counts[1] + key.column for key in work.keys]
    sorting = Keys(work.grid), numbers, work.dtype, work.rule, work.most_entries
    try:
        with using_cores(work.cores):
            made = tiles_from_pieces(pieces(), *sorting)
    except OverLimitError:
        raise TileTooLargeError(work.keys[0].matrix) from None
    except RepeatedEntryError as error:
        raise RepeatedEntryError(error.row, error.column, work.keys[0].matrix) from None
    repeats = [count for _, count in made]
    for key in work.keys:
        tiles.put(key, made.pop(0)[0], targets)
    return repeats
