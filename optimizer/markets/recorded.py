"""Markets whose futures are stretches of a history."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from cumulon.optimizer.markets.histories.evidence import History
from cumulon.optimizer.markets.market import PricePaths
from cumulon.optimizer.markets.recording import Recording
from cumulon.tiles.grid import Floats

Seek = Callable[[float, float], tuple[Floats, Floats | float]]
"""For a stretch of the future: where each trace is in the history, and a factor for its prices."""


class HistoryMarket:
    has_extras = True

    def __init__(self, history: History, spot_price: float | None, boot_hours: float) -> None:
        self.history, self.recording = history, Recording(history, spot_price)
        self.instance_type, self.zone = history.instance_type, history.zone
        self.boot_hours = boot_hours
        self.has_bidding = not self.recording.has_capacity
        self.spell_hours = history.end_hours / (self.recording.losses + 1)
        self.start_price = float(self.recording.prices[-1])

    def _play(self, edges_hours: Floats, cuts: Floats, count: int, seek: Seek) -> PricePaths:
        """`cuts` are further times at which traces may jump in the history."""
        spent, peak = np.zeros((2, len(edges_hours) - 1, count))
        capacity = np.ones(spent.shape) if self.recording.has_capacity else None
        for start, stop in pairwise(np.union1d(edges_hours, cuts).tolist()):
            places, scales = seek(start, stop)
            paid, highest, least = self.recording.between(places, places + (stop - start))
            interval = edges_hours.searchsorted(start, "right") - 1
            spent[interval] += paid * scales
            np.maximum(peak[interval], highest * scales, out=peak[interval])
            if capacity is not None:
                np.minimum(capacity[interval], least, out=capacity[interval])
        spent /= np.diff(edges_hours)[:, None]
        return PricePaths(edges_hours, spent, peak, capacity)


def withdraw(paths: PricePaths, starts_hours: Floats, stops_hours: Floats) -> PricePaths:
    """Leave each trace without spot nodes, at any bid, between its two times."""
    edges = paths.edges_hours[:, None]
    is_out = (edges[1:] > starts_hours) & (edges[:-1] < stops_hours)
    if paths.capacity is None:
        paths.peak[is_out] = np.inf
    else:
        paths.capacity[is_out] = 0
    return paths


class RecordedMarket(HistoryMarket):
    """What really followed each of some times. Past the history's end there are no spot nodes."""

    description = "A history, replayed as it was."

    def __init__(
        self, history: History, spot_price: float | None, boot_hours: float, starts_hours: Floats
    ) -> None:
        super().__init__(history, spot_price, boot_hours)
        self._starts = starts_hours
        self.start_price = float(
            self.recording.prices[self.recording.record_at(starts_hours)].min()
        )

    def sample(self, edges_hours: Floats, count: int, rng: np.random.Generator) -> PricePaths:
        starts = self._starts[np.arange(count) * len(self._starts) // count]
        paths = self._play(edges_hours, np.zeros(1), count, lambda now, _: (starts + now, 1.0))
        return withdraw(paths, self.recording.end_hours - starts, np.full(count, np.inf))
