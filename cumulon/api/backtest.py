"""`backtest`: what the advice would have promised on a history's past, and what then happened."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cumulon.api.optimize import Advice
from cumulon.api.problem import pose
from cumulon.language.program import Program
from cumulon.optimizer.markets import MarketSource
from cumulon.optimizer.markets.cyclic import CYCLE_DAYS
from cumulon.optimizer.markets.fitted import NO_RECLAIMS
from cumulon.optimizer.markets.histories.evidence import History
from cumulon.optimizer.markets.paths import market_cautions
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
FEW_WINDOWS = 20
DEAR_RATIO = 1.1


class Figures(NamedTuple):
    mean_cost: float
    p_within_budget: float


class Fold(NamedTuple):
    """One plan, made on all that came before its first run."""

    starts_hours: Floats
    advice: Advice
    outcomes: Outcomes

    @property
    def promised(self) -> Figures:
        return Figures(self.advice.expected_cost, self.advice.p_within_budget)

    @property
    def observed(self) -> Figures:
        return Figures(self.outcomes.expected_cost, self.outcomes.chance_within(self.advice.budget))

    def to_dict(self) -> dict[str, Any]:
        plan = {key: getattr(self.advice, key) for key in ("primary", "transient", "bid", "syncs")}
        when = {"from_hours": float(self.starts_hours[0]), "runs": len(self.starts_hours)}
        figures = {"promised": self.promised._asdict(), "observed": self.observed._asdict()}
        return when | plan | figures


@dataclass(frozen=True, eq=False, repr=False)
class Backtest:
    """Print it for a summary. Costs are US dollars for one run."""

    folds: list[Fold]
    source: MarketSource

    @property
    def runs(self) -> int:
        return sum(len(fold.starts_hours) for fold in self.folds)

    @property
    def promised(self) -> Figures:
        return self._mean([fold.promised for fold in self.folds])

    @property
    def observed(self) -> Figures:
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
        # What is said of one fold's past is beside the point here.
        about_past = {*market_cautions(first.problem.market, first.expected_hours)} - {NO_RECLAIMS}
        found = [text for text in first.warnings if text not in about_past]
        if (ratio := self.observed.mean_cost / self.promised.mean_cost) > DEAR_RATIO:
            found.append(f"Runs cost {ratio - 1:.0%} more than promised: the market got worse.")
        if self.observed.p_within_budget < first.problem.sigma:
            found.append(
                f"The budget was kept in fewer runs than sigma, {first.problem.sigma:g}, asks for: "
                "on this history, the past was no safe guide."
            )
        if self.disjoint_runs < FEW_WINDOWS:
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
        return as_text(backtest_summary(self.to_dict()))

    def _mean(self, figures: list[Figures]) -> Figures:
        weights = [len(fold.starts_hours) for fold in self.folds]
        return Figures(*np.average(figures, axis=0, weights=weights).tolist())


def backtest(
    program: Program, *, folds: int = 4, runs: int = 400, fit_share: float = 0.5, **terms: Any
) -> Backtest:
    """Start `runs` runs at even steps through a history, after its first `fit_share`.

    They are in `folds` groups, each planned on all that came before it, for a start at any time.
    The other keywords are those of `optimize`, and `market` must be a history file.
    """
    folds = whole_number("folds", folds, 1, MAX_FOLDS)
    runs = whole_number("runs", runs, 1, MAX_RUNS)
    real_number("fit_share", fit_share, 0.05, 0.95)
    problem, baseline, source, _ = pose(program, **terms)
    if not isinstance(history := source.evidence, History):
        raise BadValueError("a backtest needs a history of prices or of availability as its market")
    first, run_hours = (
        fit_share * history.end_hours,
        max(baseline.hours, problem.deadline_hours or 0),
    )
    if first < 1 or (last := history.end_hours - run_hours) < first:
        raise BadValueError(
            f"the history covers {format_hours(history.end_hours)}, too little to fit on "
            f"{fit_share:.0%} of it and then hold a run of {format_hours(run_hours)}"
        )
    starts = np.linspace(first, last, runs)
    if source.terms.cycle:
        # A plan for a cycle is for one time of the day or week.
        starts = np.arange(
            first, last + 1e-9, HOURS_PER_DAY * CYCLE_DAYS[source.terms.cycle.lower()]
        )
    done, groups = [], np.array_split(starts, min(folds, len(starts)))
    with progress_bar("Backtesting") as on_progress:
        for group in groups:
            past = source.with_history(history.until(float(group[0])))
            market = past.fit(problem.transient_machine_for(baseline.machine), any_time=True)
            advice = Advice(**vars(recommend(replace(problem, market=market), baseline=baseline)))
            done.append(Fold(group, advice, replay_advice(advice, source, group)))
            on_progress(len(done) / len(groups))
    return Backtest(done, source)
