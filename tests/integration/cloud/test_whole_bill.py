"""A plan's forecast against the meter, item by item. No test here depends on how long it takes."""

from dataclasses import replace

import pytest

import cumulon as cm
from cumulon.cloud.aws import fleet
from cumulon.cloud.aws.settings import Settings
from cumulon.optimizer.catalog.aws import aws_offer
from tests.integration.cloud.conftest import launch_spec
from tests.integration.cloud.mock_aws import REGION
from tests.support.marks import slow

CALM = {"interruptions_per_hour": 1e-6, "spot_price": 0.15, "simulations": 200, "model_error": 0}


@pytest.mark.parametrize("primary", [0, slow(1)])
def test_the_nodes_that_are_launched_cost_what_was_forecast_in_its_time(aws, monkeypatch, primary):
    aws.boots, aws.account.spot_price = lambda node: False, CALM["spot_price"]
    listed = aws_offer(None).machines["c7i.2xlarge"]
    machine = replace(listed, disk_bytes_per_second=listed.max_disk_bytes_per_second)
    A = cm.placeholder((100_000, 100_000))
    terms = CALM | {"store": "nodes" if primary else "bucket", "max_transient": 4}
    terms |= {} if primary else {"deadline": "100h"}
    plan = cm.optimize(cm.Program(Y=A @ A), machine=machine, primary=primary, **terms).plan
    now = fleet.time()
    monkeypatch.setattr(fleet, "time", lambda: now)
    nodes = fleet.Fleet(spec := launch_spec(Settings(region=REGION), plan))
    assert plan.transient and spec.machine.disk_mib_per_second > 125
    nodes.launch_primaries()
    nodes.launch(nodes.pools.spot)
    now += 3600 * plan.forecast.hours
    nodes.meter_head_cpu(0)
    nodes.close()
    bill = nodes.bill()
    assert bill["predicted_items"].keys() == bill["items"].keys()
    for item in ("on_demand", "spot", "disks", "addresses"):
        assert bill["items"][item] == pytest.approx(plan.forecast.bill[item], rel=0.03), item


@pytest.mark.slow
def test_outputs_that_come_back_are_billed_as_forecast_and_inputs_are_free(aws, job):
    program = cm.Program(Y=cm.tanh(cm.load("X.npy")[:, :2] + cm.asarray([1.0, 2.0])))
    plan = cm.optimize(program, machine=job.plan.profiles[0], primary=1, **CALM).plan
    with cm.EC2Cluster(plan, transient=0, region=REGION) as cluster:
        items = cm.run(program, cluster, plan=plan).stats["bill"]["items"]
    assert items["transfer"] == pytest.approx(48 * 2 * 8 / 2**30 * 0.09, rel=1e-9, abs=0)
    assert items["transfer"] == pytest.approx(plan.forecast.bill["transfer"], rel=1e-9, abs=0)
