"""Plans and the policy for spot nodes in many pools."""

import json
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest

import cumulon as cm
from cumulon.api.problem import PlanOptions, prepare_problem
from cumulon.optimizer.catalog.aws import aws_offer
from cumulon.optimizer.catalog.stand_ins import has_same_cpu, stand_ins
from cumulon.optimizer.markets import MarketSource
from cumulon.optimizer.markets.market import NO_BID, Traits
from cumulon.optimizer.markets.pool_choice import PoolChoice
from cumulon.optimizer.model.syncs import Sync
from cumulon.optimizer.policy.availability import fit_hazards
from cumulon.optimizer.policy.zones import ASK_HOURS, Stakes, ZoneChooser, assumed_outlook
from cumulon.optimizer.simulation.offers import ZoneOffers
from cumulon.optimizer.simulation.replay import ReplaySimulator
from cumulon.optimizer.simulation.traces import draw_paths
from cumulon.optimizer.simulation.zone_tracker import ZoneTracker
from cumulon.plans.provisioning import AvailabilityHazards, SpotPool, ZoneOutlook
from tests.support.deadline_game import Game, greedy, omniscient, uniform_progress
from tests.support.marks import slow
from tests.support.zone_game import Cumulon, Windows, failover
from tests.unit.optimizer.support import COMPUTE_ONLY, square_chain
from tests.unit.optimizer.test_policy import markov

BOOT_HOURS = 0.25
MACHINE = replace(COMPUTE_ONLY, on_demand_price=1.0)
SMALL = {"max_transient": 2, "simulations": 100, "deadline": "9h", "primary": 0}


@dataclass
class Scripted:
    """Each zone has a price, and may be empty between two times."""

    script: dict
    description: str = "Scripted."
    has_bidding: bool = False
    boot_hours: float = BOOT_HOURS

    @property
    def pools(self):
        return tuple(SpotPool(zone, "") for zone in self.script)

    @property
    def start_price(self):
        return min(price for price, *_ in self.script.values())

    def sample(self, edges_hours, count, rng):
        prices, starts, stops = np.array(list(self.script.values()), float).T
        is_up = (edges_hours[1:, None] <= starts + 1e-9) | (edges_hours[:-1, None] >= stops - 1e-9)
        prices = np.tile(prices[:, None], (len(is_up), 1, count))
        return cm.PricePaths(edges_hours, prices, prices, np.tile(is_up[..., None], count) * 1.0)


@cache
def ten_hours():
    calm = Scripted({"a": (0.2, 0, 0), "b": (0.2, 0, 0)})
    options = {"max_transient": 1, "simulations": 100, "deadline": "40h", "primary": 0}
    advice = cm.optimize(
        square_chain(18, 10_000), machine=MACHINE, market=calm, model_error=0, **options
    )
    assert advice.workload.unsynced_hours == pytest.approx(10, rel=0.01)
    return advice


def played(script, fallbacks=""):
    """One node that syncs after every job, and takes the zones to be equally steady."""
    advice, market = ten_hours(), Scripted(script)
    problem, edges = replace(advice.problem, market=market), np.arange(0, 40, 0.125)
    paths = draw_paths(market, edges, 1, np.random.default_rng(0))
    zones = tuple(assumed_outlook(zone, price) for zone, (price, *_) in script.items())
    zones = tuple(replace(zone, is_fallback=zone.name in fallbacks) for zone in zones)
    known = replace(advice.plan.provisioning, zones=zones)
    syncs = tuple(Sync(job, 1) for job in range(1, 18))
    simulator = ReplaySimulator(problem, advice.clusters, paths, None)
    return simulator.play(advice.workload, NO_BID, syncs, known)


def test_a_run_moves_when_its_zone_dries_up_and_pays_for_the_boot_and_each_refusal():
    moved = played({"a": (0.2, 4, 99), "b": (0.25, 0, 0)})
    refused = played({"a": (0.2, 4, 99), "c": (0.2, 0, 99), "b": (0.25, 0, 0)})
    (hours,) = moved.hours
    assert (moved.hits, moved.used_reserve) == (1, False)
    assert 10 + BOOT_HOURS <= hours <= 10.1 + BOOT_HOURS + 10 / 18
    assert moved.bill.spot == pytest.approx(0.2 * (BOOT_HOURS + 4) + 0.25 * (hours - 4))
    assert refused.hours - hours == pytest.approx(ASK_HOURS)


