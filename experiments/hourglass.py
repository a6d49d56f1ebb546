"""Hourglass's Figures 5 and 7: graph jobs with deadlines, on real histories of spot prices."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import click
import numpy as np

import cumulon as cm
from cumulon.algorithms import greedy_color, pagerank, shortest_paths
from cumulon.api.problem import PlanOptions, prepare_problem
from cumulon.optimizer.catalog.aws import aws_offer
from cumulon.optimizer.markets import MarketSource
from cumulon.optimizer.markets.histories.evidence import History
from cumulon.optimizer.markets.histories.saved import MarketTerms, SavedModel
from cumulon.optimizer.search.backtest import replay_advice
from cumulon.optimizer.search.machines.survey import Survey
from cumulon.optimizer.search.recommend import recommend
from cumulon.optimizer.simulation.outcomes import Outcomes
from cumulon.reports.charts.figures import BLUE, INK, ORANGE
from cumulon.tiles.grid import Floats
from cumulon.tiles.units import SECONDS_PER_HOUR
from experiments._support.common import SHARED_DATA, experiment
from experiments._support.eager_spot import EagerSpot, with_slower_changes
from experiments._support.plotting import panels, save_plot
from experiments.backtest import SOURCES

MACHINE = "r4.2xlarge"
"""One of Hourglass's three types."""
TWITTER_NODES, TWITTER_EDGES = 52_579_678, 1_614_106_187
SLACKS = tuple(tenths / 10 for tenths in range(1, 11))
"""Hourglass's ten."""
ROOMY_SLACK = 0.5
RUNS, MOST_SPOT_NODES = 200, 32
PRICE_HISTORIES = [source for source in SOURCES if source.file.startswith("prices/")]
METIS_EDGES_PER_SECOND = 1.65e6
"""Loading a graph and partitioning it afresh, as `experiments.micro_partitions` measures it."""


class Workload(NamedTuple):
    minutes: float
    """Of work on its on-demand nodes, as in Hourglass."""
    nodes: int
    """Hourglass has 16. Where the model finds those little faster than one, that would be a
    baseline too easy to beat."""
    result: Callable[..., Any]


WORKLOADS = {
    "shortest paths": Workload(3, 1, lambda G, **given: shortest_paths(G, 0, **given).distances),
    "PageRank": Workload(20, 16, lambda G, **_: pagerank(G, max_iter=30, tol=0).scores),
    "colouring": Workload(240, 1, lambda G, **given: greedy_color(G, 0, **given).colors),
}


class Market(NamedTuple):
    whole: MarketSource
    first_half: MarketSource
    starts_hours: Floats


class Score(NamedTuple):
    cost: float
    """Over that of the cheapest on-demand cluster that meets the deadline."""
    late_share: float


@cache
def histories() -> dict[str, History]:
    """Each one's prices keep their ratio to its own type's on-demand price."""
    found, price = {}, aws_offer(None).machines[MACHINE].on_demand_price
    for source in PRICE_HISTORIES:
        history = MarketSource(SHARED_DATA / source.file).evidence
        assert isinstance(history, History) and history.prices
        prices = [each * price / source.on_demand_price for each in history.prices]
        found[source.file.partition("/")[2]] = replace(history, prices=prices, instance_type="")
    return found


def market_of(history: History, boot_hours: float | None) -> Market:
    half, terms = history.end_hours / 2, MarketTerms(boot_hours=boot_hours)
    whole, past = (
        MarketSource(SavedModel.of(h), terms=terms) for h in (history, history.until(half))
    )
    return Market(whole, past, np.linspace(half, history.end_hours - 24, RUNS))


def surveyed(program: cm.Program, market: Market, **terms: Any) -> Survey:
    """As in Hourglass, the times are known, and no budget limits the risk."""
    machine = aws_offer(None).machines[MACHINE]
    options = PlanOptions(
        machine=machine,
        sigma=0,
        model_error=0,
        simulations=RUNS,
        max_transient=MOST_SPOT_NODES,
        **terms,
    )
    return prepare_problem(program, options, market.first_half).survey


def sized(workload: Workload, market: Market) -> tuple[cm.Program, float, Survey]:
    """On a graph like Twitter's, scaled to take the workload's time. Also returns its edges."""
    scale = 1.0
    for _ in range(8):
        n_nodes, edges = round(scale * TWITTER_NODES), scale * TWITTER_EDGES
        G = cm.placeholder((n_nodes, n_nodes), edges / n_nodes**2)
        loop = cm.Program(Y=workload.result(G)).template.loops[-1]
        program = cm.Program(Y=workload.result(G, expected_iter=loop.expected_iter))
        fixed = surveyed(program, market, primary=workload.nodes, store="bucket")
        if abs((ratio := workload.minutes / 60 / fixed.baseline.hours) - 1) < 0.05:
            break
        # A larger graph also takes more rounds.
        scale *= ratio**0.7
    return program, edges, fixed


