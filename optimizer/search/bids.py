"""The bids that a search tries."""

import math

MAX_STEPS_TO_TWICE_ON_DEMAND = 50
MAX_BID_RATIO = 10
"""Of on-demand; EC2 took no higher bids."""
HIGH_BID_GROWTH = 1.06


def bid_ladder(start_price: float, on_demand_price: float) -> tuple[list[float], list[float]]:
    """The bids up to twice on-demand, which are all tried, and those that may follow.

    The step is a cent for the paper's machine, and in proportion for others. Later bids grow
    by a share instead, since a cent means little up there.
    """
    least_step = 2 * on_demand_price / MAX_STEPS_TO_TWICE_ON_DEMAND
    decade = 10.0 ** math.floor(math.log10(least_step))
    step = next(decade * digit for digit in (1, 2, 5, 10) if decade * digit >= least_step)
    first, usual, last = (
        math.ceil(round(price / step, 6))
        for price in (start_price, 2 * on_demand_price, MAX_BID_RATIO * on_demand_price)
    )
    rungs = list(range(first, max(first, usual) + 1))
    always = len(rungs)
    while (rung := math.ceil(rungs[-1] * HIGH_BID_GROWTH)) < last:
        rungs.append(rung)
    bids = [round(rung * step, 10) for rung in rungs]
    return bids[:always], bids[always:]
