"""A day of jobs through the queue's own scheduler, and its predictions of real runs."""

import heapq
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np

from cumulon.service.scheduling.cluster_state import QueuedJob
from cumulon.service.scheduling.config import TOP_PRIORITY, Config
from cumulon.service.scheduling.duration_model import DurationModel
from cumulon.service.scheduling.estimates import START_SECONDS, Estimate, node_counts_up_to
from cumulon.service.scheduling.scheduler import (
    Action,
    AddNodes,
    EndCluster,
    RemoveNodes,
    Scheduler,
    StartJob,
)
from experiments._support import queue_day as day
from experiments._support.common import experiment
from experiments._support.queue_runs import prediction_errors

CONFIG = Config.usual(max(day.BOOT_SECONDS), max_nodes=16, max_clusters=4)
"""The defaults for EC2."""


def _estimate(job: day.DayJob, nodes: int) -> Estimate:
    return {"start": START_SECONDS, "products": job.estimate(nodes)}


class Replay:
    """Simulates the server and the cloud. A hit on a job's only node makes it start again.
    A hit on one of several makes the others redo their share."""

    def __init__(
        self,
        jobs: list[day.DayJob],
        config: Config,
        seed: int,
        hits_per_hour: float = day.INTERRUPTIONS_PER_HOUR,
    ) -> None:
        self._hits_per_hour = hits_per_hour
        self.promises: dict[int, float] = {}
        self.ends: dict[int, float] = {}
        self.cost, self.hits, self.clusters = 0.0, 0, 0
        self._jobs, self._random, self._now = jobs, random.Random(seed), 0.0
        self._scheduler, self._model = Scheduler(config), DurationModel()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._rented: dict[int, dict[str, tuple[float, float]]] = {}
        """For each cluster and node: the time at which it was rented, and its price."""
        self._runs: dict[int, tuple[list[str], float, float, bool]] = {}
        """For each job: its nodes, its start and end, and whether it is undisturbed."""
        for number, job in enumerate(jobs):
            self._schedule(job.submitted, partial(self._submit, number))
        self._schedule(0, self._heartbeat)
        while len(self.ends) < len(jobs) or self._rented:
            self._now, _, callback = heapq.heappop(self._events)
            callback()
            for action in self._scheduler.advance(self._now):
                self._carry_out(action)

    def _schedule(self, when: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._order), callback))

    def _heartbeat(self) -> None:
        for cluster, nodes in self._rented.items():
            self._scheduler.heartbeat(cluster, nodes, self._now)
        self._schedule(self._now + self._scheduler.config.heartbeat_seconds, self._heartbeat)

    def _submit(self, number: int) -> None:
        job, node_counts = self._jobs[number], node_counts_up_to(self._scheduler.config.max_nodes)
        seconds = {
            node_count: self._model.seconds(_estimate(job, node_count))
            for node_count in node_counts
        }
        queued = QueuedJob(number, job.priority, seconds, self._model.margin)
        self.promises[number] = self._scheduler.submit(queued, self._now)

    def _carry_out(self, action: Action) -> None:
        now, cluster = self._now, action.cluster_id
        match action:
            case AddNodes(_, request, wanted):
                self.clusters += cluster not in self._rented
                rented, names = self._rented.setdefault(cluster, {}), []
                for _ in range(wanted):
                    price = day.SPOT_PRICE if rented else day.ON_DEMAND_PRICE
                    names.append(name := f"n{next(self._order)}")
                    if rented:
                        lifetime_seconds = self._random.expovariate(self._hits_per_hour / 3600)
                        self._schedule(now + lifetime_seconds, partial(self._hit, cluster, name))
                    rented[name] = now, price
                booted = now + self._random.uniform(*day.BOOT_SECONDS)
                self._schedule(booted, partial(self._arrive, cluster, request, names))
            case StartJob(_, job, nodes):
                assert not any(set(nodes) & set(run[0]) for run in self._runs.values())
                self._run(job, nodes, now, now + self._jobs[job].seconds(len(nodes)), True)
            case RemoveNodes(_, nodes):
                for node in nodes:
                    self._release(cluster, node)
            case EndCluster():
                for node in list(self._rented[cluster]):
                    self._release(cluster, node)
                del self._rented[cluster]

    def _arrive(self, cluster: int, request: int, names: list[str]) -> None:
        living = [name for name in names if name in self._rented.get(cluster, ())]
        self._scheduler.nodes_arrived(cluster, request, living, self._now)

    def _run(
        self, job: int, nodes: list[str], start: float, end: float, is_undisturbed: bool
    ) -> None:
        self._runs[job] = run = nodes, start, end, is_undisturbed

        def finish() -> None:
            if self._runs.get(job) is run:
                del self._runs[job]
                self.ends[job] = end
                self._scheduler.remove(job)
                if is_undisturbed:
                    self._model.learn((_estimate(self._jobs[job], len(nodes)), end - start))

        self._schedule(end, finish)

    def _hit(self, cluster: int, node: str) -> None:
        if node not in self._rented.get(cluster, ()):
            return
        self.hits, now = self.hits + 1, self._now
        self._release(cluster, node)
        self._scheduler.heartbeat(cluster, self._rented[cluster], now)
        for job, (nodes, start, end, _) in list(self._runs.items()):
            if nodes == [node]:
                del self._runs[job]
                self._scheduler.job_interrupted(job, now)
            elif node in nodes:
                left = [each for each in nodes if each != node]
                work = (now - start) + len(nodes) * (end - now)
                self._run(job, left, start, now + work / len(left), False)

    def _release(self, cluster: int, node: str) -> None:
        since, price = self._rented[cluster].pop(node)
        self.cost += price * max(self._now - since, day.MINIMUM_BILLED_SECONDS) / 3600


