"""Counts what a run wrote, lost, recomputed and moved."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.physical.layout import Unrolled
from cumulon.plans.resources import Role
from cumulon.runtime.recovery.inventory import TileSet
from cumulon.tiles.grid import Mask
from cumulon.tiles.store.tile_store import WHOLE

_NEVER_MADE, _LOST, _EXISTS = range(3)


@dataclass
class Counts:
    """Tiles are those that jobs compute; a partial sum counts as one."""

    hits: int = 0
    restarts: int = 0
    """With smaller tiles, after one did not fit in a task's memory."""
    tiles_written: int = 0
    tiles_lost: int = 0
    tiles_recomputed: int = 0
    bytes_to_primary: int = 0
    bytes_to_transient: int = 0
    flops_on_primary: float = 0
    flops_on_transient: float = 0
    syncs: list[int] = field(default_factory=list)
    forced_syncs: int = 0
    batches: int = 0
    """Of short jobs, which the nodes went through without the driver."""
    tasks_rerun: int = 0
    flops_recomputed: float = 0
    notices: int = 0
    tiles_saved: int = 0


class RunCounters:
    def __init__(self, run: Unrolled) -> None:
        self.counts = Counts()
        self._run = run
        self._states: dict[int, NDArray[np.int8]] = {}
        self._dropped: set[int] = set()

    def written(self, tile_set: TileSet, is_new: bool = True) -> None:
        instance, at = tile_set
        if instance not in self._states:
            if self._run.producer(instance) is None:
                return
            layers = self._run.written_layers(instance)
            first = _LOST if instance in self._dropped else _NEVER_MADE
            shape = layers.stop, *self._run.grid(instance).counts
            self._states[instance] = np.full(shape, first, np.int8)
            self._states[instance][: layers.start] = _EXISTS
        # A tile that exists already is only being copied.
        before = self._states[instance][at]
        if is_new:
            self.counts.tiles_written += int(np.count_nonzero(before != _EXISTS))
        if is_new and (again := int(np.count_nonzero(before == _LOST))):
            job = self._run.producer(instance)
            assert job
            self.counts.tiles_recomputed += again
            self.counts.flops_recomputed += job.flops * again / self._run.all_tiles(instance).size
        self._states[instance][at] = _EXISTS

    def count_task(self, role: Role, flops: float, crossed_bytes: int) -> None:
        if role == "primary":
            self.counts.bytes_to_primary += crossed_bytes
            self.counts.flops_on_primary += flops
        else:
            self.counts.bytes_to_transient += crossed_bytes
            self.counts.flops_on_transient += flops

    def count_batch(self, freed: Iterable[int], freed_tiles: int) -> None:
        self.counts.batches += 1
        self.counts.tiles_written += freed_tiles
        self.dropped(freed)

    def dropped(self, instances: Iterable[int]) -> None:
        for instance in instances:
            self._states.pop(instance, None)
            self._dropped.add(instance)

    def surveyed(self, existing: Callable[[int], Mask]) -> None:
        for instance, states in self._states.items():
            held, first = existing(instance), self._run.written_layers(instance).start
            lost = (states[first:] == _EXISTS) & ~held[WHOLE] & ~held[first:]
            self.counts.tiles_lost += int(lost.sum())
            states[first:][lost] = _LOST
