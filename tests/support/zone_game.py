"""The deadline game in several zones. The job is in one at a time, and all have one price."""

from dataclasses import replace

import numpy as np

from cumulon.optimizer.markets.market import Traits
from cumulon.optimizer.policy.availability import period_ages
from cumulon.optimizer.policy.refusals import Refusals
from cumulon.optimizer.policy.zones import Stakes, ZonePolicy
from cumulon.optimizer.simulation.offers import ZoneOffers
from cumulon.optimizer.simulation.outlook import fit_provisioning
from cumulon.plans.provisioning import AvailabilityHazards, Cycle
from cumulon.tiles.grid import Floats, Mask
from tests.support.deadline_game import SPOT, STEP_HOURS, Game, Games, Ints, Player, View, following

DAY_STEPS = 240


class Windows:
    """Games that start at some steps of a trace, which is by (step, zone)."""

    def __init__(self, game: Game, trace: Mask, starts: range) -> None:
        self.game, self.starts, self.past = game, np.array(starts), trace[: starts[0]]
        steps, edges = np.add.outer(np.arange(game.deadline), starts), np.arange(len(trace) + 1.0)
        self.is_up: Mask = trace[steps].swapaxes(1, 2)
        self.ages = period_ages(trace, edges)[steps].swapaxes(1, 2)
        """Both by (step, zone, game)."""
        self.any_ages = period_ages(trace.any(axis=1)[:, None], edges)[steps, 0]


def failover(windows: Windows, player: Player) -> Games:
    """It keeps its spot node while it can, and otherwise tries the zones in turn."""
    _, zones, count = windows.is_up.shape
    games, zone, every = Games(windows.game, count), np.zeros(count, int), np.arange(count)
    for step, is_up in enumerate(windows.is_up):
        games.lose_spot(~is_up[zone, every])
        turns = np.where(is_up, (np.arange(zones)[:, None] - zone - 1) % zones, zones)
        has_any = is_up.any(axis=0)
        zone = np.where((games.mode != SPOT) & has_any, turns.argmin(axis=0), zone)
        games.advance(player(games.view(step, has_any, windows.any_ages[step])), has_any)
    return games


class Cumulon:
    """The product's policies, fitted as a plan's are, but to the past itself."""

    def __init__(self, windows: Windows, has_cycle: bool = True) -> None:
        self._windows, past = windows, windows.past[..., None]
        offers = ZoneOffers(list(map(str, range(past.shape[1]))), past, past, np.ones(past.shape))
        edges = np.arange(len(past) + 1.0)
        spells = fit_provisioning(offers, edges, Traits(cycle_hours=has_cycle * DAY_STEPS)).spells
        self._zones = ZonePolicy(fit_provisioning(offers, STEP_HOURS * edges, Traits()).zones)
        # A cycle counts from a run's start, so each time of day has a plan of its own.
        phases, self._plan = np.unique(has_cycle * windows.starts % DAY_STEPS, return_inverse=True)
        self._players = [following(windows.game, _starting_at(spells, at)) for at in phases]

    def seeing(self) -> Games:
        """It sees which zones are up, and has always seen it."""
        windows, count = self._windows, len(self._plan)
        games, zone, every = Games(windows.game, count), np.zeros(count, int), np.arange(count)
        for step, is_up in enumerate(windows.is_up):
            games.lose_spot(~is_up[zone, every])
            best = np.where(is_up, self._costs(games, windows.ages[step]), np.inf).argmin(axis=0)
            zone, has_any = np.where(games.mode == SPOT, zone, best), is_up.any(axis=0)
            games.advance(self._choose(games.view(step, has_any, windows.any_ages[step])), has_any)
        return games

    def asking(self) -> Games:
        """It knows nothing at the start, and learns of a zone only by asking it for a node, which
        it must then take."""
        _, zones, count = self._windows.is_up.shape
        games, zone, every = (
            Games(self._windows.game, count),
            np.zeros(count, int),
            np.arange(count),
        )
        empty_at, refusals = np.zeros((zones, count)), Refusals(count)
        all_up = np.ones(count, bool)
        for step, is_up in enumerate(self._windows.is_up):
            is_lost = (games.mode == SPOT) & ~is_up[zone, every]
            games.lose_spot(is_lost)
            empty_at[zone[is_lost], is_lost] = step
            hopeful = games.view(step, all_up, refusals.ages_hours(every, all_up, step))
            chosen, has_any = self._choose(hopeful), is_up.any(axis=0)
            asks, costs = (
                (chosen == SPOT) & (games.mode != SPOT),
                self._costs(games, step - empty_at),
            )
            found = np.where(is_up, costs, np.inf)
            empty_at[asks & ~is_up & (costs <= found.min(axis=0))] = step
            zone, is_refused = np.where(asks, found.argmin(axis=0), zone), asks & ~has_any
            refusals.note(every[asks], is_refused[asks], step, 1)
            refused = games.view(step, ~all_up, refusals.ages_hours(every, ~all_up, step))
            games.advance(np.where(is_refused, self._choose(refused), chosen), has_any)
        return games

    def _choose(self, view: View) -> Ints:
        return np.array([player(view) for player in self._players])[
            self._plan, np.arange(len(self._plan))
        ]

    def _costs(self, games: Games, ages: Floats) -> Floats:
        game = self._windows.game
        stakes = Stakes(STEP_HOURS * games.left, STEP_HOURS * game.changeover, game.on_demand_price)
        return self._zones.costs(stakes, np.ones(ages.shape), STEP_HOURS * ages)


def _starting_at(spells: AvailabilityHazards, step: int) -> AvailabilityHazards:
    if not (cycle := spells.cycle):
        return spells
    parts = round(step / cycle.hours * len(cycle.up_factors))
    factors = (tuple(np.roll(each, -parts)) for each in (cycle.up_factors, cycle.down_factors))
    return replace(spells, cycle=Cycle(cycle.hours, *factors))
