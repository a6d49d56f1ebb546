"""A program's job times on one cluster: all that a price depends on, but for the market."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.optimizer.model.error import error_factors
from cumulon.optimizer.model.syncs import Syncs
from cumulon.optimizer.usage import BucketUse, NodeTime, Usage
from cumulon.plans.disks import Storage
from cumulon.plans.physical.layout import Layout
from cumulon.plans.resources import ClusterPools, ClusterSize, Machine
from cumulon.plans.time_model.storage import NONE_STREAMED, storage_beside_bucket, storage_of
from cumulon.tiles.grid import Floats, Mask
from cumulon.tiles.io.lease import RENEW_SECONDS
from cumulon.tiles.io.traffic import Traffic
from cumulon.tiles.units import SECONDS_PER_HOUR

INSTANT_HOURS = 1e-18
"""Stands for zero in a duration that is used as a divisor."""
MAX_DEVIATIONS = 3
"""Run times are drawn within so many standard deviations, and a deadline allows for them all."""


class Operand(NamedTuple):
    """An earlier job's result that a job reads."""

    job: int
    read_factor: float
    missed: float
    """The chance that one read of a tile leaves no copy on the primary store."""
    unread: float
    """The chance that none of the reads leaves one."""

    def unread_after(self, done: Floats) -> Floats:
        """Part way through the reading job."""
        if not self.missed:
            return 1 - done
        excess = self.missed**self.read_factor - self.unread
        share: Floats = self.missed ** (self.read_factor * done) - excess * done
        return np.maximum(share, 0)


class Transfers(NamedTuple):
    """What a run reads from and writes to a bucket."""

    inputs: Traffic = Traffic()
    outputs: Traffic = Traffic()
    sync_puts: Floats | float = 0.0
    sync_bytes: Floats | float = 0.0
    """Both for one sync, by job of the timeline."""
    reload_gets: float = 0.0
    """After a loss of all spot nodes."""
    most_stored_bytes: float = 0.0
    other_requests: int = 0
    """Those that move no data. About half are billed as PUTs."""
    leases: int = 0
    """On the outputs' draft and the work directory. A renewal is two GETs and a PUT."""


NO_TRANSFERS = Transfers()


