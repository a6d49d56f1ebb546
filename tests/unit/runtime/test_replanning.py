"""A rented run whose nodes are slower or faster than its plan believes."""

import warnings
from dataclasses import replace
from functools import cache

import pytest

import cumulon as cm
from cumulon.optimizer.catalog.aws import aws_offer
from cumulon.optimizer.catalog.saved import data_folder, load_profiles
from cumulon.runtime.autoscale import speed_check
from cumulon.runtime.autoscale.replanner import Replanner
from cumulon.runtime.autoscale.saved_profile import save_measured
from cumulon.runtime.autoscale.speed_check import Correction, measure
from cumulon.runtime.scheduler.task_times import Setting, TaskTotals
from tests.support.helpers import assert_pinned_keys, hand_plan, same_bits
from tests.support.marks import slow
from tests.support.rented_simulator import UNLIMITED, RentedSimulator
from tests.support.simulator import Fault

# So slow that a tiny program takes hours, nearly all of them in products.
BELIEVED = cm.Machine(
    "c7i.2xlarge", "Guessed.", 4.0, 1, 2**32, 50, *[1e9] * 5, 0.02, 1e-4, spot_price=1.2
)
X = cm.random.normal(size=(48, 48), seed=0)
PROGRAM = cm.Program(Y=cm.tanh(cm.tanh(cm.tanh(cm.tanh(X @ X) @ X) @ X) @ X))
DEADLINE_HOURS = 2


@cache
def plan_with(**options):
    options = {"deadline": f"{DEADLINE_HOURS}h", "simulations": 100, "max_transient": 6} | options
    return cm.optimize(PROGRAM, machine=BELIEVED, market="aws", tile=8, **options).plan


def run(cluster, plan):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = cluster.run_plan(PROGRAM, plan)
    return result, [str(each.message) for each in caught]


@pytest.mark.parametrize(
    "options", [{"primary": 0}, slow({"spot_price": 5.0})], ids=["spot nodes", "on-demand nodes"]
)
def test_slow_nodes_are_joined_by_more_and_keep_the_deadline_and_the_bits(options, monkeypatch):
    cluster = RentedSimulator(monkeypatch, plan := plan_with(**options), slowdown=3)
    assert 3 * plan.forecast.hours > DEADLINE_HOURS
    result, (line,) = run(cluster, plan)
    (record,) = result.stats["replans"]
    assert_pinned_keys("run, replan", record)
    assert "3 times as long as planned" in line and "may miss" not in line
    assert cluster.hours < DEADLINE_HOURS and sum(cluster.most_nodes.values()) > plan.size.nodes
    assert record["expected_hours"] == pytest.approx(cluster.hours, rel=0.25)
    # The job under way was cut for other nodes. Here that costs a wave, and so calls the reserve.
    assert 0.8 < cluster.bill()["cost"] / record["expected_cost"] < 1.6
    assert same_bits(result["Y"], cm.run(PROGRAM, plan=plan, store="nodes")["Y"])


@pytest.mark.slow
def test_slow_nodes_keep_the_deadline_when_the_spot_nodes_go_for_good(monkeypatch):
    cluster = RentedSimulator(monkeypatch, plan := plan_with(primary=0), slowdown=3)
    send, offer = cluster.send, cluster.spot_offer

    def send_or_reclaim(command):
        if cluster.hours > 0.7 and cluster.spot_offer == offer:
            cluster.spot_offer = lambda _: offer(0)
            for node in cluster.spot_nodes:
                cluster.inflict(Fault("kill", node.address))
        send(command)

    cluster.send = send_or_reclaim
    result, _ = run(cluster, plan)
    assert result.stats["hits"] and cluster.most_nodes[True]
    assert cluster.hours < DEADLINE_HOURS


@pytest.mark.slow
def test_a_new_plan_stays_within_the_quotas_and_says_what_it_cannot_keep(monkeypatch):
    plan = plan_with(primary=0)
    quotas = UNLIMITED._replace(spot_nodes=plan.transient + 1, reserve_nodes=plan.reserve)
    cluster = RentedSimulator(monkeypatch, plan, 10, quotas)
    _, lines = run(cluster, plan)
    assert "It may miss its deadline" in lines[0]
    assert cluster.most_nodes[False] <= quotas.spot_nodes
    assert cluster.most_nodes[True] <= quotas.reserve_nodes


@pytest.mark.slow
def test_a_deadline_that_max_cost_cannot_pay_for_gets_no_reserve(monkeypatch):
    plan = plan_with(spot_price=5.0)
    cluster = RentedSimulator(monkeypatch, plan, 3, UNLIMITED._replace(cost=plan.forecast.cost))
    result, lines = run(cluster, plan)
    assert "It may stop at its max_cost" in lines[0]
    assert result.stats["replans"][0]["reserve"] == 0


