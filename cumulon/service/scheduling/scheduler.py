"""Packs jobs onto clusters, promises each a time, and says what to start and end.

It has no clock and no I/O, so the server and `experiments.queue` drive the same code. After
Guerriero, "Predictive approaches to cloud computing costs reduction", 2019.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from cumulon.service.scheduling.autoscaling import find_autoscaler
from cumulon.service.scheduling.cluster_state import (
    ClusterState,
    NodeRequest,
    QueuedJob,
    Reservation,
)
from cumulon.service.scheduling.config import TOP_PRIORITY, Config
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.units import format_seconds

MIN_EFFICIENCY = 0.7
"""A job gets more nodes only if its speed-up is at least this share of their number."""
SHORT_BOOTS = 2
"""A job gets more nodes only while it takes longer than this many boot times."""
LONG_BOOTS = 20
"""A job longer than this many boot times never gets all nodes of its band's only cluster."""
RETRY_BOOTS = 3
"""After it got fewer nodes than it asked for, a cluster waits this many boot times."""


class AddNodes(NamedTuple):
    """A cluster's first request launches it, with its primary node."""

    cluster_id: int
    request_id: int
    nodes: int


class RemoveNodes(NamedTuple):
    cluster_id: int
    nodes: list[str]


class StartJob(NamedTuple):
    cluster_id: int
    job_id: int
    nodes: list[str]


class EndCluster(NamedTuple):
    cluster_id: int


Action = AddNodes | RemoveNodes | StartJob | EndCluster


class DeadlineError(BadValueError):
    """A deadline that cannot be promised."""


