"""Deadlines, machine types, delayed bids and the limits of memory and disk."""

import re
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest

import cumulon as cm
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from cumulon.optimizer.durations import parse_hours
from cumulon.optimizer.model.recovery import latest_finish_hours
from cumulon.plans.physical.store_policy import IO_POLICIES
from tests.support.helpers import price_records, write_history
from tests.support.marks import slow
from tests.support.paper import PAPER_TERMS, multiply_chain, rsvd_chain
from tests.unit.optimizer.support import (
    FlatMarket,
    find_market,
    plan_small,
    square_chain,
    workload_of,
)

CALM = FlatMarket(0.02)
QUICK = {"max_transient": 3, "simulations": 100, "one_bid": True}
TWICE = replace(C1_MEDIUM.slowed(0.5), name="twice", on_demand_price=0.25)


@pytest.mark.parametrize(
    ("duration", "hours"),
    [
        ("6h", 6),
        (" 90 Min", 1.5),
        ("1d12h", 36),
        ("2 hours 30m", 2.5),
        (timedelta(seconds=36), 0.01),
    ],
)
def test_a_duration_has_its_units(duration, hours):
    assert parse_hours("it", duration) == pytest.approx(hours)


@pytest.mark.parametrize("billing", ["fractional", "hourly"])
@pytest.mark.parametrize("hours", [slow(1.5), 4, slow(30)])
def test_the_baseline_is_the_cheapest_cluster_that_meets_the_deadline(hours, billing):
    machines = [C1_MEDIUM, TWICE]
    baseline = plan_small(
        CALM, machine=machines, primary=None, deadline=f"{hours}h", billing=billing, **QUICK
    ).baseline
    costs = [
        nodes * machine.on_demand_price * (np.ceil(time) if billing == "hourly" else time)
        for machine in machines
        for nodes in range(1, 5 if hours > 2 else 9)
        if (time := workload_of(square_chain(4, 20_000), nodes, 0, machine).unsynced_hours) <= hours
    ]
    assert baseline.hours <= hours
    assert billing == "hourly" or baseline.machine == "twice"
    assert baseline.cost <= 1.01 * min(costs)


@pytest.mark.parametrize("primary", [None, 2])
def test_a_deadline_that_no_cluster_meets_is_refused_with_the_shortest_one(primary):
    with pytest.raises(cm.CumulonError, match="no cluster meets the deadline of 2s") as refusal:
        plan_small(CALM, primary=primary, deadline="2s")
    (shortest,) = re.findall(r"shortest possible is (\S+),", str(refusal.value))
    advice = plan_small(CALM, primary=primary, deadline=shortest, **QUICK)
    assert 0.9 < advice.baseline.hours / advice.plan.deadline_hours <= 1


def test_a_deadline_holds_through_every_hit_and_may_take_more_primary_nodes():
    alone = plan_small(CALM, **QUICK).baseline.hours
    terms = {"deadline": timedelta(hours=1.0005 * alone), "max_transient": 30, "delta": 0.3}
    fixed, free = (plan_small(FlatMarket(0.01, 0.5), primary=n, **terms) for n in (3, None))
    for advice in (fixed, free):
        assert advice.outcomes.hours.max() <= advice.plan.deadline_hours
    assert not all(cell.meets_deadline for cell in fixed.grid)
    assert free.expected_cost <= fixed.expected_cost
    assert len(free.rival_grids) > 1
    assert free.plan.primary == free.primary >= free.baseline.primary


def test_a_deadline_assumes_that_a_loop_goes_on_to_max_iter():
    W = cm.placeholder((4096, 4096))

    def program(expected_iter):
        start, until = cm.placeholder((50_000, 4096)), lambda old, new: (new - old).max() < 1e-6
        loop = cm.iterate(lambda X: cm.tanh(X @ W), start, 40, until, expected_iter)
        return cm.Program(X=loop.state)

    terms = {"machine": "c1.medium", "market": CALM, "deadline": "2h", **QUICK}
    hopeful, full = (cm.optimize(program(n), **terms).baseline for n in (10, 40))
    assert hopeful.hours <= 0.5 < full.hours <= 2


def test_a_task_that_needs_a_whole_nodes_memory_gets_fewer_slots():
    tight = replace(C1_MEDIUM, slots=8)
    advice = plan_small(CALM, machine=tight, tile=2500, **QUICK)
    assert advice.slots < 8
    assert max(advice.workload.task_bytes) <= advice.plan.profiles[0].task_memory_bytes


def test_disks_that_are_too_small_rule_out_a_cluster():
    small = replace(C1_MEDIUM, disk_bytes=3e9)
    with pytest.raises(cm.CumulonError, match=r"needs .* of tiles at once"):
        plan_small(CALM, machine=small, primary=2)
    # A, and two copies each of two results.
    nodes = plan_small(CALM, machine=small, primary=None, deadline="9d", **QUICK).baseline.primary
    assert nodes * small.store_bytes >= 5 * 3.2e9 > (nodes - 2) * small.store_bytes


