"""The real coordinator and agents in one thread, with seeded task order and scripted losses."""

from concurrent.futures import Future

import numpy as np

from cumulon.optimizer.machines import local_machine
from cumulon.optimizer.splitting import ClusterSize
from cumulon.runtime.agent import NodeAgent, TileUnavailable
from cumulon.runtime.cluster import ClusterNode
from cumulon.runtime.messages import NodeLost, Route


def as_off_the_network(tile):
    """A read-only copy at an odd address."""
    if not isinstance(tile, np.ndarray):
        return tile.copy()
    return np.frombuffer(b"\0" + tile.tobytes(), tile.dtype, offset=1).reshape(tile.shape)


class SimulatedCluster:
    primary_store_bytes = 2**34

    def __init__(self, primary, transient, slots=1, seed=0, losses=None, store_bytes=2**34):
        """`losses` maps a number of events to the addresses that die then: "p0", "t0", "t1"..."""
        self.size = ClusterSize(primary, transient)
        self.machine = local_machine(slots, 2**32)
        self._all = [ClusterNode(f"p{n}", "primary", slots, 0) for n in range(primary)]
        self._all += [ClusterNode(f"t{n}", "transient", slots, 0) for n in range(transient)]
        self.agents = {
            node.address: NodeAgent(node.address, self._fetch, store_bytes) for node in self._all
        }
        self.fetches = []
        self.events = 0
        self._rng, self._losses = np.random.default_rng(seed), losses or {}
        self._pending, self._answers = [], []

    @property
    def nodes(self):
        return [node for node in self._all if node.address in self.agents]

    def open_session(self, run):
        self.run = run
        return self

    def send(self, command):
        self._pending.append(command)

    def next_event(self):
        if self._answers:
            return self._answers.pop(0)
        self.kill(self._losses.get(self.events, ()))
        self.events += 1
        while True:
            assert self._pending, "the coordinator waits for nothing"
            item = self._pending.pop(self._rng.integers(len(self._pending)))
            if isinstance(item, NodeLost):
                return item
            if item.node in self.agents:
                self._answers = self.agents[item.node].answer(self.run, item)
                return self._answers.pop(0)

    def close(self):
        self._pending.clear()

    def release(self, run, keep=None):
        for agent in self.agents.values():
            agent.release(run, keep)

    def kill_transient_nodes(self):
        self.kill([node.address for node in self.nodes if node.role == "transient"])

    def held(self):
        runs = [agent.runs.get(self.run) for agent in self.agents.values()]
        return {key for run in runs if run for key in run.store.held()}

    def kill(self, addresses):
        for address in addresses:
            if self.agents.pop(address, None):
                self._pending.append(NodeLost(address))

    def _fetch(self, peer, run, key, upstream):
        result = Future()
        try:
            if peer not in self.agents:
                raise TileUnavailable(f"{peer} is gone")
            tile = self.agents[peer].obtain(run, key, Route(peer, upstream)).result()
            result.set_result(as_off_the_network(tile))
            self.fetches.append((peer, key))
        except TileUnavailable as error:
            result.set_exception(error)
        return result
