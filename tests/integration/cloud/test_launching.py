"""Refusals, limits and bad input. No instance boots here."""

import io
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from botocore.stub import ANY, Stubber

import cumulon as cm
from cumulon.cloud.aws import fleet, fleet_monitor
from cumulon.cloud.aws.account import ec2_api, firewall, tagged
from cumulon.cloud.aws.account.launch import LaunchRefused, launch
from cumulon.cloud.aws.fleet import Fleet
from cumulon.cloud.aws.settings import Settings
from tests.integration.cloud.conftest import launch_spec, time_fleets
from tests.integration.cloud.mock_account import refusal
from tests.integration.cloud.mock_aws import REGION
from tests.support.helpers import until
from tests.support.marks import slow

REQUEST = {"ImageId": "ami-1", "InstanceType": "c7i.2xlarge"}


@pytest.fixture(autouse=True)
def nothing_boots(aws, monkeypatch):
    aws.boots = lambda node: False
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")


@pytest.fixture
def stub(aws):
    """It also checks each request and answer against botocore's model of EC2."""
    with Stubber(aws.client("ec2")) as stubber:

        def expect(most, gives):
            asked = REQUEST | {"MinCount": 1, "MaxCount": most}
            asked |= {"ClientToken": ANY, "TagSpecifications": ANY}
            if isinstance(gives, str):
                stubber.add_client_error("run_instances", gives, expected_params=asked)
            else:
                instances = [{"InstanceId": f"i-{n}"} for n in gives]
                stubber.add_response("run_instances", {"Instances": instances}, asked)

        stubber.expect, stubber.tokens = expect, []
        stubber.client.meta.events.register(
            "provide-client-params.ec2.RunInstances",
            lambda params, **_: stubber.tokens.append(params["ClientToken"]),
        )
        yield stubber
        stubber.assert_no_pending_responses()


def launched(stub, count):
    names = []
    try:
        instances = launch(stub.client, REQUEST, {}, count, pauses_seconds=(0, 0, 0))
        names.extend(each["InstanceId"] for each in instances)
    except LaunchRefused as refused:
        return names, str(refused)
    return names, None


@pytest.mark.parametrize(
    "code",
    [
        *(f"Insufficient{what}Capacity" for what in ("Instance", "Volume", "Address")),
        "SpotMaxPriceTooLow",
    ],
)
def test_a_partial_launch_is_kept_and_the_rest_asked_for_once(stub, code):
    stub.expect(5, [1, 2, 3])
    stub.expect(2, code)
    assert launched(stub, 5) == (["i-1", "i-2", "i-3"], f"{code}: ")
    assert len(set(stub.tokens)) == 2


def test_a_quota_is_filled_by_halving(stub):
    quota = "MaxSpotInstanceCountExceeded"
    for most, gives in [(8, quota), (4, quota), (2, [1, 2]), (2, quota), (1, [3]), (1, quota)]:
        stub.expect(most, gives)
    assert launched(stub, 8) == (["i-1", "i-2", "i-3"], f"{quota}: ")


def test_too_many_at_once_are_all_started_in_smaller_requests(stub):
    for most, gives in [(5, "ResourceCountExceeded"), (2, [1, 2]), (2, [3, 4]), (1, [5])]:
        stub.expect(most, gives)
    assert launched(stub, 5) == ([f"i-{n}" for n in range(1, 6)], None)


@pytest.mark.parametrize(
    ("code", "remedy"),
    [
        ("PendingVerification", "sends an email"),
        ("AuthFailure.ServiceLinkedRoleCreationNotPermitted", "create-service-linked-role"),
    ],
)
def test_a_refusal_of_the_account_is_not_repeated_and_has_its_remedy(stub, code, remedy):
    stub.expect(4, code)
    assert remedy in launched(stub, 4)[1]


def test_throttling_is_retried_with_the_same_token(stub):
    for _ in range(2):
        stub.expect(2, "RequestLimitExceeded")
        stub.add_response("describe_instances", {"Reservations": []})
    stub.expect(2, [1, 2])
    assert launched(stub, 2) == (["i-1", "i-2"], None)
    assert len(set(stub.tokens)) == 1


def test_an_instance_that_ec2_does_not_know_yet_does_not_spare_the_others(stub):
    def ending(names, is_known=True):
        asked = {"InstanceIds": names}
        if is_known:
            stub.add_response("terminate_instances", {}, asked)
        else:
            stub.add_client_error(
                "terminate_instances", "InvalidInstanceID.NotFound", expected_params=asked
            )

    ending(["i-1", "i-2"], False)
    ending(["i-1"])
    ending(["i-2"], False)
    stub.add_response("describe_instances", {"Reservations": []})
    ending(["i-2"])
    tagged.end_instances(stub.client, "run", ["i-1", "i-2"], poll_seconds=0)
    stub.assert_no_pending_responses()


