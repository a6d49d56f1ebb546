"""Backtests on every real history of one series and over 100 hours, beside other ways to run."""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import click
import numpy as np

import cumulon as cm
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from cumulon.optimizer.markets.recording import Recording
from cumulon.optimizer.search.backtest import as_recorded, recorded_simulator, replay_advice
from cumulon.optimizer.search.recommend import make_search
from cumulon.optimizer.simulation.sizing import Sizer
from cumulon.tiles.grid import Floats
from experiments._support.common import SHARED_DATA, experiment
from tests.support.paper import rsvd_chain

SIGMA = 0.9
PROGRAMS = {"short": 4, "long": 33}
"""Multiplies of RSVD-1: 13 and 105 hours of one node."""
MOST_SPOT_NODES, NAIVE_NODES = 32, 3


class Source(NamedTuple):
    file: str
    on_demand_price: float
    """The type's list price then. Speeds are always c1.medium's, so a run is as long on each."""
    spot_price: float | None = None
    """Where the history has none, a third of on-demand."""


SOURCES = [
    Source("prices/c1.medium_us-east-1a_2016.json", 0.13),
    Source("prices/c1.medium_us-east-1b_2016.json", 0.13),
    Source("prices/r3.large_us-east-1a_2016.json.gz", 0.166),
    Source("prices/m4.10xlarge_us-east-1b_2016.json.gz", 2.394),
    Source("prices/g2.8xlarge_us-east-1b_2016.json.gz", 2.6),
    Source("prices/c1.medium_2015.txt", 0.13),
    Source("prices/m2.xlarge_2015.txt", 0.245),
    Source("prices/c1.medium_us-east-1_2009-2011.csv", 0.17),
    Source("availability/aws_p3.2xlarge_us-east-1a_1node.json", 3.06, 1.02),
    Source("availability/aws_p3.2xlarge_us-west-2b_1node.json", 3.06, 1.02),
    Source("availability/aws_p3.2xlarge_us-west-2a_16node.json", 3.06, 1.02),
    Source("availability/aws_p3.2xlarge_us-east-1f_4node.json", 3.06, 1.02),
    Source("availability/aws_r5.16xlarge_us-east-1c_1node.json", 4.032),
]


def hindsight_cost(test: cm.Backtest, starts: Floats) -> float:
    """Of the one plan that was cheapest on all these runs, whatever its risk."""
    advice = test.folds[0].advice
    problem = replace(as_recorded(advice, test.source, starts), sigma=0, simulations=len(starts))
    grid_search = make_search(problem, advice.clusters, advice.budget).run()
    costs = [advice.baseline.cost]
    # The search's steps are coarser than a backtest's, so its best few are played again.
    for cell in sorted(grid_search.cells, key=lambda cell: cell.expected_cost)[:8]:
        simulator = recorded_simulator(
            advice, test.source, starts, workload := grid_search.workload(cell.transient)
        )
        costs.append(simulator.play(workload, cell.bid, cell.syncs).expected_cost)
    # Each fold's own plan was a fixed plan too.
    costs += [replay_advice(fold.advice, test.source, starts).expected_cost for fold in test.folds]
    return min(costs)


def naive_cost(test: cm.Backtest, starts: Floats, nodes: int = NAIVE_NODES) -> float:
    """Spot nodes that are bid at the on-demand price, and started afresh after any loss. They wait
    for as long as they must, and hold the scheduler themselves. A run that the history ends before
    is finished by the baseline."""
    advice = test.folds[0].advice
    alone = Sizer(advice.problem, advice.profile, advice.baseline.store).exactly(nodes)
    recording = Recording(test.source.evidence, test.source.terms.spot_price)  # type: ignore[arg-type]
    has_all = np.floor(nodes * recording.shares + 0.5) == nodes
    is_up = has_all & (recording.prices <= advice.profile.on_demand_price)
    needs = test.source.boot_hours + alone.hours
    bill = alone.outcomes.bill.items()
    bucket_cost = bill["requests"] + bill["storage"]
    extras_rate = (bill["disks"] + bill["addresses"]) / needs
    spells, costs = recording.periods_hours(is_up), []
    for start in starts:
        begins, ends = np.maximum(spells[spells[:, 1] > start], start).T
        fits = ends - begins >= needs
        tries = int(fits.argmax()) + 1 if fits.any() else len(fits)
        begins, ends = begins[:tries], np.minimum(ends, begins + needs)[:tries]
        paid = (
            nodes * recording.between(begins, ends)[0].sum() + extras_rate * (ends - begins).sum()
        )
        costs.append(paid + (bucket_cost if fits.any() else advice.baseline.cost))
    return float(np.mean(costs))


def one_case(source: Source, program: str, quick: bool = False) -> dict[str, Any]:
    terms: dict[str, Any] = {
        "machine": replace(C1_MEDIUM, on_demand_price=source.on_demand_price),
        "market": SHARED_DATA / source.file,
        "spot_price": source.spot_price,
        "sigma": SIGMA,
        # The naive clusters run at exactly the model's speed, so these do too.
        "model_error": 0,
        "max_transient": MOST_SPOT_NODES,
        "simulations": 200 if quick else 2000,
        "folds": 1 if quick else 4,
    }
    chain = rsvd_chain(PROGRAMS[program])
    test = cm.backtest(chain, **terms, primary=0)
    once = cm.backtest(chain, **terms, primary=3, store="nodes", one_bid=True)
    starts = np.concat([fold.starts_hours for fold in test.folds])
    on_spot = [fold for fold in test.folds if fold.advice.transient]
    costs = {
        "promised": test.promised.mean_cost,
        "observed": test.observed.mean_cost,
        "hindsight": hindsight_cost(test, starts),
        "one_bid": once.observed.mean_cost,
        "naive": naive_cost(test, starts),
        "naive_wide": naive_cost(test, starts, test.folds[0].advice.baseline.primary),
    }
    savings = {name: round(1 - cost / test.baseline_cost, 3) for name, cost in costs.items()}
    # Folds that took no spot nodes always keep the budget, and would flatter the rest.
    within = np.mean([fold.observed.p_within_budget for fold in on_spot]) if on_spot else None
    return savings | {
        "within_budget": within and round(float(within), 3),
        "folds_on_spot": len(on_spot),
        "disjoint_runs": test.disjoint_runs,
    }


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Savings are shares of the on-demand baseline's cost.

    The plans have no primary node. `one_bid` is the paper's design on three primary nodes. `naive`
    has three spot nodes, and `naive_wide` as many as the baseline has nodes."""
    if not SHARED_DATA.is_dir():
        raise click.UsageError(f"this needs the histories in {SHARED_DATA}")
    if quick:
        return one_case(SOURCES[0], "short", quick)
    cases = [(source, program) for source in SOURCES for program in PROGRAMS]
    with ProcessPoolExecutor(2) as pool:
        rows = list(pool.map(one_case, *zip(*cases, strict=True)))
    on_spot = [row["within_budget"] for row in rows if row["folds_on_spot"]]
    names = ("promised", "observed", "hindsight", "one_bid", "naive", "naive_wide")
    means = {name: round(float(np.mean([row[name] for row in rows])), 3) for name in names}
    return {
        "kind": "simulated on real histories",
        **{f"{s.file.partition('/')[2]} {p}": row for (s, p), row in zip(cases, rows, strict=True)},
        "mean_saving": means,
        "share_of_hindsight": round(means["observed"] / means["hindsight"], 3),
        "cases_on_spot": len(on_spot),
        "of_them_within_risk": sum(chance >= SIGMA - 0.05 for chance in on_spot),
    }


if __name__ == "__main__":
    main()
