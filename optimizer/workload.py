"""A program's job times on one cluster, with the primary store as the bottleneck it is."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cumulon.optimizer.markets.paths import Floats
from cumulon.optimizer.splitting import (
    ClusterSize,
    Splitter,
    TimedLayout,
    adding_seconds_per_byte,
    copy_seconds_per_byte,
)
from cumulon.optimizer.tilings import candidate_tilings
from cumulon.plans.layout import Layout
from cumulon.tiles.grid import Mask

SECONDS_PER_HOUR = 3600
SPOT_PRICE_RATIO = 1 / 3
"""A typical spot price over on-demand. It only weighs tilings; no bill depends on it."""


@dataclass(frozen=True, eq=False)
class Workload:
    """Arrays run over the jobs, counted from 0."""

    size: ClusterSize
    layout: Layout
    task_bytes: list[float]
    full_hours: Floats
    """On all nodes."""
    alone_hours: Floats
    """On the primary nodes, with the same tiles and partial sums."""
    copy_hours: Floats
    """To bring all that the job writes to the primary store."""
    sync_start_hours: float
    is_output: Mask
    operands: list[list[tuple[int, int]]]
    """The jobs whose results the job reads, each with its read factor."""

    @cached_property
    def sync_hours(self) -> Floats:
        """To sync right after the job, when the primary store has only what it wrote."""
        return self.sync_start_hours + (1 - self.size.primary_share) * self.copy_hours

    @cached_property
    def output_copy_hours(self) -> Floats:
        """Each job's part in the closing sync, if it had none of its own."""
        reads = np.zeros(len(self.operands))
        for operands in self.operands:
            for job, factor in operands:
                reads[job] += factor
        absent: Floats = (1 - self.size.primary_share) ** (1 + reads)
        return self.is_output * absent * self.copy_hours

    def no_faster_alone_than(self, baseline_hours: float) -> "Workload":
        """A tiling that happens to suit the primary nodes is no saving that spot nodes bring."""
        stretch = max(1, baseline_hours / self.alone_hours.sum())
        return replace(self, alone_hours=self.alone_hours * stretch)

    @property
    def unsynced_hours(self) -> float:
        """A run with no hit and only the closing sync."""
        return float(self.full_hours.sum() + self.output_copy_hours.sum() + self.sync_start_hours)


def build_workload(splitter: Splitter, size: ClusterSize, tile: int | None = None) -> Workload:
    template, machine = splitter.template, splitter.machine
    (layout, full_seconds, task_bytes), alone_seconds = _layout_for_both_phases(
        splitter, size, tile
    )
    inputs = len(template.inputs)
    share = size.primary_share

    operands: list[list[tuple[int, int]]] = [[] for _ in template.jobs]
    egress_bytes = np.zeros(len(template.jobs))
    uncached_bytes = [float(matrix.nbytes) for matrix in template.matrices[:inputs]]
    for job, factors in enumerate(layout.read_factors):
        for matrix, factor in factors.items():
            if matrix >= inputs:
                operands[job].append((matrix - inputs, factor))
            else:
                # An input tile leaves the primary store once, at its first transient read.
                leaving = uncached_bytes[matrix] * (1 - share**factor)
                egress_bytes[job] += leaving
                uncached_bytes[matrix] -= leaving
    egress_seconds = egress_bytes / (size.primary * machine.egress_bytes_per_second)

    parts = np.array([split.inner for split in layout.splits])
    written_bytes = parts * np.array([m.nbytes for m in template.matrices[inputs:]], float)
    is_output = np.isin([job.output for job in template.jobs], list(template.outputs.values()))
    adding = is_output * (parts > 1) * written_bytes * adding_seconds_per_byte(machine, size)
    return Workload(
        size=size,
        layout=layout,
        task_bytes=task_bytes,
        full_hours=(full_seconds + egress_seconds + adding) / SECONDS_PER_HOUR,
        alone_hours=(alone_seconds + adding) / SECONDS_PER_HOUR,
        copy_hours=written_bytes * copy_seconds_per_byte(machine, size) / SECONDS_PER_HOUR,
        sync_start_hours=machine.task_seconds / SECONDS_PER_HOUR if size.transient else 0.0,
        is_output=is_output,
        operands=operands,
    )


def _layout_for_both_phases(
    splitter: Splitter, size: ClusterSize, tile: int | None
) -> tuple[TimedLayout, list[float]]:
    """The layout, and its job times after a hit.

    Small tiles suit many nodes, but the primary nodes are left with them, at the full price.
    """
    slots = size.nodes * splitter.machine.slots
    # Savings are counted from the baseline, so it gets the best effort.
    tilings = candidate_tilings(splitter.template, slots, tile, thorough=not size.transient)
    pairs = [
        (timed, splitter.regroup(timed.layout, ClusterSize(size.primary, 0)).job_seconds)
        for timed in splitter.options(tilings, size)
    ]
    weight = 1 + SPOT_PRICE_RATIO * size.transient / size.primary
    return min(pairs, key=lambda pair: weight * sum(pair[0].job_seconds) + sum(pair[1]))
