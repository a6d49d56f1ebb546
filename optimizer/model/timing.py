"""Works out a workload: task times, plus what the durable store and the files add."""

import math
from dataclasses import replace

import numpy as np

from cumulon.optimizer.model.bucket import load_seconds, transfer_seconds, with_bucket, with_files
from cumulon.optimizer.model.job_figures import (
    alone_size,
    parts_of,
    result_bytes_of,
    tasks_of,
)
from cumulon.optimizer.model.primary_store import with_primary_store
from cumulon.optimizer.model.timeline import make_timeline
from cumulon.optimizer.model.workload import Workload
from cumulon.plans.lowering.template import MAX_UNSYNCED_JOBS
from cumulon.plans.physical.tilings import candidate_tilings
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.short_jobs import BATCH_SECONDS, scale_of
from cumulon.plans.time_model.splitter import Splitter, TimedLayout
from cumulon.plans.time_model.storage import never_held, resident_bytes, tile_memory_for
from cumulon.plans.time_model.traffic import (
    REQUEST_WEIGHT,
    input_traffic,
)
from cumulon.tiles.formats.reading.file_layout import ReadCost
from cumulon.tiles.grid import Floats, Tiling
from cumulon.tiles.units import SECONDS_PER_HOUR

SPOT_PRICE_RATIO = 1 / 3
"""A typical spot price over on-demand. It only weighs tilings; no bill depends on it."""


def build_workload(
    splitter: Splitter, size: ClusterSize, tile: int | None = None, also: Tiling | None = None
) -> Workload:
    """With the best layout for both phases of a run. Small tiles suit many nodes, but after a hit
    the primary nodes are left with them, at the full price. `also` is one more to try."""
    # Savings are counted from the baseline, so it gets the best effort.
    tilings = candidate_tilings(splitter.template, splitter.slots(size), tile, not size.transient)
    tilings += [also] if also and also not in tilings else []

    def merit(timed: TimedLayout) -> float:
        seconds = rough_seconds(splitter, timed, size)
        if not size.primary:
            return seconds
        alone = size._replace(transient=0)
        regrouped = splitter.regroup(timed.layout, alone, timed.streamed)
        weight = 1 + SPOT_PRICE_RATIO * size.transient / size.primary
        return weight * seconds + rough_seconds(splitter, regrouped, alone)

    return time_layout(splitter, min(splitter.options(tilings, size), key=merit), size)


def retimed(splitter: Splitter, workload: Workload, transient: int) -> Workload:
    """The same arithmetic, shared out among another number of transient nodes."""
    size = workload.size._replace(transient=transient)
    timed = splitter.regroup(workload.layout, size, workload.streamed)
    return time_layout(splitter, timed, size).after(workload.delay_hours)


def rough_seconds(splitter: Splitter, timed: TimedLayout, size: ClusterSize) -> float:
    """Enough to rank layouts: the jobs, their spills and, with a bucket, the inputs."""
    seconds = timed._replace(job_seconds=_with_spills(splitter, timed, size)).seconds
    if splitter.policy.uses_bucket:
        machine, slots = splitter.transient_machine, splitter.slots(size)
        traffic = input_traffic(timed.layout, timed.streamed, machine, slots)
        read_bytes = ReadCost(traffic.requests, traffic.bytes_read).weight
        seconds += REQUEST_WEIGHT * float(transfer_seconds(splitter, size, read_bytes))
        seconds += load_seconds(splitter, timed, size)
    return seconds


def time_layout(splitter: Splitter, timed: TimedLayout, size: ClusterSize) -> Workload:
    workload = _jobs_only(splitter, timed, size)
    runs = workload.sync_repeats
    if splitter.policy.uses_bucket:
        workload = with_bucket(workload, splitter, timed)
    else:
        workload = with_primary_store(workload, splitter)
    if splitter.moves_files:
        workload = with_files(workload, splitter, timed)
    spread = _run_spread(splitter, size, tasks_of(timed.layout), workload.full_hours, runs)
    repeats = _sync_repeats(workload, timed)
    return replace(workload, time_spread=spread, sync_repeats=repeats)


def _sync_repeats(workload: Workload, timed: TimedLayout) -> Floats:
    """A batch makes only its last small sums durable, and not those of every iteration."""
    is_short = timed.are_short[workload.job_numbers - 1]
    if not (spared := is_short & workload.always_synced).any():
        return workload.sync_repeats
    batches = 1 + SECONDS_PER_HOUR * (workload.full_hours @ is_short) / (
        BATCH_SECONDS * scale_of(workload.size)
    )
    job_runs = timed.layout.template.job_runs[workload.job_numbers - 1]
    shares = np.where(spared, np.minimum(batches / job_runs, 1), 1)
    repeats: Floats = workload.sync_repeats * shares
    return repeats


