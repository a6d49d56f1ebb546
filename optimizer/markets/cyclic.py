"""A market with a daily or weekly cycle: each future day is a past one, at the same hours."""

from itertools import pairwise

import numpy as np

from cumulon.optimizer.markets.fitted import FittedMarket
from cumulon.optimizer.markets.history import PriceHistory
from cumulon.optimizer.markets.paths import Floats, PricePaths
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.units import format_hours

CYCLE_DAYS = {"daily": 1, "weekly": 7}
MIN_CYCLES = 3
DAY_HOURS = 24


class CyclicMarket(FittedMarket):
    """Days are counted back from the history's end, which is when the run starts."""

    def __init__(self, history: PriceHistory, cycle: str) -> None:
        super().__init__(history)
        if (days := CYCLE_DAYS.get(str(cycle).lower())) is None:
            raise BadValueError(f"unknown cycle {cycle!r}: choose from {', '.join(CYCLE_DAYS)}")
        self.cycles = int(self.history_hours // (days * DAY_HOURS))
        if self.cycles < MIN_CYCLES:
            raise BadValueError(
                f"a {cycle} cycle needs a history of {MIN_CYCLES * days} days, and this one covers "
                f"{format_hours(self.history_hours)}"
            )
        self._days, self._hours, self._prices = days, history.hours, history.prices
        self._spent = np.append(0, np.cumsum(history.prices[:-1] * np.diff(history.hours)))
        time = "time of the week" if days > 1 else "time of day"
        self.description += (
            f" Each day is drawn from {self.cycles} past ones, at the same {time}, "
            f"starting on {self.end:%A at %H:%M} UTC."
        )

    def sample(self, edges_hours: Floats, count: int, rng: np.random.Generator) -> PricePaths:
        spent, peak = np.zeros((2, len(edges_hours) - 1, count))
        cuts = np.union1d(edges_hours, np.arange(0, edges_hours[-1], DAY_HOURS))
        cycle_starts = self.history_hours - DAY_HOURS * self._days * np.arange(1, self.cycles + 1)
        today = -1
        for start, stop in pairwise(cuts):
            if (day := int(start // DAY_HOURS)) != today:
                today, drawn = day, rng.integers(self.cycles, size=count)
            shifts = cycle_starts - DAY_HOURS * (day - day % self._days)
            paid, highest = self._between(shifts + start, shifts + stop)
            interval = edges_hours.searchsorted(start, "right") - 1
            spent[interval] += paid[drawn]
            np.maximum(peak[interval], highest[drawn], out=peak[interval])
        return PricePaths(edges_hours, spent / np.diff(edges_hours)[:, None], peak)

    def _between(self, starts: Floats, stops: Floats) -> tuple[Floats, Floats]:
        """What a node cost in each of these stretches of the history, and the highest price."""
        first = self._hours.searchsorted(starts, "right") - 1
        last = np.maximum(self._hours.searchsorted(stops), first + 1)
        bounds = np.stack([first, last], axis=1).ravel()
        highest = np.maximum.reduceat(np.append(self._prices, 0), bounds)[::2]
        paid = np.interp(stops, self._hours, self._spent) - np.interp(
            starts, self._hours, self._spent
        )
        return np.maximum(paid, 0), highest
