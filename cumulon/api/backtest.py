"""`backtest`: what the advice would have promised on a history's past, and what then happened."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cumulon.api.optimize import Advice
from cumulon.api.problem import PlanOptions, market_source, prepare_problem
from cumulon.language.program import Program
from cumulon.optimizer.markets import MarketSource
from cumulon.optimizer.markets.cyclic import CYCLE_DAYS
from cumulon.optimizer.markets.fitted import NO_RECLAIMS
from cumulon.optimizer.markets.histories.evidence import Histories
from cumulon.optimizer.markets.market import market_cautions
from cumulon.optimizer.search.backtest import replay_advice
from cumulon.optimizer.search.recommend import recommend
from cumulon.optimizer.simulation.outcomes import Outcomes
from cumulon.reports.text.market_summaries import backtest_summary
from cumulon.reports.text.progress import progress_bar
from cumulon.reports.text.terminal import as_text
from cumulon.tiles.errors import BadValueError, real_number, whole_number
from cumulon.tiles.grid import Floats
from cumulon.tiles.units import HOURS_PER_DAY, format_hours

MAX_FOLDS, MAX_RUNS = 50, 10_000
FEW_DISJOINT_RUNS = 20
CHANCE_TOLERANCE = 0.05
COST_WARNING_RATIO = 1.1


class CostAndRisk(NamedTuple):
    mean_cost: float
    p_within_budget: float


class Fold(NamedTuple):
    """One plan, made on all that came before its first run."""

    starts_hours: Floats
    advice: Advice
    outcomes: Outcomes

    @property
    def promised(self) -> CostAndRisk:
        return CostAndRisk(self.advice.expected_cost, self.advice.p_within_budget)

    @property
    def observed(self) -> CostAndRisk:
        return CostAndRisk(
            self.outcomes.expected_cost, self.outcomes.chance_within(self.advice.budget)
        )

    def to_dict(self) -> dict[str, Any]:
        keys = "primary", "transient", "store", "bid", "syncs"
        plan = {key: getattr(self.advice, key) for key in keys}
        when = {"from_hours": float(self.starts_hours[0]), "runs": len(self.starts_hours)}
        figures = {"promised": self.promised._asdict(), "observed": self.observed._asdict()}
        return when | plan | figures


@dataclass(frozen=True, eq=False, repr=False)
class Backtest:
    """The result of `backtest`, which has an example. Print it for a summary.

    Attributes
    ----------
    promised, observed : CostAndRisk
        The `mean_cost` of a run in US dollars, and `p_within_budget`: predicted and replayed.
    baseline_cost : float
        Of a run on on-demand nodes alone.
    runs, disjoint_runs, deadline_misses : int
        All runs, those that do not overlap, and those that were late.
    folds : list
        Each group of runs, with its own `advice`, `promised` and `observed`.
    warnings : list of str
        What the figures should not be trusted for.
    """

    folds: list[Fold]
    source: MarketSource

    @property
    def runs(self) -> int:
        return sum(len(fold.starts_hours) for fold in self.folds)

    @property
    def promised(self) -> CostAndRisk:
        return self._mean([fold.promised for fold in self.folds])

    @property
    def observed(self) -> CostAndRisk:
        return self._mean([fold.observed for fold in self.folds])

    @property
    def baseline_cost(self) -> float:
        return self.folds[0].advice.baseline.cost

    @property
    def deadline_misses(self) -> int:
        return sum(fold.outcomes.misses(fold.advice.problem.allowed_hours) for fold in self.folds)

    @property
    def disjoint_runs(self) -> int:
        """How many of them do not overlap, and so are separate evidence."""
        count, free_at = 0, -math.inf
        for fold in self.folds:
            for start, hours in zip(fold.starts_hours, fold.outcomes.hours, strict=True):
                if start >= free_at:
                    count, free_at = count + 1, start + hours
        return count

    @property
    def warnings(self) -> list[str]:
        first = self.folds[0].advice
        # Warnings about the part of the history that one fold was fitted to do not apply here.
        about_past = {*market_cautions(first.problem.market, first.expected_hours)} - {NO_RECLAIMS}
        found = [text for text in first.warnings if text not in about_past]
        if (ratio := self.observed.mean_cost / self.promised.mean_cost) > COST_WARNING_RATIO:
            found.append(f"Runs cost {ratio - 1:.0%} more than promised: the market got worse.")
        sigma, promised = first.problem.sigma, self.promised.p_within_budget
        # A plan that could not promise sigma has its own warning, and the history is not to blame.
        least_chance = sigma if promised >= sigma else promised - CHANCE_TOLERANCE
        if self.observed.p_within_budget < least_chance:
            found.append(
                f"The budget was kept in fewer runs than sigma, {sigma:g}, asks for: "
                "on this history, the past was no safe guide."
            )
        if self.disjoint_runs < FEW_DISJOINT_RUNS:
            found.append(f"The runs overlap, and are the evidence of only {self.disjoint_runs}.")
        if self.source.terms.interruptions_per_hour or self.source.terms.max_lifetime_hours:
            found.append("The interruptions that you gave are simulated, on top of the history.")
        return found

    def to_dict(self) -> dict[str, Any]:
        """What `cumulon backtest --json` prints."""
        keys = "runs", "disjoint_runs", "baseline_cost", "deadline_misses", "warnings"
        return {key: getattr(self, key) for key in keys} | {
            "promised": self.promised._asdict(),
            "observed": self.observed._asdict(),
            "budget": self.folds[0].advice.budget,
            "deadline_hours": self.folds[0].advice.problem.deadline_hours,
            "folds": [fold.to_dict() for fold in self.folds],
        }

    def __repr__(self) -> str:
        return as_text(backtest_summary(self.to_dict(), self.folds[0].advice))

    def _mean(self, figures: list[CostAndRisk]) -> CostAndRisk:
        weights = [len(fold.starts_hours) for fold in self.folds]
        return CostAndRisk(*np.average(figures, axis=0, weights=weights).tolist())


def backtest(
    program: Program, *, folds: int = 4, runs: int = 400, fit_share: float = 0.5, **terms: Any
) -> Backtest:
    """Plan on a market's past, and replay the plans on what happened next.

    Parameters
    ----------
    program : Program
        As for `optimize`.
    folds : int
        The runs are in this many groups. Each group is planned on all the history before it.
    runs : int
        The number of runs, which start at even steps through the history.
    fit_share : float
        The share of the history that comes before the first run.
    **terms
        The keywords of `optimize`. `market` must be a history file.

    Returns
    -------
    Backtest

    Examples
    --------
    >>> with open("prices.csv", "w") as file:
    ...     print("time,price", "2024-01-01,0.02", "2024-01-09,0.03", sep="\\n", file=file)
    >>> A = cm.placeholder((20_000, 20_000))
    >>> options = dict(machine="c1.medium", primary=3, max_transient=2, simulations=100)
    >>> cm.backtest(cm.Program(B=A @ A), market="prices.csv", folds=1, runs=5, **options).runs
    5
    """
    folds = whole_number("folds", folds, 1, MAX_FOLDS)
    runs = whole_number("runs", runs, 1, MAX_RUNS)
    real_number("fit_share", fit_share, 0.05, 0.95)
    source = market_source(given := PlanOptions(**terms))
    if not isinstance(history := source.evidence, Histories):
        raise BadValueError("a backtest needs a history of prices or of availability as its market")
    first = fit_share * history.end_hours
    # The machine type is chosen once, so it must not see what comes after the first run's start.
    past = source.with_history(history.until(first))
    problem, baseline, options = prepare_problem(program, given, past).survey
    source.choose_pools(past.choice)
    history = source.choice.in_zones(history)
    limit_hours = problem.deadline_hours or problem.with_baseline(baseline.hours).time_limit_hours
    run_hours = max(baseline.hours, limit_hours or 0)
    if first < 1 or (last := history.end_hours - run_hours) < first:
        raise BadValueError(
            f"the history covers {format_hours(history.end_hours)}, too little to fit on "
            f"{fit_share:.0%} of it and then hold a run of {format_hours(run_hours)}"
        )
    starts = np.linspace(first, last, runs)
    if source.terms.cycle:
        # A plan for a cycle is for one time of the day or week.
        cycle_hours = HOURS_PER_DAY * CYCLE_DAYS[source.terms.cycle.lower()]
        starts = np.arange(first, last + 1e-9, cycle_hours)
    done, groups = [], np.array_split(starts, min(folds, len(starts)))
    with progress_bar("Backtesting") as on_progress:
        for group in groups:
            past = source.with_history(history.until(float(group[0])))
            market = past.fit(problem.transient_machine_for(baseline.machine), any_time=True)
            asked = replace(problem, market=market)
            advice = Advice.of(recommend(asked, baseline=baseline, on_demand_options=options))
            done.append(Fold(group, advice, replay_advice(advice, source, group)))
            on_progress(len(done) / len(groups))
    return Backtest(done, source)