def test_zones_that_are_empty_together_are_no_help():
    together, apart = (played({"a": (0.2, 4, 7), "b": (0.2, at, at + 3)}) for at in (4, 20))
    assert together.hours - apart.hours == pytest.approx(3)


def test_a_run_waits_for_its_best_zone_and_takes_a_fallback_only_to_leave_its_reserve():
    moved, waited = (played({"a": (0.2, 4, 7), "b": (0.2, 0, 0)}, names) for names in ("", "b"))
    assert waited.hours - moved.hours == pytest.approx(3)
    assert (waited.used_reserve, waited.bill.spot) == (False, pytest.approx(moved.bill.spot))
    rescued, alone = (played({"a": (0.2, 4, 99), "b": (0.2, 0, at)}, "b") for at in (0, 99))
    assert rescued.used_reserve and rescued.hours <= 40
    assert rescued.cost < alone.cost


@pytest.mark.parametrize(
    ("room", "has_reserve", "nodes"),
    [((0, 2, 0), False, 2), ((0, 2, 0), True, None), ((1, 2, 0), True, 1), ((1, 2, 4), True, 4)],
)
def test_a_run_on_its_reserve_goes_to_another_zone_only_for_all_its_nodes(room, has_reserve, nodes):
    shares = np.reshape(room, (1, 3, 1)) / 4
    offers = ZoneOffers(list("abc"), shares, shares, np.ones(shares.shape))
    zones = [assumed_outlook(zone, 1) for zone in "abc"]
    tracker, run = ZoneTracker(offers, np.arange(2.0), zones, 4, np.zeros(1)), np.arange(1)
    assert tracker.would_give(run, np.array([has_reserve]), 1) == bool(nodes)
    found, _ = tracker.ask(run, lambda _: Stakes(np.ones(1), 0.1, 3), np.array([has_reserve]))
    assert tracker.here(found)[0].tolist() == ([nodes] if nodes else [])


def write_zones(folder, **traces):
    for zone, is_up in traces.items():
        ticks = {"metadata": {"gap_seconds": 360}, "data": list(map(int, is_up))}
        (folder / f"us-east-1{zone}.json").write_text(json.dumps(ticks))
    return {"market": folder, "machine": MACHINE, "spot_price": 0.2} | SMALL


@pytest.mark.parametrize(("outage_steps", "waits"), [(3, True), slow(150, False)])
def test_a_plan_waits_for_its_best_zone_only_if_the_outages_are_short(
    tmp_path, outage_steps, waits
):
    steps = np.arange(6000)
    best = steps % (20 + 3 * outage_steps) >= outage_steps
    options = write_zones(tmp_path, a=best, b=steps % 14 >= 7) | {"simulations": 300}
    plan = cm.optimize(square_chain(8, 10_000), **options).plan
    assert [zone.is_fallback for zone in plan.provisioning.zones] == [False, waits]
    plan.save(path := tmp_path / "plan")
    assert cm.Plan.load(path) == plan


def test_a_backtest_plans_for_only_the_zones_that_were_named(tmp_path):
    steps = np.arange(1000)
    options = write_zones(tmp_path, a=steps >= 0, b=steps % 50 > 5)
    (fold,) = cm.backtest(square_chain(4, 10_000), zones="b", folds=1, runs=2, **options).folds
    plan = fold.advice.plan
    assert [pool.zone for pool in plan.pools] == list(plan.only_zones) == ["us-east-1b"]


def test_a_run_leaves_a_dear_zone_only_while_enough_work_is_left():
    early, late = (played({"a": (0.2, 0, at), "b": (0.4, 0, 0)}) for at in (2, 9.75))
    assert early.bill.spot == pytest.approx(
        0.4 * (BOOT_HOURS + 2) + 0.2 * (early.hours - 2), abs=0.1
    )
    assert early.hits == 0
    assert late.bill.spot == pytest.approx(0.4 * (BOOT_HOURS + late.hours))


