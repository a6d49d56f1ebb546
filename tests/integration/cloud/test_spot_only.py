"""Runs with no primary node, on mock instances: a head machine, spot nodes and a bucket."""

import io
import json
import sys
import time
import uuid
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import pytest

import cumulon as cm
from cumulon.cli.program_file import load_program
from cumulon.cloud.aws import fleet, fleet_monitor
from cumulon.cloud.aws.bill import Meter
from cumulon.cloud.aws.head import choose_head
from cumulon.cloud.aws.settings import Settings
from cumulon.cloud.run_log import RunLog
from cumulon.plans.plan import Forecast
from cumulon.plans.provisioning import AvailabilityHazards, Provisioning
from cumulon.tiles.io.lease import Lease
from cumulon.tiles.io.traffic import Traffic
from tests.integration.cloud.conftest import QUICK, launch_spec, time_fleets
from tests.integration.cloud.mock_account import refusal
from tests.integration.cloud.mock_aws import REGION
from tests.support.helpers import hand_plan, same_bits, until
from tests.support.marks import slow
from tests.support.settings import check_at_every_event, pass_to_every

EXTRAS_RATE = 50 * 0.08 / 730 + 0.005
"""Of a disk and an address."""
HEAD_RATE = 0.0208 + 16 * 0.08 / 730 + 0.005


@pytest.fixture
def job(job, aws, monkeypatch):
    """Its plan is for a bucket and two spot nodes, and its input is in that bucket."""
    job.bucket = f"spot-{uuid.uuid4().hex[:8]}"
    job.s3 = aws.client("s3")
    job.s3.create_bucket(Bucket=job.bucket)
    job.s3.upload_file("X.npy", job.bucket, "X.npy")
    aws.add_instance_profile(job.bucket)
    aws.node_environment |= {"AWS_ACCESS_KEY_ID": "nodes", "AWS_SECRET_ACCESS_KEY": "of-nodes"}
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-users-secret")
    job.settings = {"region": REGION, "instance_profile": job.bucket}
    Path("ec2.toml").write_text(f'region = "{REGION}"\ninstance_profile = "{job.bucket}"\n')
    job.nodes_plan, job.out = job.plan, f"s3://{job.bucket}/out"
    job.plan = replace(job.plan, store="bucket", primary=0, transient=2, syncs=(2,))
    job.plan.save("plan.json")
    job.flags = "--set", f"path=s3://{job.bucket}/X.npy", "--out", job.out, "--yes", "--json"
    check_at_every_event(monkeypatch)
    time_fleets(monkeypatch, zone_retry_seconds=0.5)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    aws.s3_requests.clear()
    return job


@pytest.fixture
def fleets(monkeypatch):
    made, init = [], fleet.Fleet.__init__
    monkeypatch.setattr(fleet.Fleet, "__init__", lambda *a: made.append(a[0]) or init(*a))
    return made


def files_of(job):
    return [each["Key"] for each in job.s3.list_objects_v2(Bucket=job.bucket)["Contents"]]


def has_packs(job):
    return any(name.endswith(".arrow") for name in files_of(job))


def assert_finished(aws, job, logs=0):
    with fsspec.open(f"{job.out}/Y.npy") as file:
        assert same_bits(np.load(file), job.expected)
    left = files_of(job)
    assert [name for name in left if not name.endswith(".log")] == ["X.npy", "out/Y.npy"]
    assert len(left) == 2 + logs
    assert not job.s3.list_multipart_uploads(Bucket=job.bucket).get("Uploads")
    assert aws.remains == []


def refuse_spot(aws, times=10**9):
    refused = []

    def fault(action, form, _):
        if action == "CreateFleet" and len(refused) < times:
            refused.append(form)
            return refusal("InsufficientInstanceCapacity", 500)
        return None

    aws.fault = fault
    return refused


def spot_nodes(aws):
    return [node for node in list(aws.nodes.values()) if node.is_spot]


