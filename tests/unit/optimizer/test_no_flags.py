"""A plan from the program alone: its bill, its range, its alternatives and its reasons."""

import math
import socket
from dataclasses import replace
from statistics import NormalDist
from unittest.mock import patch

import numpy as np
import pytest

import cumulon as cm
from cumulon.cli.commands.demo import paper_rsvd_1
from cumulon.optimizer.catalog.presets import find_machine
from cumulon.optimizer.model.error import MODEL_ERRORS, error_factors
from cumulon.optimizer.simulation.outcomes import even_deviations
from cumulon.plans.resources import BucketSpeed
from experiments.type_search import compare, gram, sample_of_types
from tests.unit.optimizer.support import COMPUTE_ONLY, FREE, NODE_EXTRAS, bucket_cost, square_chain

ITEMS = ["on_demand", "spot", "disks", "addresses", "requests", "storage", "transfer"]
CALM = {"market": "aws", "spot_price": 0.04, "interruptions_per_hour": 0}
CALM |= {"simulations": 1000, "max_transient": 1}
WORK_HOURS = 2 * 24_000**3 / 1e9 / 3600


@pytest.fixture(scope="module")
def rsvd():
    with patch.object(socket.socket, "connect", side_effect=AssertionError("it used the network")):
        return cm.optimize(paper_rsvd_1(), simulations=2000)


def assert_no_alternative_is_better(advice):
    for other in advice.alternatives:
        if other.is_in_time and other.p_within_budget >= min(0.9, advice.p_within_budget):
            assert advice.expected_cost <= other.expected_cost * (1 + 1e-9), other


def test_rsvd_1_saves_half_of_the_whole_bill(rsvd):
    assert (rsvd.primary, rsvd.store) == (0, "bucket")
    assert rsvd.saving >= 0.5 and rsvd.p_within_budget >= 0.9
    assert rsvd.hours_p95 <= 2 * rsvd.baseline.hours
    for bill, cost in ((rsvd.bill, rsvd.expected_cost), (rsvd.baseline.bill, rsvd.baseline.cost)):
        assert list(bill) == ITEMS
        assert sum(bill.values()) == pytest.approx(cost, rel=1e-12)
    assert rsvd.plan.forecast.bill == rsvd.bill
    assert rsvd.cost_range[0] < rsvd.expected_cost < rsvd.cost_range[1] == rsvd.cost_p95


def test_a_what_if_gives_one_plan_one_cost(rsvd):
    same = [w for w in rsvd.sensitivity if (w.transient, w.syncs) == (rsvd.transient, rsvd.syncs)]
    assert same and all(row.best_expected_cost == row.expected_cost for row in same)


def test_it_says_what_it_assumed_and_what_else_one_could_do(rsvd):
    text = " ".join(rsvd.assumptions)
    for fact in ("on 2026-07-20", "days old", "0.05 times an hour", "is assumed", "is estimated"):
        assert fact in text
    names = [other.name for other in rsvd.alternatives]
    assert names == ["on-demand", "one-machine", "all-spot-restart"]
    assert rsvd.alternatives[0].expected_cost == rsvd.baseline.cost
    assert_no_alternative_is_better(rsvd)


@pytest.mark.parametrize("rate", [0, 0.001])
def test_the_promise_holds_at_lower_rates_too(rsvd, rate):
    terms = {"machine": rsvd.profile, "simulations": 300, "max_transient": rsvd.transient}
    calm = cm.optimize(paper_rsvd_1(), interruptions_per_hour=rate, **terms)
    cell = rsvd.spot.cell
    runs = calm.simulator.play(rsvd.workload, cell.bid, cell.syncs, rsvd.spot.provisioning)
    assert runs.chance_within(rsvd.budget) >= 0.9
    assert 0.05 + runs.hours_p95 <= 2 * rsvd.baseline.hours