def test_a_zone_s_pools_fill_a_fleet_as_they_would_node_by_node():
    rng, nodes, prices = np.random.default_rng(0), 4, [0.3, 0.1, 0.2]
    counts = rng.integers(0, nodes + 1, (30, 3, 20)) * (rng.random((30, 3, 20)) < 0.6)
    mean = np.broadcast_to(np.array(prices)[:, None], counts.shape)
    paths = cm.PricePaths(np.arange(31.0), mean, mean, counts / nodes)
    traits = Traits(pools=tuple(SpotPool("a", name) for name in "xyz"))
    offers = ZoneOffers.of(paths, traits, NO_BID, pays_bid=False)
    for trace in range(20):
        fleet = []
        for at, limits in enumerate(counts[..., trace]):
            fleet = [pool for pool in range(3) for _ in range(min(fleet.count(pool), limits[pool]))]
            assert not at or offers.lasting_shares[at, 0, trace] * nodes == len(fleet)
            for pool in np.argsort(prices):
                fleet += [pool] * min(limits[pool] - fleet.count(pool), nodes - len(fleet))
            assert offers.shares[at, 0, trace] * nodes == len(fleet)
            paid = sum(prices[pool] for pool in fleet)
            assert offers.prices[at, 0, trace] * len(fleet) == pytest.approx(paid)


def test_assumed_pools_fail_as_often_as_one_does_and_with_the_stated_correlations():
    source, machines = MarketSource("aws"), aws_offer(None).machines
    source.choose_pools(PoolChoice(machines))
    market = source.fit(machines["c7i.2xlarge"])
    assert "0.6 between zones, and 0.8 within a zone" in market.description
    edges = np.append(np.linspace(0, 5, 21), 5.001)
    is_down = ~draw_paths(market, edges, 60_000, np.random.default_rng(0)).capacity[-1]
    assert is_down.mean(axis=1) == pytest.approx(0.5 / (20 + 0.5), rel=0.1)
    for pool, correlation in zip(market.pools[1:], np.corrcoef(is_down)[0, 1:], strict=True):
        assert correlation == pytest.approx(0.8 if pool.zone == "us-east-1a" else 0.6, abs=0.04)


def test_a_daily_rhythm_is_found_where_there_is_one():
    rng, hours = np.random.default_rng(0), np.arange(0, 240, 0.25)
    by_day = rng.random((len(hours), 50)) > np.where(hours % 24 < 12, 0.1, 0.01)[:, None]
    edges = np.append(hours, 240)
    cycle = fit_hazards(by_day, edges, cycle_hours=24).cycle
    assert cycle.factors_at(24 + 6)[1] > 4 * cycle.factors_at(18)[1]
    steady = fit_hazards(rng.random(by_day.shape) > 0.05, edges, cycle_hours=24).cycle
    assert steady.up_factors == pytest.approx([1] * 24, abs=0.15)


def outlook(name, price, young_hazard, old_hazard):
    return ZoneOutlook(name, AvailabilityHazards((0, 2), (young_hazard, old_hazard), (1, 1)), price)


def test_zones_are_ranked_by_price_by_age_and_by_what_a_move_costs():
    zones = [outlook("cheap", 0.2, 1, 1), outlook("steady", 0.25, 0.01, 0.01)]
    assert ZoneChooser(zones, Stakes(10, 0.05, 1)).ranked(0) == ["cheap", "steady"]
    assert ZoneChooser(zones, Stakes(10, 0.5, 1)).ranked(0) == ["steady", "cheap"]
    twins = ZoneChooser([outlook(name, 0.2, 1, 0.01) for name in "ab"], Stakes(10, 0.2, 1))
    twins.found_empty("a", 4)
    assert twins.ranked(5) == ["b", "a"]
    assert twins.better_than("a", 1, 5) == []


@pytest.mark.parametrize(
    ("price", "share", "stakes", "moves"),
    [
        (0.3, 1, Stakes(10, 0.1, 1), True),
        (0.3, 1, Stakes(0.2, 0.1, 1), False),
        (0.3, 1, Stakes(10, 0.1, 1, exposed_hours=5), False),
        (0.3, 1, Stakes(10, 0.1, 1, slack_hours=0.2), False),
        (0.2, 1, Stakes(10, 0.1, 1), False),
        (0.2, 0.5, Stakes(10, 0.1, 1), True),
    ],
)
def test_a_move_that_nothing_forces_must_pay_and_leave_time(price, share, stakes, moves):
    zones = ZoneChooser([assumed_outlook("here", price), assumed_outlook("there", 0.2)], stakes)
    assert zones.better_than("here", share, 1) == ["there"] * moves


