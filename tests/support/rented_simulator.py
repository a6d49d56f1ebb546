"""The simulator as a cloud, whose nodes take as long as their true speed makes them."""

import math
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace

from cumulon.api.run import run_with
from cumulon.runtime.autoscale import autoscaler, pool_scaler
from cumulon.runtime.autoscale.timing import AutoscaleTiming
from cumulon.runtime.cluster import Allowance, Limit, Offer
from cumulon.runtime.options import RunOptions
from cumulon.runtime.protocol import Compute, Finished, NodeJoined
from tests.support import simulator
from tests.support.helpers import AtOnce
from tests.support.simulator import Fault, Simulator

BOOT_SECONDS = 120
UNLIMITED = Allowance(math.inf, math.inf, 1000, 1000)


class RentedSimulator(Simulator):
    """A task's arithmetic takes its flops over the true rate."""

    def __init__(self, monkeypatch, plan, slowdown, allowance=UNLIMITED):
        super().__init__(*plan.size, slots=plan.profiles[0].slots)
        monkeypatch.setattr(simulator, "TICK_SECONDS", 20)
        monkeypatch.setattr(simulator, "HANG_SECONDS", 1e6)
        monkeypatch.setattr(simulator, "TASK_SECONDS", 0.01)
        monkeypatch.setattr(pool_scaler, "ThreadPoolExecutor", AtOnce)
        monkeypatch.setattr(autoscaler, "time", SimpleNamespace(monotonic=self.now, time=self.now))
        self.profiles, self._allowance = plan.profiles, allowance
        machine = plan.profiles[0]
        self._slot_flops_per_second = machine.flops_per_second / machine.slots / slowdown
        self._prices = {True: machine.on_demand_price, False: machine.spot_price}
        self._leases = {n.address: [n.role == "primary", 0, math.inf] for n in self.nodes}
        self._names, self._now = count(plan.transient), BOOT_SECONDS
        self.most_nodes = {True: plan.primary, False: plan.transient}
        """By whether they are on demand."""

    @property
    def hours(self):
        return self._now / 3600

    @property
    def spot_nodes(self):
        return [node for node in self.nodes if not self._leases[node.address][0]]

    def run_plan(self, program, plan):
        timing = AutoscaleTiming(check_seconds=10)
        return run_with(program, self, RunOptions(plan, autoscale_timing=timing))

    def send(self, command):
        if not isinstance(work := command.work, Compute):
            super().send(command)
            return
        job, parts, block = work.piece[:3]
        flops = job.flops * block.size / (parts * math.prod(work.tiling.grid(job.shape).counts))
        busy = flops / self._slot_flops_per_second
        self._after(busy, partial(self._timed, command, busy))

    def _timed(self, command, busy):
        events = self._answer(command)
        return [replace(e, busy_seconds=busy) if isinstance(e, Finished) else e for e in events]

    def acquire(self, wanted, on_demand, unwanted):
        nodes = [self._add(f"t{next(self._names)}") for _ in range(wanted)]
        for node in nodes:
            self._leases[node.address] = [on_demand, self._now, math.inf]
            self._after(BOOT_SECONDS, lambda n=node: [NodeJoined(n)] * (n in self.nodes))
        held = sum(self._leases[node.address][0] == on_demand for node in self.nodes)
        self.most_nodes[on_demand] = max(self.most_nodes[on_demand], held)
        return nodes

    def remove(self, nodes):
        for node in nodes:
            self.inflict(Fault("kill", node.address))

    def inflict(self, fault):
        if fault.kind == "kill" and fault.node in self.agents:
            self._leases[fault.node][2] = self._now
        super().inflict(fault)

    def bill(self):
        leases = self._leases.values()
        cost = sum(self._prices[kind] * (min(end, self._now) - at) for kind, at, end in leases)
        return {"cost": cost / 3600, "items": {"spot": cost / 3600}}

    def allowance(self):
        return self._allowance._replace(cost=self._allowance.cost - self.bill()["cost"])

    def spot_offer(self, wanted):
        return Offer(wanted, self._prices[False])

    def limit(self):
        return Limit(math.inf, "no limit")

    def begin_run(self):
        return 0.0

    def _ignore(self, *_):
        pass

    check_store = meter_traffic = meter_storage = meter_download = meter_crossing = _ignore
