"""The paper's headline case, and how far it rests on the bandwidth that the preset assumes."""

from dataclasses import replace
from typing import Any

from scipy.optimize import brentq

import cumulon as cm
from cumulon.cli.demo import paper_rsvd_1
from cumulon.optimizer.machines import C1_MEDIUM
from cumulon.optimizer.splitting import ClusterSize, Splitter
from cumulon.optimizer.timing import build_workload
from experiments.common import experiment

PAPER_BASELINE_COST = 5.09
PRIMARY = 3


def fit_to_baseline(machine: cm.Machine) -> cm.Machine:
    """Set the arithmetic speed so that RSVD-1 costs what the paper says."""
    template = paper_rsvd_1().template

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
        machine = fit_to_baseline(
            replace(
                C1_MEDIUM,
                network_bytes_per_second=scale * C1_MEDIUM.network_bytes_per_second,
                egress_bytes_per_second=scale * C1_MEDIUM.egress_bytes_per_second,
                ingress_bytes_per_second=scale * C1_MEDIUM.ingress_bytes_per_second,
            )
        )
        advice = cm.optimize(
            paper_rsvd_1(),
            machine=machine,
            market="ec2-2014",
            primary=PRIMARY,
            max_transient=4 if quick else 150,
        )
        figures[f"{machine.network_bytes_per_second / 1e6:.0f} MB/s"] = {
            "fitted_gflops": round(machine.flops_per_second / 1e9, 4),
            "transient": advice.transient,
            "bid": advice.bid,
            "syncs": advice.syncs,
            "expected_cost": round(advice.expected_cost, 2),
            "saving": round(advice.saving, 3),
            "p_within_budget": advice.p_within_budget,
        }
    return figures


if __name__ == "__main__":
    main()