def test_stand_ins_have_the_same_cpu_and_no_less_memory_or_speed():
    machines = aws_offer(None).machines
    for name in ("c7i.2xlarge", "c6a.8xlarge", "m7g.xlarge", "c6i.large"):
        own = machines[name]
        found = stand_ins(own, machines.values())
        assert found
        for other in found:
            assert other.name[1:3] == name[1:3] != other.name
            assert other.task_memory_bytes >= own.task_memory_bytes
            assert other.flops_per_second >= 0.95 * own.flops_per_second
    large = stand_ins(machines["c8g.24xlarge"], machines.values())
    assert large and not any("metal" in each.name for each in large)
    measured = replace(own.slowed(0.7), is_measured=True)
    assert stand_ins(measured, machines.values())[0].name == found[0].name
    assert stand_ins(machines["c5.large"], machines.values()) == ()
    assert stand_ins(machines["c7i.large"], machines.values(), "none") == ()
    others = stand_ins(machines["c5.large"], machines.values(), "any")
    assert others
    assert not any(has_same_cpu(other.name, "c5.large") for other in others)


def test_a_plan_with_no_history_lists_its_pools_and_keeps_them_in_its_file(tmp_path):
    advice = cm.optimize(
        square_chain(8, 15_000), machine="c7i.2xlarge", zones="b, US-EAST-1D", **SMALL
    )
    pools = advice.to_dict()["recommendation"]["pools"]
    assert pools[0]["machine"] == "c7i.2xlarge"
    assert {pool["zone"] for pool in pools} == {"us-east-1b", "us-east-1d"}
    advice.plan.save(tmp_path / "plan.json")
    plan = cm.Plan.load(tmp_path / "plan.json")
    assert plan == advice.plan
    assert [vars(pool) for pool in plan.pools] == pools == advice.pools
    others = {each.name for each in plan.pool_profiles}
    assert {pool.machine for pool in plan.pools} - {"c7i.2xlarge"} == others != set()


def test_spot_nodes_leave_the_primary_nodes_zone_only_where_the_traffic_pays():
    market = Scripted({"home": (0.05, 1, 2), "away": (0.3, 0, 0)})
    options = {
        "market": market,
        "primary": 1,
        "max_transient": 1,
        "simulations": 100,
        "store": "nodes",
        "model_error": 0,
    }
    program, linked = square_chain(4, 10_000), replace(MACHINE, network_bytes_per_second=1e8)
    slow = cm.optimize(program, machine=replace(linked, flops_per_second=2e8), **options)
    home, away = slow.plan.provisioning.zones
    assert (home.name, home.traffic_price) == ("home", 0)
    # The spot node is away for an hour, and may stay on a little.
    assert 0 < away.traffic_price <= slow.bill["transfer"] < 2 * away.traffic_price
    fast = cm.optimize(
        program, machine=replace(linked, flops_per_second=2e10, on_demand_price=0.5), **options
    )
    assert (fast.pools, fast.bill["transfer"]) == ([{"zone": "home", "machine": MACHINE.name}], 0)


def write_prices(path, prices):
    rows = [f"2026-01-{day:02},{key},{price}" for key, price in prices.items() for day in (1, 28)]
    path.write_text("\n".join(["time,zone,type,price", *rows]))
    return path


def test_a_history_of_several_types_gives_the_plan_its_type_and_its_stand_ins(tmp_path):
    prices = {
        "us-east-1a,c7i.2xlarge": 0.15,
        "us-east-1b,c7i.2xlarge": 0.12,
        "us-east-1b,m7i.2xlarge": 0.16,
        "us-east-1b,c6i.2xlarge": 0.3,
    }
    options = {"market": write_prices(tmp_path / "p.csv", prices), **SMALL}
    advice = cm.optimize(square_chain(8, 15_000), **options)
    assert [",".join(pool.values()) for pool in advice.pools] == [
        "us-east-1b,c7i.2xlarge",
        "us-east-1b,m7i.2xlarge",
        "us-east-1a,c7i.2xlarge",
    ]
    assert advice.plan.provisioning.spot_price == pytest.approx(0.12, rel=0.01)
    mixed = cm.optimize(square_chain(8, 15_000), machine="c7i.2xlarge", stand_ins="any", **options)
    assert "c6i.2xlarge" in {pool["machine"] for pool in mixed.pools}
    with pytest.raises(cm.CumulonError, match=r"no pool of r7i\.large; it has c6i"):
        cm.optimize(square_chain(8, 15_000), machine="r7i.large", **options)
    with pytest.raises(cm.CumulonError, match="no zone 'c'; it has us-east-1a, us-east-1b"):
        cm.optimize(square_chain(8, 15_000), zones="c", **options)