@pytest.mark.parametrize("count", [1, slow(2)])
@pytest.mark.broad
def test_a_run_from_s3_to_s3_loses_every_node(aws, job, cli, at_step, fleets, count):
    replace(job.plan, transient=count).save("plan.json")
    at_step(7, lambda: [aws.end(node.id) for node in spot_nodes(aws)])
    done = cli(*job.command, *job.flags)
    assert (done.status, "Warning" in done.err) == (0, False), done.err
    requests = list(aws.s3_requests)
    assert_finished(aws, job)
    stats, (head, *nodes) = json.loads(done.out), aws.nodes.values()
    assert stats["hits"] >= 1 and [node.is_spot for node in nodes] == [True] * 2 * count

    assert (head.form["InstanceType"], head.is_spot) == ("t3.small", False)
    assert head.form["CreditSpecification.CpuCredits"] == "unlimited"
    assert [c.split()[1] for c in aws.commands_of(head) if c.startswith("dask")] == ["scheduler"]
    assert {key for key, *what in requests if what[0] == "PUT" and ".arrow" in what[1]} == {"nodes"}
    assert "the-users-secret" not in repr(aws.calls) + "".join(n.script for n in (head, *nodes))

    # Every instance is billed for at least a minute.
    bill, hours = stats["bill"], max(stats["bill"]["hours"], 1 / 60) + 1e-9
    spot_price = fleets[0].spot_price_in(bill["zone"])
    assert 0.0208 / 60 - 1e-9 <= bill["on_demand_cost"] <= (0.0208 + 0.08) * hours
    assert 1 / 60 - 1e-9 <= bill["spot_cost"] / spot_price / len(nodes) <= hours
    extras_rate = HEAD_RATE - 0.0208 + len(nodes) * EXTRAS_RATE
    assert 1 / 60 - 1e-9 <= bill["disk_and_address_cost"] / extras_rate <= hours
    # The bill lacks the checks before the launch, and what the lost nodes had not reported.
    lists = sum("list-type" in path for _, _, path in requests)
    puts = lists + sum(method == "PUT" for _, method, _ in requests)
    gets = sum(method in ("GET", "HEAD") for _, method, _ in requests) - lists
    assert 0.7 < bill["request_cost"] / (puts * 0.005 / 1000 + gets * 0.0004 / 1000) <= 1
    assert 0 < bill["storage_cost"] < 4 * job.expected.nbytes / 2**30 * 0.023 / 730 * hours
    parts = bill["items"].values()
    assert (bill["cost"], bill["predicted_cost"]) == (pytest.approx(sum(parts)), 1.5)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--primary", 0]])
def test_with_no_capacity_at_launch_it_asks_again(aws, job, cli, flags):
    if flags:
        replace(job.nodes_plan, delay_hours=1).save("plan.json")
    Path("ec2.toml").write_text(Path("ec2.toml").read_text() + f'zone = "{REGION}a"')
    refused = refuse_spot(aws, times=3)
    done = cli(*job.command, *job.flags, *flags)
    assert done.status == 0 and "going on with 0 of the" in done.err, done.err
    assert_finished(aws, job)
    assert len(refused) == 3 and len(spot_nodes(aws)) == len(aws.nodes) - 1
    assert json.loads(done.out)["bill"]["predicted_cost"] == (None if flags else 1.5)


@pytest.mark.slow
@pytest.mark.parametrize("has_policy", [False, True])
def test_with_no_capacity_for_good_it_takes_on_demand_nodes(aws, job, cli, has_policy, monkeypatch):
    if has_policy:
        spells = AvailabilityHazards((0.0, 1.0), (0.1, 0.1), (1.0, 1.0))
        known = Provisioning(spells, 0.1, 0.001, time_limit_hours=0.002)
        replace(job.plan, provisioning=known).save("plan.json")
    else:
        check_at_every_event(monkeypatch, patience_hours=1 / 3600)
    refuse_spot(aws)
    done = cli(*job.command, *job.flags)
    assert done.status == 0, done.err
    assert_finished(aws, job)
    types = [node.form["InstanceType"] for node in aws.nodes.values()]
    assert types == ["t3.small", "c7i.2xlarge", "c7i.2xlarge"]
    bill = json.loads(done.out)["bill"]
    assert bill["spot_cost"] == 0 and bill["on_demand_cost"] > (2 * 0.357 + 0.02) / 60


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "hours"),
    [
        ("max_hours = 2", 2),
        # Enough is left for the head to wait a minute, but not for a node to start.
        ("max_cost = 0.5", 0.4975 / HEAD_RATE),
    ],
    ids=["hours", "cost"],
)
def test_a_limit_ends_a_run_that_waits_and_its_work_is_saved(
    aws, job, cli, at_step, fleets, monkeypatch, limit, hours
):
    settings = Path("ec2.toml").read_text()
    Path("ec2.toml").write_text(settings + limit + "\nmax_hours = 99" * ("cost" in limit))
    replace(job.plan, transient=1).save("plan.json")

    def lose_the_node_and_wait():
        until(lambda: has_packs(job))
        refuse_spot(aws)
        aws.end(spot_nodes(aws)[0].id)
        fleets[0].refresh()
        fleets[0].meter_head_cpu = lambda _: None
        now = fleets[0].launched + hours * 3600 - 14
        fleets[0].meter.head_cpu_reading = 0, now
        monkeypatch.setattr(fleet, "time", lambda: now)

    check_at_every_event(monkeypatch, patience_hours=99)
    at_step(7, lose_the_node_and_wait)
    done = cli(*job.command, *job.flags)
    told = " ".join(done.err.split())
    assert done.status == 1 and f"to stay within {limit.split()[0]}" in told, told
    assert f"--workdir {job.out}.cumulon-work --resume" in told
    assert aws.remains == [] and fleets[0].bill()["cost"] < 0.5

    monkeypatch.setattr(fleet, "time", time.time)
    aws.fault = lambda *_: None
    stats = json.loads(cli(*job.command, *job.flags, "--resume").out)
    assert stats["resumed"] and stats["tiles_written"] < 12 * 8
    assert_finished(aws, job)


