"""Works out a workload: task times, plus the primary store as the bottleneck it is."""

import math

import numpy as np

from cumulon.optimizer.model.timeline import Timeline, make_timeline
from cumulon.optimizer.model.workload import Operand, Workload
from cumulon.plans.lowering.template import MAX_UNSYNCED_JOBS
from cumulon.plans.physical.layout import Layout
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.physical.tilings import candidate_tilings
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.splitter import Splitter, TimedLayout
from cumulon.plans.time_model.storage import live_bytes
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
    weight, alone = 1 + SPOT_PRICE_RATIO * size.transient / size.primary, size._replace(transient=0)
    timed = min(
        splitter.options(tilings, size),
        key=lambda timed: (
            weight * seconds_with_spills(splitter, timed, size)
            + seconds_with_spills(splitter, splitter.regroup(timed.layout, alone), alone)
        ),
    )
    return time_layout(splitter, timed, size)


def retimed(splitter: Splitter, workload: Workload, transient: int) -> Workload:
    """The same arithmetic, shared out among another number of transient nodes."""
    size = workload.size._replace(transient=transient)
    timed = time_layout(splitter, splitter.regroup(workload.layout, size), size)
    return timed.after(workload.delay_hours)


def seconds_with_spills(splitter: Splitter, timed: TimedLayout, size: ClusterSize) -> float:
    job_seconds = timed.job_seconds + _spill_seconds(splitter, timed.layout, size)
    return timed._replace(job_seconds=job_seconds).seconds


def time_layout(splitter: Splitter, timed: TimedLayout, size: ClusterSize) -> Workload:
    template, machine, policy = splitter.template, splitter.machine, splitter.policy
    layout, primaries = timed.layout, size._replace(transient=0)
    alone = splitter.regroup(layout, primaries) if size.transient else timed
    timeline = make_timeline(template)
    jobs, turns, repeats, iterations, most_repeats, *_, is_judged = zip(
        *timeline.occurrences, strict=True
    )
    at, runs = np.array([job.number - 1 for job in jobs]), np.array(repeats)

    parts = np.array([layout.parts(job.output) for job in jobs])
    written_bytes = parts * np.array([template.matrices[job.output].nbytes for job in jobs], float)
    copy_seconds = written_bytes * splitter.copy_seconds_per_byte(size)
    is_output = np.isin(np.arange(len(jobs)), timeline.outputs)
    extra_seconds = is_output * (parts > 1) * written_bytes * splitter.adding_seconds_per_byte(size)
    extra_seconds += runs * machine.task_seconds * is_judged
    full_seconds = runs * (timed.job_seconds + _spill_seconds(splitter, layout, size))[at]
    alone_seconds = (
        runs * (alone.job_seconds + _spill_seconds(splitter, alone.layout, primaries))[at]
    )

    tasks = np.array([layout.split(job).tasks for job in jobs], float)
    shares = splitter.primary_shares(size, tasks)
    stays = (tasks == 1) | ((shares == 1) & bool(size.transient))
    is_kept = stays | (not policy.writes_home)
    is_small = np.array([template.is_always_synced(job) for job in jobs])
    operands, egress_bytes = _reads(layout, timeline, shares, policy)
    link_seconds = egress_bytes / (size.primary * machine.egress_bytes_per_second)
    reading_rounds, writing_rounds = _rounds(layout, splitter.slots(size))[at].T
    feeding_seconds = _waiting(link_seconds, full_seconds, reading_rounds)
    if not policy.writes_home:
        link_seconds = ~stays * runs * (1 - shares) * copy_seconds
        full_seconds += _waiting(link_seconds, full_seconds + feeding_seconds, writing_rounds)
    # A forced sync comes only if the run has not reached the primary store in other ways. Its
    # time is always counted, and the horizons count its protection.
    if size.transient and runs.sum() > MAX_UNSYNCED_JOBS:
        sync_seconds = machine.task_seconds + (1 - shares) * copy_seconds
        full_seconds += ~is_kept * runs / MAX_UNSYNCED_JOBS * sync_seconds

    full_hours = (full_seconds + feeding_seconds + extra_seconds) / SECONDS_PER_HOUR
    alone_hours = (alone_seconds + extra_seconds) / SECONDS_PER_HOUR
    return Workload(
        size=size,
        machines=(machine, splitter.transient_machine),
        layout=layout,
        task_bytes=timed.task_bytes,
        primary_shares=shares,
        full_hours=full_hours,
        alone_hours=alone_hours,
        redo_hours=alone_hours / iterations,
        copy_hours=copy_seconds / SECONDS_PER_HOUR,
        sync_start_hours=machine.task_seconds / SECONDS_PER_HOUR if size.transient else 0.0,
        is_output=is_output,
        operands=operands,
        horizons=timeline.horizons,
        job_numbers=at + 1,
        turns=np.array(turns),
        always_synced=is_kept | is_small,
        sync_repeats=~is_kept * runs,
        feeding_hours=feeding_seconds / SECONDS_PER_HOUR,
        overtime_hours=float(alone_hours @ (most_repeats / runs - 1)),
        time_spread=_run_spread(splitter, size, tasks, full_hours, runs),
    )