@pytest.mark.usefixtures("blank_charts")
def test_spot_nodes_that_could_not_hold_their_tiles_or_tasks_are_ruled_out(tmp_path):
    diskless = replace(C1_MEDIUM, name="diskless", disk_bytes=1e9)
    counts = {cell.transient for cell in plan_small(CALM, transient_machine=diskless).grid}
    assert 12 in counts
    assert not counts & {1, 2, 3}
    advice = plan_small(CALM, transient_machine=replace(diskless, memory_bytes=1e5), **QUICK)
    assert (advice.transient, "too small" in advice.reason) == (0, True)
    advice.save(tmp_path)


def test_spot_nodes_of_another_type_are_named_in_the_advice_and_the_plan():
    same, faster = (plan_small(CALM, transient_machine=each) for each in (None, TWICE))
    assert faster.expected_hours < 0.7 * same.expected_hours
    assert (same.plan.transient_machine, faster.plan.transient_machine) == ("c1.medium", "twice")
    assert f"{faster.transient} twice spot nodes" in " ".join(repr(faster).split())


def test_a_catalogue_gives_types_by_name_or_wildcard_and_flags_missing_spot_prices(tmp_path):
    (path := tmp_path / "types.csv").write_text(
        "InstanceType,vCPUs,MemoryGiB,Price,SpotPrice\n"
        "a.dear,2,16,0.50,\na.cheap,2,16,0.10,0\nb.cheapest,2,16,0.05,0.03\nt3.large,2,16,0.01,0.01\n"
    )
    for wanted, found in (
        ("a.*", "a.cheap"),
        (None, "b.cheapest"),
        ("A.dear, t3.large", "t3.large"),
    ):
        advice = plan_small(CALM, machine=wanted, catalog=path, **QUICK)
        assert advice.machine == found
        assert advice.to_dict()["profile"] == "estimated"
        assert "spot price" in " ".join(advice.warnings)
    for wanted, message in (("z.*", "no type in the catalogue"), ("z.big", "has no price for")):
        with pytest.raises(cm.CumulonError, match=message):
            plan_small(CALM, machine=wanted, catalog=path)


def test_a_real_catalogue_prices_the_preset_and_the_spot_nodes_keep_the_markets_type(shared):
    terms = {
        "catalog": shared / "catalog" / "aws_on_demand_2014.csv",
        "region": "us-east-1",
        **QUICK,
    }
    assert plan_small("ec2-2014", **terms).profile.on_demand_price == 0.13
    advice = plan_small("ec2-2014", machine="c3.*", **terms)
    assert (advice.machine[:3], advice.transient_profile.name) == ("c3.", "c1.medium")


def history_with_spikes(tmp_path, is_spike, days=35):
    hours = np.arange(days * 24 + 1)
    return write_history(tmp_path / "h.json", price_records(hours, 0.02 + is_spike(hours)))


