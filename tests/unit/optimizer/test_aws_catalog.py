"""The built-in catalogue, and what the user's own account adds to it."""

import csv
import json
import shutil
from dataclasses import replace
from datetime import date

import pytest

import cumulon as cm
from cumulon.optimizer.catalog import saved
from cumulon.optimizer.catalog.aws import CATALOG_FILE, aws_catalog, aws_offer, aws_types
from cumulon.optimizer.catalog.presets import find_machine
from cumulon.optimizer.catalog.shortlist import make_shortlist
from cumulon.plans.resources import ClusterPools, ClusterSize
from experiments.build_catalog import build
from tests.support.helpers import FIXTURES
from tests.unit.optimizer.support import square_chain

QUICK = {"simulations": 100, "max_transient": 2}
TODAY = date.today()


def names(machines=None, region=None):
    return {machine.name for machine in make_shortlist(machines, None, region).machines}


def test_the_shipped_file_is_what_the_script_builds(shared):
    types = shared / "catalog/aws_us-east-1_2026.csv"
    advisor, shipped = shared / "availability/spot-advisor-data.json", aws_catalog()
    assert build(types, advisor, shipped.prices_on, shipped.advisor_on).as_text() == (
        CATALOG_FILE.read_text("utf-8")
    )
    savings = json.loads(advisor.read_text())["spot_advisor"]["us-east-1"]["Linux"]
    with types.open() as file:
        for row in (row for row in csv.DictReader(file) if row["type"].startswith("r7g.")):
            machine, price = find_machine(row["type"]), float(row["on_demand_usd_hour"])
            assert (machine.slots, machine.on_demand_price) == (int(row["vcpus"]), price)
            share = 1 - savings[row["type"]]["s"] / 100
            assert machine.spot_price == pytest.approx(share * price, abs=1e-6)


def test_only_types_that_suit_a_worker_are_searched():
    searched = names()
    assert {"c7i.2xlarge", "x2idn.32xlarge", "c8a.large"} < searched
    for prefix in ("t3", "t4g", "g5", "p4", "inf", "trn", "f2", "c7i-flex", "a1", "hpc", "u-"):
        assert not any(name.startswith(prefix) for name in searched)
    assert not any("metal" in name for name in searched)
    assert names("M5.metal, c7g.*xlarge") >= {"m5.metal", "c7g.16xlarge"}
    with pytest.raises(cm.CumulonError, match="no type in the built-in catalogue matches"):
        names("zz*")


def test_speeds_follow_the_cpu_and_not_the_vcpus():
    old, threads, cores = (find_machine(f"{name}.2xlarge") for name in ("m5a", "m6a", "m7a"))
    assert old.slots == threads.slots == cores.slots == 8
    assert 2 * old.flops_per_second < threads.flops_per_second
    assert cores.flops_per_second / threads.flops_per_second == pytest.approx(2, rel=0.05)


def test_the_head_has_the_nodes_architecture():
    for name, listed in aws_types().items():
        head = ClusterPools.of([find_machine(name)], ClusterSize(0, 1)).head.machine.name
        assert head == ("t4g.small" if listed.cpu_maker == "aws" else "t3.small")


def test_fetched_prices_replace_the_built_in_ones_and_set_the_region():
    prices = {"c7g.large": 0.5, "m7g.large": 0.7}, {"c7g.large": 0.25}
    saved.save_prices(saved.RegionPrices("eu-west-1", TODAY, *prices))
    assert names() == names(region="EU-West-1b") == {"c7g.large", "m7g.large"}
    assert len(names(region="us-east-1")) > 500
    advice = cm.optimize(square_chain(1, 2000), **QUICK)
    assert (advice.profile.on_demand_price, advice.profile.price_region) == (0.5, "eu-west-1")
    assert f"eu-west-1, as fetched on {TODAY} (0 days old)" in advice.assumptions[0]
    with pytest.raises(cm.CumulonError, match=r"eu-west-1 did not offer c7i\.2xlarge"):
        names("c7i.2xlarge")


def test_saved_files_of_version_1_are_read_and_a_damaged_one_is_named():
    for kind in ("prices", "quotas"):
        (folder := saved.data_folder() / kind).mkdir(parents=True)
        shutil.copy(FIXTURES / f"{kind}-v1.json", folder / "eu-west-1.json")
    assert aws_offer(None).machines["c7g.large"].spot_price == 0.03
    assert saved.load_quotas("eu-west-1") == saved.Quotas("eu-west-1", date(2026, 12, 1), 32, None)
    (folder / "eu-west-1.json").write_text("{")
    with pytest.raises(cm.CumulonError, match=r"quotas/eu-west-1\.json"):
        cm.optimize(square_chain(1, 100))


def test_a_region_without_prices_is_planned_with_a_warning():
    (note,) = make_shortlist("c7g.large", None, "ap-south-1").notes
    assert note.endswith("cumulon market fetch --region ap-south-1")


def test_a_saved_profile_gives_its_speeds_but_not_its_price():
    listed = find_machine("c7g.4xlarge")
    slow = replace(listed.with_slots(4).slowed(2), is_measured=True, on_demand_price=9.0)
    saved.save_profile(slow)
    found = aws_offer(None).machines["c7g.4xlarge"]
    assert (found.slots, found.is_measured, found.on_demand_price) == (16, True, 0.58)
    assert found.flops_per_second == pytest.approx(listed.flops_per_second / 2)


def test_a_known_quota_bounds_the_plan():
    saved.save_quotas(saved.Quotas("us-east-1", TODAY, 5, 6))
    program, terms = square_chain(20, 10_000), {"machine": "r7g.*", "simulations": 100}
    terms["model_error"] = 0
    advice = cm.optimize(program, **terms)
    assert 0 < advice.transient * advice.profile.slots <= 5
    assert 0 < advice.reserve * advice.profile.slots <= 6 - 2
    assert advice.baseline.primary * find_machine(advice.baseline.machine).slots <= 6
    assert any("quota of 5 spot vCPUs" in text for text in advice.assumptions)
    assert "no room for a spot node" in cm.optimize(program, spot_quota=0, **terms).reason
    with pytest.raises(cm.CumulonError, match="quota of 6 on-demand vCPUs has no room for 1 node"):
        cm.optimize(program, machine="r7g.2xlarge")


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ({"market": "gcp"}, "the built-in catalogue is AWS's"),
        ({"spot_price": 0.1}, "the price is for one type"),
        ({"machine": "g5.xlarge"}, "has an accelerator"),
        ({"region": "../../etc"}, "not like AWS's"),
        ({"spot_quota": -1}, "spot_quota"),
    ],
)
def test_what_the_catalogue_cannot_answer_is_refused_with_its_cause(terms, cause):
    with pytest.raises(cm.CumulonError, match=cause):
        cm.optimize(square_chain(1, 100), **terms)
