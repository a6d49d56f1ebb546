"""The paper's Figure 9: the four I/O policies."""

import statistics
from dataclasses import replace
from typing import Any

import numpy as np

import cumulon as cm
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from cumulon.optimizer.model.timing import build_workload
from cumulon.plans.physical.store_policy import IO_POLICIES, StorePolicy
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.splitter import Splitter
from cumulon.reports.charts.figures import add_legend
from experiments._support.common import experiment
from experiments._support.paced import PACED_NODES, Case, dense, multiplies
from experiments._support.plotting import panels, save_plot
from experiments._support.timed_hits import scaled, total_seconds
from tests.support.paper import K, corpus_gnmf, multiply_chain, small_gnmf

RUNS = 3
CASES = {
    "MM": Case(lambda: multiplies(480, 1, (5, 5, 5)), (), 96, 64, 400),
    "ADD": Case(lambda: cm.Program(C=dense(640, 640) + dense(640, 640, seed=1)), (), 80, 64, 40),
    "GNMF": Case(lambda: small_gnmf(16_000, 1600, 0.02, 16, 1), (), 800, 32, 40),
}


def _time_policies(case: Case, runs: int) -> dict[str, dict[str, float]]:
    """All policies run the same tiles and splits."""
    machine, program = scaled(C1_MEDIUM, case.length_ratio, case.time_ratio), case.program()
    size = ClusterSize(*PACED_NODES)
    layout = build_workload(Splitter(program.template, machine), size, case.tile).layout
    plan, figures = cm.Plan.of(layout, machine.name, size, None, {}), {}
    with cm.LocalCluster(*size, pace=machine) as cluster:
        cm.run(program, cluster, plan=plan)
        for policy in IO_POLICIES:
            chosen = replace(plan, io_policy=policy)
            stats = [cm.run(program, cluster, plan=chosen).stats for _ in range(runs)]
            jobs = [sum(job["seconds"] for job in each["job_times"]) for each in stats]
            predicted = sum(job["predicted_seconds"] for job in stats[0]["job_times"])
            figures[policy] = {
                "job_seconds": round(statistics.median(jobs), 2),
                "predicted_job_seconds": round(predicted, 2),
                "with_closing_sync": round(statistics.median(map(total_seconds, stats)), 2),
            }
    return figures


def _predicted_at_full_size(program: cm.Program) -> dict[str, float]:
    """On the paper's 3 + 20 nodes: the jobs' time, as a ratio to that of write-primary."""
    hours = {}
    for policy in IO_POLICIES:
        splitter = Splitter(program.template, C1_MEDIUM, policy=StorePolicy(policy))
        hours[policy] = float(build_workload(splitter, ClusterSize(3, 20)).full_hours.sum())
    return {policy: round(each / hours["write-primary"], 2) for policy, each in hours.items()}


def _full_size_programs() -> dict[str, cm.Program]:
    A, B = (cm.placeholder((40 * K, 40 * K), name=name) for name in "AB")
    return {
        "MM": multiply_chain(1, read_factor=5),
        "ADD": cm.Program(C=A + B),
        "GNMF": corpus_gnmf(4780 * K, 250 * K, iterations=1),
    }


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Time three programs under each policy, on 2 + 6 paced nodes whose stores start empty."""
    cases = {"ADD": CASES["ADD"]._replace(time_ratio=200)} if quick else CASES
    times = {name: _time_policies(case, 1 if quick else RUNS) for name, case in cases.items()}
    figure, both = panels(1, 2, sharey=True)
    titles = {"job_seconds": "The jobs", "with_closing_sync": "With the outputs on primary nodes"}
    for axes, (key, title) in zip(both, titles.items(), strict=True):
        for at, policy in enumerate(IO_POLICIES):
            shares = [row[policy][key] / row["write-primary"][key] for row in times.values()]
            axes.bar(np.arange(len(times)) + 0.2 * at - 0.3, shares, 0.18, label=policy)
        axes.set(title=title, xticks=range(len(times)), xticklabels=list(times))
    both[0].set_ylabel("Time, over write-primary's")
    add_legend(figure)
    save_plot(figure, "figure_09", quick)
    predicted = {name: _predicted_at_full_size(p) for name, p in _full_size_programs().items()}
    return {"kind": "paced", **times, "predicted_on_3_20": predicted}


if __name__ == "__main__":
    main()