def one_day(jobs: list[day.DayJob], seed: int, config: Config = CONFIG) -> dict[str, float]:
    queue, demand = Replay(jobs, config, seed), day.hourly_nodes(jobs)
    # The same scheduler, nodes and spot market, but every job has a cluster of its own.
    apart = replace(config, high=replace(config.high, max_clusters=len(jobs)))
    each = Replay([job._replace(priority=TOP_PRIORITY) for job in jobs], apart, seed)
    promised, actual = (
        np.array([times[number] - job.submitted for number, job in enumerate(jobs)])
        for times in (queue.promises, queue.ends)
    )
    peak_cost = np.ceil(demand.max()) * 24 * day.ON_DEMAND_PRICE
    return {
        "peak_over_mean": demand.max() / demand.mean(),
        "cost": queue.cost,
        "cost_of_a_cluster_each": each.cost,
        "cost_of_one_at_peak": peak_cost,
        "below_peak": 1 - queue.cost / peak_cost,
        "promises_kept": (actual <= promised).mean(),
        "median_promise_over_actual": np.median(promised / actual),
        "median_minutes": np.median(actual) / 60,
        "clusters": queue.clusters,
        "hits": queue.hits,
    }


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Ten days of `queue_day`, each from an untrained model: the least, the median and
    the most of each figure. Then real jobs through a real queue on this computer.
    """
    figures: dict[str, Any] = {"kind": "simulated; the last rows are measured"}
    started = time.perf_counter()
    rows = [one_day(jobs, seed) for seed, jobs in enumerate(islice(day.days(), 1 if quick else 10))]
    for name in rows[0]:
        values = [float(row[name]) for row in rows]
        figures[name] = [round(pick(values), 3) for pick in (min, statistics.median, max)]
    figures["days_cheaper_than_a_cluster_each"] = sum(
        row["cost"] < row["cost_of_a_cluster_each"] for row in rows
    )
    figures["simulation_seconds"] = time.perf_counter() - started
    return figures if quick else figures | prediction_errors()


if __name__ == "__main__":
    main()
