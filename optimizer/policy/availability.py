"""Periods in which spot nodes are available (up) or not (down), and the hazard that one ends."""

import math

import numpy as np

from cumulon.optimizer.markets.market import Indices
from cumulon.plans.provisioning import AvailabilityHazards
from cumulon.tiles.grid import Floats, Mask

AGE_RATIO = 2.0
PRIOR_PERIODS = 4
"""The hazard of the age before weighs as much as this many periods that lived through it."""
LIFETIME_STEPS = 400


def age_ladder(step_hours: float, oldest_hours: float) -> Floats:
    rungs = max(math.ceil(math.log(oldest_hours / step_hours, AGE_RATIO)), 1)
    return np.append(0, step_hours * AGE_RATIO ** np.arange(rungs))


def period_ages(is_up: Mask, edges_hours: Floats) -> Floats:
    """By (interval, trace), at the interval's start. What went before the first is not known."""
    ages, began = np.zeros(is_up.shape), np.zeros(is_up.shape[1])
    # Much faster than accumulating down the columns.
    for at in range(1, len(is_up)):
        began[is_up[at] != is_up[at - 1]] = edges_hours[at]
        np.subtract(edges_hours[at], began, out=ages[at])
    return ages


def fit_hazards(is_up: Mask, edges_hours: Floats) -> AvailabilityHazards:
    """From the state in each (interval, trace). A period that does not end counts for its time."""
    widths = np.diff(edges_hours)
    ladder = age_ladder(float(widths.min()), float(edges_hours[-1]))
    rungs = rung_of(ladder, period_ages(is_up, edges_hours))[:-1] + len(ladder) * is_up[:-1]
    hours = np.broadcast_to(widths[:-1, None], rungs.shape)
    observed, endings = (
        np.bincount(rungs.ravel(), weights.ravel(), 2 * len(ladder)).reshape(2, -1)
        for weights in (hours, is_up[1:] != is_up[:-1])
    )
    prior_hours = PRIOR_PERIODS * np.diff(ladder, append=2 * ladder[-1])
    down, up = (_smoothed(endings[at].tolist(), observed[at], prior_hours) for at in (0, 1))
    return AvailabilityHazards(tuple(ladder.tolist()), up, down)


def _smoothed(
    endings: list[float], observed_hours: Floats, prior_hours: Floats
) -> tuple[float, ...]:
    hazards = [(sum(endings[:2]) + 0.5) / (observed_hours[:2].sum() + prior_hours[0])]
    for ended, hours, prior in zip(endings, observed_hours, prior_hours, strict=True):
        hazards.append((ended + hazards[-1] * prior) / (hours + prior))
    return tuple(map(float, hazards[1:]))


def rung_of(ladder: Floats, ages_hours: Floats) -> Indices:
    # An age that is a rung but for rounding has reached it.
    return np.searchsorted(ladder[1:], ages_hours + 1e-6 * float(ladder[1]), "right")


def cumulative_hazard(availability: AvailabilityHazards, is_up: bool, ages_hours: Floats) -> Floats:
    hazards = np.array(availability.up_hazards if is_up else availability.down_hazards)
    spans = np.diff(availability.ages_hours, append=np.inf)
    passed: Floats = (ages_hours[:, None] - np.array(availability.ages_hours)).clip(
        0, spans
    ) @ hazards
    return passed


class RemainingLifetime:
    """How long spot nodes that are available now will last."""

    def __init__(self, availability: AvailabilityHazards, oldest_hours: float) -> None:
        youngest = min(availability.ages_hours[1], oldest_hours) / 4
        self._ages = np.append(0, np.geomspace(youngest, oldest_hours, LIFETIME_STEPS))
        self._hazards = cumulative_hazard(availability, True, self._ages)
        # The mean time left at each age, from the oldest back, which no small share can upset.
        widths, rises = np.diff(self._ages), np.maximum(np.diff(self._hazards), 1e-12)
        self._left = np.zeros(len(self._ages))
        within, passing = (widths * -np.expm1(-rises) / rises).tolist(), np.exp(-rises).tolist()
        for at in reversed(range(len(widths))):
            self._left[at] = within[at] + passing[at] * self._left[at + 1]

    def outlook(
        self, ages_hours: Floats, *spans_hours: Floats | float
    ) -> list[tuple[Floats, Floats]]:
        """For each span from now: the chance to outlast it, and the mean time held within it."""
        hazard, left = (np.interp(ages_hours, self._ages, y) for y in (self._hazards, self._left))
        found = []
        for span in spans_hours:
            ages = ages_hours + span
            chance = np.exp(hazard - np.interp(ages, self._ages, self._hazards))
            held = left - chance * np.interp(ages, self._ages, self._left)
            found.append((chance, held.clip(chance * span, span)))
        return found