def fleet_of(job, primary=1, **settings):
    return Fleet(launch_spec(Settings(region=REGION, **settings), job.plan, primary))


def test_a_launch_whose_answer_is_lost_is_not_made_twice(aws, job):
    aws.fault = lambda action, _, answer: (
        action == "RunInstances" and answer() and refusal("InternalError", 500)
    )
    nodes = fleet_of(job, primary=2)
    assert nodes.launch_primaries() == aws.living
    assert len(aws.living) == len(aws.forms("RunInstances")) == 2
    nodes.close()
    assert aws.remains == []


@pytest.mark.parametrize(
    ("code", "after_launching"),
    [
        ("UnauthorizedOperation", False),
        slow("UnauthorizedOperation", True),
        slow("InternalError", False),
        ("InternalError", True),
        ("VcpuLimitExceeded", False),
        ("VcpuLimitExceeded", True),
    ],
)
@pytest.mark.broad
def test_with_room_for_4_and_a_call_that_raises_after_the_third_none_remains(
    aws, job, code, after_launching
):
    def fault(action, _, answer):
        if action == "RunInstances" and len(aws.nodes) >= 3:
            if len(aws.living) >= 4:
                return refusal("InstanceLimitExceeded")
            return (not after_launching or answer()) and refusal(code)
        return None

    aws.fault = fault
    with pytest.raises(cm.CumulonError, match=f"{code}|InstanceLimitExceeded"):
        cm.EC2Cluster(job.plan, primary=6, region=REGION)
    assert aws.most_living == 3 + after_launching
    assert aws.remains == []


def test_machines_that_start_but_never_connect_time_out_and_none_remains(aws, job, cli):
    Path("ec2.toml").write_text(f'region = "{REGION}"\nstart_timeout = 1')
    done = cli(*job.command, "--out", "out", "--yes")
    assert (done.status, "Error: timed out after 1 s" in done.err) == (1, True)
    assert (len(aws.nodes), aws.living, aws.groups) == (2, [], [])


def test_a_start_up_script_that_fails_ends_its_instance_and_the_wait(aws, job, monkeypatch):
    time_fleets(monkeypatch, starting_poll_seconds=0)
    aws.boots = lambda node: True
    (aws.folder / "bin" / "uv").write_text("#!/bin/sh\nexit 1")
    with pytest.raises(cm.CumulonError, match="ended while starting"):
        cm.EC2Cluster(job.plan, region=REGION)
    assert aws.remains == []


def test_an_instance_that_ec2_reclaims_early_is_free_but_for_its_disk(aws, job):
    fast = replace(job.plan.profiles[0], max_disk_bytes_per_second=1e9, disk_bytes_per_second=2**29)
    job.plan = replace(job.plan, profiles=(fast,))
    (nodes := fleet_of(job)).launch_primaries()
    (reclaimed, failed, _), _ = nodes.launch(replace(nodes.pools.spot, count=3))
    assert {n.form["BlockDeviceMapping.1.Ebs.Throughput"] for n in aws.nodes.values()} == {"512"}
    aws.end(reclaimed, reclaimed=True)
    aws.end(failed)
    nodes.close()
    items = nodes.bill()["items"]
    assert items["spot"] == pytest.approx(2 * nodes.spot_price_in(nodes.zone) / 60)
    assert items["disks"] == pytest.approx(4 * (50 * 0.08 + (512 - 125) * 0.04) / 730 / 60)


def test_a_zone_without_primary_nodes_gives_way_to_the_next_and_all_share_it(aws, job):
    nodes = fleet_of(job, primary=2)
    first, second = nodes.spec.placements[:2]
    aws.fault = lambda action, form, _: (
        form.get("SubnetId") == first.subnet
        and aws.nodes
        and refusal("InsufficientInstanceCapacity", 500)
    )
    nodes.launch_primaries()
    nodes.launch(replace(nodes.pools.spot, count=2))
    assert {each.pool.zone for each in map(nodes.meter.instances.get, aws.living)} == {second.zone}
    assert [aws.nodes[name].form["SubnetId"] for name in aws.living] == [second.subnet] * 4
    assert all(aws.nodes[nodes.head].address in aws.nodes[name].script for name in aws.living[1:])


