"""Runs on real workers while pools refuse and zones die. The test moves the billing clock."""

import json
import threading
import time
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest

import cumulon as cm
from cumulon.cloud.aws import fleet, fleet_cluster
from cumulon.cloud.run_log import RunLog
from cumulon.runtime.autoscale import autoscaler, provisioner
from tests.integration.cloud.conftest import time_fleets
from tests.integration.cloud.mock_aws import REGION
from tests.integration.cloud.pools import (
    OTHER,
    OWN,
    A,
    B,
    C,
    machine_items,
    open_market,
    spot_pools,
    with_policy,
    with_pools,
)
from tests.support.helpers import same_bits, until
from tests.support.marks import slow
from tests.support.settings import check_at_every_event, pass_to_every

NEVER = threading.Event()


@pytest.fixture
def job(job, aws, monkeypatch):
    """Two spot nodes and a bucket, with two types in each of three zones."""
    bucket = f"pools-{uuid.uuid4().hex[:8]}"
    aws.client("s3").create_bucket(Bucket=bucket)
    aws.add_instance_profile(bucket)
    open_market(aws)
    job.settings, job.out = {"region": REGION, "instance_profile": bucket}, f"s3://{bucket}/out"
    Path("ec2.toml").write_text(f'region = "{REGION}"\ninstance_profile = "{bucket}"\n')
    job.nodes_plan = with_pools(job.plan)
    job.plan = replace(job.nodes_plan, store="bucket", primary=0, transient=2, syncs=(2,))
    check_at_every_event(monkeypatch)
    return job


@pytest.fixture
def clock(aws, monkeypatch):
    clock = SimpleNamespace(now=round(time.time()))
    aws.clock = lambda: clock.now
    clock.advance = lambda minutes: setattr(clock, "now", clock.now + 60 * minutes)
    monkeypatch.setattr(fleet, "time", aws.clock)
    # The mock's head shares this computer's processors, so it is taken as always busy.
    monkeypatch.setattr(fleet_cluster, "busy_cpu_seconds", partial(float, 1e9))
    return clock


def assert_result(job, path):
    x, w = np.load("X.npy"), cm.random.normal(0, 0.5, (6, 6), seed=0).compute()
    for _ in range(12):
        x = np.tanh(x @ w)
    with fsspec.open(path) as file:
        np.testing.assert_allclose(found := np.load(file), x, atol=1e-12)
    assert same_bits(found, job.expected)


def assert_billed_and_gone(aws, bill):
    assert aws.remains == []
    expected = machine_items(aws)
    assert {name: bill["items"][name] for name in expected} == pytest.approx(expected, rel=1e-9)
    assert bill["cost"] == pytest.approx(sum(bill["items"].values()))


def run_command(aws, job, cli):
    job.plan.save("plan.json")
    done = cli(*job.command, "--out", job.out, "--yes", "--json")
    assert done.status == 0, done.err
    stats = json.loads(done.out)
    assert_result(job, stats["outputs"]["Y"])
    assert_billed_and_gone(aws, stats["bill"])
    return stats, " ".join(done.err.split())


@pytest.mark.parametrize(
    ("capacity", "wanted", "pools"),
    [
        slow({(A, OTHER): 9}, 1, [(A, OTHER)]),
        slow({(C, OWN): 9, (C, OTHER): 9}, 1, [(C, OWN)]),
        slow({(A, OWN): 1}, 2, [(A, OWN)]),
        ({(B, OWN): 1, (B, OTHER): 1}, 3, [(B, OWN), (B, OTHER)]),
    ],
    ids=["next type", "next zone", "partial", "all three"],
)
def test_a_run_takes_what_the_pools_have(aws, job, cli, clock, at_step, capacity, wanted, pools):
    job.plan = replace(job.plan, transient=wanted)
    aws.market.capacity.update(capacity)
    aws.market.usual_capacity = 0

    def pass_time():
        clock.advance(20)
        aws.market.set_price(*pools[-1], 0.18)
        clock.advance(25)

    at_step(5, pass_time)
    stats, told = run_command(aws, job, cli)
    assert spot_pools(aws) == pools
    assert (f"going on with {len(pools)} of the {wanted} spot" in told) == (len(pools) < wanted)
    assert stats["bill"]["zones"] == list(dict.fromkeys([A, pools[0][0]]))
    for node in list(aws.nodes.values())[1:]:
        (worker,) = (line for line in aws.commands_of(node) if line.startswith("dask"))
        assert f"--nthreads {1 if node.pool[1] == OWN else 2} " in worker


@pytest.mark.parametrize(("minutes", "count"), [(90, 1), slow(10, 2)])
@pytest.mark.broad
def test_a_run_goes_on_in_another_zone_when_its_own_dies(
    aws, job, cli, clock, at_step, monkeypatch, minutes, count
):
    job.plan, fleets, init = replace(job.plan, transient=count), [], fleet.Fleet.__init__
    monkeypatch.setattr(fleet.Fleet, "__init__", lambda *a: fleets.append(a[0]) or init(*a))
    aws.market.capacity[B] = 0

    def end_zone():
        clock.advance(minutes)
        aws.end_zone(A)

    def pass_time():
        until(lambda: set(fleets[0].meter.living) == set(aws.living))
        clock.advance(30)

    at_step(5, end_zone)
    at_step(10, pass_time)
    stats, _ = run_command(aws, job, cli)
    assert spot_pools(aws) == [(A, OWN)] * count + [(C, OWN)] * count
    assert (stats["hits"] >= 1, stats["bill"]["zone"], stats["bill"]["zones"]) == (True, A, [A, C])
    assert aws.market.asked.count(B) == 1


