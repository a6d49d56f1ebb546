"""The whole cloud path, on mock instances that run their real start-up scripts."""

import json
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import pytest

import cumulon as cm
from cumulon.api import run
from cumulon.api.report_file import ReportFile
from cumulon.cloud.aws import fleet
from cumulon.cloud.aws.fleet_cluster import FleetCluster
from cumulon.cloud.run_log import RunLog
from cumulon.plans.provisioning import AvailabilityHazards, Provisioning
from cumulon.runtime.autoscale import autoscaler
from cumulon.runtime.autoscale.budget_guard import BudgetGuard
from cumulon.tiles.errors import RunError
from cumulon.tiles.units import format_dollars
from tests.integration.cloud.mock_aws import REGION
from tests.support import preloaded
from tests.support.helpers import WAIT_HERE, assert_pinned_keys, same_bits, text_of, until
from tests.support.marks import slow
from tests.support.metadata_mock import MetadataMock
from tests.support.settings import check_at_every_event, pass_to_every


def assert_nothing_left(aws):
    assert aws.remains == []


def assert_no_key_can_be_read(aws):
    """In what EC2 was told, and what it shows. Every node has had the run's key."""
    (key,) = {(node.folder / "run.key").read_text() for node in aws.nodes.values()}
    readable = [repr(aws.calls)]
    for node in aws.nodes.values():
        readable += node.script, aws.console_of(node)
        assert "distributed." not in aws.console_of(node)
    keys = [key, *((node.folder / "own.key").read_text() for node in aws.nodes.values())]
    assert not any(key.splitlines()[2] in text for key in keys for text in readable)


@pytest.mark.usefixtures("no_chart_library")
def test_a_run_from_s3_to_s3_through_a_hit(aws, job, cli, monkeypatch):
    shown = []
    monkeypatch.setattr(
        run, "progress_bar", lambda _, details: nullcontext(lambda _: shown.append(details()))
    )
    aws.start_dask_with([sys.executable])
    aws.client("s3").create_bucket(Bucket="work")
    aws.client("s3").upload_file("X.npy", "work", "X.npy")
    Path("ec2.toml").write_text(f'zone = "{REGION}b"\ndisk_gb = 70\n[tags]\nteam = "a; b $(c)"\n')
    flags = "--set", "path=s3://work/X.npy", "--out", "s3://work/out", "--hit-at", 0.6
    done = cli(*job.command, *flags, "--yes", "--json", "--report", "s3://work/run.html")
    assert done.status == 0, done.err
    assert_nothing_left(aws)
    stats = json.loads(done.out)
    page = text_of(fsspec.filesystem("s3").cat_file("work/run.html").decode())
    billed = format_dollars(stats["bill"]["cost"], stats["bill"]["cost"])
    assert f"It cost {billed}. Its plan had forecast $1.5" in page
    assert re.match(r"2 nodes \(1 transient\) \| \$0\.0\d+ spent \| ", shown[0])
    assert "Starting nodes" in page and "It lost nodes once" in page
    with fsspec.open(stats["outputs"]["Y"]) as file:
        assert same_bits(np.load(file), job.expected)
    assert fsspec.filesystem("s3").find("work/out") == ["work/out/Y.npy"]
    assert (stats["hits"], "Warning" in done.err) == (1, False), done.err
    assert_pinned_keys("run, bill", bill := stats["bill"])
    assert (bill["predicted_cost"], bill["zone"]) == (1.5, f"{REGION}b")
    assert (
        0.357 / 60 <= round(bill["on_demand_cost"], 9) <= 0.357 * max(bill["hours"], 1 / 60) + 1e-9
    )

    assert_no_key_can_be_read(aws)
    head, spot = aws.nodes.values()
    assert (head.is_spot, spot.is_spot) == (False, True)
    assert spot.form["InstanceMarketOptions.SpotOptions.MaxPrice"] == "0.200000"
    for node in (head, spot):
        assert len(node.script) < 16_000
        assert node.form["BlockDeviceMapping.1.Ebs.VolumeSize"] == "70"
        assert {"a; b $(c)", bill["run"]} < set(node.form.values())
        timer, *_, install = (
            c for c in aws.commands_of(node) if c.startswith(("shutdown -h +", "uv"))
        )
        assert timer in ("shutdown -h +195", "shutdown -h +196")
        assert f" numpy=={np.__version__} " in install and " s3fs==" in install
    own, drivers = aws.forms("AuthorizeSecurityGroupIngress")
    assert own["IpPermissions.1.Groups.1.GroupId"] == own["GroupId"]
    assert [drivers[f"IpPermissions.1.{key}"] for key in ("IpRanges.1.CidrIp", "ToPort")] == [
        "127.0.0.1/32",
        "8786",
    ]
    assert not any("Cidr" in key for key in own)


