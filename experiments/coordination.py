"""The share of PageRank's time that goes to coordination, on 256 simulated nodes."""

import gc
import heapq
import math
import pickle
import time
from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np

import cumulon as cm
from cumulon.optimizer.catalog.aws import aws_offer
from cumulon.plans.lowering.jobs import Job
from cumulon.plans.physical.layout import Layout
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.splitter import Splitter
from cumulon.runtime.durable.object_store import ObjectStore
from cumulon.runtime.durable.pack import Pack
from cumulon.runtime.durable.workdir import temporary_store
from cumulon.runtime.preparation import choose_layout
from cumulon.runtime.protocol import Batch, Command, Finished, JobBlock, Sync
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.coordinator import Coordinator
from experiments._support.common import experiment
from experiments._support.message_costs import MessageCosts, measure_costs
from experiments._support.timed_cluster import TimedNodes
from tests.support.simulator import Phantom, Simulator

TASK_SECONDS, LATENCY_SECONDS = 0.2, 2e-4
EDGES_A_NODE, DEGREE, BATCHES = 40_000_000, 200, 2
MACHINE = "r8gn.medium"
"""One core, and a fast network."""


def _batch_ends(
    splitter: Splitter, layout: Layout, size: ClusterSize, store: ObjectStore, costs: MessageCosts
) -> Iterator[tuple[float, int, int]]:
    """The time, the iterations and the messages: as the loop begins, and after each batch."""
    product = max((job for job in layout.template.jobs if job.runs > 1), key=lambda job: job.flops)

    def task_seconds(piece: JobBlock) -> float:
        """The vectors' steps are free, which leaves less to hide the messages behind."""
        waves = math.ceil(layout.split(product).tasks / size.nodes)
        return TASK_SECONDS / waves if piece.job.number == product.number else 0

    nodes = TimedNodes(layout, costs, LATENCY_SECONDS, task_seconds)
    config = CoordinatorConfig(as_priced=False, policy=splitter.policy, object_store=store)
    coordinator = Coordinator(layout, Simulator(*size, arithmetic=False).nodes, splitter, config)
    events: list[tuple[float, int, Any]] = []
    now, order, step = 0.0, count(), partial(coordinator.start, 0)
    while True:
        # The collector would walk the simulated nodes, which are not the driver's.
        gc.disable()
        before, started = now, time.process_time()
        commands = step()
        # A batch's commands are far larger than those whose cost was measured.
        for command in commands:
            pickle.dumps(command)
        now += time.process_time() - started
        gc.enable()
        sent = [(now + n * costs.command_on_driver, c) for n, c in enumerate(commands, 1)]
        now += len(sent) * costs.command_on_driver
        batch = [(at, c) for at, c in sent if isinstance(c.work, Batch) and _has(c.work, product)]
        if batch:
            yield before, coordinator.stopwatch.job_runs[product.number], nodes.messages
        others = ((at, _answer(c)) for at, c in sent[len(batch) :] if c.attempt >= 0)
        for at, answer in (*nodes.run(batch), *others):
            heapq.heappush(events, (at, next(order), answer))
        due, _, event = heapq.heappop(events)
        now = max(now, due)
        step = partial(coordinator.handle, event, now)


def _answer(command: Command) -> Any:
    """At once, and with nothing done."""
    if isinstance(work := command.work, Sync) and work.store:
        keys = np.array(list(work.reads), np.int32)
        pack = Pack(str(command.attempt), int(keys[0, 0]), keys[:, 1:])
        return Finished(command.attempt, pack=pack)
    return Phantom().answer("run", command)[0]


def _has(batch: Batch, job: Job) -> bool:
    return job.output in batch.plan.outputs


@experiment
def main(quick: bool) -> dict[str, Any]:
    """The real layout, coordinator and batches, for a graph whose product takes a node 200 ms.

    Each command, task and message costs the CPU time that it is first measured to take on two real
    nodes, and a message 0.2 ms of latency. Convergence is checked in each iteration. The first
    batches are shorter, and bring each node its block of the graph.
    """
    size, batches = (ClusterSize(0, 16), 1) if quick else (ClusterSize(0, 256), BATCHES)
    costs = measure_costs(*((5, 1) if quick else (100, 3)))
    n = EDGES_A_NODE * size.nodes // DEGREE
    G = cm.placeholder((n, n), density=DEGREE / n)
    template = cm.Program(scores=cm.algorithms.pagerank(G, max_iter=1000).scores).template
    machine, policy = aws_offer("us-east-1").machines[MACHINE], StorePolicy(store="bucket")
    layout = choose_layout(template, machine, size, None, None, policy).layout
    splitter = Splitter(template, machine, for_speed=True, policy=policy)
    with temporary_store(None) as store:
        ends = np.array(
            list(islice(_batch_ends(splitter, layout, size, store, costs), batches + 1))
        )
    figures: dict[str, Any] = {
        "kind": "simulated, with measured costs",
        "microseconds": {name: round(1e6 * each) for name, each in costs._asdict().items()},
    }
    for name, span in (("last_batch", ends[-1] - ends[-2]), ("from_the_start", ends[-1] - ends[0])):
        seconds, iterations, messages = span.tolist()
        figures[name] = {
            "iterations": round(iterations),
            "messages_an_iteration": round(messages / iterations),
            "milliseconds_an_iteration": round(1e3 * seconds / iterations, 1),
            "coordination_share": round(1 - TASK_SECONDS * iterations / seconds, 3),
        }
    return figures


if __name__ == "__main__":
    main()
