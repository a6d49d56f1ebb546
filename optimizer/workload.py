"""A program's job times on one cluster, with the primary store as the bottleneck it is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cumulon.optimizer.markets.paths import Floats
from cumulon.optimizer.splitting import (
    ClusterSize,
    Splitter,
    TimedLayout,
    adding_seconds_per_byte,
    copy_seconds_per_byte,
)
from cumulon.optimizer.tilings import candidate_tilings
from cumulon.optimizer.timeline import Timeline, make_timeline
from cumulon.plans.layout import Layout
from cumulon.plans.template import MAX_UNSYNCED_JOBS
from cumulon.tiles.grid import Mask

SECONDS_PER_HOUR = 3600
INSTANT_HOURS = 1e-18
"""Stands for no time at all, where a duration is divided by."""
SPOT_PRICE_RATIO = 1 / 3
"""A typical spot price over on-demand. It only weighs tilings; no bill depends on it."""


@dataclass(frozen=True, eq=False)
class Workload:
    """Arrays run over the jobs as the timeline has them, counted from 0."""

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
    operands: list[list[tuple[int, float]]]
    """The jobs whose results the job reads, each with its read factor."""
    job_numbers: NDArray[np.int_]
    always_synced: Mask
    sync_repeats: Floats
    """How many syncs one stands for: none if the job runs on a primary node anyway."""

    def synced(self, sync_sets: Sequence[Sequence[int]]) -> Mask:
        """By job of the timeline, and by set of job numbers."""
        chosen = np.zeros((self.job_numbers.max() + 1, len(sync_sets)), bool)
        for column, syncs in enumerate(sync_sets):
            chosen[list(syncs), column] = True
        synced: Mask = chosen[self.job_numbers] | self.always_synced[:, None]
        return synced

    @cached_property
    def sync_hours(self) -> Floats:
        """To sync right after the job, when the primary store has only what it wrote."""
        hours = self.sync_start_hours + (1 - self.size.primary_share) * self.copy_hours
        return np.maximum(self.sync_repeats * hours, INSTANT_HOURS)

    @cached_property
    def output_copy_hours(self) -> Floats:
        """Each job's part in the closing sync, if it had none of its own."""
        reads = np.zeros(len(self.operands))
        for operands in self.operands:
            for job, factor in operands:
                reads[job] += factor
        absent: Floats = (1 - self.size.primary_share) ** (1 + reads)
        return (self.is_output & ~self.always_synced) * absent * self.copy_hours

    def no_faster_alone_than(self, baseline_hours: float) -> "Workload":
        """A tiling that happens to suit the primary nodes is no saving that spot nodes bring."""
        stretch = max(1, baseline_hours / self.alone_hours.sum())
        return replace(self, alone_hours=self.alone_hours * stretch)

    @property
    def unsynced_hours(self) -> float:
        """A run with no hit and only the closing sync."""
        copying = self.output_copy_hours.sum() + self.sync_hours @ self.always_synced
        return float(self.full_hours.sum() + copying + self.sync_start_hours)


def build_workload(splitter: Splitter, size: ClusterSize, tile: int | None = None) -> Workload:
    template, machine = splitter.template, splitter.machine
    (layout, full_seconds, task_bytes), alone = _layout_for_both_phases(splitter, size, tile)
    timeline = make_timeline(template)
    jobs = [occurrence.job for occurrence in timeline.occurrences]
    at = np.array([job.number - 1 for job in jobs])
    repeats = np.array([occurrence.repeats for occurrence in timeline.occurrences])
    operands, egress_bytes = _reads(layout, timeline, size.primary_share)
    egress_seconds = egress_bytes / (size.primary * machine.egress_bytes_per_second)

    parts = np.array([layout.parts(job.output) for job in jobs])
    written_bytes = parts * np.array([template.matrices[job.output].nbytes for job in jobs], float)
    is_output = np.isin(np.arange(len(jobs)), timeline.outputs)
    extra_seconds = is_output * (parts > 1) * written_bytes * adding_seconds_per_byte(machine, size)
    extra_seconds += repeats * machine.task_seconds * [o.is_judged for o in timeline.occurrences]
    # A job of one task goes to a primary node.
    stays = np.array([layout.split(job).tasks == 1 for job in jobs])
    is_small = np.array([template.is_always_synced(job) for job in jobs])
    # A forced sync comes only if the run has not reached the primary store in other ways. So its
    # time is counted, and its protection is not.
    forced_seconds = np.zeros(len(jobs))
    if size.transient and repeats.sum() > MAX_UNSYNCED_JOBS:
        copying = (1 - size.primary_share) * written_bytes * copy_seconds_per_byte(machine, size)
        forced_seconds = ~stays * repeats / MAX_UNSYNCED_JOBS * (machine.task_seconds + copying)
    return Workload(
        size=size,
        layout=layout,
        task_bytes=task_bytes,
        full_hours=(
            repeats * np.take(full_seconds, at) + egress_seconds + forced_seconds + extra_seconds
        )
        / SECONDS_PER_HOUR,
        alone_hours=(repeats * np.take(alone.job_seconds, at) + extra_seconds) / SECONDS_PER_HOUR,
        copy_hours=written_bytes * copy_seconds_per_byte(machine, size) / SECONDS_PER_HOUR,
        sync_start_hours=machine.task_seconds / SECONDS_PER_HOUR if size.transient else 0.0,
        is_output=is_output,
        operands=operands,
        job_numbers=at + 1,
        always_synced=stays | is_small,
        sync_repeats=~stays * np.where(is_small, repeats, 1.0),
    )


def _reads(
    layout: Layout, timeline: Timeline, primary_share: float
) -> tuple[list[list[tuple[int, float]]], Floats]:
    """For each job: the jobs that it reads, and the bytes of input that it draws out."""
    template, occurrences = layout.template, timeline.occurrences
    operands: list[list[tuple[int, float]]] = [[] for _ in occurrences]
    egress_bytes = np.zeros(len(occurrences))
    uncached_bytes = [float(matrix.nbytes) for matrix in template.matrices[: len(template.inputs)]]
    for at, (job, repeats, made_by, inputs, _) in enumerate(occurrences):
        for matrix, factor in layout.read_factors[job.number - 1].items():
            if matrix in made_by:
                rereads = max(1, repeats / occurrences[made_by[matrix]].repeats)
                operands[at].append((made_by[matrix], factor * rereads))
            elif matrix in inputs:
                # An input tile leaves the primary store once, at its first transient read.
                reads = factor * (repeats if matrix == inputs[matrix] else 1)
                leaving = uncached_bytes[inputs[matrix]] * (1 - primary_share**reads)
                egress_bytes[at] += leaving
                uncached_bytes[inputs[matrix]] -= leaving
    return operands, egress_bytes


def _layout_for_both_phases(
    splitter: Splitter, size: ClusterSize, tile: int | None
) -> tuple[TimedLayout, TimedLayout]:
    """The layout, and the same after a hit.

    Small tiles suit many nodes, but the primary nodes are left with them, at the full price.
    """
    slots = size.nodes * splitter.machine.slots
    # Savings are counted from the baseline, so it gets the best effort.
    tilings = candidate_tilings(splitter.template, slots, tile, thorough=not size.transient)
    pairs = [
        (timed, splitter.regroup(timed.layout, ClusterSize(size.primary, 0)))
        for timed in splitter.options(tilings, size)
    ]
    weight = 1 + SPOT_PRICE_RATIO * size.transient / size.primary
    return min(pairs, key=lambda pair: weight * pair[0].seconds + pair[1].seconds)
