"""How much work a hit leaves: the paper's persistency, coverage and deficiency (section 4.4)."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.optimizer.model.syncs import Syncs
from cumulon.optimizer.model.workload import INSTANT_HOURS, Workload
from cumulon.tiles.grid import Floats, Mask

WORST_HIT_STEPS = 2000


class Timetable(NamedTuple):
    """Runs without a hit, in hours from the bid. The last axis is the set of syncs."""

    synced: Mask
    starts: Floats
    """Both by job."""
    closing_sync_start: Floats
    closing_sync_hours: Floats

    @property
    def finish(self) -> Floats:
        return self.closing_sync_start + self.closing_sync_hours


def make_timetable(workload: Workload, synced: Mask) -> Timetable:
    durations = workload.full_hours[:, None] + synced * workload.sync_hours[:, None]
    ends = durations.cumsum(axis=0)
    closing_hours = workload.sync_start_hours + workload.output_copy_hours @ ~synced
    return Timetable(synced, ends - durations, ends[-1], closing_hours)


def uncovered(wanted_share: Floats, read_factor: float) -> Floats:
    """1 - coverage: the share of an operand that a share of a job's output does not need.

    Tiles are lost a task at a time, and each tile of the operand feeds `read_factor` tasks.
    """
    if read_factor == 1:
        return 1 - wanted_share
    # The floor keeps high powers out of the subnormal range, where they are very slow.
    share: Floats = np.maximum(1 - wanted_share, math.exp(-60 / max(read_factor, 1))) ** read_factor
    return share


def hours_left(
    workload: Workload, timetable: Timetable, sets: NDArray[np.intp], hit_hours: Floats
) -> Floats:
    """Recovery plus wrap-up on the primary nodes, for each hit: a set of syncs, and a time.

    The hits are sorted by the job that they fall in, so each job's turn is one slice of them.
    """
    jobs = len(workload.full_hours)
    span = 2.0 ** math.ceil(math.log2(timetable.finish.max()) + 1)
    starts_in_a_row = (timetable.starts + span * np.arange(timetable.starts.shape[1])).T.ravel()
    hit_jobs = starts_in_a_row.searchsorted(hit_hours + span * sets, "right") - 1 - jobs * sets
    order = hit_jobs.astype(np.min_scalar_type(jobs)).argsort(kind="stable")
    hit_jobs, sets, hit_hours = hit_jobs[order], sets[order], hit_hours[order]

    places = hit_jobs * timetable.starts.shape[1] + sets
    full_hours, into_job = workload.full_hours[hit_jobs], hit_hours - timetable.starts.take(places)
    done = _progress(into_job, full_hours)
    sync_hours, is_synced = workload.sync_hours[hit_jobs], timetable.synced.take(places)
    copied = _progress(into_job - full_hours, sync_hours) * is_synced
    closing_hours = np.maximum(timetable.closing_sync_hours, 1e-300)[sets]
    closed = _progress(hit_hours - timetable.closing_sync_start[sets], closing_hours)

    later_hours = workload.alone_hours.sum() - workload.alone_hours.cumsum()
    # In a stretch of a loop, the iterations and their syncs take turns.
    to_come = 1 - _progress(into_job, full_hours + sync_hours * is_synced)
    total = later_hours[hit_jobs] + (workload.alone_hours - workload.redo_hours)[hit_jobs] * to_come
    firsts = hit_jobs.searchsorted(np.arange(jobs + 1)).tolist()
    _add_recovery(total, workload, timetable, _Hits(hit_hours, sets, firsts, done, copied, closed))
    if workload.reload_hours is not None:
        total += workload.reload_hours[hit_jobs]
    left = np.empty(len(total))
    left[order] = total
    return left


def latest_finish_hours(workload: Workload, syncs: Syncs) -> float:
    """From launch, after the worst hit, with every loop at its limit and at the slowest speed."""
    timetable = make_timetable(workload, workload.synced([syncs]))
    hours = timetable.finish
    if workload.size.transient:
        hits = np.linspace(0, hours[0], WORST_HIT_STEPS + 1)
        sets = np.zeros(WORST_HIT_STEPS, np.intp)
        hours = hits[1:] + hours_left(workload, timetable, sets, hits[:-1])
    return float(workload.at_worst(workload.delay_hours + hours).max())


class _Hits(NamedTuple):
    hours: Floats
    sets: NDArray[np.intp]
    firsts: list[int]
    """For each job, the first hit in it or after it."""
    done: Floats
    """The share of the job that is hit."""
    copied: Floats
    """The share of that job's sync."""
    closed: Floats
    """The share of the closing sync."""


def _add_recovery(total: Floats, workload: Workload, timetable: Timetable, hits: _Hits) -> None:
    """Work backwards. A job's arrays run over the hits from its own start to its horizon."""
    firsts, horizons = hits.firsts, workload.horizons.tolist()
    shares, unsynced = workload.primary_shares.tolist(), 1.0 - timetable.synced
    is_output, ever_synced = workload.is_output.tolist(), timetable.synced.sum(axis=1).tolist()
    unread: dict[int, Floats] = {}
    unneeded: dict[int, Floats] = {}
    for job in reversed(range(len(horizons))):
        first, after, end = firsts[job], firsts[job + 1], firsts[horizons[job] + 1]
        during, done = after - first, hits.done[first:after]
        # Of the tiles that no primary node wrote. No primary task read an absent tile, so its
        # readers are among those. The paper takes the share of all tiles instead, and so promises
        # too short a recovery where read factors are low.
        wanted = unread.pop(job) if job in unread else np.ones(end - first)
        if ever_synced[job] and workload.upload_hours is not None:
            sets = hits.sets[first:end]
            sent = timetable.starts[job] + workload.full_hours[job] + workload.sync_hours[job]
            lag_hours = np.maximum(workload.upload_hours[job], INSTANT_HOURS)
            uploaded = _progress(hits.hours[first:end] - sent[sets], lag_hours)
            wanted *= 1 - uploaded * timetable.synced[job][sets]
        elif ever_synced[job]:
            wanted[:during] *= 1 - hits.copied[first:after]
            wanted[during:] *= unsynced[job].take(hits.sets[after:end])
        spared = unneeded.pop(job, 1.0)
        wanted *= 1 - (hits.closed[first:end] if is_output[job] else spared)
        redo_hours, share = workload.redo_hours.item(job), shares[job]
        total[first:after] += redo_hours * (1 - share * done) * wanted[:during]
        total[after:end] += redo_hours * (1 - share) * wanted[during:]

        for read in workload.operands[job]:
            operand, factor = read.job, read.read_factor
            start, stop = firsts[operand], firsts[horizons[operand] + 1]
            if operand not in unread:
                unread[operand], unneeded[operand] = np.ones((2, stop - start))
                unneeded[operand][: first - start] = 0
            # Beside a bucket, no read leaves a copy.
            if read.missed < 1:
                if during:
                    unread[operand][first - start : after - start] *= read.unread_after(done)
                unread[operand][after - start :] *= read.unread
            shared = min(end, stop) - first
            unneeded[operand][first - start :][:shared] *= uncovered(wanted[:shared], factor)


def _progress(elapsed_hours: Floats, duration_hours: Floats) -> Floats:
    done: Floats = np.minimum(np.maximum(elapsed_hours, 0), duration_hours) / duration_hours
    return done
