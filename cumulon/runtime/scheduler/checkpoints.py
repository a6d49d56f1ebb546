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

from cumulon.plans.physical.lineage import standing_tiles
from cumulon.runtime.cluster import Reachable
from cumulon.runtime.durable.workdir import Workdir
from cumulon.runtime.recovery.rescue_order import tile_bytes_of
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.runtime.worker.run_tiles import TileUnavailable
from cumulon.tiles.grid import Mask
from cumulon.tiles.store.tile_store import TileKey

EVERY_SECONDS = 600.0
MOST_SHARE = 0.1
"""Of a run's time. No task is given out during a checkpoint."""
TILES_UNDER_WAY = 4


class Checkpoints:
    def __init__(self, cluster: Reachable, run: str) -> None:
        self._cluster, self._run = cluster, run
        self._due = time.monotonic() + EVERY_SECONDS

    def restore(self, workdir: Workdir) -> None:
        """Deal the tiles out to the primary nodes, where the run's first survey finds them."""
        primaries = [node.address for node in self._cluster.nodes if node.role == "primary"]

        def send(key: TileKey, node: str) -> None:
            if (tile := workdir.tiles.read(key)) is not None:
                with suppress(TileUnavailable):
                    self._cluster.push(node, self._run, key, tile)

        with ThreadPoolExecutor(TILES_UNDER_WAY) as threads:
            list(threads.map(send, workdir.tiles.tile_keys(), cycle(primaries)))

    def save_if_due(self, workdir: Workdir, coordinator: Coordinator) -> None:
        if (started := time.monotonic()) >= self._due and not coordinator.done:
            # A notice cannot wait.
            saved = self.save(workdir, coordinator, lambda: not self._cluster.has_notice)
            for instance in set(workdir.tiles.instances()) - {key.matrix for key in saved}:
                workdir.tiles.drop(instance)
            workdir.publish()
            now = time.monotonic()
            self._due = now + max(EVERY_SECONDS, (now - started) / MOST_SHARE)

    def save(
        self, workdir: Workdir, coordinator: Coordinator, has_time: Callable[[], bool]
    ) -> list[TileKey]:
        """Copy what the rest of the run needs, while there is time. Returns those tiles."""
        inventory = coordinator.inventory
        known = dict.fromkeys(workdir.tiles.tile_keys(), True)

        def copy(key: TileKey) -> bool:
            for node in inventory.holders(key) if has_time() else ():
                with suppress(TileUnavailable):
                    workdir.tiles.write(key, self._cluster.pull(node, self._run, key))
                    return True
            return False

        # A tile that turns out not to be there brings its ancestors into question.
        while wanted := [key for key in _standing(coordinator, known) if key not in known]:
            with ThreadPoolExecutor(TILES_UNDER_WAY) as threads:
                known |= zip(wanted, threads.map(copy, wanted), strict=True)
        return _standing(coordinator, known)

    def bytes_to_save(self, coordinator: Coordinator) -> float:
        return sum(
            tile_bytes_of(coordinator.unrolled, k.matrix) for k in _standing(coordinator, {})
        )


def _standing(coordinator: Coordinator, known: dict[TileKey, bool]) -> list[TileKey]:
    """Of computed matrices, newest first. `known` corrects the inventory."""
    corrections: defaultdict[int, list[TileKey]] = defaultdict(list)
    for key in known:
        corrections[key.matrix].append(key)

    def existing(instance: int) -> Mask:
        held = coordinator.inventory.existing(instance)
        for key in corrections[instance]:
            held[key[1:]] = known[key]
        return held

    run = coordinator.unrolled
    return [
        TileKey(instance, *at)
        for instance, tiles in standing_tiles(run, existing).items()
        if run.producer(instance)
        for at in np.argwhere(tiles).tolist()
    ]
