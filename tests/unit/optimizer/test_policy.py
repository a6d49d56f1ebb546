"""The provisioning policy and its rivals, in the deadline game and on their own."""

from functools import cache

import numpy as np
import pytest

from cumulon.optimizer.policy.availability import RemainingLifetime, fit_hazards, period_ages
from cumulon.optimizer.policy.mode_costs import ModeCosts
from cumulon.optimizer.policy.provisioning import ClusterState, Policy
from cumulon.plans.provisioning import AvailabilityHazards
from tests.support.deadline_game import IDLE, ON_DEMAND, PLAYERS, SPOT, Game, omniscient, play

GAME = Game(work=24, deadline=36)


def markov(steps, games, down_chance, up_chance, seed=0):
    rng, is_up = np.random.default_rng(seed), np.ones((steps, games), bool)
    is_up[0] = rng.random(games) < up_chance / (up_chance + down_chance)
    for step in range(1, steps):
        turns = rng.random(games) < np.where(is_up[step - 1], down_chance, up_chance)
        is_up[step] = is_up[step - 1] ^ turns
    return is_up


def costs(name, past, is_up):
    return play(
        GAME, PLAYERS[name](GAME, past), is_up, period_ages(is_up, np.arange(len(is_up) + 1.0))
    )


def best_cost(chance_of_up):
    """By plain recursion over every choice. `chance_of_up(step, was_up)`."""

    @cache
    def cost(step, left, mode, starting, was_up):
        if not left or step == GAME.deadline:
            return 1e9 * bool(left)
        total, chance = 0, chance_of_up(step, was_up)
        for is_up, weight in ((True, chance), (False, 1 - chance)):
            options = []
            for new in (IDLE, ON_DEMAND, SPOT)[: 2 + is_up] if weight else ():
                wait = starting if new == mode else GAME.changeover * (new != IDLE)
                after = left - (new != IDLE and not wait), new, max(wait - 1, 0), is_up
                options.append((0, 1, 3)[new] + cost(step + 1, *after))
            total += weight * min(options, default=0)
        return total

    return cost(0, GAME.work, IDLE, 0, None)


def test_the_omniscient_cost_is_the_least_of_all_schedules():
    is_up = markov(GAME.deadline, 8, 0.2, 0.2)
    expected = [best_cost(lambda step, _, trace=trace: float(trace[step])) for trace in is_up.T]
    assert omniscient(GAME, is_up).tolist() == expected


def test_on_a_memoryless_market_the_policy_is_near_the_best_possible_and_beats_its_rivals():
    past, is_up = markov(20_000, 1, 0.1, 0.1)[:, 0], markov(GAME.deadline, 4000, 0.1, 0.1, seed=1)
    best = best_cost(lambda _, was_up: {None: 0.5, True: 0.9, False: 0.1}[was_up])
    ours = costs("cumulon", past, is_up)[0].mean()
    assert 0.99 * best < ours < 1.03 * best
    assert all(ours < costs(name, past, is_up)[0].mean() for name in ("greedy", "uniform_progress"))


@pytest.mark.parametrize("name", PLAYERS)
@pytest.mark.parametrize(("down_chance", "up_chance"), [(0.02, 0.5), (0.5, 0.5), (0.3, 0.02)])
def test_no_player_misses_or_beats_omniscience_even_if_the_past_misleads(
    name, down_chance, up_chance
):
    is_up = markov(GAME.deadline, 60, down_chance, up_chance)
    cost, missed = costs(name, markov(500, 1, 0.01, 0.3)[:, 0], is_up)
    assert not missed.any()
    assert (cost >= omniscient(GAME, is_up)).all()


def test_hazards_follow_the_age_of_a_spell():
    rng = np.random.default_rng(0)
    ups = np.where(rng.random(3000) < 0.5, 1, 16 + rng.geometric(0.05, 3000))
    lengths = np.column_stack([ups, rng.geometric(0.25, 3000)]).ravel()
    is_up = np.repeat(np.arange(6000) % 2 == 0, lengths)
    spells = fit_hazards(is_up[:, None], np.arange(len(is_up) + 1.0))
    assert spells.ages_hours[:6] == (0, 1, 2, 4, 8, 16)
    assert spells.up_hazards[:6] == pytest.approx([0.5, 0, 0, 0, 0, 0.05], abs=0.02)
    assert spells.down_hazards[:4] == pytest.approx([0.25] * 4, abs=0.02)


def test_a_constant_hazard_gives_the_exponential_tenure():
    lifetime = RemainingLifetime(AvailabilityHazards((0, 1), (0.2, 0.2), (1, 1)), 200)
    ((lasts, held),) = lifetime.outlook(np.array([0, 3, 50.0]), 4.0)
    assert lasts == pytest.approx(np.exp(-0.8))
    assert held == pytest.approx((1 - np.exp(-0.8)) / 0.2, rel=1e-3)


@pytest.mark.parametrize(
    ("left", "spot_rate", "hazard", "takes"),
    [(10, 2, 0.1, True), (0.6, 2, 0.1, False), (10, 9, 0.1, False), (10, 2, 5, False)],
)
def test_spot_nodes_are_taken_again_only_where_that_pays(left, spot_rate, hazard, takes):
    mode_costs = ModeCosts(10, speeds=(1, 10, 1), rates=(1, 3, 1), changeover_hours=0.5)
    policy = Policy(mode_costs, AvailabilityHazards((0, 1), (hazard, hazard), (1, 1)))
    no, yes, zero = np.array([False]), np.array([True]), np.zeros(1)
    now = ClusterState(1, 0.1, zero + left, zero, no, no, zero, yes, yes, zero, zero + spot_rate)
    assert policy.decide(now).take_spot.tolist() == [takes]


@pytest.mark.parametrize(("deadline", "is_hard"), [(None, True), (3, True), (3, False)])
def test_a_policy_changes_nothing_in_runs_that_it_need_not_be_asked_about(deadline, is_hard):
    rng, count = np.random.default_rng(0), 2000
    mode_costs = ModeCosts(4, (1, 4, 3), (1, 2, 4), changeover_hours=0.1, loss_hours=0.2)
    hazards = AvailabilityHazards((0.0, 1.0), (0.5, 0.5), (1.0, 1.0))
    policy = Policy(mode_costs, hazards, deadline, is_hard=is_hard)
    held, offered = np.sort(rng.integers(0, 3, (2, count)), axis=0)
    has_reserve, (left, exposed, wait, age, rate) = rng.random(count) < 0.3, rng.random((5, count))
    nodes = held > 0, has_reserve, wait / 10, offered > 0, offered > held
    desired = policy.decide(
        ClusterState(1.5, 0.05, 4 * left, exposed, *nodes, age, rate, held == 2)
    )
    acts = desired.take_spot | (desired.reserve != has_reserve) | (~desired.keep_spot & (held > 0))
    assert acts.any()
    assert policy.may_act(held == 2, has_reserve, offered > held)[acts].all()