def test_a_small_program_takes_one_small_node_and_pays_to_download_its_output():
    advice = cm.optimize(cm.Program(Y=cm.asarray(np.ones((2**10, 1))) @ cm.ones((1, 2**17))))
    assert (advice.primary, advice.transient, advice.profile.slots <= 8) == (1, 0, True)
    assert advice.bill["transfer"] == pytest.approx(0.09)
    assert advice.command.endswith("--out results")
    assert_no_alternative_is_better(advice)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_no_alternative_that_keeps_the_promise_is_cheaper(seed):
    rng = np.random.default_rng(seed)
    program = square_chain(int(rng.integers(1, 5)), int(10 ** rng.uniform(3.5, 5.3)))
    terms = [{}, {"interruptions_per_hour": 0.02}, {"deadline": "30d"}][seed % 3]
    advice = cm.optimize(program, machine=sample_of_types(12, seed), simulations=1000, **terms)
    assert_no_alternative_is_better(advice)


@pytest.mark.slow
def test_the_pruned_search_agrees_with_the_exhaustive_one():
    assert max(compare(gram(), sample_of_types(40, 0)).values()) <= 1.02


def test_every_item_of_a_calm_run_by_hand():
    terms = CALM | {"model_error": 0, "primary": 0, "deadline": "100h"}
    advice = cm.optimize(square_chain(1, 24_000), machine=COMPUTE_ONLY, **terms)
    hours = 0.05 + WORK_HOURS
    assert (advice.transient, advice.expected_hours) == (1, pytest.approx(hours, rel=1e-3))
    assert advice.bill == pytest.approx(
        advice.bill
        | {"on_demand": 0.0208 * hours, "spot": 0.04 * hours, "addresses": 2 * 0.005 * hours}
        | {"disks": (50 + 16) * 0.08 / 730 * hours, "transfer": 0},
        rel=1e-3,
    )


@pytest.mark.parametrize(("lifetime_hours", "free_share"), [(0.9, 1), (1.1, 0)])
def test_aws_waives_a_node_that_it_reclaims_in_its_first_hour(lifetime_hours, free_share):
    terms = CALM | {"max_lifetime": f"{lifetime_hours}h", "capacity_wait": "100d"}
    terms |= {"machine": COMPUTE_ONLY, "primary": 1, "one_bid": True, "model_error": 0}
    spot_costs = {}
    for rule in ("aws", "per-second"):
        advice = cm.optimize(square_chain(1, 24_000), billing=rule, **terms)
        spot_costs[rule] = advice.examined.outcomes.bill.items()["spot"]
    assert spot_costs["per-second"] == pytest.approx(0.04 * (0.05 + lifetime_hours), rel=0.1)
    assert spot_costs["aws"] == pytest.approx((1 - free_share) * spot_costs["per-second"], abs=1e-9)


@pytest.mark.parametrize("error", [0.05, 0.25, 0.5])
def test_the_models_error_moves_no_mean(error):
    assert error_factors(error, even_deviations(100_000)).mean() == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("provenance", ["measured", "estimated"])
def test_the_range_and_the_budgets_chance_follow_the_models_error(provenance):
    machine = replace(COMPUTE_ONLY, is_measured=provenance == "measured")
    terms = CALM | {"spot_price": 1, "boot_time": "0s", "primary": 1, "store": "nodes"}
    advice, error = cm.optimize(square_chain(1, 24_000), machine=machine, **terms), MODEL_ERRORS
    assert error["measured"] < error["estimated"]
    log_factor = NormalDist(-(error[provenance] ** 2) / 2, error[provenance])
    ends = [WORK_HOURS * math.exp(log_factor.inv_cdf(share)) for share in (0.05, 0.95)]
    assert advice.hours_range == pytest.approx(ends, rel=0.01)
    costs = [(0.145 + NODE_EXTRAS) * hours + bucket_cost(advice) for hours in ends]
    assert advice.cost_range == pytest.approx(costs, rel=0.01)
    assert advice.p_within_budget == pytest.approx(log_factor.cdf(math.log(1.05)), abs=0.01)