def one_workload(
    name: str, quick: bool, slacks: Sequence[float] = SLACKS, boot_hours: float | None = None
) -> dict[str, Any]:
    chosen = [market_of(each, boot_hours) for each in histories().values()][: 1 if quick else None]
    program, edges, fixed = sized(WORKLOADS[name], chosen[0])
    start_up = fixed.problem.start_up_hours
    rivals = [EagerSpot(fixed, market.whole, market.starts_hours) for market in chosen]
    scores: dict[float, dict[str, list[Score]]] = {}
    for slack in slacks[-1:] if quick else slacks:
        deadline = (1 + slack) * (start_up + fixed.baseline.hours)
        problem, baseline, options = surveyed(program, chosen[0], deadline=f"{deadline}h")
        found, clusters = scores.setdefault(slack, defaultdict(list)), None
        for market, eager in zip(chosen, rivals, strict=True):
            asked = replace(problem, market=market.first_half.fit(baseline.machine, any_time=True))
            advice = recommend(
                asked, rough=True, baseline=baseline, clusters=clusters, on_demand_options=options
            )
            # Choosing the store and the primary nodes takes ten times as long as the rest.
            clusters, allowed = advice.clusters, deadline - start_up
            played: dict[str, Outcomes] = {
                "cumulon": replay_advice(advice, market.whole, market.starts_hours),
                "eager": eager.play(math.inf),
                "eager with a fall-back": eager.play(allowed),
            }
            if name == "colouring":
                more_hours = edges / METIS_EDGES_PER_SECOND / SECONDS_PER_HOUR
                played["partitioning again"] = with_slower_changes(
                    advice, market.whole, market.starts_hours, more_hours
                )
            for player, runs in played.items():
                late_share = runs.misses(allowed) / len(runs.hours)
                found[player].append(Score(runs.expected_cost / baseline.cost, late_share))
    size = {"edges": round(edges), "minutes": round(60 * fixed.baseline.hours, 1)}
    return size | {"scores": scores}


def mean_savings(players: dict[str, list[Score]]) -> dict[str, tuple[float, float]]:
    means = {player: np.mean(each, axis=0).tolist() for player, each in players.items()}
    return {player: (round(1 - cost, 3), round(late, 4)) for player, (cost, late) in means.items()}


def draw(results: dict[str, dict[str, Any]], quick: bool) -> None:
    def line(axes: Any, name: str, player: str, label: str, colour: str, style: str = "o-") -> None:
        scores = results[name]["scores"]
        slacks = 100 * np.array(list(scores))
        costs, late = np.array([np.mean(each[player], axis=0) for each in scores.values()]).T
        axes.plot(slacks, costs, style, color=colour, label=label, markersize=4)
        for slack, cost, share in zip(slacks, costs, late, strict=True):
            if share:
                text = f"{share:.0%}" if share >= 0.01 else "<1%"
                place = {"xytext": (0, -6), "textcoords": "offset points", "ha": "center"}
                look = {"color": colour, "fontsize": 8, "rotation": 90, "va": "top"}
                axes.annotate(text, (slack, cost), **place, **look)
        axes.set(xlabel="Slack (%)", ylim=(0, 1.3), xlim=(0, 110))

    figure, row = panels(1, len(results), sharey=True)
    for axes, name in zip(row, results, strict=True):
        line(axes, name, "eager", "Eager spot", ORANGE, "s--")
        line(axes, name, "eager with a fall-back", "Eager spot with a fall-back", INK, "^:")
        line(axes, name, "cumulon", "cumulon", BLUE)
        axes.set_title(f"{name[0].upper()}{name[1:]}, {results[name]['minutes']:.0f} min")
    row[0].set_ylabel("Cost over on-demand")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle("Simulated on real prices. Labels give the share of late runs.", fontsize=10)
    save_plot(figure, "hourglass_5", quick)

    figure, (axes,) = panels(1, 1)
    line(axes, "colouring", "partitioning again", "cumulon, partitioning again", ORANGE, "s--")
    line(axes, "colouring", "eager with a fall-back", "Eager spot with a fall-back", INK, "^:")
    line(axes, "colouring", "cumulon", "cumulon", BLUE)
    title = "Colouring, simulated on real prices. The axis does not start at zero."
    axes.set(ylabel="Cost over on-demand", title=title, ylim=(0.34, 0.42))
    axes.legend(frameon=False)
    save_plot(figure, "hourglass_7", quick)


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Each pair is the saving on the whole bill, and the share of late runs.

    The baseline is the cheapest on-demand cluster for each deadline. Plans are
    made on the first half of a history, and run on the second."""
    if not SHARED_DATA.is_dir():
        raise click.UsageError(f"this needs the histories in {SHARED_DATA}")
    names = ["colouring"] if quick else list(WORKLOADS)
    files, roomy_slacks = list(histories()), [each for each in SLACKS if each >= ROOMY_SLACK]
    with ProcessPoolExecutor(2) as pool:
        started = {name: pool.submit(one_workload, name, quick) for name in names}
        sooner = pool.submit(one_workload, "shortest paths", quick, roomy_slacks, 1 / 60)
    draw(results := {name: each.result() for name, each in started.items()}, quick)
    figures: dict[str, Any] = {"kind": "simulated on real histories"}
    roomy, late_runs = [], 0
    for name, result in results.items():
        scores = result.pop("scores")
        figures[name] = result
        for slack, players in scores.items():
            figures[f"{name} at {slack:.0%}"] = mean_savings(players)
            late_runs += round(RUNS * sum(score.late_share for score in players["cumulon"]))
        roomy.append([each["cumulon"] for slack, each in scores.items() if slack >= ROOMY_SLACK])
    # By workload, slack and history.
    ours = np.array(roomy)[..., 0]
    by_workload, by_history = (1 - ours.mean(axis=axes) for axes in ((1, 2), (0, 1)))
    return figures | {
        "late_runs": late_runs,
        "saving_at_50%_and_more": round(1 - float(ours.mean()), 3),
        "by_workload": dict(zip(names, by_workload.round(3).tolist(), strict=True)),
        "by_history": dict(zip(files, by_history.round(3).tolist(), strict=False)),
        "shortest paths, if nodes start in a minute": {
            f"{slack:.0%}": mean_savings(players)["cumulon"]
            for slack, players in sooner.result()["scores"].items()
        },
    }


if __name__ == "__main__":
    main()