def _jobs_only(splitter: Splitter, timed: TimedLayout, size: ClusterSize) -> Workload:
    """Before anything is added for the durable store."""
    template, layout, timeline = splitter.template, timed.layout, make_timeline(splitter.template)
    jobs, turns, repeats, iterations, most_repeats, *_, is_judged = zip(
        *timeline.occurrences, strict=True
    )
    at, runs = np.array([job.number - 1 for job in jobs]), np.array(repeats)
    their_size = alone_size(size)
    alone = timed if their_size == size else splitter.regroup(layout, their_size, timed.streamed)

    is_output, parts = np.isin(np.arange(len(jobs)), timeline.outputs), parts_of(layout)
    adding_seconds = parts * result_bytes_of(template) * splitter.adding_seconds_per_byte(size)
    extra_seconds = is_output * (parts > 1) * adding_seconds
    extra_seconds += runs * splitter.machine.task_seconds * is_judged * ~timed.are_short[at]
    full_hours, alone_hours = (
        (runs * _with_spills(splitter, *pair)[at] + extra_seconds) / SECONDS_PER_HOUR
        for pair in ((timed, size), (alone, their_size))
    )
    shares, nothing = splitter.primary_shares(size, tasks_of(layout)), np.zeros(len(jobs))
    is_long = runs.sum() > MAX_UNSYNCED_JOBS
    return Workload(
        size=size,
        machines=(splitter.machine, splitter.transient_machine),
        layout=layout,
        task_bytes=timed.task_bytes,
        primary_shares=shares,
        full_hours=full_hours,
        alone_hours=alone_hours,
        redo_hours=alone_hours / iterations,
        copy_hours=nothing,
        sync_start_hours=0.0,
        is_output=is_output,
        operands=[],
        horizons=timeline.horizons,
        job_numbers=at + 1,
        turns=np.array(turns),
        always_synced=np.array([template.is_always_synced(job) for job in jobs]),
        sync_repeats=runs,
        feeding_hours=nothing,
        overtime_hours=float(alone_hours @ (most_repeats / runs - 1)),
        forced_share=1 / MAX_UNSYNCED_JOBS if size.transient and is_long else 0.0,
        streamed=timed.streamed,
    )


def _with_spills(splitter: Splitter, timed: TimedLayout, size: ClusterSize) -> Floats:
    """Each job's seconds. The share of its tiles that do not fit in memory goes through disks."""
    layout, template = timed.layout, splitter.template
    machines = splitter.machine, splitter.transient_machine
    pools = [(machine, nodes) for machine, nodes in zip(machines, size, strict=True) if nodes]
    disk_rate = sum(nodes * (each.disk_bytes_per_second or math.inf) for each, nodes in pools)
    if math.isinf(disk_rate):
        return timed.job_seconds
    streamed = timed.streamed
    if splitter.policy.uses_bucket:
        streamed = never_held(layout, streamed, splitter.transient_machine, size.nodes)
    needed_bytes = resident_bytes(layout, splitter.result_copies(size), streamed)
    memory_bytes = sum(
        nodes * tile_memory_for(needed_bytes / size.nodes, layout, machine, timed.task_bytes)
        for machine, nodes in pools
    )
    if memory_bytes >= needed_bytes:
        return timed.job_seconds
    held_bytes = template.matrix_bytes * layout.all_parts
    held_bytes[list(streamed)] = 0
    held, moved_bytes = held_bytes.tolist(), []
    for job, factors in zip(template.jobs, layout.read_factors, strict=True):
        read_bytes = sum([times * held[matrix] for matrix, times in factors.items()])
        moved_bytes.append(read_bytes + held[job.output])
    seconds_per_byte = (1 - memory_bytes / needed_bytes) / disk_rate
    seconds: Floats = timed.job_seconds + np.array(moved_bytes, float) * seconds_per_byte
    return seconds


def _run_spread(
    splitter: Splitter, size: ClusterSize, tasks: Floats, hours: Floats, runs: Floats
) -> float:
    """Tasks vary independently. The slowest of many varies less than one, and waves average out."""
    slots = splitter.slots(size)
    damping = runs * np.ceil(tasks / slots) * (1 + np.log(np.minimum(tasks, slots)))
    return float(splitter.task_spread * np.sqrt((hours**2 / damping).sum()) / hours.sum())
