"""A market fitted to a price history: non-parametric moves, with spikes on top.

The history is cut into spells of one price. Calm spells are redrawn given the price level. Spikes
are replayed whole, apart by gaps drawn from the observed ones, which keeps their clustering.
"""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np
from numpy.typing import NDArray

from cumulon.optimizer.markets.history import PriceHistory
from cumulon.optimizer.markets.paths import Floats, PricePaths
from cumulon.tiles.grid import Mask
from cumulon.tiles.units import format_count, format_dollars

Indices = NDArray[np.intp]

SPIKE_RATIO = 2.0
"""A spike is a price above this many times the lower quartile, by time."""
PRICE_LEVELS = 16


@dataclass(frozen=True, eq=False)
class _Spells:
    """Spell s is followed by a random one of `pool[first[s] : first[s] + choices[s]]`."""

    hours: Floats
    prices: Floats
    pool: Indices
    first: Indices
    choices: Indices
    like_now: Mask
    """The spells that the present may be in."""
    price_now: float


class _Walk:
    """Many traces' places among spells."""

    def __init__(self, spells: _Spells, count: int, rng: np.random.Generator) -> None:
        self._spells, self._rng = spells, rng
        # Now is a random instant, so it falls more often in a long spell.
        weights = spells.hours * spells.like_now
        self._at = rng.choice(len(weights), count, p=weights / weights.sum())
        self.ends_hours = spells.hours[self._at] * rng.random(count)
        self.prices = np.full(count, spells.price_now)

    def advance(self, traces: Indices, now_hours: Floats) -> None:
        spells = self._spells
        moving = traces[self.ends_hours[traces] <= now_hours]
        at = self._at[moving]
        draws = (self._rng.random(len(moving)) * spells.choices[at]).astype(np.intp)
        self._at[moving] = at = spells.pool[spells.first[at] + draws]
        self.ends_hours[moving] += spells.hours[at]
        self.prices[moving] = spells.prices[at]


class FittedMarket:
    def __init__(self, history: PriceHistory) -> None:
        prices = history.prices
        steps = np.diff(history.hours)
        # How long the last price held is unknown.
        hours = np.append(steps, np.median(steps))
        quartile = float(np.quantile(prices, 0.25, weights=hours, method="inverted_cdf"))
        spiking = prices > SPIKE_RATIO * quartile
        self.ends_in_spike = bool(spiking[-1])
        if self.ends_in_spike:
            hours[-1] = _longest_finished_spike_hours(hours, spiking) or history.hours[-1]
        self.instance_type, self.zone = history.instance_type, history.zone
        self.history_hours = float(history.hours[-1])
        self.start_price = float(prices[-1])
        self.spikes = int(np.count_nonzero(np.diff(spiking, prepend=False) & spiking))
        self._layers = [_calm_spells(hours[~spiking], prices[~spiking])]
        if self.spikes:
            self._layers.append(_spike_spells(hours, prices, spiking))
        self.end = history.start + timedelta(hours=self.history_hours)
        self.description = (
            f"Fitted to {len(prices):,} prices of {history.series} from {history.start:%Y-%m-%d} "
            f"to {self.end:%Y-%m-%d}, with {format_count(self.spikes, 'spike')} above "
            f"{format_dollars(SPIKE_RATIO * quartile)}. The run starts at the last price, "
            f"{format_dollars(self.start_price)} an hour."
        )

    def sample(self, edges_hours: Floats, count: int, rng: np.random.Generator) -> PricePaths:
        walks = [_Walk(layer, count, rng) for layer in self._layers]
        spent, peak = np.zeros((2, len(edges_hours) - 1, count))
        for interval, end in enumerate(edges_hours[1:]):
            traces = np.arange(count)
            now = np.full(count, edges_hours[interval])
            while len(traces):
                price = np.max([walk.prices[traces] for walk in walks], axis=0)
                until = np.min([walk.ends_hours[traces] for walk in walks], axis=0)
                spent[interval, traces] += price * (np.minimum(until, end) - now)
                peak[interval, traces] = np.maximum(peak[interval, traces], price)
                traces, now = traces[until < end], until[until < end]
                for walk in walks:
                    walk.advance(traces, now)
        spent /= np.diff(edges_hours)[:, None]
        return PricePaths(edges_hours, spent, peak)


def _longest_finished_spike_hours(hours: Floats, spiking: Mask) -> float:
    """Nothing says that a spike under way will end soon, so it gets the worst length known."""
    by_calm_spells_before = np.bincount(np.cumsum(~spiking), hours * spiking)
    return float(by_calm_spells_before[:-1].max(initial=0))


def _calm_spells(hours: Floats, prices: Floats) -> _Spells:
    """After a spell comes any spell at the level that the history went to next."""
    bounds = np.unique(np.quantile(prices, np.linspace(0, 1, PRICE_LEVELS, endpoint=False)))
    levels = np.searchsorted(bounds, prices, side="right")
    pool = np.argsort(levels, kind="stable")
    following = np.roll(levels, -1)
    first, last = (np.searchsorted(levels[pool], following, side) for side in ("left", "right"))
    return _Spells(hours, prices, pool, first, last - first, levels == levels[-1], prices[-1])


def _spike_spells(hours: Floats, prices: Floats, spiking: Mask) -> _Spells:
    """The spikes' own spells, then one spell at price 0 for each gap between spikes."""
    price_now = prices[-1] * spiking[-1]
    # Read the history as a circle from the start of a spike: its two open ends make one gap.
    turn = -int(np.argmax(spiking & ~np.roll(spiking, 1)))
    hours, prices, spiking = np.roll(hours, turn), np.roll(prices, turn), np.roll(spiking, turn)
    begins = spiking & ~np.roll(spiking, 1)
    ends = (spiking & ~np.roll(spiking, -1))[spiking]
    gap_hours = np.bincount(np.cumsum(begins)[~spiking] - 1, hours[~spiking])
    inside, spikes = len(ends), len(gap_hours)
    # The pool lists every spell, gaps last, and then again the first spell of each spike.
    pool = np.append(np.arange(inside + spikes), np.flatnonzero(begins[spiking]))
    all_prices = np.append(prices[spiking], np.zeros(spikes))
    return _Spells(
        hours=np.append(hours[spiking], gap_hours),
        prices=all_prices,
        pool=pool,
        first=np.append(np.where(ends, inside, np.arange(inside) + 1), [inside + spikes] * spikes),
        choices=np.append(np.where(ends, spikes, 1), [spikes] * spikes),
        like_now=np.isclose(all_prices, price_now, rtol=0.25, atol=0),
        price_now=price_now,
    )
