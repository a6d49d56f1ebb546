"""Carries out the scheduler's actions on real clusters, and records every step first.

An internal error, such as a lost database, stops the server. The next server recovers from the
records.
"""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from cumulon.language.graph_json import names_functions
from cumulon.service.execution.admission import AdmittedJob, Submission
from cumulon.service.execution.budget import Budget
from cumulon.service.execution.lease import Lease
from cumulon.service.execution.managed_cluster import ManagedCluster
from cumulon.service.execution.providers import ClusterProvider, end_leftovers
from cumulon.service.execution.runner import Outcome, Runner
from cumulon.service.scheduling.cluster_state import QueuedJob
from cumulon.service.scheduling.config import Config
from cumulon.service.scheduling.duration_model import DurationModel
from cumulon.service.scheduling.scheduler import (
    Action,
    AddNodes,
    EndCluster,
    RemoveNodes,
    Scheduler,
    StartJob,
)
from cumulon.service.storage.records import INTERRUPTED, Records
from cumulon.service.storage.tables import Attempt, Cluster, Job, User
from cumulon.service.storage.users import may_cancel
from cumulon.tiles.errors import BadValueError, CumulonError, TooLargeError
from cumulon.tiles.io.confinement import Forbidden
from cumulon.tiles.units import format_seconds

MAX_INTERRUPTIONS = 5
"""A job fails once it has lost all its nodes this often, since it may be the cause."""
MAX_FAILED_LAUNCHES = 50
"""After this many failed launches in a row, the jobs that wait for a cluster fail."""
STOP_SECONDS, CANCEL_SECONDS = 30.0, 5.0

log = logging.getLogger("cumulon.service")


class RateLimitError(CumulonError, RuntimeError):
    """The user has too many requests or unfinished jobs, and must wait."""