@pytest.mark.slow
def test_zones_that_leave_one_type_give_its_prices_to_no_other(tmp_path):
    prices = {"us-east-1a,c7i.large": 0.03, "us-east-1b,c7i.8xlarge": 0.6}
    market = write_prices(tmp_path / "p.csv", prices)
    for zone, machine in (("a", "c7i.large"), ("b", "c7i.8xlarge")):
        options = PlanOptions(market=market, zones=zone, **SMALL)
        problem, baseline, _ = prepare_problem(square_chain(8, 15_000), options).survey
        assert problem.transient_machine_for(baseline.machine).name == machine


def test_a_backtest_chooses_its_type_before_it_sees_the_prices_to_come(tmp_path):
    rows = ["time,type,price"]
    for day, prices in (("01", (0.1, 0.39)), ("20", (0.34, 0.02)), ("28", (0.34, 0.02))):
        rows += [f"2026-01-{day},{t}7i.2xlarge,{p}" for t, p in zip("cm", prices, strict=True)]
    (path := tmp_path / "p.csv").write_text("\n".join(rows))
    (fold,) = cm.backtest(square_chain(8, 15_000), market=path, folds=1, runs=2, **SMALL).folds
    assert fold.advice.transient_machine == "c7i.2xlarge"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zones": "eu-west-1a"}, "no zone of us-east-1.*--region eu-west-1"),
        (
            {"zones": "a", "market": "ec2-2014", "machine": "c1.medium"},
            "only be chosen from a hist",
        ),
        ({"zones": 3}, "names such as 'a,b', not 3"),
        ({"stand_ins": "all"}, "choose from same-cpu, any, none"),
    ],
)
def test_a_bad_choice_of_pools_is_named(options, message):
    with pytest.raises(cm.CumulonError, match=message):
        cm.optimize(square_chain(2, 1000), **options)


def test_in_the_game_the_omniscient_cost_is_the_least_of_all_schedules():
    game, is_up = Game(work=10, deadline=18), markov(18, 12, 0.3, 0.3).reshape(18, 2, 6)

    def least(trace):
        @cache
        def cost(step, left, place, wait):
            if not left or step == game.deadline:
                return 1e9 * bool(left)
            options = [cost(step + 1, left, None, 0)]
            for new, price in [("on demand", 3), *((z, 1) for z in np.flatnonzero(trace[step]))]:
                lag = wait if new == place else game.changeover
                options.append(price + cost(step + 1, left - (not lag), new, max(lag - 1, 0)))
            return min(options)

        return cost(0, game.work, None, 0)

    assert omniscient(game, is_up).tolist() == [least(is_up[..., at]) for at in range(6)]


def test_in_the_game_the_policy_never_misses_whether_it_sees_or_asks():
    game, trace = Game(work=24, deadline=36), markov(8000, 3, 0.15, 0.08)
    windows = Windows(game, trace, range(4000, 7900, 13))
    policy, least = Cumulon(windows, has_cycle=False), omniscient(game, windows.is_up)
    ours = policy.seeing(), policy.asking()
    rivals = [failover(windows, each(game, trace)) for each in (uniform_progress, greedy)]
    for games in (*ours, *rivals):
        assert not games.left.any()
        assert (games.cost >= least).all()
    seeing, asking = (games.cost.mean() for games in ours)
    # These zones have no memory, so there is nothing to learn by watching them.
    assert asking == pytest.approx(seeing, rel=0.01)
    assert seeing < 0.95 * rivals[0].cost.mean()


def test_where_losses_are_frequent_a_plan_aims_earlier_to_keep_its_time_limit(tmp_path):
    ticks = {
        "metadata": {"gap_seconds": 360},
        "data": (markov(4000, 1, 0.15, 0.1)[:, 0] * 1).tolist(),
    }
    (history := tmp_path / "ticks.json").write_text(json.dumps(ticks))
    options = {"market": history, "spot_price": 0.2, "max_transient": 8, "simulations": 200}
    advice = cm.optimize(square_chain(4, 10_000), machine=MACHINE, **options)
    limit_hours = advice.problem.time_limit_hours
    assert advice.plan.provisioning.time_limit_hours < limit_hours
    assert advice.outcomes.hours_p95 <= limit_hours
    assert advice.saving > 0.03
