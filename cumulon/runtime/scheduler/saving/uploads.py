"""Writes tiles to the object store in the background, for syncs and checkpoints.

An upload takes no slot, and no stage waits for it. A sync is tried until its matrix is durable. A
checkpoint is what the rest of the run needs at one moment. Any set of tiles is a valid one, since a
recovery makes what is missing from lineage.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable
from dataclasses import replace

import numpy as np

from cumulon.plans.physical.layout import Unrolled
from cumulon.plans.physical.lineage import needed_existing_tiles
from cumulon.plans.time_model.traffic import MAX_UPLOADS_PER_NODE, PACK_BYTES
from cumulon.runtime.durable.outage import Outage
from cumulon.runtime.protocol import Command, DeletePacks, Failed, Finished, Outcome, Sync
from cumulon.runtime.recovery.inventory import Inventory
from cumulon.runtime.recovery.rescue_order import tile_bytes_of
from cumulon.runtime.recovery.stored_tiles import StoredTiles
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.dispatcher import Dispatcher
from cumulon.runtime.scheduler.saving.checkpoints import CheckpointClock
from cumulon.tiles.grid import Mask
from cumulon.tiles.store.tile_store import WHOLE, TileKey


class Uploads:
    def __init__(
        self, run: Unrolled, dispatcher: Dispatcher, config: CoordinatorConfig, verdicts: list[bool]
    ) -> None:
        """`verdicts` is the run's own list, which grows."""
        self.store, self._outage = config.object_store, Outage(config.timing.store_outage_seconds)
        self.stored = StoredTiles(run, config.earlier.packs if config.earlier else ())
        self.checkpoints = CheckpointClock(
            config.timing, bool(self.store and config.takes_checkpoints)
        )
        self._dispatcher, self._verdicts = dispatcher, verdicts
        self._queued: defaultdict[str, deque[tuple[int, Sync]]] = defaultdict(deque)
        self._running: dict[int, tuple[str, int]] = {}
        """The node and the instance of each attempt."""
        self._busy = Counter[str]()
        self._open = Counter[int]()
        """For each instance, its uploads that are queued or running."""
        self._syncing: set[int] = set()
        self._held_back: set[int] = set()
        self._newly_stored: set[int] = set()
        self._unneeded_packs: list[str] = []

    def __contains__(self, attempt: int) -> bool:
        return attempt in self._running

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    @property
    def has_unfinished_syncs(self) -> bool:
        return bool(self._syncing)

    def sync(self, instances: Iterable[int]) -> None:
        self._syncing.update(instances)

    def queue_syncs(
        self, run: Unrolled, inventory: Inventory, unfinished: Container[int], now: float
    ) -> None:
        """`unfinished` are the instances that a recovery has yet to make."""
        for instance in sorted(m for m in self._syncing - self._open.keys() if m not in unfinished):
            is_wanted = run.producer(instance) and inventory.knows(instance)
            unsaved = inventory.unsaved(instance) if is_wanted else None
            if unsaved is None or not unsaved.any():
                self._syncing.remove(instance)
            elif now >= self._outage.retry_at:
                self._queue(run, inventory, instance, unsaved)

    def checkpoint_if_due(self, run: Unrolled, inventory: Inventory, now: float) -> None:
        clock = self.checkpoints
        if clock.saving and not any(instance in self._open for instance in clock.saving):
            clock.end(now)
        if clock.is_due(now):
            unsaved = unsaved_needed_tiles(run, inventory)
            for instance in sorted(unsaved.keys() - self._open.keys(), reverse=True):
                self._queue(run, inventory, instance, unsaved[instance])
            clock.begin(now, set(unsaved))

    def commands(self) -> list[Command]:
        commands = []
        if self._unneeded_packs and self.store:
            commands.append(Command("", -1, DeletePacks(self.store, self._unneeded_packs)))
            self._unneeded_packs = []
        for address, queue in list(self._queued.items()):
            most = min(self._dispatcher.nodes[address].slots + 1, MAX_UPLOADS_PER_NODE)
            while queue and self._busy[address] < most:
                (instance, sync), attempt = queue.popleft(), self._dispatcher.new_attempt()
                commands.append(Command(address, attempt, self.into_store(sync)))
                self._running[attempt] = address, instance
                self._busy[address] += 1
            if not queue:
                del self._queued[address]
        return commands

    def into_store(self, sync: Sync) -> Sync:
        assert self.store
        return replace(sync, store=self.store.after(self._verdicts))

    def end(self, outcome: Outcome, now: float) -> None:
        """A store that refuses writes fails the run only if it goes on refusing."""
        address, instance = self._running.pop(outcome.attempt)
        self._busy[address] -= 1
        self._close(instance)
        if isinstance(outcome, Finished) and outcome.pack:
            self._outage.end()
            self.stored.add(outcome.pack)
            if instance not in self._open:
                self._newly_stored.add(instance)
                self._delete_unneeded()
        elif isinstance(outcome, Failed):
            self._outage.failed(outcome.error, now)
            if instance in self.checkpoints.saving:
                self.checkpoints.repeat_at(self._outage.retry_at)

    def lose(self, address: str) -> None:
        self._busy.pop(address, None)
        for instance, _ in self._queued.pop(address, ()):
            self._close(instance)
        for attempt, (node, instance) in list(self._running.items()):
            if node == address:
                del self._running[attempt]
                self._close(instance)

    def clear_queues(self) -> None:
        """Before a survey, which also finds the tiles that were held back."""
        for queue in self._queued.values():
            for instance, _ in queue:
                self._close(instance)
        self._queued.clear()
        self._held_back.clear()

    def take_newly_stored(self) -> set[int]:
        instances, self._newly_stored = self._newly_stored, set()
        return instances

    def may_free(self, dropped: Iterable[int]) -> list[int]:
        """Those of these and of earlier ones that no upload still reads."""
        self._held_back.update(dropped)
        free = sorted(self._held_back - self._open.keys())
        self._held_back.difference_update(free)
        return free

    def _delete_unneeded(self) -> None:
        for pack in self.stored.take_unneeded():
            self._unneeded_packs.append(pack.name)
            # A later matrix may have become durable first.
            self._syncing.discard(pack.instance)

    def _queue(self, run: Unrolled, inventory: Inventory, instance: int, tiles: Mask) -> None:
        by_node: defaultdict[str, list[TileKey]] = defaultdict(list)
        for at in np.argwhere(tiles).tolist():
            by_node[inventory.best_copier(key := TileKey(instance, *at))].append(key)
        count, nodes = tiles_per_pack(run, instance), self._dispatcher.nodes
        for address, keys in by_node.items():
            for start in range(0, len(keys), count):
                batch = keys[start : start + count]
                reads = {k: inventory.plan_copy(address, k, nodes) for k in batch}
                self._queued[address].append((instance, Sync(reads, is_urgent=True)))
                self._open[instance] += 1

    def _close(self, instance: int) -> None:
        self._open[instance] -= 1
        if not self._open[instance]:
            del self._open[instance]


def tiles_per_pack(run: Unrolled, instance: int) -> int:
    return max(int(PACK_BYTES / tile_bytes_of(run, instance)), 1)


def unsaved_needed_tiles(run: Unrolled, inventory: Inventory) -> dict[int, Mask]:
    """The computed tiles that the rest of the run needs and the store lacks, newest first."""
    found = {}
    for instance, needed in needed_existing_tiles(run, inventory.available).items():
        if run.producer(instance) and inventory.knows(instance):
            needed[WHOLE] = needed.any(axis=0)
            if (tiles := needed & inventory.unsaved(instance)).any():
                found[instance] = tiles
    return found
