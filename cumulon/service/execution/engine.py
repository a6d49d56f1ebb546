"""Carries out the scheduler's actions on real clusters, and writes every step down first.

An error of its own, such as a lost database, stops the server. The next one recovers.
"""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from cumulon.service.execution.budget import Budget
from cumulon.service.execution.cluster_sources import Source, end_leftovers
from cumulon.service.execution.hosts import Host
from cumulon.service.execution.intake import Checked, Submission
from cumulon.service.execution.lease import Lease
from cumulon.service.execution.runner import Outcome, Runner
from cumulon.service.scheduling.bins import Ticket
from cumulon.service.scheduling.config import Config
from cumulon.service.scheduling.duration_model import DurationModel
from cumulon.service.scheduling.scheduler import Action, End, Grow, Scheduler, Shrink, Start
from cumulon.service.storage.records import INTERRUPTED, Records
from cumulon.service.storage.tables import Attempt, Cluster, Job, User
from cumulon.tiles.errors import BadValueError, CumulonError, TooLargeError
from cumulon.tiles.io.confinement import Forbidden
from cumulon.tiles.units import format_seconds

MAX_UNFINISHED_JOBS = 200
"""Of each user."""
MAX_SETBACKS = 5
"""A job fails that has lost all its nodes so often. It may be the cause."""
MAX_REFUSED_LAUNCHES = 50
"""In a row, a third of a boot apart. Then the jobs that wait for a cluster fail."""
STOP_SECONDS, CANCEL_SECONDS = 30.0, 5.0

log = logging.getLogger("cumulon.service")


class Busy(CumulonError, RuntimeError):
    """The user must wait."""


