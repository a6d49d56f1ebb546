"""How much work a hit leaves: the paper's persistency, coverage and deficiency (section 4.4)."""

from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.paths import Floats
from cumulon.optimizer.workload import Workload
from cumulon.tiles.grid import Mask


class Timetable(NamedTuple):
    """Runs without a hit, in hours from the start. The last axis is the set of syncs."""

    synced: Mask
    """By job."""
    starts: Floats
    """By job."""
    closing_sync_start: Floats
    finish: Floats


def make_timetable(workload: Workload, synced: Mask) -> Timetable:
    durations = workload.full_hours[:, None] + synced * workload.sync_hours[:, None]
    ends = durations.cumsum(axis=0)
    closing_hours = workload.sync_start_hours + workload.output_copy_hours @ ~synced
    return Timetable(synced, ends - durations, ends[-1], ends[-1] + closing_hours)


def uncovered(wanted_share: Floats, read_factor: int) -> Floats:
    """1 - coverage: the share of an operand that a share of a job's output does not need.

    Tiles are lost a task at a time, and each tile of the operand feeds `read_factor` tasks.
    """
    # The floor keeps high powers out of the subnormal range, where they are very slow.
    return np.exp(np.maximum(read_factor * np.log(np.maximum(1 - wanted_share, 1e-300)), -60))


def hours_left(workload: Workload, timetable: Timetable, hit_hours: Floats) -> Floats:
    """Recovery plus wrap-up on the primary nodes, by (set of syncs, hit time).

    A job that has not started is one whose every tile is deficient, so one pass gives both.
    """

    def progress(start_hours: Floats, duration_hours: Floats | float) -> Floats:
        done = (hit_hours - start_hours[:, None]) / duration_hours
        return np.minimum(np.maximum(done, 0, out=done), 1, out=done)

    share = workload.size.primary_share
    closing_hours = timetable.finish - timetable.closing_sync_start
    unclosed = 1 - progress(timetable.closing_sync_start, closing_hours[:, None])
    total = np.zeros_like(unclosed)
    # What a job's readers have noted for it: their reads so far, and the share they do not need.
    reads_so_far: dict[int, Floats] = {}
    unneeded: dict[int, Floats] = {}
    for job in reversed(range(len(workload.full_hours))):
        start, hours = timetable.starts[job], workload.full_hours[job]
        done = progress(start, hours)
        absent = 1 - share * done
        if job in reads_so_far:
            absent *= np.exp(np.log1p(-share) * reads_so_far.pop(job))
        if (synced := timetable.synced[job]).any():
            sync_start = np.where(synced, start + hours, np.inf)
            absent *= 1 - progress(sync_start, workload.sync_hours[job])
        deficiency = absent * (unclosed if workload.is_output[job] else 1 - unneeded[job])
        unneeded.pop(job, None)
        total += workload.alone_hours[job] * deficiency
        for operand, factor in workload.operands[job]:
            reads_so_far[operand] = reads_so_far.get(operand, 0) + factor * done
            unneeded[operand] = unneeded.get(operand, 1) * uncovered(deficiency, factor)
    return total