def _reads(
    layout: Layout, timeline: Timeline, primary_shares: Floats, policy: StorePolicy
) -> tuple[list[list[Operand]], Floats]:
    """For each job: the jobs that it reads, and the bytes that it draws from the primary store."""
    matrices, occurrences = layout.template.matrices, timeline.occurrences
    operands: list[list[Operand]] = [[] for _ in occurrences]
    egress_bytes = np.zeros(len(occurrences))
    uncached: dict[tuple[str, int], float] = {}
    for at, occurrence in enumerate(occurrences):
        job, repeats, primary_share = occurrence.job, occurrence.repeats, float(primary_shares[at])
        caching_share = primary_share * policy.caches_reads
        for matrix, factor in layout.read_factors[job.number - 1].items():
            if (made := occurrence.operands.get(matrix)) is not None:
                maker = occurrences[made]
                # The instances that a stretch reads: one for each of its own loop's iterations.
                is_fresh = maker.loop and maker.loop is occurrence.loop
                instances = (
                    occurrence.iterations * maker.repeats / maker.iterations if is_fresh else 1
                )
                passes = max(1, repeats / instances)
                reads = factor * passes
                unread = _unread(layout.split(job).tasks, caching_share, factor)
                operands[at].append(Operand(made, reads, 1 - caching_share, unread**passes))
                if policy.writes_home:
                    continue
                source, copies = ("job", made), layout.parts(maker.job.output) * instances
            elif matrix in occurrence.inputs:
                source, copies = ("input", occurrence.inputs[matrix]), 1
                reads = factor * (repeats if matrix == source[1] else 1)
            else:
                continue
            if layout.split(job).tasks == 1:
                continue
            leaving = reads * (1 - primary_share)
            if policy.caches_reads:
                # A tile leaves once, at its first transient read.
                leaving = uncached.setdefault(source, 1) * (1 - primary_share**reads)
                uncached[source] -= leaving
            egress_bytes[at] += leaving * copies * matrices[matrix].nbytes
    return operands, egress_bytes


def _unread(tasks: int, share: float, readers: float) -> float:
    """The chance that none of a tile's readers is among a share of the tasks. The readers are
    different tasks, which matters when there are few."""
    others = (1 - share) * tasks
    if readers <= 1 or not share:
        return float((1 - share) ** readers)
    if readers >= others + 1:
        return 0.0
    ways = (math.lgamma(n + 1) - math.lgamma(n - readers + 1) for n in (others, tasks))
    return math.exp(next(ways) - next(ways))


def _waiting(link_seconds: Floats, work_seconds: Floats, rounds: Floats) -> Floats:
    """Tiles move while others are worked on, so only one round of the faster side shows."""
    faster_seconds = np.minimum(link_seconds, work_seconds)
    seconds: Floats = link_seconds - faster_seconds + faster_seconds / rounds
    return seconds


def _rounds(layout: Layout, slots: int) -> Floats:
    """For each job, in how many steps one slot takes in its reads, and puts out its writes."""
    rounds = []
    for job, split in zip(layout.template.jobs, layout.splits, strict=True):
        rows, columns, inner = job.tile_counts(layout.tiling)
        waves = math.ceil(split.tasks / slots)
        tiles = rows * columns / split.tasks
        rounds.append(waves * np.array((inner / split.inner, 1) if inner > 1 else (tiles, tiles)))
    return np.array(rounds)


def _spill_seconds(splitter: Splitter, layout: Layout, size: ClusterSize) -> Floats:
    """For each job: the share of its tiles that do not fit in memory goes through the disks."""
    template, memory_bytes, disk_rate = layout.template, 0.0, 0.0
    for machine, nodes in zip((splitter.machine, splitter.transient_machine), size, strict=True):
        memory_bytes += nodes * machine.store_memory_bytes
        disk_rate += nodes * (machine.disk_bytes_per_second or math.inf) if nodes else 0
    if math.isinf(disk_rate) or memory_bytes >= (needed_bytes := live_bytes(layout)):
        return np.zeros(len(template.jobs))
    moved_bytes = [
        sum(
            times * template.matrices[matrix].nbytes * layout.parts(matrix)
            for matrix, times in [*factors.items(), (job.output, 1)]
        )
        for job, factors in zip(template.jobs, layout.read_factors, strict=True)
    ]
    seconds_per_byte = (1 - memory_bytes / needed_bytes) / disk_rate
    return np.array([nbytes * seconds_per_byte for nbytes in moved_bytes])


def _run_spread(
    splitter: Splitter, size: ClusterSize, tasks: Floats, hours: Floats, runs: Floats
) -> float:
    """Tasks vary independently. The slowest of many varies less than one, and waves average out."""
    slots = splitter.slots(size)
    damping = runs * np.ceil(tasks / slots) * (1 + np.log(np.minimum(tasks, slots)))
    return float(splitter.task_spread * np.sqrt((hours**2 / damping).sum()) / hours.sum())
