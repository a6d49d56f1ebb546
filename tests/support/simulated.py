"""The simulator, with the conveniences that tests want."""

from cumulon.runtime.protocol import Batch, Compute
from tests.support.simulator import Fault, Simulator


class SimulatedCluster(Simulator):
    def __init__(self, primary, transient, slots=1, seed=0, losses=None, faults=None, **options):
        """`losses` maps a number of events to the addresses that die then: "p0", "t0", "t1"..."""
        faults = faults or {
            at: [Fault("kill", n) for n in nodes] for at, nodes in (losses or {}).items()
        }
        super().__init__(primary, transient, slots, seed, faults, **options)
        self.fetches = []

    def fetch(self, peer, run, key, upstream):
        fetching = super().fetch(peer, run, key, upstream)
        if not fetching.exception():
            self.fetches.append((peer, key))
        return fetching

    def kill(self, addresses):
        for address in addresses:
            self.inflict(Fault("kill", address))

    def held(self):
        runs = [agent.runs.get(self.run) for agent in self.agents.values()]
        return {key for run in runs if run for key in run.store.tile_keys()}


def jobs_in(command):
    if isinstance(work := command.work, Batch):
        return [tasks[0].piece.job for tasks in work.tasks.values()]
    return [work.piece.job] if isinstance(work, Compute) else []