@pytest.mark.filterwarnings("ignore:EC2 could not end")
def test_an_idle_cluster_is_ended_at_its_limit_although_ec2_fails_at_first(aws, job, monkeypatch):
    nodes = fleet_of(job, max_cost=1)
    nodes.launch_primaries()
    refusals = [refusal("RequestLimitExceeded", 503), type(refusal(""))("<html", 502)]
    aws.fault = lambda action, *_: action == "TerminateInstances" and refusals and refusals.pop()
    fleet_monitor.FleetMonitor(nodes, poll_seconds=0.01)
    now = fleet.time() + 60
    monkeypatch.setattr(fleet, "time", lambda: now)
    now += nodes.limit().seconds_left + 1
    until(lambda: not aws.groups)
    assert not aws.living and 0.99 < nodes.bill()["cost"] < 1


def test_the_nodes_timers_never_come_before_the_limit(job):
    nodes = Fleet(launch_spec(Settings(region=REGION, max_cost=3, max_hours=99), job.plan, 1, 50))
    nodes.launch_primaries()
    timer_seconds = nodes.startup.ends_by - nodes.launched
    assert timer_seconds / 3600 == pytest.approx(3 / (0.357 + 50 * 0.08 / 730 + 0.005))
    assert 0.99 * timer_seconds < nodes.limit().seconds_left < timer_seconds


def test_a_public_head_lets_in_only_the_address_that_the_service_tells(aws, job, monkeypatch):
    monkeypatch.setattr(firewall, "ADDRESS_SERVICE", aws.url)
    (nodes := fleet_of(job)).launch_primaries()
    aws.fault = lambda action, *_: action is None and type(refusal(""))("203.0.113.7\n")
    # Nothing is sent to this address.
    nodes.let_driver_in("54.0.0.1")
    rule = aws.forms("AuthorizeSecurityGroupIngress")[-1]
    assert rule["IpPermissions.1.IpRanges.1.CidrIp"] == "203.0.113.7/32"


@pytest.mark.parametrize(("answer", "status"), [("n\n", 1), ("\n", 1), ("", 2)])
def test_the_quote_comes_first_and_nothing_starts_without_a_yes(
    aws, job, cli, monkeypatch, answer, status
):
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    Path("ec2.toml").write_text(f'region = "{REGION}"\nmax_hours = 2\ndisk_gb = 73')
    done = cli(*job.command, "--out", "out")
    assert done.status == status
    # Two hours of 0.357 on demand, a bid of 0.20, and 0.008 + 0.005 for each disk and address.
    for fact in ("c7i.2xlarge", "at most $0.20", "expects $1.50", "costs at most $1.17"):
        assert fact in " ".join(done.err.split())
    assert all(action.startswith("Describe") for action, _ in aws.calls if action)


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ("max_cost = 0.001", [], "Raise it"),
        ("max_hours = 0.01", [], "no node could start"),
        ('image = "ami-00005"', [], "no x86_64 image"),
        ('subnet = "subnet-1"', [], "subnet-1"),
        ('zone = "us-east-1z"', [], "no default subnet"),
        ("", ["--detach"], "must be URLs"),
        ("", ["--scheduler", "127.0.0.1:1"], "not both"),
        ("", ["--out", "s3://no-such-bucket/out"], "bucket does not exist"),
        ("", ["--transient", 0, "--hit-at", 0.5], "hit_at needs"),
    ],
)
def test_what_could_not_run_is_refused_before_anything_starts(
    aws, job, cli, settings, flags, message
):
    Path("ec2.toml").write_text(f'region = "{REGION}"\n{settings}')
    done = cli(*job.command, "--out", "out", "--yes", *flags)
    assert (done.status, message in done.err) == (2, True), done.err
    assert (aws.nodes, aws.groups) == ({}, [])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"price_is_assumed": True}, "only assumed"), ({"name": "local"}, "instance type local")],
)
def test_a_profile_needs_a_real_type_and_price(job, change, message):
    with pytest.raises(ValueError, match=message):
        cm.EC2Cluster(machine=replace(job.plan.profiles[0], **change), region=REGION)


def test_every_region_is_searched_and_one_that_refuses_is_named(aws, job, cli, monkeypatch):
    fleet_of(job).launch_primaries()
    monkeypatch.setattr(ec2_api, "enabled_regions", lambda: ["eu-west-1", REGION])
    find_runs = tagged.find_runs

    def find_or_refuse(ec2):
        if ec2.meta.region_name == REGION:
            return find_runs(ec2)
        raise cm.CumulonError("not allowed")

    monkeypatch.setattr(tagged, "find_runs", find_or_refuse)
    done = cli("cloud", "list")
    assert "1 c7i.2xlarge" in done.out and "eu-west-1 was not searched" in done.err
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    assert (cli("cloud", "down").status, len(aws.living)) == (1, 1)
