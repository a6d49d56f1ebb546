"""A region's current prices are fetched and saved, and a launch takes no other region's."""

import json
from dataclasses import replace

import pytest
from werkzeug.wrappers import Response

import cumulon as cm
from cumulon.optimizer.catalog.aws import aws_offer
from cumulon.optimizer.catalog.saved import load_prices
from tests.support.helpers import assert_pinned_keys, price_page

FETCH = "market", "fetch", "--region", "eu-west-1"


def product(name, dollars, **changes):
    plain = {"operatingSystem": "Linux", "preInstalledSw": "NA", "tenancy": "Shared"}
    plain |= {"capacitystatus": "Used", "marketoption": "OnDemand", "regionCode": "eu-west-1"}
    terms = {"OnDemand": {"a": {"priceDimensions": {"b": {"pricePerUnit": {"USD": str(dollars)}}}}}}
    return {"product": {"attributes": plain | {"instanceType": name} | changes}, "terms": terms}


@pytest.fixture
def prices(aws):
    others = {"operatingSystem": "Windows", "tenancy": "Dedicated", "regionCode": "us-east-1"}
    aws.account.products = [product("c7i.2xlarge", 0.383), product("m5.large", 0.107)]
    aws.account.products += [product("c7i.2xlarge", 9, **{k: v}) for k, v in others.items()]
    aws.account.products += [product("p5.48xlarge", 98), product("c5.large", 0)]
    records = [
        {"InstanceType": "c7i.2xlarge", "AvailabilityZone": f"eu-west-1{zone}", "SpotPrice": price}
        | {"Timestamp": f"2026-12-{day}T00:00:00Z"}
        for zone, day, price in [("a", 30, 0.19), ("a", 29, 0.11), ("b", 28, 0.17)]
    ]
    page = Response(price_page(records, "")[1])
    aws.fault = lambda action, *_: action == "DescribeSpotPriceHistory" and page


def test_fetched_prices_are_those_of_later_plans(aws, prices, cli):
    assert_pinned_keys("market fetch, current", json.loads(cli(*FETCH, "--json").out))
    saved = load_prices("eu-west-1")
    assert saved.on_demand == {"c7i.2xlarge": 0.383, "m5.large": 0.107}
    assert saved.spot == {"c7i.2xlarge": 0.17}
    assert aws_offer(None).machines["c7i.2xlarge"].price_region == "eu-west-1"

    aws.account.denied = {"pricing:*"}
    assert "pricing:GetProducts" in cli(*FETCH).err and load_prices("eu-west-1") == saved


@pytest.mark.parametrize("flags", [["--out", "h.json"], ["--days", 3], ["--machine", "m5.large"]])
def test_half_of_a_historys_flags_are_refused(cli, flags):
    done = cli(*FETCH, *flags)
    assert done.status == 2 and "needs both" in done.err


@pytest.mark.slow
def test_a_launch_needs_its_own_regions_prices(aws, prices, job, cli):
    def refusal(**what):
        with pytest.raises(ValueError, match="max_hours") as error:
            cm.EC2Cluster(**what, max_cost=1, max_hours=0.01)
        return str(error.value)

    plan = replace(job.plan, profiles=(aws_offer(None).machines["c7i.2xlarge"],))
    remedy = "cumulon market fetch --region eu-west-1"
    assert remedy in refusal(machine="c7i.2xlarge", region="eu-west-1")
    assert "market fetch" not in refusal(plan=plan, region="us-west-2")
    cli(*FETCH)
    assert remedy not in refusal(machine="c7i.2xlarge", region="eu-west-1")
    assert remedy in refusal(plan=plan, region="eu-west-1")
