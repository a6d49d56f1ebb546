"""The share of PageRank's time that goes to coordination, on 256 simulated nodes."""

import heapq
import pickle
import time
from functools import partial
from itertools import count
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
EDGES_A_NODE, DEGREE, ITERATIONS = 40_000_000, 200, 100
MACHINE = "r8gn.medium"
"""One core, and a fast network."""
FREE = MessageCosts(*[0.0] * len(MessageCosts._fields))


def _loop_seconds(
    splitter: Splitter, layout: Layout, size: ClusterSize, store: ObjectStore, costs: MessageCosts
) -> tuple[float, int, int]:
    """From the driver's planning of the loop to its knowing the result; batches; and messages."""
    product = max((job for job in layout.template.jobs if job.runs > 1), key=lambda job: job.flops)

    def task_seconds(piece: JobBlock) -> float:
        """The vectors' steps are free, which leaves less to hide the messages behind."""
        share = size.nodes / layout.split(product).tasks
        return TASK_SECONDS * share if piece.job.number == product.number else 0

    is_free = costs is FREE
    nodes = TimedNodes(layout, costs, 0 if is_free else LATENCY_SECONDS, task_seconds)
    config = CoordinatorConfig(as_priced=False, policy=splitter.policy, object_store=store)
    coordinator = Coordinator(layout, Simulator(*size, arithmetic=False).nodes, splitter, config)
    now, began, ended = 0.0, None, 0.0
    events: list[tuple[float, int, Any]] = []
    order, step = count(), partial(coordinator.start, now)
    while not coordinator.done:
        before, started = now, time.process_time()
        commands = step()
        # A command's own pickling is timed here, since a batch's is far larger than the usual.
        sizes = [len(pickle.dumps(command)) for command in commands]
        now += 0 if is_free else time.process_time() - started
        sent = [(now + n * costs.command_on_driver, c) for n, c in enumerate(commands, 1)]
        now += len(sizes) * costs.command_on_driver
        if commands and isinstance(work := commands[0].work, Batch) and _has(work, product):
            began = before if began is None else began
            answers: list[tuple[float, Any]] = list(nodes.run(sent))
        else:
            answers = [(at, _answer(command)) for at, command in sent if command.attempt >= 0]
        for at, answer in answers:
            heapq.heappush(events, (at, next(order), answer))
        if not ended and began is not None and coordinator.history.settled_jobs >= product.number:
            ended = before
        if events:
            due, _, event = heapq.heappop(events)
            now = max(now, due)
            step = partial(coordinator.handle, event, now)
    assert began is not None
    return ended - began, coordinator.counts.batches, nodes.messages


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
    """The real layout, coordinator and batches, for a graph whose product takes each node 200 ms.

    Each command, task and message costs the CPU time that it is first measured to take on two real
    nodes, and a message 0.2 ms of latency. The same run with all those free is the ideal.
    """
    size, iterations = (ClusterSize(0, 16), 5) if quick else (ClusterSize(0, 256), ITERATIONS)
    costs = measure_costs(*((50, 1) if quick else (1000, 3)))
    n = EDGES_A_NODE * size.nodes // DEGREE
    ranks = cm.algorithms.pagerank(
        cm.placeholder((n, n), density=DEGREE / n), max_iter=iterations, tol=0
    )
    template, policy = cm.Program(scores=ranks.scores).template, StorePolicy(store="bucket")
    machine = aws_offer("us-east-1").machines[MACHINE]
    layout = choose_layout(template, machine, size, None, None, policy).layout
    splitter = Splitter(template, machine, for_speed=True, policy=policy)
    with temporary_store(None) as store:
        ideal, _, _ = _loop_seconds(splitter, layout, size, store, FREE)
        seconds, batches, messages = _loop_seconds(splitter, layout, size, store, costs)
    return {
        "kind": "simulated, with measured costs",
        "microseconds": {name: round(1e6 * each) for name, each in costs._asdict().items()},
        "splits": [
            split for job, split in zip(template.jobs, layout.splits, strict=True) if job.runs > 1
        ],
        "batches": batches,
        "messages_an_iteration": round(messages / iterations),
        "ideal_milliseconds_an_iteration": round(1e3 * ideal / iterations, 1),
        "milliseconds_an_iteration": round(1e3 * seconds / iterations, 1),
        "coordination_share": 1 - ideal / seconds,
    }


if __name__ == "__main__":
    main()
