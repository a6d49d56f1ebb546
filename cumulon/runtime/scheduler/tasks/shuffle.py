"""Loads a large sparse file: any nodes parse it into pieces, from which others make its tiles.

Pieces are kept like tiles, as those of the instance `~n` for the input n. After a loss, only the
parts of the file that have entries of a missing tile are parsed again.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from cumulon.plans.physical.layout import Layout
from cumulon.runtime.protocol import Assemble, Finished, Load, Parse
from cumulon.runtime.recovery.inventory import TileSet
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.tasks.placement import Placement
from cumulon.runtime.scheduler.tasks.task import Task, fixed, tile_set_of
from cumulon.tiles.formats.entries.parts import label_array
from cumulon.tiles.formats.entries.sorting import SORTING_BYTES
from cumulon.tiles.formats.entries.source import EntrySource
from cumulon.tiles.grid import Grid, Mask, Tile, even_cuts
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import ArraySource
from cumulon.tiles.store.tile_store import WHOLE, Held, TileKey

LEAST_PARSE_WAVES = 8
"""So that slots end at about the same time."""
MAX_SORTED_ENTRIES = 2**26
MAX_BATCH_ENTRIES = 2**23
"""The driver sorts such batches too, for nodes that cannot reach the file."""

Place = Callable[[Load, TileSet, float], Task]
"""Gives a task that loads tiles its node, from their position between 0 and 1."""


class Shuffle:
    def __init__(
        self, instance: int, source: EntrySource, grid: Grid, config: CoordinatorConfig
    ) -> None:
        self.instance, self._source, self._grid = instance, source, grid
        self._most_entries = int(min(config.task_bytes / SORTING_BYTES, MAX_SORTED_ENTRIES))
        self._batch_entries = min(self._most_entries, MAX_BATCH_ENTRIES)
        waves = max(source.entries / self._batch_entries / config.full_slots, LEAST_PARSE_WAVES)
        sizes = [part.entries for part in source.parts]
        self._spans = _shared_evenly(sizes, math.ceil(waves) * config.full_slots)
        # Half the room is for tiles that have more than their share.
        groups = max(math.ceil(2 * source.entries / self._most_entries), config.full_slots)
        tiles = math.prod(grid.counts)
        self._groups = even_cuts(tiles, min(groups, tiles))
        self._entries, self._repeats = np.zeros((2, tiles), np.int64)
        self._listed = Counter[Location]()
        self._pieces: dict[int, list[TileKey]] = {}
        """Of each span that has been parsed. A key has a span from 1, a batch and a group."""
        self.holders: dict[TileKey, str] = {}

    @property
    def entries_by_tile(self) -> Tile | None:
        """With the repeated ones. None until all of the file has been parsed."""
        is_known = len(self._pieces) == len(self._spans)
        return self._entries.reshape(self._grid.counts) if is_known else None

    @property
    def warnings(self) -> list[str]:
        describe, repeats = self._source.repeats_warning, int(self._repeats.sum())
        return [describe(repeats)] if describe and repeats else []

    def steps(self, wanted: Mask, nodes: Placement, place: Place) -> Iterator[list[Task]]:
        """The tasks of each step must end before the next is asked for."""
        numbers, keeper = np.flatnonzero(wanted), nodes.primaries[0]
        groups = frozenset(np.unique(self._group_of(numbers)).tolist())
        if spans := [at for at in range(len(self._spans)) if self._lacks(at, groups)]:
            arrays = [ArraySource(label_array(each)) for each in self._source.labels]
            keys = [TileKey(~self.instance, -axis, 0, 0) for axis in range(len(arrays))]
            yield [
                Task(keeper, fixed(Load([key], Grid((0, 1), (0, array.shape[0])), array)))
                for key, array in zip(keys, arrays, strict=True)
            ]
            yield [self._parse(at, groups, keys, keeper) for at in spans]
        self._source.check_counts(self._listed)
        # On one computer, the cores of the transient nodes would be idle.
        cores = nodes.cores_when_alone(keeper) // sum(nodes.slots[n] for n in nodes.primaries)
        # A matrix's only tile never counts as empty.
        is_made = (self._entries[numbers] > 0) | (self._entries.size == 1)
        yield self._assemble(numbers[is_made], place, max(cores, 1))
        self.holders.clear()

    def _group_of(self, numbers: Tile) -> Tile:
        return np.searchsorted(self._groups, numbers, "right") - 1

    def _lacks(self, span: int, groups: frozenset[int]) -> bool:
        keys = self._pieces.get(span)
        return keys is None or any(k.column in groups and k not in self.holders for k in keys)

    def _parse(self, span: int, groups: frozenset[int], labels: list[TileKey], keeper: str) -> Task:
        at = self._spans[span]
        work = Parse(
            self._source.parts[at.start : at.stop],
            self._source,
            self._grid,
            self._groups,
            groups,
            self._batch_entries,
            TileKey(~self.instance, span + 1, 0, 0),
            labels,
            keeper,
        )
        return Task(None, fixed(work), on_finished=partial(self._parsed, span, groups))

    def _parsed(self, span: int, groups: frozenset[int], node: str, event: Finished) -> None:
        report = event.parsed
        assert report
        if span not in self._pieces:
            self._pieces[span] = report.pieces
            self._entries[report.tiles] += report.entries
            parts = (self._source.parts[at] for at in self._spans[span])
            for part, listed in zip(parts, report.listed, strict=True):
                self._listed[part.stretch.file] += listed
        self.holders |= {key: node for key in report.pieces if key.column in groups}

    def _assemble(self, numbers: Tile, place: Place, cores: int) -> list[Task]:
        pieces: defaultdict[int, list[tuple[TileKey, str]]] = defaultdict(list)
        for key, node in sorted(self.holders.items()):
            pieces[key.column].append((key, node))
        source, most, tasks = self._source, self._most_entries, []
        work = partial(
            Assemble, dtype=source.dtype, rule=source.rule, most_entries=most, cores=cores
        )
        for group, (start, stop) in enumerate(pairwise(numbers.searchsorted(self._groups))):
            # A crowded group is made by several tasks, each of which reads all its pieces.
            for at in _packed(self._entries[numbers[start:stop]].tolist(), most):
                own = numbers[start:stop][at.start : at.stop]
                places = (divmod(number, self._grid.counts[1]) for number in own.tolist())
                keys = [TileKey(self.instance, WHOLE, *index) for index in places]
                load = work(keys, self._grid, None, pieces=pieces[group])
                task = place(load, tile_set_of(keys), (start + at.start) / len(numbers))
                tasks.append(task._replace(on_finished=partial(self._assembled, own)))
        return tasks

    def _assembled(self, numbers: Tile, node: str, event: Finished) -> None:
        self._repeats[numbers] = event.repeats


class Shuffles(dict[int, Shuffle]):
    """Those of one run, by instance. They outlast its recoveries."""

    def __init__(
        self, layout: Layout, config: CoordinatorConfig, drop: Callable[[list[int]], None]
    ) -> None:
        """`drop` frees instances on all nodes."""
        for at, leaf in enumerate(layout.template.inputs):
            if isinstance(leaf.source, EntrySource):
                self[at] = Shuffle(at, leaf.source, layout.grid(at), config)
        self._drop = drop
        self._running: dict[int, Iterator[list[Task]]] = {}

    def begin(self, instance: int, wanted: Mask, nodes: Placement, place: Place) -> None:
        self._running[instance] = filter(None, self[instance].steps(wanted, nodes, place))

    def next_tasks(self) -> list[Task]:
        """Call it once the last have ended."""
        tasks = []
        for instance, steps in list(self._running.items()):
            if step := next(steps, None):
                tasks += step
            else:
                del self._running[instance]
                self._drop([~instance])
        return tasks

    def take_pieces(self, surveys: Mapping[str, Held]) -> None:
        """Stop, and note the pieces that have survived. The surveys are left with only tiles."""
        self._running.clear()
        for instance, shuffle in self.items():
            shuffle.holders = {
                TileKey(~instance, *at): node
                for node, held in surveys.items()
                for at in held.pop(~instance, np.empty((0, 3))).tolist()
                if at[0] > 0
            }


def _shared_evenly(sizes: Sequence[int], count: int) -> list[range]:
    """At most so many ranges of about equal size."""
    before = np.cumsum([0, *sizes])
    cuts = before.searchsorted(np.linspace(0, before[-1], count, endpoint=False))
    return [range(*ends) for ends in pairwise(sorted({*cuts.tolist(), len(sizes)}))]


def _packed(sizes: Sequence[int], most: float) -> list[range]:
    """Neighbours that together have at most that size, or one that alone has more."""
    cuts, total = [0], 0
    for at, size in enumerate(sizes):
        if total and size and total + size > most:
            cuts.append(at)
            total = 0
        total += size
    return [range(*ends) for ends in pairwise([*cuts, len(sizes)]) if sizes]