class Engine:
    def __init__(self, records: Records, source: Source, config: Config, runner: Runner) -> None:
        self.failure: BaseException | None = None
        self.stopping, self.model = threading.Event(), DurationModel()
        self._records, self._source, self._runner = records, source, runner
        self._scheduler = Scheduler(config, source.lifetime_seconds)
        self._budget = Budget(records, source, config)
        self._machine = f"{source.machine.name}, {source.machine.slots}"
        self._hosts: dict[int, Host] = {}
        self._leases: dict[int, Lease] = {}
        self._setbacks: Counter[int] = Counter()
        self._refused_launches = 0
        self._threads: list[threading.Thread] = []
        self._changed = threading.Condition()

    def start(self) -> None:
        jobs, clusters = self._records.recover()
        self.model.learn(*self._records.typical_runs(self._machine))
        for job in jobs:
            self._runner.finish_killed_commit(job)
            (ticket := self._ticket(job)).due = job.promised
            self._scheduler.readmit(ticket, time.time())
        for cluster in clusters:
            self._records.charge_unseen_time(cluster.id, time.time(), self._source.orphan_seconds)
            self._spawn(self._end_leftovers, cluster)
        self._spawn(self._keep_going)

    def stop(self) -> None:
        """Running jobs are queued again, for the next server."""
        with self._changed:
            self.stopping.set()
            self._changed.notify_all()
            for lease in self._leases.values():
                lease.revoked.set()
            self._changed.wait_for(lambda: not self._leases, STOP_SECONDS)
            for number in list(self._hosts):
                self._spawn(self._hosts.pop(number).end)
        for thread in list(self._threads):
            thread.join()

    def submit(self, user: User, submission: Submission, checked: Checked) -> Job:
        with self._changed:
            if known := self._records.job_by_key(user.id, submission.key):
                return known
            if self._records.unfinished_count(user.id) >= MAX_UNFINISHED_JOBS:
                raise Busy(f"you have {MAX_UNFINISHED_JOBS} unfinished jobs, which is the limit")
            if not (self._budget.can_keep(1) if self._hosts else self._budget.can_grow_to(1)):
                raise self._budget.refusal()
            given = {n: getattr(submission, n) for n in ("key", "name", "graph", "out", "format")}
            now = time.time()
            job = Job(
                user_id=user.id, priority=checked.priority, state="queued", submitted=now, **given
            )
            job.estimates = checked.estimates
            job.deadline = submission.deadline_seconds and now + submission.deadline_seconds
            ticket = self._ticket(job)
            self._require_short(ticket)
            ticket.margin *= checked.overtime_ratio if job.deadline else 1
            job.promised = self._scheduler.submit(ticket, now, job.deadline or math.inf)
            try:
                self._records.add_job(job, checked.places)
            except BaseException:
                self._scheduler.remove(ticket.job)
                raise
            ticket.job = job.id
            self._changed.notify_all()
        return job

    def cancel(self, user: User, job: Job) -> None:
        if job.user_id != user.id:
            raise Forbidden(f"job {job.id} is {job.user.name}'s, and only they can cancel it")
        with self._changed:
            if not self._records.finish(job.id, time.time(), "cancelled"):
                if (state := (self._records.job(job.id) or job).state) != "cancelled":
                    raise BadValueError(f"job {job.id} cannot be cancelled: its state is {state}")
            elif job.id in self._leases:
                self._leases[job.id].revoked.set()
                # Its outputs are free for another job once it has stopped.
                self._changed.wait_for(lambda: job.id not in self._leases, CANCEL_SECONDS)
            else:
                self._drop(job.id)
            self._changed.notify_all()

    def _ticket(self, job: Job) -> Ticket:
        most = self._scheduler.config.max_nodes
        seconds = {
            int(n): self.model.seconds(e) for n, e in job.estimates.items() if int(n) <= most
        }
        return Ticket(job.id or 0, job.priority, seconds, self.model.margin)

    def _require_short(self, ticket: Ticket) -> None:
        most = self._scheduler.config.max_job_seconds
        if (seconds := ticket.seconds[self._scheduler.usual_width(ticket)]) > most:
            raise TooLargeError(
                f"the job is expected to take {format_seconds(seconds)}, and the queue's "
                f"limit is {format_seconds(most)}. Plan and run it on its own"
            )

    def _keep_going(self) -> None:
        with self._changed:
            while not self.stopping.is_set():
                self._listen(now := time.time())
                for action in self._scheduler.advance(now):
                    self._do(action, now)
                self._changed.wait(self._scheduler.config.heartbeat_seconds)

    def _listen(self, now: float) -> None:
        for number, host in list(self._hosts.items()):
            try:
                self._scheduler.heartbeat(number, host.living(), now)
                host.note(now, self._scheduler.bins[number].size)
            except CumulonError as error:
                self._lose(number, error)
        if self._hosts and not self._budget.can_keep(self._ordered_nodes()):
            self._budget.is_spent = True
            for number in list(self._hosts):
                self._lose(number, self._budget.refusal())
        most = self._scheduler.config.max_job_seconds
        for job, lease in self._leases.items():
            if now - lease.began > most and not lease.revoked.is_set():
                cause = f"it ran for the queue's limit of {format_seconds(most)}"
                self._records.finish(job, now, "failed", error=cause)
                lease.revoked.set()

    def _do(self, action: Action, now: float) -> None:
        number = action.cluster
        match action:
            case Grow() if not self._budget.can_grow_to(self._ordered_nodes()):
                self._deny(action, now)
            case Grow():
                place = self._scheduler.bins[number]
                if launches := number not in self._hosts:
                    self._hosts[number] = Host(self._source, self._records, place.priority)
                self._hosts[number].note(now, place.size)
                self._spawn(self._grow, self._hosts[number], action, launches)
            case Shrink(_, nodes):
                self._spawn(self._hosts[number].shrink, nodes)
            case End() if number in self._hosts:
                self._spawn(self._hosts.pop(number).end)
            case Start(_, job, nodes):
                host, source = self._hosts[number], self._source
                assert host.cluster
                self._leases[job] = Lease(host.cluster, nodes, source.machine, source.store_bytes)
                attempt = Attempt(job_id=job, cluster_id=host.number, nodes=len(nodes), started=now)
                attempt.machine = self._machine
                self._records.begin_attempt(attempt)
                self._spawn(self._run, host, attempt)

    def _ordered_nodes(self) -> int:
        return sum(place.size for place in self._scheduler.bins.values())

    def _deny(self, grow: Grow, now: float) -> None:
        """A cluster goes on with the nodes that it has. Jobs that have none are held."""
        if grow.cluster in self._hosts:
            self._scheduler.arrived(grow.cluster, grow.request, [], now)
            return
        for ticket in self._scheduler.bins[grow.cluster].tickets:
            self._records.hold(ticket.job, f"held: {self._budget.refusal()}")
            self._scheduler.remove(ticket.job)
        self._scheduler.cluster_lost(grow.cluster, now)

    def _grow(self, host: Host, grow: Grow, launches: bool) -> None:
        try:
            if launches:
                nodes = host.launch(grow.nodes, self._budget.dollars_left)
            else:
                nodes = host.grow(grow.nodes)
        except CumulonError as error:
            self.stopping.wait(self._scheduler.config.boot_seconds / 3)
            with self._changed:
                self._give_up_if_hopeless(grow.cluster, error)
                self._lose(grow.cluster, error)
            return
        with self._changed:
            self._refused_launches *= not launches
            self._scheduler.arrived(grow.cluster, grow.request, nodes, time.time())
            self._changed.notify_all()

    def _give_up_if_hopeless(self, number: int, error: CumulonError) -> None:
        self._refused_launches += 1
        if self._refused_launches >= MAX_REFUSED_LAUNCHES and number in self._hosts:
            for ticket in self._scheduler.bins[number].tickets:
                self._records.finish(
                    ticket.job, time.time(), "failed", error=f"no cluster: {error}"
                )
                self._drop(ticket.job)

    def _run(self, host: Host, attempt: Attempt) -> None:
        job, lease = self._records.job(attempt.job_id), self._leases[attempt.job_id]
        assert job
        estimate = job.estimates[str(attempt.nodes)]
        graph = self._records.graph_of(job.id)
        outcome = self._runner.run(job, graph, lease, self.model.seconds(estimate))
        with self._changed:
            del self._leases[job.id]
            self._changed.notify_all()
            if outcome.state == "failed" and not host.is_up:
                outcome = Outcome(INTERRUPTED, {})
            if outcome.state == INTERRUPTED and not self.stopping.is_set():
                self._setbacks[job.id] += 1
                if self._setbacks[job.id] >= MAX_SETBACKS:
                    outcome = Outcome(
                        "failed", {"error": f"it lost its nodes {MAX_SETBACKS} times"}
                    )
            attempt.is_typical, now = outcome.is_typical, time.time()
            self._records.end_attempt(attempt, now, outcome.state, **outcome.results)
            if attempt.outcome == INTERRUPTED:
                self._scheduler.interrupted(job.id, now)
            else:
                self._drop(job.id)
            if outcome.is_typical:
                self.model.learn((estimate, now - attempt.started))

    def _lose(self, number: int, error: CumulonError) -> None:
        if number not in self._hosts:
            return
        log.warning("A cluster is lost: %s", error)
        self._spawn(self._hosts.pop(number).end)
        for ticket in self._scheduler.bins[number].running:
            self._leases[ticket.job].revoked.set()
        self._scheduler.cluster_lost(number, time.time())

    def _drop(self, job: int) -> None:
        self._scheduler.remove(job)
        self._setbacks.pop(job, None)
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
            self._records.note_cluster(cluster.id, has_ended=True)

    def _spawn(self, work: Callable[..., None], *arguments: Any) -> None:
        def guarded() -> None:
            try:
                work(*arguments)
            except BaseException as error:
                self.failure = self.failure or error
                self.stopping.set()

        (thread := threading.Thread(target=guarded, name="cumulon-queue", daemon=True)).start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
