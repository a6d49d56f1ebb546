"""The paper's headline case, and how far it rests on the bandwidth that the preset assumes."""

from dataclasses import replace
from functools import cache
from typing import Any

from scipy.optimize import brentq

import cumulon as cm
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from cumulon.optimizer.model.timing import build_workload
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.splitter import Splitter
from experiments._support.common import experiment
from tests.support.paper import advise, rsvd_chain, summary

PAPER_BASELINE_COST = 5.09
PRIMARY = 3


@cache
def with_network(scale: float) -> cm.Machine:
    """The preset with other link speeds, and the arithmetic speed that gives the paper's $5.09."""
    links = (f"{link}_bytes_per_second" for link in ("network", "egress", "ingress"))
    speeds: dict[str, Any] = {link: scale * getattr(C1_MEDIUM, link) for link in links}
    template, machine = rsvd_chain().template, replace(C1_MEDIUM, **speeds)

    def excess_cost(flops_per_second: float) -> float:
        splitter = Splitter(template, replace(machine, flops_per_second=flops_per_second))
        hours = build_workload(splitter, ClusterSize(PRIMARY, 0)).unsynced_hours
        return hours * PRIMARY * machine.on_demand_price - PAPER_BASELINE_COST

    return replace(machine, flops_per_second=float(brentq(excess_cost, 3e9, 2e10, rtol=1e-6)))


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Plan RSVD-1 on ec2-2014 with the preset's network speeds scaled, refitting each time."""
    figures: dict[str, Any] = {"kind": "simulated"}
    for scale in (1,) if quick else (1, 0.5, 0.25):
        machine = with_network(scale)
        advice = advise(rsvd_chain(), quick, machine=machine)
        figures[f"{machine.network_bytes_per_second / 1e6:.0f} MB/s"] = summary(advice) | {
            "fitted_gflops": round(machine.flops_per_second / 1e9, 4),
            "saving": round(advice.saving, 3),
        }
    return figures


if __name__ == "__main__":
    main()
