from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np

import cumulon as cm
from cumulon.plans.layout import Block
from cumulon.runtime.agent import NodeAgent, TileUnavailable
from cumulon.runtime.messages import Command, Compute, Interrupted, Route, TileRead
from cumulon.tiles.grid import Tiling
from cumulon.tiles.store import TileKey


def test_a_task_caches_ahead_while_it_waits_and_keeps_that_when_interrupted():
    template = cm.Program(Y=cm.placeholder((1, 8)) @ cm.placeholder((8, 1))).template
    asked = SimpleQueue()

    def fetch(peer, run, key, upstream):
        asked.put((key, answer := Future()))
        return answer

    left, right = ([TileKey(0, 0, 0, k) for k in range(8)], [TileKey(1, 0, k, 0) for k in range(8)])
    routes = dict.fromkeys(left, Route("me", "other")) | dict.fromkeys(right, Route("slow", None))
    reads = {(k.matrix, k.row, k.column): TileRead([(k, r)], "add") for k, r in routes.items()}
    tiling = Tiling.fixed(template.lengths, 1)
    work = Compute(template.jobs[0], tiling, 1, Block(0, ((0, 0),)), 2, 0, reads)
    agent = NodeAgent("me", fetch)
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
    assert sorted(agent.runs["run"].store.held()) == left