@pytest.mark.slow
def test_if_the_head_dies_nothing_is_left_and_the_run_resumes(aws, job, cli, at_step):
    at_step(7, lambda: until(lambda: has_packs(job)) and aws.end(aws.living[0]))
    done = cli(*job.command, *job.flags)
    told = " ".join(done.err.split())
    assert done.status == 1 and f"--workdir {job.out}.cumulon-work --resume" in told, told
    assert "The bill is" in told and aws.remains == []
    assert "--resume" in cli(*job.command, *job.flags).err and len(aws.nodes) == 3

    stats = json.loads(cli(*job.command, *job.flags, "--resume").out)
    assert stats["resumed"] and stats["tiles_written"] < 12 * 8
    assert_finished(aws, job)


@pytest.mark.slow
def test_a_detached_run_replaces_its_nodes_and_resumes_after_its_heads_death(
    aws, job, cli, monkeypatch
):
    pass_to_every(monkeypatch, RunLog, poll_seconds=0.1)
    pass_to_every(monkeypatch, Lease, expiry_seconds=1)
    flags = *job.flags, "--set", "steps=100", "--detach"
    program = load_program(Path("p.py"), ["steps=100"])
    plan = hand_plan(program, 6, lambda _: (4, 1, 1), transient=2)
    plan = replace(
        job.plan, **{k: getattr(plan, k) for k in ("program", "fingerprint", "structure")}
    )
    plan.save("plan.json")
    job.expected = cm.run(program, plan=replace(plan, syncs=()))["Y"]

    started = cli(*job.command, *flags)
    assert started.status == 0, started.err
    assert "2 c7i.2xlarge, 1 t3.small" in cli("cloud", "list", "--region", REGION).out
    until(lambda: has_packs(job))
    aws.end(aws.living[0])
    until(lambda: not aws.living)
    followed = cli("cloud", "logs", "--region", REGION)
    assert followed.status == 1 and "--resume" in followed.err

    started = cli(*job.command, *flags, "--resume")
    assert started.status == 0, started.err
    for node in spot_nodes(aws)[2:]:
        aws.end(node.id)
    followed = cli("cloud", "logs", json.loads(started.out)["run"], "--region", REGION)
    assert followed.status == 0, followed.out + followed.err
    assert "It went on from the work directory" in followed.out and len(spot_nodes(aws)) == 6
    until(lambda: not aws.living)
    cli("cloud", "down", "--region", REGION)
    assert_finished(aws, job, logs=2)


