"""Periods in which spot nodes are available (up) or not (down), and the hazard that one ends."""

import math
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.market import Indices
from cumulon.plans.provisioning import AvailabilityHazards, Cycle
from cumulon.tiles.grid import Floats, Mask

AGE_RATIO = 2.0
CYCLE_PARTS, CYCLE_BLUR = 24, 1 / 12
"""An ending also counts in the parts around its own: the blur is a share of the cycle."""
PRIOR_ENDINGS = 8
LIFETIME_STEPS = 400


class Prior(NamedTuple):
    """A hazard is expected to be `decay` times that of half the age. That belief weighs as much as
    so many `periods` that lived through the age."""

    periods: float
    decay: float


ONE_POOL, MANY_POOLS = Prior(4, 1), Prior(30, 0.6)
"""Both were chosen on real traces."""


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


def fit_hazards(
    is_up: Mask,
    edges_hours: Floats,
    moved_shares: Floats | None = None,
    cycle_hours: float | None = None,
    prior: Prior = ONE_POOL,
) -> AvailabilityHazards:
    """From the state in each (interval, trace). A period that does not end counts for its time.
    `moved_shares` are of the nodes that had to be replaced from another pool."""
    widths = np.diff(edges_hours)
    ladder = age_ladder(float(widths.min()), float(edges_hours[-1]))
    rungs = rung_of(ladder, period_ages(is_up, edges_hours))[:-1] + len(ladder) * is_up[:-1]

    def by_rung(amounts: Floats | Mask) -> Floats:
        totals = np.bincount(rungs.ravel(), amounts.ravel(), 2 * len(ladder))
        return np.asarray(totals, float).reshape(2, -1)

    hours, has_ended = np.broadcast_to(widths[:-1, None], rungs.shape), is_up[1:] != is_up[:-1]
    observed, endings = by_rung(hours), by_rung(has_ended)
    prior_hours = prior.periods * np.diff(ladder, append=2 * ladder[-1])
    down, up = (
        _smoothed(endings[at].tolist(), observed[at], prior_hours, prior.decay) for at in (0, 1)
    )
    moves = []
    if moved_shares is not None:
        moves = (by_rung(moved_shares[1:])[1] / (observed[1] + prior_hours)).tolist()
    cycle = None
    if cycle_hours:
        expected = np.array(down + up)[rungs] * hours
        cycle = _fit_cycle(cycle_hours, edges_hours[1:-1], is_up[:-1], has_ended, expected)
    return AvailabilityHazards(tuple(ladder.tolist()), up, down, tuple(moves), cycle)


def _fit_cycle(
    cycle_hours: float, times_hours: Floats, is_up: Mask, has_ended: Mask, expected: Floats
) -> Cycle:
    """In each part of the cycle, the endings that were seen over those that age explains."""
    parts = (np.arange(CYCLE_PARTS)[:, None] + 0.5) / CYCLE_PARTS
    apart = (times_hours / cycle_hours - parts + 0.5) % 1 - 0.5
    weights = np.exp(-np.square(apart / CYCLE_BLUR) / 2)
    up, down = (
        (weights @ (has_ended * state).sum(axis=1) + PRIOR_ENDINGS)
        / (weights @ (expected * state).sum(axis=1) + PRIOR_ENDINGS)
        for state in (is_up, ~is_up)
    )
    return Cycle(cycle_hours, tuple(up.tolist()), tuple(down.tolist()))


def _smoothed(
    endings: list[float], observed_hours: Floats, prior_hours: Floats, decay: float
) -> tuple[float, ...]:
    hazards = [(sum(endings[:2]) + 0.5) / (observed_hours[:2].sum() + prior_hours[0])]
    for ended, hours, prior in zip(endings, observed_hours, prior_hours, strict=True):
        expected = hazards[-1] * (decay if len(hazards) > 2 else 1)
        hazards.append((ended + expected * prior) / (hours + prior))
    return tuple(map(float, hazards[1:]))


def forced_moves(is_up: Mask, edges_hours: Floats) -> tuple[Indices, Mask]:
    """From the state in each (interval, zone, trace), for a run that keeps its zone while it can
    and then takes the one that has been up longest: its zone, and where it has just moved."""
    intervals, zones, count = is_up.shape
    held, every = np.zeros((intervals, count), np.intp), np.arange(count)
    down_hours = np.zeros((zones, count))
    for at, now in enumerate(is_up):
        down_hours[~now] = edges_hours[at + 1]
        held[at] = held[at - 1]
        lost = ~now[held[at], every]
        held[at, lost] = down_hours[:, lost].argmin(axis=0)
    is_any = is_up.any(axis=1)
    return held, (held != np.roll(held, 1, axis=0)) & is_any & np.roll(is_any, 1, axis=0)


def rung_of(ladder: Floats, ages_hours: Floats) -> Indices:
    # An age that is a rung but for rounding has reached it.
    return np.searchsorted(ladder[1:], ages_hours + 1e-6 * float(ladder[1]), "right")


def cumulative_hazard(availability: AvailabilityHazards, is_up: bool, ages_hours: Floats) -> Floats:
    hazards = np.array(availability.up_hazards if is_up else availability.down_hazards)
    return _accumulated(availability, hazards, ages_hours)


def _accumulated(availability: AvailabilityHazards, hazards: Floats, ages_hours: Floats) -> Floats:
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
        # Nodes are lost also when their pool alone goes.
        rates = np.add(availability.up_hazards, availability.move_hazards or 0)
        hazards = _accumulated(availability, rates, self._ages)
        # The mean time left at each age, from the oldest back, which no small share can upset.
        widths, rises = np.diff(self._ages), np.maximum(np.diff(hazards), 1e-12)
        left = np.zeros(len(self._ages))
        within, passing = (widths * -np.expm1(-rises) / rises).tolist(), np.exp(-rises).tolist()
        for at in reversed(range(len(widths))):
            left[at] = within[at] + passing[at] * left[at + 1]
        # As one complex number, both are interpolated by one search.
        self._figures = hazards + 1j * left

    def outlook(
        self, ages_hours: Floats, *spans_hours: Floats | float
    ) -> list[tuple[Floats, Floats]]:
        """For each span from now: the chance to outlast it, and the mean time held within it."""
        now, found = np.interp(ages_hours, self._ages, self._figures), []
        for span in spans_hours:
            then = np.interp(ages_hours + span, self._ages, self._figures)
            chance = np.exp(now.real - then.real)
            held = now.imag - chance * then.imag
            found.append((chance, np.minimum(np.maximum(held, chance * span), span)))
        return found