class Engine:
    def __init__(
        self,
        records: Records,
        provider: ClusterProvider,
        config: Config,
        runner: Runner,
        max_unfinished_jobs: int,
    ) -> None:
        self._max_unfinished_jobs = max_unfinished_jobs
        self.failure: BaseException | None = None
        self.stopping, self.model = threading.Event(), DurationModel()
        self._records, self._provider, self._runner = records, provider, runner
        self._scheduler = Scheduler(config, provider.lifetime_seconds)
        self._budget = Budget(records, provider, config)
        self._machine = f"{provider.machine.name}, {provider.machine.slots}"
        self._clusters: dict[int, ManagedCluster] = {}
        self._leases: dict[int, Lease] = {}
        self._functions: dict[int, dict[str, bytes]] = {}
        """Those of `map_blocks`, by job. Never stored, so that no stored byte is unpickled."""
        self._interruptions: Counter[int] = Counter()
        self._failed_launches = 0
        self._threads: list[threading.Thread] = []
        self._changed = threading.Condition()

    def start(self) -> None:
        jobs, clusters = self._records.recover()
        self.model.learn(*self._records.typical_runs(self._machine))
        for job in jobs:
            self._runner.finish_killed_commit(job)
            if names_functions(self._records.graph_of(job.id)):
                cause = "the server was started again, and it stores no code. Submit the job again"
                self._records.finish(job.id, time.time(), "failed", error=cause)
                self._runner.forget(job.id)
                continue
            (queued := self._queued_job(job)).promised_end = job.promised
            self._scheduler.readmit(queued, time.time())
        for cluster in clusters:
            self._records.charge_unseen_time(cluster.id, time.time(), self._provider.orphan_seconds)
            self._spawn(self._end_leftovers, cluster)
        self._spawn(self._main_loop)

    def stop(self) -> None:
        """Running jobs are queued again, for the next server."""
        with self._changed:
            self.stopping.set()
            self._changed.notify_all()
            for lease in self._leases.values():
                lease.revoked.set()
            self._changed.wait_for(lambda: not self._leases, STOP_SECONDS)
            for cluster_id in list(self._clusters):
                self._spawn(self._clusters.pop(cluster_id).end)
        for thread in list(self._threads):
            thread.join()

    def submit(self, user: User, submission: Submission, admitted: AdmittedJob) -> Job:
        with self._changed:
            if known := self._records.job_by_key(user.id, submission.key):
                return known
            if self._records.unfinished_count(user.id) >= (limit := self._max_unfinished_jobs):
                raise RateLimitError(f"you have {limit} unfinished jobs, which is the limit")
            if not (self._budget.can_keep(1) if self._clusters else self._budget.can_grow_to(1)):
                raise self._budget.error()
            given = {n: getattr(submission, n) for n in ("key", "name", "graph", "out", "format")}
            now = time.time()
            job = Job(
                user_id=user.id, priority=admitted.priority, state="queued", submitted=now, **given
            )
            job.estimates = admitted.estimates
            job.deadline = submission.deadline_seconds and now + submission.deadline_seconds
            queued = self._queued_job(job)
            self._check_time_limit(queued)
            if job.deadline:
                queued.margin *= admitted.overtime_ratio
            job.promised = self._scheduler.submit(queued, now, job.deadline or math.inf)
            try:
                self._records.add_job(job, admitted.output_files)
            except BaseException:
                self._scheduler.remove(queued.id)
                raise
            queued.id, self._functions[job.id] = job.id, admitted.functions
            self._changed.notify_all()
        return job

    def cancel(self, user: User, job: Job) -> None:
        if not may_cancel(user, owner := job.user.name):
            raise Forbidden(f"job {job.id} is {owner}'s, and only they can cancel it, or the admin")
        cause = None if user.name == owner else f"{user.name} cancelled it"
        with self._changed:
            if not self._records.finish(job.id, time.time(), "cancelled", error=cause):
                if (state := (self._records.job(job.id) or job).state) != "cancelled":
                    raise BadValueError(f"job {job.id} cannot be cancelled: its state is {state}")
            elif job.id in self._leases:
                self._leases[job.id].revoked.set()
                # Its outputs are free for another job once it has stopped.
                self._changed.wait_for(lambda: job.id not in self._leases, CANCEL_SECONDS)
            else:
                self._forget_job(job.id)
            self._changed.notify_all()

    def _queued_job(self, job: Job) -> QueuedJob:
        limit = self._scheduler.config.max_nodes
        seconds = {
            int(n): self.model.seconds(e) for n, e in job.estimates.items() if int(n) <= limit
        }
        return QueuedJob(job.id or 0, job.priority, seconds, self.model.margin)

    def _check_time_limit(self, queued: QueuedJob) -> None:
        limit = self._scheduler.config.max_job_seconds
        if (seconds := queued.seconds[self._scheduler.default_node_count(queued)]) > limit:
            raise TooLargeError(
                f"the job is expected to take {format_seconds(seconds)}, and the queue's "
                f"limit is {format_seconds(limit)}. Plan and run it on its own"
            )

    def _main_loop(self) -> None:
        with self._changed:
            while not self.stopping.is_set():
                self._heartbeat(now := time.time())
                for action in self._scheduler.advance(now):
                    self._carry_out(action, now)
                self._changed.wait(self._scheduler.config.heartbeat_seconds)

    def _heartbeat(self, now: float) -> None:
        for cluster_id, cluster in list(self._clusters.items()):
            try:
                self._scheduler.heartbeat(cluster_id, cluster.living_nodes(), now)
                cluster.record_cost(now, self._scheduler.clusters[cluster_id].size)
            except CumulonError as error:
                self._abandon_cluster(cluster_id, error)
        if self._clusters and not self._budget.can_keep(self._requested_nodes()):
            self._budget.is_spent = True
            for cluster_id in list(self._clusters):
                self._abandon_cluster(cluster_id, self._budget.error())
        limit = self._scheduler.config.max_job_seconds
        for job, lease in self._leases.items():
            if now - lease.began > limit and not lease.revoked.is_set():
                cause = f"it ran for the queue's limit of {format_seconds(limit)}"
                self._records.finish(job, now, "failed", error=cause)
                lease.revoked.set()

    def _carry_out(self, action: Action, now: float) -> None:
        match action:
            case AddNodes() if not self._budget.can_grow_to(self._requested_nodes()):
                self._refuse_for_budget(action, now)
            case AddNodes(cluster_id):
                state = self._scheduler.clusters[cluster_id]
                if is_launch := cluster_id not in self._clusters:
                    new = ManagedCluster(self._provider, self._records, state.priority)
                    self._clusters[cluster_id] = new
                self._clusters[cluster_id].record_cost(now, state.size)
                self._spawn(self._grow, self._clusters[cluster_id], action, is_launch)
            case RemoveNodes(cluster_id, nodes):
                self._spawn(self._clusters[cluster_id].shrink, nodes)
            case EndCluster(cluster_id) if cluster_id in self._clusters:
                self._spawn(self._clusters.pop(cluster_id).end)
            case StartJob(cluster_id, job_id, nodes):
                self._start_job(self._clusters[cluster_id], job_id, nodes, now)

    def _start_job(self, cluster: ManagedCluster, job: int, nodes: list[str], now: float) -> None:
        assert cluster.dask_cluster
        machine, store_bytes = self._provider.machine, self._provider.store_bytes
        self._leases[job] = Lease(cluster.dask_cluster, nodes, machine, store_bytes)
        attempt = Attempt(job_id=job, cluster_id=cluster.row_id, nodes=len(nodes), started=now)
        attempt.machine = self._machine
        self._records.begin_attempt(attempt)
        self._spawn(self._run, cluster, attempt)

    def _requested_nodes(self) -> int:
        return sum(state.size for state in self._scheduler.clusters.values())

    def _refuse_for_budget(self, request: AddNodes, now: float) -> None:
        """A cluster goes on with the nodes that it has. Jobs that have none are held."""
        if request.cluster_id in self._clusters:
            self._scheduler.nodes_arrived(request.cluster_id, request.request_id, [], now)
            return
        for queued in self._scheduler.clusters[request.cluster_id].jobs:
            self._records.hold(queued.id, f"held: {self._budget.error()}")
            self._scheduler.remove(queued.id)
        self._scheduler.cluster_lost(request.cluster_id, now)

    def _grow(self, cluster: ManagedCluster, request: AddNodes, is_launch: bool) -> None:
        try:
            if is_launch:
                nodes = cluster.launch(request.nodes, self._budget.dollars_left)
            else:
                nodes = cluster.grow(request.nodes)
        except CumulonError as error:
            self.stopping.wait(self._scheduler.config.boot_seconds / 3)
            with self._changed:
                self._count_failed_launch(request.cluster_id, error)
                self._abandon_cluster(request.cluster_id, error)
            return
        with self._changed:
            if is_launch:
                self._failed_launches = 0
            self._scheduler.nodes_arrived(
                request.cluster_id, request.request_id, nodes, time.time()
            )
            self._changed.notify_all()

    def _count_failed_launch(self, cluster_id: int, error: CumulonError) -> None:
        self._failed_launches += 1
        if self._failed_launches >= MAX_FAILED_LAUNCHES and cluster_id in self._clusters:
            for queued in self._scheduler.clusters[cluster_id].jobs:
                self._records.finish(queued.id, time.time(), "failed", error=f"no cluster: {error}")
                self._forget_job(queued.id)

    def _run(self, cluster: ManagedCluster, attempt: Attempt) -> None:
        job, lease = self._records.job(attempt.job_id), self._leases[attempt.job_id]
        assert job
        estimate = job.estimates[str(attempt.nodes)]
        graph, functions = self._records.graph_of(job.id), self._functions.get(job.id, {})
        outcome = self._runner.run(job, graph, functions, lease, self.model.seconds(estimate))
        with self._changed:
            del self._leases[job.id]
            self._changed.notify_all()
            if outcome.state == "failed" and not cluster.is_up:
                outcome = Outcome(INTERRUPTED, {})
            if outcome.state == INTERRUPTED and not self.stopping.is_set():
                self._interruptions[job.id] += 1
                if self._interruptions[job.id] >= MAX_INTERRUPTIONS:
                    cause = f"it lost its nodes {MAX_INTERRUPTIONS} times"
                    outcome = Outcome("failed", {"error": cause})
            attempt.is_typical, now = outcome.is_typical, time.time()
            self._records.end_attempt(attempt, now, outcome.state, **outcome.results)
            if attempt.outcome == INTERRUPTED:
                self._scheduler.job_interrupted(job.id, now)
            else:
                self._forget_job(job.id)
            if outcome.is_typical:
                self.model.learn((estimate, now - attempt.started))

    def _abandon_cluster(self, cluster_id: int, error: CumulonError) -> None:
        if cluster_id not in self._clusters:
            return
        log.warning("A cluster is lost: %s", error)
        self._spawn(self._clusters.pop(cluster_id).end)
        for queued in self._scheduler.clusters[cluster_id].running:
            self._leases[queued.id].revoked.set()
        self._scheduler.cluster_lost(cluster_id, time.time())

    def _forget_job(self, job: int) -> None:
        self._scheduler.remove(job)
        self._interruptions.pop(job, None)
        self._functions.pop(job, None)
        self._spawn(self._runner.forget, job)

    def _end_leftovers(self, cluster: Cluster) -> None:
        def charge_until_now() -> None:
            self._records.charge_unseen_time(cluster.id, time.time())

        try:
            end_leftovers(cluster.handle, on_living=charge_until_now)
        except CumulonError as error:
            log.warning(
                "Cluster %d may not have ended; see cumulon cloud list: %s", cluster.id, error
            )
        else:
            self._records.update_cluster(cluster.id, has_ended=True)

    def _spawn(self, work: Callable[..., None], *arguments: Any) -> None:
        def guarded() -> None:
            try:
                work(*arguments)
            except BaseException as error:
                self.failure = self.failure or error
                self.stopping.set()

        (thread := threading.Thread(target=guarded, name="cumulon-queue", daemon=True)).start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