@pytest.mark.slow
def test_in_python_a_store_that_nodes_cannot_reach_is_refused_or_loses_nothing(aws, job, at_step):
    with cm.EC2Cluster(job.plan, transient=1, **job.settings) as cluster:
        for places in ({}, {"out": "out"}, {"out": job.out, "workdir": "work"}):
            with pytest.raises(ValueError, match=r"pass through this computer.*s3://bucket"):
                cm.run(job.program, cluster, plan=job.plan, **places)
        aws.denied_keys.add("nodes")
        with pytest.raises(ValueError, match=r"the nodes cannot write.*instance_profile"):
            cm.run(job.program, cluster, plan=job.plan, out=job.out)
        assert files_of(job) == ["X.npy"] and not list(Path().glob("*work"))

        unpriced = replace(job.plan, profiles=())
        at_step(7, lambda: aws.end(aws.living[0]))
        with (
            pytest.warns(RuntimeWarning, match="passes through this computer"),
            pytest.raises(cm.CumulonError, match=r"--workdir .*cumulon-stopped-\w+ --resume"),
        ):
            cm.run(job.program, cluster, plan=unpriced)
    assert aws.remains == []
    (workdir,) = Path().glob("cumulon-stopped-*")
    result = cm.run(job.program, workdir=workdir, resume=True)
    assert result.stats["resumed"] and same_bits(result["Y"], job.expected)


@pytest.mark.slow
def test_a_bucket_beside_a_primary_node_needs_no_head_machine(aws, job, cli):
    job.nodes_plan.save("plan.json")
    done = cli(*job.command, *job.flags, "--store", "bucket", "--hit-at", 0.5)
    assert done.status == 0, done.err
    assert_finished(aws, job)
    assert [node.form["InstanceType"] for node in aws.nodes.values()] == ["c7i.2xlarge"] * 2
    assert json.loads(done.out)["bill"]["predicted_cost"] is None


@pytest.mark.slow
def test_nodes_that_cannot_start_fail_the_launch(aws, job, monkeypatch):
    time_fleets(monkeypatch, starting_poll_seconds=0)
    aws.boots = lambda node: aws.node_environment.update(BROKEN="1" * node.is_spot) or True
    (aws.folder / "bin" / "uv").write_text('#!/bin/sh\ntest -z "$BROKEN"')
    with pytest.raises(cm.CumulonError, match="ended while starting: no node came up"):
        cm.EC2Cluster(job.plan, **job.settings)
    assert aws.remains == []


def test_nodes_are_ended_once_ec2_shows_that_the_head_is_gone(aws, job):
    aws.boots = lambda node: False
    timing = replace(QUICK, running_poll_seconds=0)
    nodes = fleet.Fleet(launch_spec(Settings(**job.settings), job.plan), timing=timing)
    nodes.launch_primaries()
    nodes.launch(nodes.pools.spot)
    nodes.boot_seconds = 1
    aws.end(nodes.head)
    fleet_monitor.FleetMonitor(nodes, poll_seconds=0.01)
    until(lambda: not aws.groups)
    assert not aws.living


@pytest.mark.parametrize(
    ("has_profile", "flags", "message"),
    [
        (True, ["--out", "out"], "out.cumulon-work is not in S3"),
        slow(True, ["--workdir", "memory://work"], "such as s3://bucket/results"),
        (False, [], "Set instance_profile"),
        slow(False, ["--plan", "nodes.json", "--primary", 0], "Set instance_profile"),
        (True, ["--plan", "nodes.json", "--store", "bucket", "--workdir", "w"], "w is not in S3"),
        slow(True, ["--store", "nodes"], "needs at least one"),
    ],
)
def test_a_store_that_nodes_could_not_reach_is_refused_before_anything_starts(
    aws, job, cli, has_profile, flags, message
):
    job.nodes_plan.save("nodes.json")
    if not has_profile:
        Path("ec2.toml").write_text(f'region = "{REGION}"')
    done = cli(*job.command, *job.flags, *flags)
    assert (done.status, message in " ".join(done.err.split())) == (2, True), done.err
    assert (aws.nodes, aws.groups, files_of(job)) == ({}, [], ["X.npy"])


def test_the_quote_has_the_head_the_reserve_and_what_passes_through_here(
    aws, job, cli, monkeypatch
):
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    monkeypatch.setattr("cumulon.cli.ec2_provider.FEW_BYTES", 0)
    Path("ec2.toml").write_text(Path("ec2.toml").read_text() + "max_hours = 2")
    told = " ".join(cli(*job.command, "--out", "out", "--workdir", job.out).err.split())
    most = 2 * (HEAD_RATE + 2 * 0.8 * 0.05 + 2 * 0.2 + 2 * 0.357 + 4 * EXTRAS_RATE)
    for fact in (
        "1 head t3.small on demand",
        "2 transient c7i.2xlarge on demand, if spot",
        f"costs at most ${most:.2f}, and its use of S3",
        "of inputs are sent from this computer",
        "of outputs pass through this computer",
    ):
        assert fact in told
    assert not aws.nodes