@dataclass(frozen=True, eq=False)
class Workload:
    """Arrays run over the jobs as the timeline has them, counted from 0."""

    size: ClusterSize
    machines: tuple[Machine, Machine]
    """Of the primary and the transient nodes."""
    layout: Layout
    task_bytes: list[float]
    primary_shares: Floats
    """Of the job's tasks."""
    full_hours: Floats
    """On all nodes."""
    alone_hours: Floats
    """On the primary nodes, with the same tiles and partial sums. Without any, on all nodes."""
    redo_hours: Floats
    """The part of that which one hit can undo: in a long loop, one iteration's."""
    copy_hours: Floats
    """To bring all that the job writes to the primary store; or the wait for a sync to a bucket."""
    sync_start_hours: float
    is_output: Mask
    operands: list[list[Operand]]
    horizons: NDArray[np.intp]
    """The last job in which a hit can call for the job's result."""
    job_numbers: NDArray[np.int_]
    turns: NDArray[np.int_]
    """In a loop, which of its job's occurrences it is."""
    always_synced: Mask
    sync_repeats: Floats
    """How many syncs one stands for: none if the result goes to the primary store anyway."""
    feeding_hours: Floats
    """The part of `full_hours` spent waiting for inputs to leave the primary store."""
    overtime_hours: float = 0
    """What the primary nodes need on top, if every loop goes on to its `deadline_iter`."""
    time_spread: float = 0
    """The standard deviation of a run's time, over its mean."""
    delay_hours: float = 0
    """The primary nodes have worked alone for so long before the bid."""
    forced_share: float = 0
    """Of its jobs, those that a long run syncs on its own."""
    start_up_hours: float = 0
    """The first nodes are billed for so long before they work."""
    model_error: float = 0
    """How far the model itself may be off, as `error_factors` takes it."""
    egress_bytes: float = 0
    crossing_bytes: float | None = None
    """Between the primary and the transient nodes, without syncs. None if it is not known."""
    sync_crossing_bytes: Floats | float = 0.0
    """What the syncs of each job would add to that."""
    store: str = "nodes"
    streamed: frozenset[int] = NONE_STREAMED
    upload_hours: Floats | None = None
    """With a bucket: from the end of a sync until its tiles are safe."""
    reload_hours: Floats | None = None
    """With a bucket: to read back what a hit in the job takes, on the nodes of `alone_hours`."""
    transfers: Transfers = NO_TRANSFERS

    @property
    def uses_bucket(self) -> bool:
        return self.store == "bucket"

    def pools(self, bid: float | None = None, reserve: int = 0) -> ClusterPools:
        return ClusterPools.of(self.machines, self.size, bid, reserve)

    @cached_property
    def disk_gb(self) -> int:
        """Of each node, as a run in the cloud rents it by default."""
        return self.storage.disk_gb(*self.size, self.tile_memory_bytes)

    @property
    def tile_memory_bytes(self) -> float:
        """Of the smallest node."""
        return min(each.tile_memory_bytes(self.storage.working_bytes) for each in self.machines)

    @cached_property
    def storage(self) -> Storage:
        if self.uses_bucket:
            return storage_beside_bucket(
                self.layout, self.streamed, self.machines[-1], self.size.nodes, self.task_bytes
            )
        return storage_of(self.layout, self.machines[0], self.task_bytes)

    def sync_traffic(self, synced: Mask) -> tuple[Floats, Floats]:
        """For each set of syncs: the objects and the bytes that go to the bucket."""
        transfers, is_planned = self.transfers, (synced & ~self.always_synced[:, None]).any(axis=0)
        shares = np.where(synced, 1, ~is_planned * self.forced_share)
        return (
            (self.sync_repeats * transfers.sync_puts) @ shares,
            (self.sync_repeats * transfers.sync_bytes) @ shares,
        )

    def calm_traffic(self, syncs: Syncs) -> Traffic:
        """All of a run without a hit."""
        synced, transfers = self.synced([syncs]), self.transfers
        gets, puts, _ = self.bucket_use(synced, self.full_hours.sum() + self.sync_hours @ synced)
        written_bytes = transfers.outputs.bytes_written + self.sync_traffic(synced)[1].item()
        return Traffic(
            round((gets + puts).item()), transfers.inputs.bytes_read, round(written_bytes)
        )

    def bucket_use(
        self, synced: Mask, hours: Floats, redone: Floats | float = 0, losses: Floats | float = 0
    ) -> BucketUse:
        """The last axis is the set of syncs, or else the trace of a single set. `redone` is a share
        of the work, and `losses` counts in shares of the spot nodes."""
        transfers, (puts, nbytes) = self.transfers, self.sync_traffic(synced)
        renewals = transfers.leases * hours * SECONDS_PER_HOUR / RENEW_SECONDS
        reads = (1 + redone) * transfers.inputs.requests + losses * transfers.reload_gets
        return BucketUse(
            gets=reads + transfers.other_requests / 2 + 2 * renewals,
            puts=transfers.outputs.requests + puts + transfers.other_requests / 2 + renewals,
            byte_hours=self._mean_stored_bytes(synced, nbytes) * hours,
        )

    def _mean_stored_bytes(self, synced: Mask, written_bytes: Floats) -> Floats:
        """A result stays in the bucket until later syncs have made it needless."""
        most: Floats = np.minimum(written_bytes, self.transfers.most_stored_bytes)
        # The bound serves a search through many sets, since storage is a millionth of a bill.
        if synced.shape[1] > 1 or self.forced_share or not most.any():
            return most
        is_synced, ends = synced[:, 0], np.cumsum(self.full_hours)
        kept_until = np.where(self.is_output, ends[-1], ends)
        for job in reversed(range(len(ends))):
            until = ends[job] if is_synced[job] else kept_until[job]
            for operand in self.operands[job]:
                kept_until[operand.job] = max(kept_until[operand.job], until)
        byte_hours = (is_synced * self.transfers.sync_bytes) @ (kept_until - ends)
        return np.array([byte_hours / ends[-1]])

    def usage(
        self, hours: Floats, transient_times: Iterable[NodeTime[Floats]], bucket: BucketUse
    ) -> Usage[Floats]:
        """Of runs that end so many `hours` after their first nodes could work."""
        steady = NodeTime(self.pools().steady, self.start_up_hours + hours)
        return Usage([steady, *transient_times], self.disk_gb, 1, bucket, self.egress_bytes)

    def by_job(self, hours: Floats) -> Floats:
        """Adds up the runs of each job of the template."""
        return np.asarray(np.bincount(self.job_numbers - 1, hours), float)

    def synced(self, sync_sets: Sequence[Syncs]) -> Mask:
        """By job of the timeline, and by set."""
        every = np.zeros((self.job_numbers.max() + 1, len(sync_sets)), np.int_)
        places = [(*sync, column) for column, syncs in enumerate(sync_sets) for sync in syncs]
        jobs, periods, columns = np.array(places, np.int_).reshape(-1, 3).T
        every[jobs, columns] = periods
        every = every[self.job_numbers]
        synced: Mask = (every > 0) & (self.turns[:, None] % np.maximum(every, 1) == 0)
        return synced | self.always_synced[:, None]

    @cached_property
    def sync_hours(self) -> Floats:
        """To sync right after the job, when the primary store has only what it wrote."""
        copied = 1 if self.uses_bucket else 1 - self.primary_shares
        hours = self.sync_start_hours + copied * self.copy_hours
        return np.maximum(self.sync_repeats * hours, INSTANT_HOURS)

    @cached_property
    def output_copy_hours(self) -> Floats:
        """Each job's part in the closing sync, if it had none of its own. A bucket needs none."""
        if self.uses_bucket:
            return np.zeros(len(self.copy_hours))
        absent = 1 - self.primary_shares
        for operands in self.operands:
            for operand in operands:
                absent[operand.job] *= operand.unread
        return (self.is_output & ~self.always_synced) * absent * self.copy_hours

    @cached_property
    def unsynced_hours(self) -> float:
        """From the bid, with no hit and only the closing sync."""
        copying = self.output_copy_hours.sum() + self.sync_hours @ self.always_synced
        return float(self.full_hours.sum() + copying + self.sync_start_hours)

    @cached_property
    def longest_hours(self) -> float:
        """From the bid, with no hit and every sync, at the slowest speed."""
        return (self.unsynced_hours + float(self.sync_hours.sum())) * self.most_slowdown

    @cached_property
    def most_slowdown(self) -> float:
        return float(self.slowdowns(np.array(MAX_DEVIATIONS)))

    def at_worst(self, hours: Floats) -> Floats:
        """What a deadline must allow for a run that is expected to take so long from launch."""
        return (hours + self.overtime_hours) * self.most_slowdown

    def slowdowns(self, deviations: Floats) -> Floats:
        """How many times as long as predicted a run takes, for each standard normal draw."""
        if self.model_error:
            return error_factors(math.hypot(self.model_error, self.time_spread), deviations)
        return 1 + self.time_spread * np.clip(deviations, -MAX_DEVIATIONS, MAX_DEVIATIONS)

    def no_faster_alone_than(self, baseline_hours: float) -> "Workload":
        """A tiling that happens to suit the primary nodes is no saving that spot nodes bring."""
        stretch = max(1, baseline_hours / self.alone_hours.sum())
        return replace(
            self, alone_hours=self.alone_hours * stretch, redo_hours=self.redo_hours * stretch
        )

    def after(self, delay_hours: float) -> "Workload":
        """What is left once the primary nodes have worked alone for so long."""
        if not delay_hours:
            return self
        left = ((self.alone_hours.cumsum() - delay_hours) / self.alone_hours).clip(0, 1)
        full_hours = np.maximum(left * self.full_hours, INSTANT_HOURS)
        # The inputs still have to reach the transient nodes.
        full_hours[np.argmax(left > 0)] += (1 - left) @ self.feeding_hours
        return replace(
            self,
            full_hours=full_hours,
            alone_hours=left * self.alone_hours,
            redo_hours=np.minimum(self.redo_hours, left * self.alone_hours),
            always_synced=self.always_synced | (left == 0),
            sync_repeats=self.sync_repeats * (left > 0),
            delay_hours=delay_hours,
        )