class Scheduler:
    def __init__(self, config: Config, lifetime_seconds: float = math.inf) -> None:
        """A cluster takes new jobs for the first half of its lifetime."""
        self.config, self.clusters = config, dict[int, ClusterState]()
        self._orphaned: dict[int, QueuedJob] = {}
        """Jobs that were running on a lost cluster, and have not stopped yet."""
        self._autoscaler = find_autoscaler(config.autoscaler)
        self._open_seconds, self._ids = lifetime_seconds / 2, itertools.count(1)

    def submit(self, job: QueuedJob, now: float, deadline: float = math.inf) -> float:
        """Assigns the job to a cluster, and returns the time by which it is promised to end."""
        soonest, min_nodes = math.inf, self.default_node_count(job)
        slack = self.config.heartbeat_seconds
        job.promised_end, job.start = deadline - slack, math.inf
        for node_count in sorted(n for n in job.seconds if n >= min_nodes):
            job.node_count = node_count
            for cluster, launch_at in self._candidates(job, now):
                waiting = [*cluster.waiting, job]
                _, schedule = cluster.size_and_schedule(waiting, self._autoscaler, launch_at, now)
                (own,) = (reservation for reservation in schedule if reservation.job is job)
                if (promise := own.end + slack) <= deadline:
                    job.start, job.end, job.promised_end = own.start, own.end, promise
                    cluster.waiting.append(job)
                    cluster.launch_at, self.clusters[cluster.id] = launch_at, cluster
                    return promise
                soonest = min(soonest, promise)
        raise DeadlineError(
            f"the deadline of {format_seconds(deadline - now)} cannot be met: the soonest "
            f"that can be promised is in {format_seconds(soonest - now)}"
        )

    def remove(self, job_id: int) -> None:
        """Drops a job that has ended or will not start. Others move up at the next `advance`."""
        self._orphaned.pop(job_id, None)
        for cluster in self.clusters.values():
            cluster.waiting = [job for job in cluster.waiting if job.id != job_id]
            cluster.running = [job for job in cluster.running if job.id != job_id]

    def job_interrupted(self, job_id: int, now: float) -> None:
        """Requeues a job that lost all its nodes: first in its cluster, if that still exists."""
        if orphaned := self._orphaned.pop(job_id, None):
            self.readmit(orphaned, now)
        for cluster in self.clusters.values():
            for job in [job for job in cluster.running if job.id == job_id]:
                cluster.running.remove(job)
                job.nodes, job.start = [], -math.inf
                cluster.waiting.append(job)

    def nodes_arrived(self, cluster_id: int, request_id: int, nodes: list[str], now: float) -> None:
        if (cluster := self.clusters.get(cluster_id)) is not None:
            cluster.nodes += nodes
            if len(nodes) < cluster.requests.pop(request_id).nodes:
                cluster.cannot_grow_until = now + RETRY_BOOTS * self.config.boot_seconds

    def heartbeat(self, cluster_id: int, living: Collection[str], now: float) -> None:
        if (cluster := self.clusters.get(cluster_id)) is None:
            return
        cluster.nodes = [node for node in cluster.nodes if node in living]
        for job in cluster.running:
            if (left := [node for node in job.nodes if node in living]) != job.nodes:
                # At worst the survivors redo the lost nodes' share, and do the rest alone.
                share = len(left) / len(job.nodes)
                work = (1 - share) * (now - job.start) + max(job.end - now, 0)
                job.nodes, job.end = left, now + (work / share if left else 0)
        cluster.record_heartbeat(now)

    def cluster_lost(self, cluster_id: int, now: float) -> None:
        """Moves its waiting jobs to other clusters. Running jobs follow once `job_interrupted`."""
        cluster = self.clusters.pop(cluster_id)
        self._orphaned |= {job.id: job for job in cluster.running}
        for job in cluster.waiting:
            self.readmit(job, now)

    def readmit(self, job: QueuedJob, now: float) -> None:
        """Submits a job again, so that it keeps its promise if that is still possible."""
        promise, job.nodes = job.promised_end, []
        try:
            self.submit(job, now, promise)
        except DeadlineError:
            self.submit(job, now)
        job.promised_end = promise

    def advance(self, now: float) -> list[Action]:
        """Reschedules every cluster, and returns what the caller must now do."""
        actions: list[Action] = []
        for cluster in list(self.clusters.values()):
            if cluster.jobs:
                cluster.idle_since = math.inf
            elif self._should_end(cluster, now):
                del self.clusters[cluster.id]
                if cluster.launched is not None:
                    actions.append(EndCluster(cluster.id))
                continue
            actions += self._advance(cluster, now)
        return actions

    def _advance(self, cluster: ClusterState, now: float) -> Iterator[Action]:
        if cluster.launched is None:
            peers = self._open_clusters(cluster.priority, now)
            others = sum(peer.launched is not None for peer in peers)
            is_due = now >= cluster.launch_at or cluster.fill() >= 1
            if (is_due or cluster.priority == TOP_PRIORITY) and others < cluster.band.max_clusters:
                cluster.launched = cluster.launch_at = now
        wanted, reservations = cluster.size_and_schedule(
            cluster.waiting, self._autoscaler, cluster.launch_at, now
        )
        for reservation in reservations:
            reservation.job.start, reservation.job.end = reservation.start, reservation.end
        if cluster.launched is None:
            return
        # A running job takes no new nodes.
        if wanted > cluster.size and cluster.waiting:
            request = NodeRequest(wanted - cluster.size, now + self.config.boot_seconds)
            cluster.requests[request_id := next(self._ids)] = request
            yield AddNodes(cluster.id, request_id, request.nodes)
        spare = self._spare_nodes(cluster, reservations)[: max(cluster.size - wanted, 0)]
        for job, nodes, start, _ in reservations:
            if start <= now:
                job.nodes = [cluster.nodes[at] for at in sorted(nodes)]
                cluster.waiting.remove(job)
                cluster.running.append(job)
                yield StartJob(cluster.id, job.id, list(job.nodes))
        if spare:
            cluster.nodes = [node for node in cluster.nodes if node not in spare]
            yield RemoveNodes(cluster.id, spare)

    def _spare_nodes(self, cluster: ClusterState, reservations: list[Reservation]) -> list[str]:
        """Nodes that no job holds or has reserved, newest first. The primary node is never one."""
        planned = {at for reservation in reservations for at in reservation.nodes} | {0}
        held = {node for job in cluster.running for node in job.nodes}
        spare = [n for at, n in enumerate(cluster.nodes) if at not in planned and n not in held]
        return spare[::-1]

    def _should_end(self, cluster: ClusterState, now: float) -> bool:
        cluster.idle_since = min(cluster.idle_since, now)
        is_reusable = cluster.priority != TOP_PRIORITY and cluster.launched is not None
        is_reusable &= cluster in self._open_clusters(cluster.priority, now)
        return not is_reusable or now - cluster.idle_since >= self.config.idle_seconds

    def _open_clusters(self, priority: str, now: float) -> list[ClusterState]:
        return [
            cluster
            for cluster in self.clusters.values()
            if cluster.priority == priority
            and (cluster.launched is None or now - cluster.launched < self._open_seconds)
        ]

    def _candidates(self, job: QueuedJob, now: float) -> Iterator[tuple[ClusterState, float]]:
        """Clusters and launch times to try: the cheapest, then those for a tight deadline."""
        band, clusters = self.config.band(job.priority), self._open_clusters(job.priority, now)
        new = ClusterState(next(self._ids), job.priority, self.config, now + band.timeout_seconds)
        if job.priority == TOP_PRIORITY:
            ends = sorted(each.end for cluster in clusters for each in cluster.jobs)
            yield new, max([now, *ends[: max(len(ends) - band.max_clusters + 1, 0)]])
            return
        with_room = [each for each in clusters if not each.jobs or each.fill(job) <= 1]
        full = sorted((each for each in clusters if each not in with_room), key=ClusterState.fill)
        if len(clusters) < band.max_clusters:
            with_room.append(new)
        for cluster in with_room + full:
            if cluster.launched is None and cluster.fill(job) < 1:
                yield cluster, cluster.launch_at
            yield cluster, now

    def default_node_count(self, job: QueuedJob) -> int:
        """The fewest nodes on which the job is short, but never so many that they mostly wait."""
        counts, seconds = sorted(job.seconds), job.seconds
        chosen, config = counts[0], self.config
        is_long = seconds[counts[-1]] > LONG_BOOTS * config.boot_seconds
        if is_long and job.priority != TOP_PRIORITY and config.band(job.priority).max_clusters == 1:
            counts = [count for count in counts if count == chosen or count < config.max_nodes]
        for count in counts[1:]:
            is_short = seconds[chosen] <= SHORT_BOOTS * config.boot_seconds
            if not is_short and seconds[counts[0]] >= MIN_EFFICIENCY * count * seconds[count]:
                chosen = count
        return chosen
