"""What a run would have to do again without some of its nodes."""

import math
from collections.abc import Callable, Container
from functools import cache

from cumulon.plans.physical.layout import Unrolled
from cumulon.plans.physical.lineage import deficient_tiles
from cumulon.runtime.persisted import Persisted
from cumulon.runtime.recovery.inventory import Inventory
from cumulon.tiles.grid import Mask

Existing = Callable[[int], Mask]
"""Gives the tiles of an instance that exist, by (layer, row, column)."""


def held_by(inventory: Inventory, nodes: Container[str]) -> Existing:
    return cache(lambda instance: inventory.held_by(instance, nodes))


def available_with(inventory: Inventory, nodes: Container[str]) -> Existing:
    return cache(lambda instance: inventory.available_with(instance, nodes))


def flops_to_make(run: Unrolled, deficient: dict[int, Mask]) -> float:
    jobs = ((run.producer(instance), missing) for instance, missing in deficient.items())
    return sum(job.flops * float(missing.mean()) for job, missing in jobs if job)


def seconds_to_make(
    run: Unrolled,
    inventory: Inventory,
    nodes: Container[str],
    flops_per_second: float,
    bytes_per_second: float,
) -> float:
    """The time to compute or load all that is needed and that these nodes do not hold."""
    for leaf in run.layout.template.inputs:
        if isinstance(leaf.source, Persisted) and not leaf.source.is_whole_on(nodes):
            return math.inf
    deficient = deficient_tiles(run, available_with(inventory, nodes))
    loaded = (instance for instance in deficient if not run.producer(instance))
    nbytes = sum(run.stored(m).nbytes * float(deficient[m].mean()) for m in loaded)
    return flops_to_make(run, deficient) / flops_per_second + nbytes / bytes_per_second