def test_a_daily_cycle_keeps_spikes_at_their_hours(tmp_path):
    path = history_with_spikes(tmp_path, lambda hour: (hour % 24 == 3) & (hour // 24 % 5 > 0))
    paths = find_market(path, cycle="daily").sample(
        np.arange(0, 48, 0.5), 2000, np.random.default_rng(0)
    )
    chances = (paths.mean > 1).mean(axis=1)
    assert np.flatnonzero(chances).tolist() == [6, 7, 54, 55]
    assert chances[[6, 54]] == pytest.approx(0.82, abs=0.04)
    np.testing.assert_allclose(np.where(np.isinf(paths.peak), np.inf, paths.mean), paths.peak)


def test_a_weekly_cycle_keeps_spikes_on_their_days(tmp_path):
    path = history_with_spikes(tmp_path, lambda hour: hour % 168 == 50)
    paths = find_market(path, cycle="Weekly").sample(
        np.arange(0, 337, 12.0), 50, np.random.default_rng(0)
    )
    assert np.median(paths.peak > 1, axis=1).tolist() == [at % 14 == 4 for at in range(28)]
    assert paths.mean[4] == pytest.approx(0.02 + 1 / 12)
    with pytest.raises(cm.CumulonError, match="needs a history of 21 days"):
        find_market(history_with_spikes(tmp_path, lambda hour: 0 * hour, days=20), cycle="weekly")


def test_the_bid_waits_until_the_daily_peak_is_over(tmp_path):
    path = history_with_spikes(tmp_path, lambda hour: 2 * np.isin(hour % 24, [1, 2]))
    terms = {"machine": "c1.medium", "market": path, "cycle": "daily", "primary": 1}
    terms |= {"max_transient": 4, "simulations": 200, "one_bid": True}
    terms |= {"model_error": 0, "boot_time": "0s"}
    now, later = (cm.optimize(square_chain(5, 24_000), **terms, max_delay=d) for d in (None, "6h"))
    assert (now.delay_hours, later.plan.delay_hours) == (0, 3)
    assert later.p_hit < 0.02
    assert later.expected_cost < 0.95 * now.expected_cost
    spot_hours = later.expected_hours - 3
    assert later.on_demand_cost + later.spot_cost == pytest.approx(
        0.145 * 3 + (0.145 + 4 * 0.02) * spot_hours, rel=0.01
    )
    assert spot_hours == pytest.approx((later.baseline.hours - 3) / 5, rel=0.15)


def test_the_profile_fitted_to_rsvd_1_predicts_the_baseline_of_fifty_multiplies():
    hours = workload_of(multiply_chain(50), 3, 0).unsynced_hours
    assert 3 * 0.145 * hours == pytest.approx(28.31, rel=0.15)


def test_a_deadline_holds_for_a_hit_at_any_instant():
    terms = {"storage_primaries": True, "max_transient": 8, "simulations": 500}
    advice = cm.optimize(rsvd_chain(), **PAPER_TERMS, **terms, deadline="12.2h")
    syncs = advice.spot.cell.syncs if advice.spot else ()
    assert advice.outcomes.hours.max() <= latest_finish_hours(advice.workload, syncs) <= 12.2


@pytest.mark.parametrize(
    ("io_policy", "storage_primaries"),
    [(policy, number % 2 == 0) for number, policy in enumerate(IO_POLICIES)]
    + [slow(policy, number % 2 == 1) for number, policy in enumerate(IO_POLICIES)],
)
def test_every_store_policy_can_be_planned(io_policy, storage_primaries):
    terms = {"io_policy": io_policy, "storage_primaries": storage_primaries, "simulations": 100}
    advice = cm.optimize(rsvd_chain(), **PAPER_TERMS, **terms, max_transient=1)
    assert advice.expected_cost <= advice.baseline.cost


@pytest.mark.slow
def test_the_baseline_avoids_spilling_where_that_is_cheaper(shared):
    catalog = {"catalog": shared / "catalog" / "azure_vms.csv", "region": "eastus"}
    terms = catalog | {"machine": "Standard_D64pls_v6", "market": CALM, "max_transient": 1}
    three, eight, free = (
        cm.optimize(rsvd_chain(), **terms, simulations=100, primary=n, deadline="2h").baseline.cost
        for n in (3, 8, None)
    )
    assert three < 1.7
    assert free <= 1.01 * min(three, eight)


def test_what_ifs_mark_every_plan_that_could_be_late():
    A, X = cm.placeholder((20_000, 20_000)), cm.placeholder((20_000, 1024))
    loop = cm.iterate(
        lambda X: A @ X, X, 40, until=lambda a, b: abs(a - b).max() < 1, expected_iter=5
    )
    terms = {"machine": "c1.medium", "market": CALM, "primary": 3} | QUICK
    program = cm.Program(X=loop.state)
    alone = cm.optimize(program, **terms | {"market": FlatMarket(5)}).workload
    deadline = timedelta(hours=1.05 * latest_finish_hours(alone, ()))
    hostile, slow = cm.optimize(program, **terms, deadline=deadline).sensitivity
    for row, expected in ((hostile, True), (slow, False)):
        assert (
            row.meets_deadline is row.best_meets_deadline is row.baseline_meets_deadline is expected
        )


def test_a_baseline_whose_time_varies_is_priced_at_its_mean_bill_and_may_miss_sigma():
    terms = {"market": FlatMarket(5), "billing": "hourly", "task_spread": 0.025, "max_transient": 1}
    advice = cm.optimize(rsvd_chain(), **PAPER_TERMS | terms)
    assert advice.baseline.cost == pytest.approx(advice.baseline_outcomes.expected_cost, rel=0.002)
    assert advice.baseline.cost > 5.25
    assert any("no plan keeps the budget" in text for text in advice.warnings)


@pytest.mark.slow
def test_a_catalogues_messages_are_about_the_types_and_the_region_in_use(shared):
    terms = {
        "catalog": shared / "catalog" / "aws_on_demand_2014.csv",
        "market": shared / "prices" / "c1.medium_us-east-1b_2016.json",
        "machine": "c3.8xlarge",
        "primary": 2,
    } | QUICK
    near, far = (cm.optimize(rsvd_chain(), **terms, region=r) for r in ("us-east-1", "sa-east-1"))
    mismatch = "The on-demand prices are for sa-east-1, but the spot prices for us-east-1b."
    assert [text for text in far.warnings if text not in near.warnings] == [mismatch]
    assert "Sizes are guessed from the name for 1 type, such as c3.8xlarge." in near.warnings
    with pytest.raises(cm.CumulonError, match=r"catalogue .* has no price for 'c3.xlarg'"):
        cm.optimize(rsvd_chain(), **terms, region="us-east-1", transient_machine="c3.xlarg")
