from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np

import cumulon as cm
from cumulon.plans.physical.layout import Block
from cumulon.runtime.protocol import Command, Compute, Interrupted, JobBlock
from cumulon.runtime.routes import RouteMap
from cumulon.runtime.worker.agent import NodeAgent
from cumulon.runtime.worker.run_tiles import TileUnavailable
from cumulon.tiles.grid import Tiling
from cumulon.tiles.store.tile_store import TileKey


def test_a_task_caches_ahead_while_it_waits_and_keeps_that_when_interrupted():
    template = cm.Program(Y=cm.placeholder((1, 8)) @ cm.placeholder((8, 1))).template
    asked = SimpleQueue()

    def fetch(peer, run, key, upstream):
        asked.put((key, answer := Future()))
        return answer

    left, right = ([TileKey(0, 0, 0, k) for k in range(8)], [TileKey(1, 0, k, 0) for k in range(8)])
    addresses = ["me", "other", "slow"]
    reads = {
        0: [RouteMap(0, 0, 0, np.array([0, 1]).repeat(8).reshape(2, 1, 1, 8), addresses, "add")],
        1: [RouteMap(1, 0, 0, np.array([2, -1]).repeat(8).reshape(2, 1, 8, 1), addresses, "add")],
    }
    piece = JobBlock(template.jobs[0], 1, Block.of(0, [(0, 0)]), 2, 0, reads)
    work = Compute(Tiling.fixed(template.lengths, 1), piece)
    agent = NodeAgent("me", SimpleNamespace(fetch=fetch))
    with ThreadPoolExecutor(1) as slot:
        outcome = slot.submit(agent.perform, "run", Command("me", 0, work))
        answered, stalled = set(), {}
        while answered != set(left) or right[0] not in stalled:
            key, answer = asked.get()
            if key in left:
                answered.add(key)
                answer.set_result(np.ones((1, 1)))
            else:
                stalled[key] = answer
        stalled[right[0]].set_exception(TileUnavailable("slow is gone"))
    assert outcome.result() == Interrupted(0, "slow is gone", crossed_bytes=8 * 8)
    assert sorted(agent.runs["run"].store.tile_keys()) == left
