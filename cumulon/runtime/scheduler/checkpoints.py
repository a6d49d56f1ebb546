"""Moves tiles between the nodes and a work directory that only the driver can reach.

Any set of tiles is a valid checkpoint, since a resumed run makes what is missing from lineage.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle

import numpy as np

from cumulon.plans.physical.lineage import needed_existing_tiles
from cumulon.runtime.cluster import Reachable
from cumulon.runtime.durable.store import DurableStore, StoreSpec
from cumulon.runtime.durable.workdir import Workdir
from cumulon.runtime.recovery.rescue_order import tile_bytes_of
from cumulon.runtime.scheduler.config import Timing
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.runtime.worker.run_tiles import TileUnavailable
from cumulon.tiles.grid import Mask
from cumulon.tiles.store.tile_store import TileKey

CONCURRENT_TRANSFERS = 4


class PeriodicCheckpoints:
    def __init__(self, cluster: Reachable, run: str, workdir: Workdir, timing: Timing) -> None:
        self._cluster, self._run, self._workdir, self._timing = cluster, run, workdir, timing
        self._due = time.monotonic() + timing.checkpoint_seconds

    def observe(self, coordinator: Coordinator) -> None:
        if (started := time.monotonic()) < self._due or coordinator.done:
            return
        cluster, store, timing = self._cluster, self._workdir.store, self._timing
        # A preemption notice cannot wait.
        saved = save(cluster, self._run, store, coordinator, lambda: not cluster.has_notice)
        store.delete({key.matrix for key in store.tile_keys()} - {key.matrix for key in saved})
        self._workdir.storage.upload()
        now = time.monotonic()
        self._due = now + max(timing.checkpoint_seconds, (now - started) / timing.checkpoint_share)


def restore(cluster: Reachable, run: str, store: DurableStore) -> None:
    """Deal the tiles out to the primary nodes, where the run's first survey finds them."""
    primaries = [node.address for node in cluster.nodes if node.role == "primary"]

    def send(key: TileKey, node: str) -> None:
        if (tile := store.get(key)) is not None:
            with suppress(TileUnavailable):
                cluster.push(node, run, key, tile)

    with ThreadPoolExecutor(CONCURRENT_TRANSFERS) as threads:
        list(threads.map(send, store.tile_keys(), cycle(primaries)))


def save(
    cluster: Reachable,
    run: str,
    store: DurableStore,
    coordinator: Coordinator,
    has_time: Callable[[], bool],
) -> list[TileKey]:
    """Copy what the rest of the run needs, while there is time. Returns those tiles."""
    if unjournaled := coordinator.verdicts[len(store.read_journal()) :]:
        store.append_journal(unjournaled)
    is_saved = dict.fromkeys(store.tile_keys(), True)

    def copy(key: TileKey) -> bool:
        for node in coordinator.inventory.holders(key) if has_time() else ():
            with suppress(TileUnavailable):
                store.put(key, cluster.pull(node, run, key))
                return True
        return False

    # Where a tile cannot be saved, the tiles that it was computed from are needed instead.
    while wanted := [key for key in _needed(coordinator, is_saved) if key not in is_saved]:
        with ThreadPoolExecutor(CONCURRENT_TRANSFERS) as threads:
            is_saved |= zip(wanted, threads.map(copy, wanted), strict=True)
    return _needed(coordinator, is_saved)


def seconds_to_save(coordinator: Coordinator, spec: StoreSpec) -> float:
    keys = _needed(coordinator, {})
    return sum(tile_bytes_of(coordinator.unrolled, k.matrix) for k in keys) / spec.bytes_per_second


def _needed(coordinator: Coordinator, exists: dict[TileKey, bool]) -> list[TileKey]:
    """The computed tiles that the rest of the run needs, newest first.

    `exists` overrides the inventory.
    """
    overridden: defaultdict[int, list[TileKey]] = defaultdict(list)
    for key in exists:
        overridden[key.matrix].append(key)

    def existing(instance: int) -> Mask:
        held = coordinator.inventory.existing(instance)
        for key in overridden[instance]:
            held[key[1:]] = exists[key]
        return held

    run = coordinator.unrolled
    return [
        TileKey(instance, *at)
        for instance, tiles in needed_existing_tiles(run, existing).items()
        if run.producer(instance)
        for at in np.argwhere(tiles).tolist()
    ]
