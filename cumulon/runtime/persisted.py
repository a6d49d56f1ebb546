"""A matrix that stays on a cluster's primary store between runs."""

import math
import threading
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from queue import SimpleQueue
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, finalize

import numpy as np

from cumulon.runtime.cluster import Cluster
from cumulon.tiles.errors import BadValueError, RunError
from cumulon.tiles.grid import Grid, Index, Mask, Overlap, Region, Tile, overlapping

ALL_COPIES_LOST = "every copy of a tile of a persisted matrix was lost; persist it again"


@dataclass(frozen=True, eq=False)
class Persisted:
    """A source that only nodes can read. It travels to them, so it does not hold its cluster."""

    run: str
    matrix: int
    grid: Grid
    holders: dict[Index, tuple[str, ...]]
    """The nodes that hold each tile, unless it is empty. Runs add the copies that they make."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    density: float | None
    on_driver: ClassVar[bool] = False

    def read(self, region: Region) -> Tile:
        raise BadValueError("a persisted matrix can be read only on its cluster")

    def identity(self) -> str:
        return self.run

    def holder_near(self, region: Region) -> str | None:
        return next((self.holders[at][0] for at in self.tiles_in(region)), None)

    def tiles_in(self, region: Region) -> list[Index]:
        return [overlap.tile for overlap in self.overlaps(region)]

    def overlaps(self, region: Region) -> list[Overlap]:
        return [overlap for overlap in self.grid.overlaps(region) if overlap.tile in self.holders]

    def empty_tiles(self, grid: Grid) -> Mask:
        """Of any grid."""
        has_any = len(self.holders) < math.prod(self.grid.counts)
        empty = np.full(grid.counts, has_any)
        for at in self.holders if has_any else ():
            empty[np.ix_(*map(overlapping, grid, self.grid.region(*at)))] = False
        return empty

    def is_whole_on(self, living: Container[str]) -> bool:
        return all(any(node in living for node in nodes) for nodes in self.holders.values())

    def on(self, living: Container[str]) -> "Persisted":
        """The same matrix, with only the holders that are alive."""
        if not self.is_whole_on(living):
            raise RunError(ALL_COPIES_LOST)
        holders = {at: tuple(n for n in nodes if n in living) for at, nodes in self.holders.items()}
        return replace(self, holders=holders)


CLUSTER_OF: WeakKeyDictionary[Persisted, Cluster] = WeakKeyDictionary()
"""On the driver: the cluster of each matrix that is persisted now."""
_FINALIZERS: "WeakKeyDictionary[Persisted, finalize[Any, Any]]" = WeakKeyDictionary()
_DROPPED: SimpleQueue[tuple[Cluster, str]] = SimpleQueue()


def keep_while_used(source: Persisted, cluster: Cluster) -> None:
    """Its tiles are freed once no matrix, expression or program refers to it."""
    _start_freeing()
    CLUSTER_OF[source] = cluster
    # A finalizer may run on any thread and under any lock, the cluster's own included. So it only
    # puts an item in a SimpleQueue, which is reentrant.
    _FINALIZERS[source] = finalizer = finalize(source, _DROPPED.put, (cluster, source.run))
    finalizer.atexit = False


def free(source: Persisted) -> None:
    if (cluster := CLUSTER_OF.pop(source, None)) is not None:
        _FINALIZERS.pop(source).detach()
        cluster.release(source.run)


@cache
def _start_freeing() -> None:
    threading.Thread(target=_free_dropped, name="cumulon-unpersist", daemon=True).start()


def _free_dropped() -> None:
    while True:
        cluster, run = _DROPPED.get()
        # The cluster may be closing, and then its tiles go anyway.
        with suppress(Exception):
            cluster.release(run)
        del cluster
