"""How long a node lasts."""

import math
from dataclasses import dataclass, replace

import numpy as np

from cumulon.optimizer.markets.histories.evidence import Lifetimes
from cumulon.optimizer.markets.recording import Recording
from cumulon.tiles.grid import Floats, Mask

CERTAIN = 1e3
"""A cumulative hazard that no node survives."""


@dataclass(frozen=True, eq=False)
class Survival:
    hours: Floats
    hazards: Floats
    """Cumulative, by each of those ages."""
    rate_per_hour: float
    """The mean hazard, which holds from the last age on."""
    losses: float = math.inf
    """How many it rests on. With few, the true hazard may be well above or below it."""
    cap_hours: float = math.inf

    @classmethod
    def at_rate(cls, per_hour: float) -> "Survival":
        return cls(np.zeros(1), np.zeros(1), per_hour)

    @classmethod
    def of(cls, lifetimes: Lifetimes) -> "Survival":
        """Kaplan and Meier's estimate, with one more loss spread over all the time observed."""
        ages, shares = kaplan_meier(lifetimes)
        observed_hours, losses = sum(lifetimes.hours), sum(lifetimes.reclaimed) + 1
        hazards = np.where(shares > 0, -np.log(np.maximum(shares, 1e-300)), CERTAIN)
        steps = np.repeat(ages, 2)[1:], np.repeat(hazards, 2)[:-1]
        return cls(steps[0], steps[1] + steps[0] / observed_hours, losses / observed_hours, losses)

    def capped(self, hours: float) -> "Survival":
        return replace(self, cap_hours=hours)

    @property
    def usual_hours(self) -> float:
        return min(1 / self.rate_per_hour if self.rate_per_hour else math.inf, self.cap_hours)

    def frailties(self, count: int, rng: np.random.Generator) -> Floats:
        """By how much each future's hazard differs from the estimate."""
        if math.isinf(self.losses):
            return np.ones(count)
        return rng.gamma(self.losses, 1 / self.losses, count)

    def draw(self, frailties: Floats, rng: np.random.Generator) -> Floats:
        thresholds = rng.standard_exponential(len(frailties)) / frailties
        beyond = np.maximum(thresholds - self.hazards[-1], 0) / max(self.rate_per_hour, 1e-100)
        hours: Floats = np.interp(thresholds, self.hazards, self.hours) + beyond
        return np.minimum(hours, self.cap_hours)


def kaplan_meier(lifetimes: Lifetimes) -> tuple[Floats, Floats]:
    """Ages from 0, and the share of nodes that outlast each."""
    from scipy import stats  # Slow to load.

    sample = stats.CensoredData.right_censored(lifetimes.hours, np.logical_not(lifetimes.reclaimed))
    curve = stats.ecdf(sample).sf
    return np.append(0, curve.quantiles), np.append(1, curve.probabilities)


def periods_as_lifetimes(recording: Recording, is_up: Mask) -> Lifetimes | None:
    """`is_up` is by record. The last period has not ended."""
    starts, stops = recording.periods_hours(is_up).T
    if not (stops > starts).any():
        return None
    has_ended = [True] * (len(starts) - 1) + [not is_up[-1]]
    return Lifetimes("", (stops - starts).tolist(), has_ended)