@pytest.mark.slow
@pytest.mark.parametrize("zone", [A, B])
def test_bytes_between_the_primary_nodes_and_another_zone_are_billed(
    aws, job, clock, zone, monkeypatch
):
    # The policy has its own tests; so small a run would give its spot node back.
    monkeypatch.setattr(provisioner.Provisioner, "wanted", lambda *given: (given[-1].nodes, 0))
    plan = with_policy(job.nodes_plan, traffic_price=0.05)
    aws.market.capacity[A] = int(zone == A)
    with cm.EC2Cluster(plan, **job.settings) as cluster:
        assert [cluster.machine_of(node).name for node in cluster.nodes] == [OWN, OWN]
        stats = cm.run(job.program, cluster, plan=plan, out=job.out).stats
    assert_result(job, stats["outputs"]["Y"])
    assert_billed_and_gone(aws, cluster.bill())
    assert [node.pool[0] for node in aws.nodes.values()] == [A, zone]
    crossed_bytes = stats["bytes_to_primary"] + stats["bytes_to_transient"]
    assert crossed_bytes > 0
    charge = cluster.bill()["items"]["transfer"] - cluster.fleet.meter.egress_bytes / 2**30 * 0.09
    assert charge == pytest.approx((zone != A) * crossed_bytes / 2**30 * 0.02, rel=1e-6, abs=1e-18)


@pytest.mark.slow
def test_a_move_is_all_or_nothing_and_ends_the_nodes_elsewhere(aws, job, clock):
    aws.market.capacity.update({A: 1, (A, OWN): 0, B: 1, (B, OTHER): 0})
    with (
        pytest.warns(RuntimeWarning, match="1 of the 2"),
        cm.EC2Cluster(job.plan, **job.settings) as cluster,
    ):
        (old,) = cluster.nodes
        assert cluster.machine_of(old).name == OTHER
        assert (cluster.move(2, [B], NEVER), cluster.nodes, cluster.zone) == ([], [old], A)
        new = cluster.move(2, [B, C], NEVER)
        assert (set(cluster.nodes), len(new), cluster.zone) == (set(new), 2, C)
        assert cluster.machine_of(old) is None
        until(lambda: len(aws.living) == 3)
        stats = cm.run(job.program, cluster, plan=job.plan, out=job.out).stats
    assert aws.market.asked == [A, B, C] and spot_pools(aws) == [(A, OTHER), (C, OWN), (C, OWN)]
    assert_result(job, stats["outputs"]["Y"])
    assert_billed_and_gone(aws, cluster.bill())


@pytest.mark.slow
def test_a_run_leaves_its_reserve_for_spot_nodes_in_another_zone(
    aws, job, cli, at_step, monkeypatch
):
    replace(job.plan, transient=1).save("plan.json")
    aws.market.usual_capacity = 0
    time_fleets(monkeypatch, zone_retry_seconds=1)
    check_at_every_event(monkeypatch, patience_hours=1e-6)
    observe, is_open = autoscaler.Autoscaler.observe, threading.Event()

    def observe_until_moved(self, coordinator):
        observe(self, coordinator)
        while is_open.is_set() and not (spot_pools(aws) and len(aws.living) == 2):
            time.sleep(0.02)
            observe(self, coordinator)

    monkeypatch.setattr(autoscaler.Autoscaler, "observe", observe_until_moved)
    at_step(5, lambda: aws.market.capacity.update({(C, OWN): 1}) or is_open.set())
    done = cli(*job.command, "--out", job.out, "--yes", "--json")
    assert (done.status, aws.remains) == (0, []), done.err
    assert_result(job, f"{job.out}/Y.npy")
    nodes = [(node.pool[0], node.is_spot) for node in aws.nodes.values()]
    assert nodes[:3] == [(A, False), (A, False), (C, True)]


@pytest.mark.slow
def test_a_detached_run_changes_zone_and_down_removes_what_it_leaves(aws, job, cli, monkeypatch):
    pass_to_every(monkeypatch, RunLog, poll_seconds=0.1)
    replace(job.plan, transient=1).save("plan.json")

    def end_zone_at_the_hand_over(cluster):
        aws.end_zone(A)
        hand_over(cluster)

    hand_over = fleet_cluster.FleetCluster.hand_over
    monkeypatch.setattr(fleet_cluster.FleetCluster, "hand_over", end_zone_at_the_hand_over)
    started = cli(*job.command, "--out", job.out, "--yes", "--detach")
    assert started.status == 0, started.err
    followed = cli("cloud", "logs", "--region", REGION)
    assert followed.status == 0, followed.out + followed.err
    assert_result(job, f"{job.out}/Y.npy")
    assert spot_pools(aws) == [(A, OWN), (B, OWN)]
    until(lambda: not aws.living)
    cli("cloud", "down", "--region", REGION)
    assert aws.remains == []
