"""A market fitted to a history. A future replays what followed a past moment that was like now.

Whole stretches keep the clusters of spikes, the partial losses, the waits for capacity and the
hazard's dependence on age. Rare jumps stand for a change of regime, and random outages for what
the history was too short to show.
"""

from datetime import UTC, datetime, timedelta

import numpy as np

from cumulon.optimizer.markets.histories.evidence import History
from cumulon.optimizer.markets.market import PricePaths
from cumulon.optimizer.markets.recorded import HistoryMarket, withdraw
from cumulon.tiles.grid import Floats
from cumulon.tiles.units import format_count, format_dollars, format_hours

MOMENTS = 20_000
LIKE_IN_LOG_PRICE, LIKE_IN_LOG_AGE, LIKE_IN_CAPACITY = 0.1, 1.0, 0.2
"""Standard deviations of the kernels that weigh past moments."""
ENOUGH_SHARE, WIDENINGS = 0.01, 5
"""The kernels are doubled until so much of the history is like now."""
TAIL_SHARE = 0.05
"""Moments so near the end count for less: little is known of what followed them."""
HALF_LIVES = 3
"""Over the history's length, the weight of the past halves so many times."""
JUMPS = 4
"""The mean number of jumps to a random moment, in a future as long as the history."""
PIECES = 50
SHORTEST_OUTAGE_HOURS = 1.0
STALE_AFTER = timedelta(days=7)
HISTORY_RUNS = 20
"""A history that holds fewer runs than this, end to end, is called short."""
END_OF_THE_AUCTION = datetime(2017, 11, 28, tzinfo=UTC)
NO_RECLAIMS = (
    "Since 2017 spot nodes are mostly reclaimed for capacity, which prices do not show. Add "
    "--interruptions-per-hour."
)


class FittedMarket(HistoryMarket):
    def __init__(
        self,
        history: History,
        spot_price: float | None = None,
        boot_hours: float = 0,
        any_time: bool = False,
    ) -> None:
        """A run starts where the history ends or, with `any_time`, in an unknown state."""
        super().__init__(history, spot_price, boot_hours)
        past = self.recording
        self._moments = np.linspace(0, past.end_hours, MOMENTS)
        self._recent = 2.0 ** np.linspace(-HALF_LIVES, 0, MOMENTS)
        self._recent /= self._recent.sum()
        self._any_time, self._like_now = (
            any_time,
            self._recent if any_time else self._similarity_to_now(),
        )
        if any_time:
            self.start_price = past.price_quantile(0.25)
        self.description = self._describe()

    def sample(self, edges_hours: Floats, count: int, rng: np.random.Generator) -> PricePaths:
        past = self.recording
        like_now, recent = (each.cumsum() / each.sum() for each in (self._like_now, self._recent))
        places, scales = np.full(count, np.inf), np.ones(count)

        def draw(shares: Floats, traces: int) -> Floats:
            return self._moments[shares[:-1].searchsorted(rng.random(traces), "right")]

        def seek(start: float, stop: float) -> tuple[Floats, Floats]:
            ended = np.flatnonzero(places >= past.end_hours)
            places[ended] = draw(like_now, len(ended))
            if not self._any_time:
                scales[ended] = past.prices[-1] / past.prices[past.record_at(places[ended])]
            if not (past.is_up[-1] or past.has_capacity):
                # The height of a spike says nothing of the calm after it.
                scales[:] = np.where(past.is_up[past.record_at(places)], 1, np.maximum(scales, 1))
            positions = places.copy(), scales.copy()
            places[:] += stop - start
            jumping = np.flatnonzero(rng.random(count) < JUMPS * (stop - start) / past.end_hours)
            places[jumping], scales[jumping] = draw(recent, len(jumping)), 1
            return positions

        cuts = np.arange(0, edges_hours[-1], max(past.end_hours, edges_hours[-1] / 20) / PIECES)
        return self._with_unseen_outages(self._play(edges_hours, cuts, count, seek), rng)

    def _similarity_to_now(self) -> Floats:
        past = self.recording
        at, ages = past.record_at(self._moments), past.ages_hours(self._moments)
        differences = (
            np.log(past.prices[at] / past.prices[-1]) / LIKE_IN_LOG_PRICE,
            np.log((1 + ages) / (1 + ages[-1])) / LIKE_IN_LOG_AGE,
            (past.shares[at] - past.shares[-1]) / LIKE_IN_CAPACITY,
        )
        usable = np.minimum(np.linspace(1 / TAIL_SHARE, 0, MOMENTS), 1) * (
            past.is_up[at] == past.is_up[-1]
        )
        for width in 2.0 ** np.arange(WIDENINGS):
            weights: Floats = (
                self._recent * usable * np.exp(-np.square(differences).sum(axis=0) / 2 / width**2)
            )
            if (lacking := ENOUGH_SHARE - weights.sum()) <= 0:
                return weights
        # With no precedent, trouble is taken to go on, and a calm to be like any other time.
        weights[-1] += lacking * ~past.is_up[-1]
        weights += lacking * past.is_up[-1] * self._recent
        return weights

    def _with_unseen_outages(self, paths: PricePaths, rng: np.random.Generator) -> PricePaths:
        """What has not happened in T hours comes within t more with probability t / (T + t)."""
        hours, count = self.recording.end_hours, paths.peak.shape[1]
        starts = hours * np.asarray(rng.pareto(1, count))
        lengths = SHORTEST_OUTAGE_HOURS * (hours / SHORTEST_OUTAGE_HOURS) ** rng.random(count)
        return withdraw(paths, starts, starts + lengths)

    def cautions(self, run_hours: float) -> list[str]:
        past, end, found = self.recording, self.history.end, []
        if end and datetime.now(UTC) - end > STALE_AFTER:
            found.append(f"The history ends on {end:%Y-%m-%d}; today's market may be different.")
        if not past.is_up[-1]:
            trouble = "with no capacity" if past.has_capacity else "in a price spike"
            found.append(
                f"The history ends {trouble}, which the plan expects to last. Plan again later."
            )
        if not past.losses and past.is_up.all():
            found.append(
                f"The history has no {'loss' if past.has_capacity else 'price spike'}, which does "
                "not prove that none will come. The risk allows for one with probability "
                f"{run_hours / (past.end_hours + run_hours):.1%}."
            )
        if past.end_hours < HISTORY_RUNS * run_hours:
            found.append(
                f"The history covers {format_hours(past.end_hours)}, which is short for a run of "
                f"{format_hours(run_hours)}. The stated risk allows for that, but only roughly."
            )
        if end and end > END_OF_THE_AUCTION and self.has_bidding:
            found.append(NO_RECLAIMS)
        return found

    def _describe(self) -> str:
        history, past = self.history, self.recording
        dates = f" from {history.start:%Y-%m-%d} to {history.end:%Y-%m-%d}" if history.start else ""
        name = f" of {history.series}" if history.series != "unnamed" else ""
        losses = (
            f"{format_count(past.losses, 'fall')} in the capacity for {past.most_nodes:g} nodes"
            if past.has_capacity
            else f"{format_count(past.losses, 'spike')} above {format_dollars(past.spike_price)}"
        )
        start = f"where it ends, at {format_dollars(self.start_price)} an hour"
        return (
            f"Fitted to {format_hours(past.end_hours)}{name}{dates}, with {losses}. The run starts "
            f"{'at any time' if self._any_time else start}."
        )