@pytest.mark.broad
def test_the_policy_replaces_a_noticed_node_and_a_failure_leaves_nothing(
    aws, job, at_step, monkeypatch
):
    # The policy has its own tests; so small a run would not pay for a new node.
    wanted = autoscaler.Provisioner.wanted
    monkeypatch.setattr(
        autoscaler.Provisioner, "wanted", lambda *given: (wanted(*given) and given[-1].nodes, 0)
    )
    check_at_every_event(monkeypatch)
    spells = AvailabilityHazards((0.0, 1.0), (0.1, 0.1), (1.0, 1.0))
    plan = replace(job.plan, provisioning=Provisioning(spells, 0.1, 0.05))
    observe = autoscaler.Autoscaler.observe

    def observe_until_replaced(self, coordinator):
        observe(self, coordinator)
        while coordinator.counts.hits and len(cluster.nodes) < 2:
            time.sleep(0.02)
            observe(self, coordinator)

    def give_notice():
        metadata.give_notice(120)
        until(lambda: cluster.connection.membership.noticed)
        metadata.deadline = None

    monkeypatch.setattr(autoscaler.Autoscaler, "observe", observe_until_replaced)
    at_step(7, give_notice)
    with MetadataMock() as metadata, pytest.raises(ValueError, match="negative"):
        aws.node_environment["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = metadata.address
        with cm.EC2Cluster(plan, region=REGION) as cluster:
            result = cm.run(job.program, cluster, plan=plan, out="out")
            where = cluster.connection.client.run(lambda: sys.modules["cumulon"].__file__)
            http = cluster.connection.client.run(
                lambda dask_worker: dask_worker.http_server.address
            )
            assert set(http.values()) == {"127.0.0.1"}
            # EC2 ends the noticed one itself, and may then not charge for it.
            assert len(aws.living) == 3
            (cm.asarray([[2]]) ** cm.asarray([[-1]])).compute(cluster)
    assert_nothing_left(aws)
    assert_no_key_can_be_read(aws)
    assert same_bits(np.load("out/Y.npy"), job.expected)
    assert (result.stats["notices"], result.stats["tiles_recomputed"]) == (1, 0)
    assert all(node[:6] == "tls://" and "cumulon.zip" in path for node, path in where.items())


@pytest.fixture
def fleets(aws, at_step, job, monkeypatch):
    """Those that were launched. The first runs out of money midway."""
    Path("ec2.toml").write_text(f'region = "{REGION}"\nmax_cost = 0.5\n')
    check_at_every_event(monkeypatch)
    fleets, init = [], fleet.Fleet.__init__
    monkeypatch.setattr(fleet.Fleet, "__init__", lambda *a: fleets.append(a[0]) or init(*a))

    def let_the_money_run_out():
        now = time.time() + 60
        monkeypatch.setattr(fleet, "time", lambda: now)
        now += fleets[0].limit().seconds_left - 14

    at_step(9, let_the_money_run_out)
    return fleets


@pytest.mark.broad
@pytest.mark.usefixtures("no_chart_library")
def test_max_cost_stops_a_run_that_then_goes_on(aws, job, cli, fleets, monkeypatch):
    living, write = [], ReportFile.write
    monkeypatch.setattr(ReportFile, "write", lambda *a: living.append(aws.remains) or write(*a))
    done = cli(*job.command, "--out", "out", "--yes", "--report", "run.html")
    assert_nothing_left(aws)
    assert done.status == 1 and "to stay within max_cost of $0.50" in done.err
    assert 0.49 < fleets[0].bill()["cost"] < 0.5 and "The bill is $0.49" in done.err
    (workdir,) = Path.cwd().glob("cumulon-stopped-*")
    assert f"--workdir {workdir} --resume" in done.err and not list(Path("out").iterdir())
    page, cost = text_of(Path("run.html").read_text()), fleets[0].bill()["cost"]
    assert living == [[]] and "All rented nodes were ended" in page
    assert f"It cost {format_dollars(cost, cost)}." in page and "Difference" not in page
    assert "max_cost of $0.50" in page and f"run.html --workdir {workdir} --resume" in page

    monkeypatch.setattr(fleet, "time", time.time)
    flags = "--workdir", workdir, "--resume", "--transient", 0
    done = cli(*job.command, "--out", "out", *flags, "--yes", "--json")
    assert same_bits(np.load("out/Y.npy"), job.expected)
    assert json.loads(done.out)["tiles_written"] <= 4 * 8
    assert_nothing_left(aws)


@pytest.mark.slow
@pytest.mark.usefixtures("fleets", "no_chart_library")
def test_ctrl_c_while_saving_at_the_limit_says_what_was_kept(aws, job, cli, monkeypatch):
    observe = BudgetGuard.observe

    def interrupt_once_some_is_saved(guard, coordinator):
        if any(Path().glob("cumulon-stopped-*/**/[!.]*.arrow")):
            raise KeyboardInterrupt
        observe(guard, coordinator)

    monkeypatch.setattr(BudgetGuard, "observe", interrupt_once_some_is_saved)
    stopped = cli(*job.command, "--out", "out", "--yes")
    assert_nothing_left(aws)
    (workdir,) = Path.cwd().glob("cumulon-stopped-*")
    *_, kept, command = stopped.err.splitlines()
    assert stopped.status == 130 and f"is kept in {workdir}." in kept
    monkeypatch.setattr(fleet, "time", time.time)
    monkeypatch.setattr(BudgetGuard, "observe", observe)
    done = cli(*shlex.split(command)[1:])
    assert "It went on from the work directory" in done.out, done.err
    assert same_bits(np.load("out/Y.npy"), job.expected)


@pytest.mark.usefixtures("no_chart_library")
@pytest.mark.parametrize("can_end", [True, False])
def test_nodes_that_never_come_up_are_reported_once_they_are_ended(
    aws, job, cli, monkeypatch, can_end
):
    def give_up(*_):
        raise RunError("no scheduler came up")

    aws.boots = lambda node: False
    monkeypatch.setattr(FleetCluster, "_await_scheduler", give_up)
    with monkeypatch.context() as broken:
        if not can_end:
            broken.setattr(fleet.Fleet, "close", lambda _: None)
        failed = cli(*job.command, "--out", "out", "--yes", "--report", "run.html")
    assert failed.status == 1 and failed.err.endswith("Error: no scheduler came up\n")
    if can_end:
        page = text_of(Path("run.html").read_text())
        assert "before it had computed anything. It cost $0.0" in page and "Timeline" not in page
    else:
        assert "ending the rented nodes comes first" in failed.err and not Path("run.html").exists()


def allow_detaching(aws, monkeypatch, bucket):
    pass_to_every(monkeypatch, RunLog, poll_seconds=0.1)
    aws.client("s3").create_bucket(Bucket=bucket)
    aws.add_instance_profile("driver")
    Path("ec2.toml").write_text(f'region = "{REGION}"\ninstance_profile = "driver"\n')


@pytest.mark.slow
def test_a_detached_run_that_fails_has_a_report(aws, job, cli, monkeypatch):
    allow_detaching(aws, monkeypatch, "failing")
    Path("bad.py").write_text(
        "import cumulon as cm\ndef program(): return cm.Program(L=cm.linalg.cholesky(-cm.eye(300)))"
    )
    machine = "--machine", "c7i.2xlarge", "--market", "aws", "--max-transient", 1
    flags = "--out", "s3://failing/out", "--report", "s3://failing/run.html", "--detach", "--yes"
    started = cli("run", "bad.py", "--cloud", "ec2.toml", *machine, *flags)
    assert started.status == 0, started.err
    followed = cli("cloud", "logs", "--cloud", "ec2.toml")
    assert followed.status == 1 and "report goes to s3://failing/run.html" in followed.out
    until(lambda: not aws.living)
    page = text_of(fsspec.filesystem("s3").cat_file("failing/run.html").decode())
    assert "The run did not finish" in page and "positive definite" in page and "It cost $" in page


@pytest.mark.broad
def test_a_detached_run_outlives_its_starter_and_ends_its_nodes(aws, job, cli, monkeypatch):
    allow_detaching(aws, monkeypatch, "detached")
    flags = "--out", "s3://detached/out", "--report", "s3://detached/run.html"
    started = cli(*job.command, *flags, "--detach", "--yes", "--json")
    assert started.status == 0, started.err
    Path("X.npy").unlink()
    followed = cli("cloud", "logs", "--cloud", "ec2.toml")
    assert followed.status == 0, followed.out + followed.err
    assert (
        "Y: s3://detached/out/Y.npy" in followed.out and "The plan predicted $1.50" in followed.out
    )
    assert "The report is in s3://detached/run.html" in followed.out
    assert b"Run of p.py" in fsspec.filesystem("s3").cat_file("detached/run.html")
    with fsspec.open("s3://detached/out/Y.npy") as file:
        assert same_bits(np.load(file), job.expected)
    until(lambda: not aws.living)
    assert_no_key_can_be_read(aws)
    assert_pinned_keys("run --detach", json.loads(started.out))
    log = json.loads(started.out)["log"]
    assert cli("cloud", "logs", log, "--region", REGION).out == followed.out
    assert_pinned_keys(
        "cloud down", json.loads(cli("cloud", "down", "--region", REGION, "--json").out)
    )
    assert_nothing_left(aws)


DRIVER = f"""{WAIT_HERE}
from functools import partial
from cumulon.cli import ec2_provider
from cumulon.cli.main import main
from cumulon.cloud.aws import fleet_cluster
from cumulon.cloud.aws.account.timing import FleetTiming
from cumulon.runtime.backends.dask import session

session.DaskSession.next_event = wait_here
if sys.argv.pop(1) == "starting":
    fleet_cluster.sleep = wait_here
timing = FleetTiming(straggler_seconds=float(sys.argv.pop(1)))
ec2_provider.Fleet = partial(ec2_provider.Fleet, timing=timing)
main()
"""


def driver_at(moment, job, straggler_seconds=120):
    driver = subprocess.Popen(
        [
            *preloaded.python(),
            "-c",
            DRIVER,
            moment,
            str(straggler_seconds),
            *job.command,
            "--out=o",
            "--yes",
        ],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    assert driver.stdout.readline() == "here\n", driver.stderr.read()
    return driver


@pytest.mark.parametrize("moment", ["starting", slow("running")])
def test_ctrl_c_is_a_clean_exit_and_leaves_no_instance(aws, job, moment):
    aws.boots = lambda node: moment == "running"
    with driver_at(moment, job) as driver:
        assert len(aws.living) == 2
        driver.send_signal(signal.SIGINT)
        assert driver.wait() == 130
        told = driver.stderr.read()
    assert "The bill is" in told and "Traceback" not in told
    assert "All rented nodes were ended" in told and "Nothing was kept" in told
    assert_nothing_left(aws)


@pytest.mark.broad
def test_nodes_end_themselves_when_the_driver_is_killed_and_down_finds_the_rest(aws, job, cli):
    ec2 = aws.client("ec2")
    (bystander,) = ec2.run_instances(ImageId="ami-00006", MinCount=1, MaxCount=1)["Instances"]
    replace(job.plan, primary=2, transient=0).save("plan.json")
    with driver_at("running", job) as driver:
        # As if a launch had been under way, and its instance hung while booting.
        _, head, other = aws.nodes.values()
        tags = [{"Key": "cumulon:run", "Value": aws.groups[0].name.removeprefix("cumulon-")}]
        tagging = [{"ResourceType": "instance", "Tags": tags}]
        ec2.run_instances(ImageId="ami-00006", MinCount=1, MaxCount=1, TagSpecifications=tagging)
        driver.kill()
    until(lambda: len(aws.living) == 2)
    assert not aws.forms("TerminateInstances")
    assert [aws.commands_of(node)[-1] for node in (head, other)] == ["shutdown -h now"] * 2
    assert_pinned_keys(
        "cloud list", found := json.loads(cli("cloud", "list", "--region", REGION, "--json").out)
    )
    (listed,) = found["runs"]
    assert (len(listed["instances"]), len(listed["security_groups"])) == (1, 1)
    assert cli("cloud", "down", "*", "--region", REGION).status == 2
    assert "with 1 instance." in cli("cloud", "down", "--cloud", "ec2.toml", "--yes").out
    assert (aws.living, aws.groups) == ([bystander["InstanceId"]], [])
    assert "Nothing of" in cli("cloud", "list", "--region", REGION).out
