"""Measures the CPU time of a command, a task and a message, on two real nodes."""

import pickle
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import psutil

import cumulon as cm
from cumulon.api.run import run_with
from cumulon.runtime.backends.dask.transport.frames import MAX_COPIED_BYTES
from cumulon.runtime.options import RunOptions
from cumulon.runtime.routes import HeldHere
from cumulon.runtime.scheduler.config import Timing
from cumulon.runtime.worker.batches.relays import Branch, Relays
from cumulon.runtime.worker.compute_task import start_read
from cumulon.runtime.worker.mail.bundles import Bundle, joined
from cumulon.runtime.worker.mail.inbox import Mail
from cumulon.runtime.worker.run_tiles import RunTiles
from cumulon.tiles.store.tile_store import TileKey, TileMemory
from tests.support.helpers import hand_plan

TASKS = 32
"""Each node sends 16 messages at a step, as one of 16 x 16 nodes does."""


class MessageCosts(NamedTuple):
    """In seconds of CPU time."""

    task: float
    """In a batch, beyond its arithmetic."""
    small_message: float
    large_message: float
    """At each end, for the smallest tile that is not copied into its message."""
    tile: float
    bundled_tile: float
    """More, for each small tile that arrives: to unpickle, keep and add it."""
    command_on_driver: float
    command_on_node: float


def _tile_seconds(parts: int = 256) -> tuple[float, float]:
    """For each partial result of a sum, as they come one by one and in a bundle."""
    peers: Any = None
    tiles = RunTiles("here", "run", peers, TileMemory(), None)
    sent = [(TileKey(0, layer, 0, 0), np.ones((1, 1))) for layer in range(1, parts + 1)]
    read, root = HeldHere(0, range(1, parts + 1), "add").read, Branch([], 1, None, [], [], "add")
    bundle, relays = joined([Bundle.of(*each) for each in sent]), Relays(tiles, 1, peers)

    def seconds(mail: Mail, add: Callable[[], object]) -> float:
        def receive_and_add() -> None:
            tiles.inbox.receive(1, pickle.loads(pickle.dumps(mail, pickle.HIGHEST_PROTOCOL)))
            add()

        return statistics.median(timeit.repeat(receive_and_add, number=1, repeat=21)) / parts

    alone = seconds(sent, lambda: start_read(tiles, read(0, 0))())
    return alone, seconds(bundle, lambda: relays.begin(0, root))


def measure_costs(steps: int, repeats: int) -> MessageCosts:
    """A loop of 32 tasks keeps its tiles where they are, or swaps them between the nodes."""
    with cm.LocalCluster(primary=1, transient=1, threads=1) as cluster:
        nodes = [psutil.Process(node.pid) for node in cluster.nodes]

        def cpu_seconds() -> tuple[float, float]:
            return time.process_time(), sum(sum(node.cpu_times()[:2]) for node in nodes)

        def per_task(length: int, swaps: bool, batch_seconds: float = 1e3) -> list[float]:
            """On the driver and on a node."""
            half = TASKS // 2 * length
            start = cm.random.uniform(size=(2 * half, 1), seed=0)
            halves = slice(None, half), slice(half, None)

            def step(x: cm.Matrix) -> cm.Matrix:
                return cm.concat([x[each] for each in halves[:: -1 if swaps else 1]]) + 1

            program = cm.Program(x=cm.iterate(step, start, steps).state, rewrite=False)
            plan = hand_plan(program, length, lambda _: (TASKS, 1, 1), transient=1)
            options, found = RunOptions(plan, timing=Timing(batch_seconds=batch_seconds)), []
            for _ in range(repeats):
                before = cpu_seconds()
                run_with(program, cluster, options)
                found.append(
                    [(b - a) / (TASKS * steps) for a, b in zip(before, cpu_seconds(), strict=True)]
                )
            return list(map(statistics.median, zip(*found, strict=True)))

        task, large = per_task(2, False)[1], MAX_COPIED_BYTES // 8 + 1
        small_message = max(per_task(2, True)[1] - task, 0) / 2
        large_message = max(per_task(large, True)[1] - per_task(large, False)[1], 0) / 2
        on_driver, on_node = per_task(2, False, batch_seconds=0)
        return MessageCosts(
            task, small_message, large_message, *_tile_seconds(), on_driver, on_node - task
        )