def test_fast_nodes_get_a_new_forecast_and_the_next_plan_knows_them(monkeypatch):
    cluster = RentedSimulator(monkeypatch, plan := plan_with(primary=0), slowdown=1 / 4)
    result, (line,) = run(cluster, plan)
    (record,) = result.stats["replans"]
    assert "0.25 times as long" in line and not cluster.most_nodes[True]
    assert record["expected_hours"] == pytest.approx(cluster.hours, rel=0.2)
    known = aws_offer(None).machines[BELIEVED.name]
    assert known.is_measured and "the speed of products" in known.description
    assert known.flops_per_second / known.slots == pytest.approx(4 * 50, rel=0.03)


def test_a_run_as_planned_goes_on_and_a_failure_to_save_is_only_a_warning(monkeypatch):
    data_folder().mkdir(parents=True, exist_ok=True)
    (data_folder() / "profiles").write_text("a file is in the way")
    cluster = RentedSimulator(monkeypatch, plan := plan_with(primary=0), slowdown=1.15)
    result, (line,) = run(cluster, plan)
    assert line.startswith("the measured speeds were not saved") and result.stats["replans"] == []


def test_a_tiny_run_and_a_local_one_save_nothing(monkeypatch):
    plan = plan_with(primary=0)
    result, lines = run(RentedSimulator(monkeypatch, plan, slowdown=1e-4), plan)
    assert (result.stats["replans"], lines) == ([], [])
    monkeypatch.setattr(speed_check, "MIN_SECONDS", 0)
    monkeypatch.setattr(speed_check, "MIN_TASK_SECONDS", 0)
    cm.run(PROGRAM, plan=plan, store="nodes")
    assert load_profiles() == {}


MACHINE = replace(aws_offer("us-east-1").machines["c7i.2xlarge"].with_slots(1), task_seconds=1e-9)
MACHINE = replace(MACHINE, kernel_costs=None)
A = cm.placeholder((64_000, 8000))


def samples_of(program, streamed, *seconds):
    """Each job has run as 8 tasks. `seconds` has their busy and their waited time, by job."""
    layout = hand_plan(program, 2000, lambda _: (8, 1, 1)).layout(program.template)
    setting = Setting(layout, 1, frozenset(streamed), "transient")
    return {(setting, job): TaskTotals(8, 1, *each) for job, each in enumerate(seconds, 1)}


def test_a_run_that_is_bound_by_its_reads_measures_the_bucket_and_no_flops():
    program = cm.Program(Y=A @ cm.random.normal(size=(8000, 4), seed=0))
    found = measure(samples_of(program, {0}, (10, 90)), MACHINE)
    assert list(found.ratios) == ["bucket"]
    rate = found.applied_to(MACHINE).bucket.node_bytes_per_second
    assert rate == pytest.approx(64_000 * 8000 * 8 / 100, rel=0.05)
    save_measured(MACHINE, found, program.template)
    saved = load_profiles()[MACHINE.name]
    assert (saved.is_measured, saved.flops_per_second) == (False, MACHINE.flops_per_second)


def test_kernels_that_hardly_ran_are_not_judged():
    program = cm.Program(Y=A @ cm.placeholder((8000, 8000)), Z=A * A + A)
    product_seconds = 2 * 64_000 * 8000**2 / MACHINE.flops_per_second
    usual, slow_passes = (
        measure(samples_of(program, (), (product_seconds, 0), (seconds, 0)), MACHINE).ratios
        for seconds in (1, 3)
    )
    assert list(usual) == list(slow_passes) == ["products"]
    assert slow_passes["products"] == pytest.approx(1, abs=0.1)


def test_a_run_keeps_the_saved_speeds_that_it_did_not_measure():
    for ratios in ({"products": 2}, {"passes": 4}):
        save_measured(MACHINE, Correction(ratios, 10, 0), PROGRAM.template)
    saved = load_profiles()[MACHINE.name]
    assert saved.is_measured and saved.flops_per_second == MACHINE.flops_per_second / 2
    assert saved.elements_per_second == MACHINE.elements_per_second / 4


def test_slow_products_are_told_from_fast_passes():
    program = cm.Program(Y=A @ cm.placeholder((8000, 8000)), Z=A * A + A)
    believed = replace(MACHINE, flops_per_second=1e9, elements_per_second=1e6)

    def ratios(product_seconds, pass_seconds):
        samples = samples_of(program, (), (product_seconds, 0), (pass_seconds, 0))
        return measure(samples, believed).ratios

    layout = next(iter(samples_of(program, (), (0, 0))))[0].layout
    (flops, _), (packing, passes), _ = 8 * speed_check._kernel_seconds(layout, believed)
    assert flops == pytest.approx(2 * 64_000 * 8000**2 / 1e9, rel=0.05)
    found = ratios(3 * flops + packing / 2, passes / 2)
    assert found["products"] > 2.5 and found["passes"] < 0.7


@pytest.mark.parametrize("error", [0, 0.4])
def test_a_run_keeps_the_margin_that_its_plan_was_priced_with(error, monkeypatch):
    plan = plan_with(primary=0, model_error=error)
    layout = plan.layout(PROGRAM.template)
    replanner = Replanner(RentedSimulator(monkeypatch, plan, 1), layout, plan, plan.policy, 2)
    assert replanner.work_profile(1).workload.model_error == error
