"""The search over machine types, against one that tries every type in full."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

import cumulon as cm
from cumulon.api.problem import PlanOptions, prepare_problem
from cumulon.cli.commands.demo import paper_rsvd_1
from cumulon.optimizer.catalog.aws import aws_types
from cumulon.optimizer.search.machines.baselines import best_of, sized_options
from cumulon.optimizer.search.recommend import recommend
from cumulon.optimizer.simulation.sizing import faster_disks
from cumulon.tiles.errors import TooLargeError
from experiments._support.common import experiment
from tests.support.paper import corpus_gnmf, multiply_chain

SIMULATIONS = 2000


def gram() -> cm.Program:
    X = cm.placeholder((25_000_000, 10_000))
    return cm.Program(G=X.T @ X)


def pca() -> cm.Program:
    return cm.Program(axes=cm.algorithms.pca(cm.placeholder((20_000_000, 1000)), 16).components)


PROGRAMS: dict[str, Callable[[], cm.Program]] = {
    "rsvd_1": paper_rsvd_1,
    "gram": gram,
    "multiplies": lambda: multiply_chain(4, 60_000),
    "gnmf": lambda: corpus_gnmf(1_000_000, 20_000_000, 3),
    "pca": pca,
}


def sample_of_types(count: int, seed: int) -> list[str]:
    names = [name for name, each in aws_types().items() if each.is_searched]
    return [str(name) for name in np.random.default_rng(seed).choice(names, count, replace=False)]


def exhaustive(program: cm.Program, names: list[str]) -> tuple[float, float]:
    """The baseline's cost and the plan's. Every type is sized for the baseline, and every type with
    a spot price gets a whole search of its own, for the same budget and time limit."""
    options = PlanOptions(machine=names, simulations=SIMULATIONS)
    (problem, *_), source, _ = prepare_problem(program, options)
    baseline, tried = best_of(problem, sized := sized_options(problem))
    costs = []
    for machine in (each for each in problem.machines if each.spot_price):
        variants = [machine]
        if alike := [option for option in sized if option.machine.name == machine.name]:
            cheapest = min(alike, key=lambda option: option.cost)
            faster = min([cheapest, *faster_disks(problem, cheapest)], key=lambda each: each.cost)
            variants = list({cheapest.machine, faster.machine})
        for variant in variants:
            asked = replace(
                problem,
                transient_machine=variant,
                likely_transient=None,
                market=source.fit(variant),
            )
            with suppress(TooLargeError):
                found = recommend(asked, baseline=baseline, on_demand_options=tried)
                costs.append(found.expected_cost)
    return baseline.cost, min(costs)


def compare(program: cm.Program, names: list[str]) -> dict[str, Any]:
    advice = cm.optimize(program, machine=names, simulations=SIMULATIONS)
    baseline_cost, cost = exhaustive(program, names)
    return {
        "baseline_ratio": round(advice.baseline.cost / baseline_cost, 3),
        "plan_ratio": round(advice.expected_cost / cost, 3),
    }


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Each figure is the pruned search's cost over the exhaustive one's, on a seeded sample of 40
    types. Each program has a sample of its own."""
    if quick:
        return {"kind": "simulated", "gram": compare(gram(), sample_of_types(4, 0))}
    return {"kind": "simulated"} | {
        name: compare(program(), sample_of_types(40, 100 + seed))
        for seed, (name, program) in enumerate(PROGRAMS.items())
    }


if __name__ == "__main__":
    main()
