"""Backtests of plans for many zones, beside plans for the one zone that looked best."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np

import cumulon as cm
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from cumulon.optimizer.markets.histories import read_history
from cumulon.optimizer.markets.histories.evidence import histories_of
from cumulon.optimizer.markets.joint_recording import JointRecording
from cumulon.optimizer.search.backtest import as_recorded
from experiments._support.common import SHARED_DATA, experiment
from experiments.backtest import MOST_SPOT_NODES, PROGRAMS, SIGMA
from tests.support.deadline_game import Game, omniscient
from tests.support.paper import rsvd_chain

ON_DEMAND_PRICE, SPOT_PRICE = 3.06, 1.02


def best_zone_at_first(folder: Path) -> str:
    """The one that was up for longest in the first half."""
    pools = read_history(folder)
    return histories_of(pools)[JointRecording(pools.until(pools.end_hours / 2)).best].zone


def waits_for_best_zone(plan: cm.Plan) -> bool:
    return any(zone.is_fallback for zone in plan.provisioning.zones) if plan.provisioning else False


def omniscient_cost(backtest: cm.Backtest) -> float:
    """Of the workers alone, in the backtest's runs, for a player who knows the future and loses no
    work. It has each plan's nodes and time, and plays in steps of one changeover."""
    costs = []
    for starts_hours, advice, _ in backtest.folds:
        problem, known = (
            as_recorded(advice, backtest.source, starts_hours),
            advice.plan.provisioning,
        )
        assert known
        step_hours = known.boot_hours
        limit_hours = max(known.time_limit_hours or 0, problem.time_limit_hours or 0)
        work_hours = advice.workload.unsynced_hours
        steps = round(work_hours / step_hours), round(limit_hours / step_hours) + 1
        game = Game(*steps, changeover=1, on_demand_price=ON_DEMAND_PRICE / SPOT_PRICE)
        edges = np.linspace(0, step_hours * game.deadline, game.deadline + 1)
        capacity = problem.market.sample(
            edges, len(starts_hours), np.random.default_rng(0)
        ).capacity
        assert capacity is not None
        node_hours = omniscient(game, capacity > 0) * advice.transient * work_hours / game.work
        costs.append(node_hours * SPOT_PRICE)
    return float(np.concat(costs).mean())


def one_case(folder: Path, program: str, quick: bool) -> dict[str, Any]:
    terms: dict[str, Any] = {
        "machine": replace(C1_MEDIUM, on_demand_price=ON_DEMAND_PRICE),
        "market": folder,
        "spot_price": SPOT_PRICE,
        "sigma": SIGMA,
        "max_transient": MOST_SPOT_NODES,
        "simulations": 200 if quick else 2000,
        "folds": 1 if quick else 4,
    }
    chain, zone = rsvd_chain(PROGRAMS[program]), best_zone_at_first(folder)
    pooled, single = (cm.backtest(chain, **terms, zones=zones) for zones in (None, zone))
    costs = {
        "promised": pooled.promised.mean_cost,
        "observed": pooled.observed.mean_cost,
        "one_zone": single.observed.mean_cost,
        "omniscient": omniscient_cost(pooled),
        "omniscient_in_one_zone": omniscient_cost(replace(pooled, source=single.source)),
    }
    return {name: round(cost / pooled.baseline_cost, 4) for name, cost in costs.items()} | {
        "within_budget": round(pooled.observed.p_within_budget, 3),
        "one_zone_within_budget": round(single.observed.p_within_budget, 3),
        "zone": zone,
        "waiting_plans": sum(map(waits_for_best_zone, (fold.advice.plan for fold in pooled.folds))),
        "disjoint_runs": pooled.disjoint_runs,
    }


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Costs are shares of the on-demand baseline's. The plans have no primary node."""
    if not (folders := sorted((SHARED_DATA / "zones").glob("*/"))):
        raise click.UsageError(f"this needs the traces in {SHARED_DATA}")
    if quick:
        return one_case(folders[0], "short", quick)
    rows = {f"{f.name} {p}": one_case(f, p, quick) for f in folders for p in PROGRAMS}
    return {"kind": "simulated on real traces"} | rows


if __name__ == "__main__":
    main()