def test_where_no_plan_is_safe_enough_a_cheaper_one_still_beats_the_baseline():
    terms = CALM | {"spot_price": 0.1, "primary": 1}
    advice = cm.optimize(square_chain(1, 24_000), machine=COMPUTE_ONLY, **terms)
    assert advice.transient == 1
    assert advice.alternatives[0].p_within_budget < advice.p_within_budget < 0.9
    assert any("cumulon calibrate" in text for text in advice.warnings)
    cells = {c.transient: (c, is_allowed) for n, c, is_allowed in advice.candidates() if n == 1}
    assert cells[0][0].p_within_budget == advice.alternatives[0].p_within_budget
    assert cells[1][1]


@pytest.mark.parametrize(
    ("bottleneck", "changes"),
    [
        ("cpu", {}),
        ("network", {"network_bytes_per_second": 1e4}),
        ("store", {"bucket": BucketSpeed(1e4, FREE, 0)}),
        ("disk", {"disk_bytes_per_second": 1e4}),
        ("memory", {"disk_bytes_per_second": 1e4, "memory_bytes": 7e9}),
    ],
)
def test_the_bottleneck_is_the_resource_that_was_made_scarce(bottleneck, changes):
    terms = CALM | {"spot_price": 1, "primary": 2, "store": "nodes", "tile": 2000}
    machine = replace(COMPUTE_ONLY, **changes)
    assert cm.optimize(square_chain(1, 24_000), machine=machine, **terms).bottleneck == bottleneck


def test_a_faster_disk_is_rented_only_where_it_pays():
    machine, terms = find_machine("c7i.2xlarge"), {"primary": 1, "spot_quota": 0}
    assert cm.optimize(square_chain(1, 10_000), machine=machine, **terms).disk_mib_per_second == 125
    fast, usual = (
        cm.optimize(paper_rsvd_1(), machine=each, **terms)
        for each in (machine, replace(machine, max_disk_bytes_per_second=None))
    )
    assert fast.plan.profiles[0].disk_mib_per_second == fast.disk_mib_per_second > 125
    assert fast.expected_cost < 0.8 * usual.expected_cost


QUICK = {"simulations": 100, "max_transient": 2}


def test_a_type_without_a_spot_price_can_be_named():
    advice = cm.optimize(square_chain(1, 24_000), machine="m8a.8xlarge", **QUICK)
    assert (advice.primary, advice.transient) == (1, 0)
    assert any("taken to be the on-demand price" in text for text in advice.warnings)


def test_a_profile_of_an_aws_type_gets_the_advisors_saving():
    listed = find_machine("c7g.large")
    own = replace(listed, on_demand_price=2 * listed.on_demand_price, spot_price=None)
    advice = cm.optimize(square_chain(1, 24_000), machine=own, **QUICK)
    assert advice.problem.market.start_price == pytest.approx(2 * listed.spot_price, rel=1e-3)


def test_types_that_primary_nodes_or_quotas_rule_out_are_counted():
    terms = {"machine": "c7g.large,c7g.xlarge,m8a.large", "primary": 1, "spot_quota": 3}
    advice = cm.optimize(square_chain(1, 24_000), **terms, **QUICK)
    assert any("leave out 1 type with no spot price" in text for text in advice.warnings)
    assert "no spot plan on 1 of the types" in advice.reason


def test_large_local_files_get_a_warning(tmp_path):
    np.lib.format.open_memmap(path := tmp_path / "X.npy", "w+", float, (1_250_000, 100))
    program = cm.Program(total=cm.load(path).sum())
    advice = cm.optimize(program, machine="c7g.large", store="nodes", **QUICK)
    assert any("954 MiB" in text and "adds 80 s" in text for text in advice.warnings)
