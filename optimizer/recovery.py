"""How much work a hit leaves: the paper's persistency, coverage and deficiency (section 4.4)."""

from collections import defaultdict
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
    # The floors keep high powers out of the subnormal range, where they are very slow.
    exponent = read_factor * np.log(np.maximum(1 - wanted_share, 1e-300))
    share: Floats = np.exp(np.maximum(exponent, -60))
    return share


class _Readers:
    """What the readers of one job's result have found, by (set of syncs, hit time)."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.reads_so_far = np.zeros(shape)
        self.unneeded = np.ones(shape)
        self.needed_before = 0
        """From this hit time on, none of them needs it."""


def hours_left(workload: Workload, timetable: Timetable, hit_hours: Floats) -> Floats:
    """Recovery plus wrap-up on the primary nodes, by (set of syncs, hit time). Times must rise.

    A job that has not started is one whose every tile is deficient, so one pass gives both. Each
    job is worked out only for the hits between its start and the last that can reach back to it.
    """
    share = workload.size.primary_share
    shape = len(timetable.closing_sync_start), len(hit_hours)
    total = np.zeros(shape)
    readers: defaultdict[int, _Readers] = defaultdict(lambda: _Readers(shape))
    firsts = np.searchsorted(hit_hours, timetable.starts.min(axis=1))
    for job in reversed(range(len(workload.full_hours))):
        mine, first = readers[job], firsts[job]
        del readers[job]
        end = len(hit_hours) if workload.is_output[job] else mine.needed_before
        window = np.s_[:, first:end]
        times, start, hours = hit_hours[first:end], timetable.starts[job], workload.full_hours[job]

        done = _progress(times, start, hours)
        off_primary = 1 - share * done
        deficiency = off_primary * np.exp(np.log1p(-share) * mine.reads_so_far[window])
        if (synced := timetable.synced[job]).any():
            sync_start = np.where(synced, start + hours, np.inf)
            deficiency *= 1 - _progress(times, sync_start, workload.sync_hours[job])
        if workload.is_output[job]:
            closing = timetable.closing_sync_start, timetable.closing_sync_hours[:, None]
            deficiency *= 1 - _progress(times, *closing)
        else:
            deficiency *= 1 - mine.unneeded[window]
        total[:, :first] += workload.alone_hours[job]
        total[window] += workload.alone_hours[job] * deficiency

        # No primary task read an absent tile, so its readers are among the others. The paper
        # leaves this out, and so promises too short a recovery where read factors are low.
        wanted = deficiency / off_primary
        reach = first + np.flatnonzero(wanted.any(axis=0)).max(initial=-1) + 1
        for operand, factor in workload.operands[job]:
            theirs = readers[operand]
            theirs.reads_so_far[window] += factor * done
            theirs.reads_so_far[:, end:] += factor
            theirs.unneeded[:, :first] = 0
            theirs.unneeded[window] *= uncovered(wanted, factor)
            theirs.needed_before = max(theirs.needed_before, reach)
    return total


def _progress(times: Floats, start_hours: Floats, duration_hours: Floats | float) -> Floats:
    done = (times - start_hours[:, None]) / duration_hours
    return np.minimum(np.maximum(done, 0, out=done), 1, out=done)
