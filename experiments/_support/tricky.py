"""The paper's "tricky" user (section 5.4), under hourly billing.

They bid the market price, bid again after a hit once the price is below on-demand, sync after
every job, and keep the spot nodes to the end of the last hour in the hope of a hit.
"""

import numpy as np

from cumulon.optimizer.markets.market import Market
from cumulon.optimizer.model.workload import Workload
from cumulon.tiles.grid import Floats

PRICE_HOURS = 5 / 60
"""Assumed: how long a price stands. A bid at a price that never stands is hit at once."""
TICKS_PER_PRICE = 30
PRICES_PER_HOUR = round(1 / PRICE_HOURS)


def tricky_costs(
    workload: Workload, on_demand_price: float, prices: Floats, warm_up_hours: float
) -> Floats:
    """The total cost in each trace of `prices`. New spot nodes do no work for `warm_up_hours`."""
    count = prices.shape[1]
    progress, spot = _Progress(workload, count), _SpotNodes(count)
    for step, price in enumerate(prices):
        spot.apply_price(price, (price < on_demand_price) & np.isinf(progress.finish_hours))
        progress.lose(spot.were_hit)
        for tick in np.arange(TICKS_PER_PRICE) / TICKS_PER_PRICE:
            are_working = spot.are_held & ((spot.age + tick) * PRICE_HOURS >= warm_up_hours)
            progress.advance((step + tick) * PRICE_HOURS, are_working)
        if np.isfinite(progress.finish_hours).all() and not spot.are_held.any():
            primary, transient = workload.size
            hours = np.ceil(progress.finish_hours)
            costs: Floats = primary * on_demand_price * hours + transient * spot.bill
            return costs
    raise ValueError("the traces end before the runs do")


def draw_prices(market: Market, hours: float, count: int, rng: np.random.Generator) -> Floats:
    """Returns a row for each time step, and a column for each trace."""
    later = market.sample(np.arange(0, hours, PRICE_HOURS), count, rng).mean
    return np.vstack([np.full(count, market.start_price), later])


class _SpotNodes:
    """The state and bill of one spot node, in each trace."""

    def __init__(self, count: int) -> None:
        self.are_held, self.were_hit = np.zeros((2, count), bool)
        self.bill, self._bid, self._hour_price = np.zeros((3, count))
        self.age = np.zeros(count, int)
        """In price steps."""

    def apply_price(self, price: Floats, are_wanted: np.ndarray) -> None:
        self.age += 1
        hour_is_over = self.are_held & (self.age % PRICES_PER_HOUR == 0)
        self.bill += hour_is_over * self._hour_price
        self.were_hit = self.are_held & (price > self._bid)
        self.are_held &= ~self.were_hit & (are_wanted | ~hour_is_over)
        are_new = are_wanted & ~self.are_held
        self._bid[are_new], self.age[are_new] = price[are_new], 0
        self._hour_price = np.where(are_new | hour_is_over, price, self._hour_price)
        self.are_held |= are_new


class _Progress:
    """For each trace: the running job, and the shares of it that are done and synced."""

    def __init__(self, workload: Workload, count: int) -> None:
        self._workload, self._job = workload, np.zeros(count, int)
        self._done, self._synced = np.zeros((2, count))
        self.finish_hours = np.full(count, np.inf)

    def lose(self, were_hit: np.ndarray) -> None:
        self._done = np.where(were_hit, self._synced, self._done)

    def advance(self, now_hours: float, have_spot_nodes: np.ndarray) -> None:
        workload, hours = self._workload, PRICE_HOURS / TICKS_PER_PRICE
        job = np.minimum(self._job, len(workload.full_hours) - 1)
        job_hours = np.where(have_spot_nodes, workload.full_hours[job], workload.alone_hours[job])
        step = np.minimum(hours / job_hours, 1 - self._done)
        self._done += step
        self._synced += step * np.where(have_spot_nodes, workload.primary_shares.mean(), 1)
        self._synced += (step == 0) * hours / workload.copy_hours[job]
        is_over = self._synced >= 1 - 1e-9
        self._job += is_over
        self._done[is_over] = self._synced[is_over] = 0
        ends_now = is_over & (self._job == len(workload.full_hours))
        self.finish_hours[ends_now] = now_hours + hours
