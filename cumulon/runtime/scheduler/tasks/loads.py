"""The tasks that bring inputs and stored tiles onto the nodes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from cumulon.plans.lowering.jobs import ROWS
from cumulon.plans.physical.bounded_evaluation import TileTooLargeError
from cumulon.plans.physical.input_access import load_groups
from cumulon.plans.physical.layout import Unrolled
from cumulon.runtime.durable.object_store import ObjectStore
from cumulon.runtime.persisted import Persisted
from cumulon.runtime.protocol import (
    Load,
    LoadPersisted,
    PersistedInput,
    Rereplicate,
    Restore,
)
from cumulon.runtime.recovery.inventory import Inventory, TileSet
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.tasks.owners import Owners
from cumulon.runtime.scheduler.tasks.placement import Placement
from cumulon.runtime.scheduler.tasks.shuffle import Shuffles
from cumulon.runtime.scheduler.tasks.task import Task, fixed, keys_of, tile_set_of
from cumulon.tiles.formats.graph_parts.sources import OrderedGraph
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.grid import Index, Mask
from cumulon.tiles.sources import ArraySource
from cumulon.tiles.store.tile_store import WHOLE, TileKey

_Parts = dict[tuple[str, int], PersistedInput]
"""By node, and by which of its commands."""


class LoadTasks:
    """Here a `matrix` is the number of an instance."""

    def __init__(
        self,
        run: Unrolled,
        inventory: Inventory,
        nodes: Placement,
        config: CoordinatorConfig,
        shuffles: Shuffles,
        owners: Owners,
    ) -> None:
        self._shuffles, self._owners = shuffles, owners
        self._regrouped_for: list[str] = []
        self._run, self._inventory, self._nodes, self._config = run, inventory, nodes, config

    def load(self, matrix: int, wanted: Mask) -> list[Task]:
        source, grid = self._run.history.instances[matrix].source, self._run.grid(matrix)
        wanted = wanted & ~self._inventory.empty(matrix)
        if matrix in self._inventory.streamed or not wanted.any():
            return []
        if matrix in self._shuffles:
            # Its tasks come in steps, which the coordinator asks for.
            self._shuffles.begin(matrix, wanted, self._nodes, self._placed)
            return []
        is_bucket = self._config.policy.uses_bucket
        if isinstance(source, WatchedSource) and (is_bucket or not source.files[0].is_local):
            return self._load_in_bands(matrix, source, wanted)
        keys = keys_of(matrix, wanted)
        if isinstance(source, Persisted):
            return _as_tasks([self._parts_of_persisted(matrix, keys, source)])
        if isinstance(source, ArraySource) and source.has_tile_over(
            grid, self._config.task_bytes / 2
        ):
            raise TileTooLargeError(self._run.history.instances[matrix].matrix)
        if isinstance(source, OrderedGraph):
            # In the order of the file.
            keys.sort(key=lambda key: key.column)
            nodes = self._keepers(matrix, keys)
        elif grid.counts[0] >= 4 * len(self._nodes.primaries):
            # Files are read by rows, so one node takes a whole row of tiles.
            nodes = [self._nodes.primaries[key.row % len(self._nodes.primaries)] for key in keys]
        else:
            nodes = [self._nodes.next_primary() for _ in keys]
        batches, ahead_bytes = (
            self._nodes.batches(zip(nodes, keys, strict=True)),
            self._config.read_ahead_bytes,
        )
        return [
            Task(node, fixed(Load(batch, grid, source, ahead_bytes)), [tile_set_of(batch)])
            for node, batch in batches
        ]

    def with_other_owners(self) -> dict[int, Mask]:
        """Once after the nodes have changed: the tiles of graphs in parts that are now another
        node's. It reads them from the store, which is no slower, and keeps no node waiting."""
        history, found = self._run.history, {}
        if not (history.template.parts and self._config.policy.uses_bucket):
            return {}
        if (nodes := self._owners.nodes) == self._regrouped_for:
            return {}
        self._regrouped_for = nodes
        for matrix, leaf in enumerate(history.template.inputs):
            is_held = self._inventory.knows(matrix) and history.is_needed(matrix)
            if is_held and isinstance(leaf.source, OrderedGraph):
                found[matrix] = moved = self._inventory.whole(matrix) & ~self._inventory.empty(
                    matrix
                )
                keys = keys_of(matrix, moved)
                for key, node in zip(keys, self._keepers(matrix, keys), strict=True):
                    moved[key.at] = self._inventory.holder(key) != node
        return found

    def load_whole(self, matrices: Sequence[int]) -> list[Task]:
        """Persisted inputs share their commands: one for each node, unless tiles are cut anew."""
        tasks, persisted = [], []
        for matrix in matrices:
            wanted = ~self._inventory.empty(matrix)
            if not isinstance(source := self._run.history.instances[matrix].source, Persisted):
                tasks += self.load(matrix, wanted)
                continue
            persisted.append(
                parts := self._parts_of_persisted(matrix, keys_of(matrix, wanted), source)
            )
            if self._is_read_by_many(matrix):
                # The other nodes say which spare copies they have, and keep those that they get.
                bare = PersistedInput(matrix, self._run.grid(matrix), replace(source, holders={}))
                parts |= {(node, 0): bare for node in self._nodes.slots if (node, 0) not in parts}
        return _as_tasks(persisted) + tasks

    def restore(self, matrix: int, wanted: Mask, store: ObjectStore) -> list[Task]:
        """Bring the wanted (layer, row, column) tiles back from the object store."""
        packs = self._inventory.stored.packs_with(matrix, wanted)
        return [
            self._placed(
                Restore(pack, store), TileSet(matrix, tuple(pack.tiles.T)), at / len(packs)
            )
            for at, pack in enumerate(packs)
        ]

    def _keepers(self, matrix: int, keys: list[TileKey]) -> list[str]:
        """For tiles of a graph in parts: their owners, or for those a node of the primary store."""
        primaries, owners = (
            self._nodes.primaries,
            self._owners.of_tiles(self._run.grid(matrix).shape[0]),
        )
        keepers = [
            node if node in primaries else primaries[line % len(primaries)]
            for line, node in enumerate(owners)
        ]
        return [keepers[key.row if self._owners.axis == ROWS else key.column] for key in keys]

    def _load_in_bands(self, matrix: int, source: WatchedSource, wanted: Mask) -> list[Task]:
        """Each task reads one stretch of the file, in large ranges."""
        grid, tasks = self._run.grid(matrix), []
        slots = sum(self._nodes.slots[node] for node in self._nodes.primaries)
        count = max(slots, self._config.full_slots) if self._config.policy.uses_bucket else slots
        for at, group in enumerate(groups := load_groups(source, grid, wanted, count)):
            keys = [TileKey(matrix, WHOLE, *index) for index in group]
            load = Load(keys, grid, source, self._config.read_ahead_bytes)
            tasks.append(self._placed(load, tile_set_of(keys), at / len(groups)))
        return tasks

    def _placed(self, work: Load | Restore, tiles: TileSet, position: float) -> Task:
        """Neighbouring tiles go to one node, as tasks read them. `position` is from 0 to 1."""
        node = self._nodes.primaries[int(position * len(self._nodes.primaries))]
        # With a bucket, nodes that are still joining take their share.
        pinned = None if self._config.policy.uses_bucket else node
        return Task(pinned, fixed(work), [tiles], node, is_restore=isinstance(work, Restore))

    def _parts_of_persisted(self, matrix: int, keys: list[TileKey], known: Persisted) -> _Parts:
        source, grid = known.on(self._nodes.slots), self._run.grid(matrix)
        by_node: defaultdict[str, list[Index]] = defaultdict(list)
        for key in keys:
            near = source.holder_near(grid.region(*key.at))
            node = near if near and near in self._nodes.primaries else self._nodes.next_primary()
            by_node[node].append(key.at)
        parts: _Parts = {}
        for node, indices in by_node.items():
            commands = 1 if grid == source.grid else min(self._nodes.slots[node], len(indices))
            for number in range(commands):
                batch, rereplicate = indices[number::commands], None
                if mirror := self._nodes.mirrors.get(node):
                    read = (at for index in batch for at in source.tiles_in(grid.region(*index)))
                    lone = frozenset(at for at in read if len(source.holders[at]) < 2)
                    rereplicate = Rereplicate(lone, mirror)
                    for at in lone:
                        known.holders[at] = tuple(
                            dict.fromkeys([*source.holders[at], node, mirror])
                        )
                parts[node, number] = PersistedInput(matrix, grid, source, batch, rereplicate)
        return parts

    def _is_read_by_many(self, instance: int) -> bool:
        layout, matrix = self._run.layout, self._run.history.instances[instance].matrix
        jobs = zip(layout.splits, layout.read_factors, strict=True)
        return any(split.tasks > 1 and matrix in reads for split, reads in jobs)


def _as_tasks(inputs: list[_Parts]) -> list[Task]:
    tasks = []
    for node, number in dict.fromkeys(place for parts in inputs for place in parts):
        own = [parts[node, number] for parts in inputs if (node, number) in parts]
        written = [
            TileSet(part.instance, (WHOLE, *map(list, zip(*part.tiles, strict=True))))
            for part in own
            if part.tiles
        ]
        tasks.append(Task(node, fixed(LoadPersisted(own)), written))
    return tasks