GRAM = """
import cumulon as cm

def program(path: str):
    X = cm.load(path)
    return cm.Program(Y=X.T @ X)
"""


@pytest.mark.parametrize("is_remote", [True, slow(False)])
def test_a_streamed_input_needs_no_disk(aws, job, cli, monkeypatch, is_remote):
    # With a disk's unit so small, this input stands for one of 1,536 GB.
    monkeypatch.setattr("cumulon.plans.disks.GB", 1000)
    monkeypatch.setattr(cm.Machine, "tile_memory_bytes", lambda *_: 1000)
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    np.save("X.npy", np.ones((96_000, 2)))
    job.s3.upload_file("X.npy", job.bucket, "X.npy")
    Path("p.py").write_text(GRAM)
    path = f"path={f's3://{job.bucket}/' * is_remote}X.npy"
    plan = hand_plan(load_program(Path("p.py"), [path]), 48_000, lambda _: (1, 1, 1), transient=2)
    replace(plan, store="bucket", primary=0, profiles=job.plan.profiles).save("plan.json")
    Path("ec2.toml").write_text(Path("ec2.toml").read_text() + "max_cost = 5")
    told = " ".join(cli(*job.command, "--set", path, "--out", job.out).err.split())
    assert f"each node's {'50' if is_remote else '2,309'} GB disk" in told


@pytest.mark.parametrize(
    ("machine", "driver_gib", "head", "price"),
    [("c7i.2xlarge", 0, "t3.small", 0.0208), ("c6g.2xlarge", 5, "t4g.large", 0.0672)],
)
def test_the_head_suits_the_nodes_image_and_the_drivers_data(
    aws, job, machine, driver_gib, head, price
):
    aws.boots = lambda node: False
    plan = replace(job.plan, profiles=(replace(job.plan.profiles[0], name=machine),))
    settings = Settings(**job.settings, disk_gb=900)
    nodes = fleet.Fleet(launch_spec(settings, plan, head_bytes=driver_gib * 2**30))
    nodes.launch_primaries()
    nodes.launch(nodes.pools.spot)
    first, spot = (node.form for node in list(aws.nodes.values())[:2])
    assert (first["InstanceType"], first["ImageId"]) == (head, spot["ImageId"])
    head_gb = 16 + 4 * driver_gib
    sizes = [int(form["BlockDeviceMapping.1.Ebs.VolumeSize"]) for form in (first, spot)]
    assert sizes == [head_gb, 900]
    assert nodes.spec.steady_hourly_cost == pytest.approx(price + head_gb * 0.08 / 730 + 0.005)


def test_the_bill_of_ten_hours_of_a_head_and_a_bucket():
    head = choose_head("x86_64", 0)
    meter = Meter(0.1, 900, head)
    meter.begin("head", head.pool, 0)
    meter.traffic = Traffic(s3_gets=10**6, s3_puts=10**5)
    meter.store(730 * 2**30, 3600)
    meter.store(0, 3 * 3600)
    # The baseline of a t3.small is 0.4 vCPUs. Time since the last reading counts as busy.
    for busy_hours, read_at_hours, surplus_hours in [
        (3, 10, 0),
        (7, 10, 3),
        (3, 9, 1),
        (99, 10, 16),
    ]:
        meter.head_cpu_reading = busy_hours * 3600, read_at_hours * 3600
        extras = 10 * 16 * 0.08 / 730, 10 * 0.005
        expected = 0.208 + 0.05 * surplus_hours, 0, *extras, 0.4 + 0.5, 2 * 0.023, 0
        assert meter.bill(10 * 3600) == pytest.approx(expected)


def test_the_default_max_cost_pays_for_on_demand_nodes_to_do_all_the_work(job):
    plan = replace(job.plan, forecast=Forecast(0.5, 0.6, 8.0, 10.0))
    spec = launch_spec(Settings(**job.settings), plan)
    opening_rate = HEAD_RATE + 2 * spec.placements[0].spot_price + 2 * EXTRAS_RATE
    assert spec.max_cost == pytest.approx(0.6 + 10 * 2 * (0.357 + EXTRAS_RATE) + opening_rate / 4)
