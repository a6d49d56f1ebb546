"""What a market file holds, in figures."""

import math
from typing import Any

import numpy as np

from cumulon.optimizer.markets.histories.evidence import Advisory, History, Lifetimes, MarketData
from cumulon.optimizer.markets.reclaims import advised_survival
from cumulon.optimizer.markets.recording import Recording
from cumulon.optimizer.markets.survival import kaplan_meier, periods_as_lifetimes
from cumulon.tiles.grid import Floats
from cumulon.tiles.units import HOURS_PER_MONTH, format_count, format_dollars

SHOWN_QUANTILES = 0.5, 0.9, 0.99
"""Of the price, by time: the bids whose survival is shown."""


def summarise(evidence: MarketData) -> dict[str, Any]:
    """What `cumulon market show --json` prints."""
    facts: dict[str, Any] = {"kind": "availability", "series": evidence.series}
    if isinstance(evidence, History):
        return facts | _of_history(evidence)
    if isinstance(evidence, Advisory):
        rate = advised_survival(evidence.monthly_loss).rate_per_hour
        own = {"hours": 0.0, "records": 1, "saving": evidence.saving}
    else:
        rate = sum(evidence.reclaimed) / sum(evidence.hours)
        own = {"hours": sum(evidence.hours), "records": len(evidence.hours)}
        own |= {"losses": sum(evidence.reclaimed), "longest_life_hours": max(evidence.hours)}
    return facts | own | {"availability": None, "interruptions_per_hour": rate}


def _of_history(history: History) -> dict[str, Any]:
    past = Recording(history)
    facts: dict[str, Any] = {
        "hours": history.end_hours,
        "records": history.records or len(history.hours),
    }
    if history.start and history.end:
        facts |= {"start": history.start.isoformat(), "end": history.end.isoformat()}
    if history.prices:
        mean = np.average(past.prices, weights=past.lengths_hours)
        facts |= {"price_min": min(history.prices), "price_max": max(history.prices)}
        facts |= {"price_mean": float(mean), "price_last": history.prices[-1]}
    if not past.has_capacity:
        return facts | {"kind": "price", "spikes": past.losses}
    held_hours, lost = (
        past.shares @ past.lengths_hours,
        np.maximum(-np.diff(past.shares), 0).sum(),
    )
    return facts | {
        "availability": float(held_hours / history.end_hours),
        "most_nodes": past.most_nodes,
        "losses": past.losses,
        "interruptions_per_hour": float(lost / held_hours) if held_hours else None,
    }


def survival_curves(evidence: MarketData) -> dict[str, tuple[Floats, Floats]]:
    """By name: ages in hours, and the share of nodes that outlast each."""
    if isinstance(evidence, Advisory):
        ages = np.linspace(0, HOURS_PER_MONTH, 200)
        return {
            "A node": (ages, np.exp(-advised_survival(evidence.monthly_loss).rate_per_hour * ages))
        }
    if isinstance(evidence, Lifetimes):
        return {"A node": kaplan_meier(evidence)}
    past = Recording(evidence)
    if not past.has_capacity:
        bids = map(past.price_quantile, SHOWN_QUANTILES)
        held = {f"At a bid of {format_dollars(bid)}": past.prices <= bid for bid in bids}
    else:
        most = math.ceil(past.most_nodes)
        counts = sorted({1, max(most // 2, 1), max(most, 1)})
        held = {
            f"At least {format_count(n, 'node')}": past.shares * most >= n - 1e-9 for n in counts
        }
    periods = {name: periods_as_lifetimes(past, is_up) for name, is_up in held.items()}
    return {name: kaplan_meier(lifetimes) for name, lifetimes in periods.items() if lifetimes}
