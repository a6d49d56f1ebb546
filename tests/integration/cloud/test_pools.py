"""Which pools are asked, what a fleet's answer means, and the checks. No instance boots here."""

import io
import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import cumulon as cm
from cumulon.cloud.aws import transient_zones
from cumulon.cloud.aws.checks import check_launch
from cumulon.cloud.aws.findings import Findings
from cumulon.cloud.aws.fleet import Fleet
from cumulon.cloud.aws.launch_spec import make_launch_spec
from cumulon.cloud.aws.settings import Settings
from cumulon.cloud.aws.transient_zones import TransientZones
from cumulon.service.execution.providers import Ec2Provider, end_leftovers
from tests.integration.cloud.conftest import launch_spec
from tests.integration.cloud.mock_account import STANDARD_SPOT, refusal
from tests.integration.cloud.mock_aws import REGION
from tests.integration.cloud.mock_market import NO_CAPACITY
from tests.integration.cloud.pools import (
    OTHER,
    OWN,
    ZONES,
    A,
    B,
    C,
    open_market,
    profile,
    spot_pools,
    with_policy,
    with_pools,
)
from tests.support.marks import slow
from tests.unit.optimizer.support import square_chain

QUOTA = "MaxSpotInstanceCountExceeded"


@pytest.fixture
def plan(aws, job, monkeypatch):
    aws.boots = lambda node: False
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    open_market(aws)
    return with_pools(replace(job.plan, store="bucket", primary=0, transient=2))


@pytest.fixture
def retry_clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(transient_zones, "monotonic", lambda: clock.now)
    return clock


def opened(plan, **settings):
    """A fleet with its head, and its zones."""
    fleet = Fleet(launch_spec(Settings.of({"region": REGION} | settings), plan))
    steady = fleet.launch_primaries()
    return fleet, TransientZones(fleet, lambda: [n for n in fleet.meter.living if n not in steady])


def subnets_of(aws, *zones):
    found = aws.client("ec2").describe_subnets()["Subnets"]
    usual = {each["AvailabilityZone"]: each["SubnetId"] for each in found if each["DefaultForAz"]}
    return [usual[zone] for zone in zones]


def findings_for(plan, **settings):
    findings = Findings()
    spec = make_launch_spec(Settings.of({"region": REGION} | settings), plan, findings=findings)
    check_launch(spec, findings)
    return findings


def test_zones_are_asked_in_order_and_again_only_after_the_retry_time(aws, plan, retry_clock):
    fleet, zones = opened(plan, subnet=subnets_of(aws, C, B, A))
    aws.market.capacity.update(dict.fromkeys(ZONES, 0))
    assert zones.offer(2)[:2] == (2, 0.10)
    names, refused = zones.launch(2, "spot")
    assert (names, aws.market.asked, NO_CAPACITY in str(refused)) == ([], [A, B, C], True)
    assert (zones.offer(2).nodes, zones.may_ask("spot"), zones.may_ask("on-demand")) == (0, 0, 1)

    retry_clock.now += fleet.timing.zone_retry_seconds
    aws.market.capacity.update({B: 1, (B, OWN): 0, C: 9})
    aws.market.set_price(A, OWN, 0.16)
    fleet.refresh_prices()
    (held,), _ = zones.launch(2, "spot")
    assert zones.chooser.prices == {A: 0.13, B: 0.11, C: 0.12}
    assert (fleet.zone, spot_pools(aws), zones.offer(2)[:2]) == (B, [(B, OTHER)], (1, 0.15))

    # A zone that gave a part was not empty.
    assert zones.chooser.age_hours(B, 1) > zones.chooser.age_hours(C, 1)

    # It tops up only beside the node that it has, and is free at once when that is lost.
    retry_clock.now += fleet.timing.zone_retry_seconds
    assert zones.launch(1, "spot")[0] == [] and aws.market.asked[3:] == [B, B]
    fleet.terminate([held])
    assert zones.offer(2)[:2] == (2, 0.12)
    assert len(zones.launch(2, "spot")[0]) == 2 and aws.market.asked[5:] == [C]
    fleet.close()
    assert (fleet.bill()["zones"], aws.remains) == ([A, B, C], [])


@pytest.mark.parametrize(
    ("errors", "asked", "cause"),
    [
        ({OWN: QUOTA, OTHER: QUOTA}, {A}, QUOTA),
        slow({OWN: "PendingVerification", OTHER: NO_CAPACITY}, {A}, "still verifying"),
        slow({OWN: "InvalidFleetConfiguration", OTHER: "SpotMaxPriceTooLow"}, ZONES, "TooLow"),
        slow({OWN: NO_CAPACITY, OTHER: "UnauthorizedOperation"}, ZONES, NO_CAPACITY),
        slow({OWN: "InternalError", OTHER: "InternalError"}, {A}, "InternalError"),
    ],
)
def test_only_a_lack_of_capacity_leads_to_the_next_zone(aws, plan, errors, asked, cause):
    _, zones = opened(plan, subnet=subnets_of(aws, *ZONES))
    aws.market.errors = errors
    names, refused = zones.launch(2, "spot")
    assert (names, set(aws.market.asked), cause in str(refused)) == ([], set(asked), True)
    assert zones.offer(2).nodes == 0


@pytest.mark.slow
def test_an_error_that_no_wait_would_mend_ends_the_launch(aws, plan):
    aws.market.errors = dict.fromkeys((OWN, OTHER), "InvalidParameterValue")
    aws.add_instance_profile("pools-error")
    with pytest.raises(cm.CumulonError, match="spot instances: InvalidParameterValue"):
        cm.EC2Cluster(plan, region=REGION, instance_profile="pools-error")
    assert (aws.market.asked, aws.remains) == ([A], [])


def test_each_type_has_its_own_script_disk_and_image_within_one_price(aws, plan):
    fast = replace(profile("r7i.2xlarge", 3), disk_bytes_per_second=200 * 2**20)
    others = profile(OTHER, 2), fast, profile("m7g.2xlarge")
    fleet, zones = opened(replace(with_pools(plan, others=others), bid=None, transient=4))
    aws.market.capacity[A] = 1
    assert zones.launch(4, "spot")[1] is None
    nodes = {node.pool[1]: node for node in aws.nodes.values() if node.is_spot}
    # The fourth type takes a second fleet, since the first has tried only three.
    assert (len(nodes), aws.market.asked) == (4, [A, A])

    def each(read):
        return [read(nodes[name]) for name in (OWN, OTHER, "r7i.2xlarge", "m7g.2xlarge")]

    assert each(lambda node: node.script.partition("--nthreads ")[2][0]) == ["1", "2", "3", "1"]
    cpus = each(lambda node: aws.backend.amis[node.form["ImageId"]].architecture)
    assert cpus == [*["x86_64"] * 3, "arm64"]
    throughput, bid = "BlockDeviceMapping.1.Ebs.Throughput", "InstanceMarketOptions.SpotOptions"
    assert each(lambda node: node.form[throughput]) == ["125", "125", "200", "125"]
    assert each(lambda node: node.form.get(f"{bid}.MaxPrice")) == [None, *["0.357000"] * 3]
    fleet.refresh()
    assert fleet.addresses == {name: node.address for name, node in aws.nodes.items()}
    assert fleet.meter.hourly_cost() < fleet.spec.highest_hourly_cost


@pytest.mark.parametrize("is_listed", [True, slow(False)])
def test_a_fleet_whose_answer_is_lost_is_not_made_twice(aws, plan, is_listed):
    fleet, zones = opened(plan)
    lost = {"CreateFleet": 1, "DescribeInstances": int(not is_listed)}

    def lose_answer(action, _, answer):
        if lost.get(action) and answer():
            lost[action] -= 1
            return refusal("InternalError", 500)
        return None

    aws.fault = lose_answer
    assert sorted(zones.launch(2, "spot")[0]) == sorted(aws.living[1:])
    assert spot_pools(aws) == [(A, OWN)] * 2
    assert len({form["ClientToken"] for form in aws.forms("CreateFleet")}) == 1
    fleet.close()
    assert aws.remains == []


def test_a_refused_move_changes_nothing_and_the_reserve_stays_in_one_zone(aws, plan, retry_clock):
    fleet, zones = opened(plan, subnet=subnets_of(aws, *ZONES))
    (in_a,) = subnets_of(aws, A)
    aws.fault = lambda _, form, __: form.get("SubnetId") == in_a and refusal(NO_CAPACITY, 500)
    reserve = zones.launch(1, "on-demand")[0] + zones.launch(1, "on-demand")[0]
    assert [aws.nodes[name].pool for name in reserve] == [(B, OWN)] * 2

    aws.market.capacity.update({A: 1, (A, OTHER): 0, B: 0, C: 0})
    assert zones.move(2, ZONES, fleet.terminate) == zones.move(2, ZONES, fleet.terminate) == []
    assert (aws.market.asked, spot_pools(aws), fleet.zone) == ([A, B, C], [], B)
    # Its own zone may yet have a part.
    assert zones.offer(2).nodes == 2
    assert (zones.launch(2, "spot")[0], zones.offer(2).nodes) == ([], 0)

    retry_clock.now += fleet.timing.zone_retry_seconds
    aws.market.capacity[C] = 1
    moved = zones.move(2, ZONES, fleet.terminate)
    assert (aws.living[1:], fleet.zone) == (moved, C)
    assert spot_pools(aws) == [(C, OWN), (C, OTHER)]


@pytest.mark.parametrize(
    ("is_priced", "has_room", "home", "ranked"),
    [
        (False, True, C, [C]),
        slow(True, True, C, [C, B]),
        (True, False, B, [B, C]),
    ],
)
def test_spot_nodes_leave_the_primary_nodes_only_if_the_plan_has_priced_it(
    aws, job, plan, is_priced, has_room, home, ranked
):
    plan = with_pools(job.plan, (C, B))
    (in_c,) = subnets_of(aws, C)
    if not has_room:
        aws.fault = lambda _, form, __: form.get("SubnetId") == in_c and refusal(NO_CAPACITY, 500)
        aws.market.set_price(C, OWN, 0.09)
    fleet, zones = opened(with_policy(plan, (C, B), traffic_price=0.05) if is_priced else plan)
    assert (fleet.placement.zone, zones.chooser.ranked(0)) == (home, ranked)


def test_the_policy_is_told_the_price_with_the_traffic(aws, job, plan):
    _, zones = opened(with_policy(with_pools(job.plan, (C, B)), (C, B), traffic_price=0.05))
    aws.market.capacity[C] = 0
    assert zones.offer(1).price == 0.12
    zones.launch(1, "spot")
    assert zones.offer(1).price == pytest.approx(0.11 + 0.05)


@pytest.mark.parametrize(("zones", "home"), [(None, B), slow("c", C)])
def test_primary_nodes_take_the_cheapest_zone_where_the_plan_only_assumed_one(
    aws, plan, zones, home
):
    aws.market.set_price(B, OWN, 0.05)
    terms = {"primary": 1, "store": "nodes", "max_transient": 2, "simulations": 100}
    advice = cm.optimize(square_chain(2, 60_000), machine=OWN, zones=zones, **terms)
    spec = launch_spec(Settings(region=REGION), advice.plan)
    assert advice.transient and spec.placements[0].zone == home
    assert (len(spec.placements) == 1) == bool(zones)
    # The plan has priced no traffic, not even with the zone that it names.
    assert [spec.spot_placements(each) for each in spec.placements] == [
        [each] for each in spec.placements
    ]


def test_a_plan_for_named_zones_starts_nothing_elsewhere(aws, plan):
    plan = replace(with_pools(plan, (C, B)), only_zones=(B, C))
    aws.market.capacity.update({B: 0, C: 0})
    _, zones = opened(plan)
    assert zones.launch(1, "spot")[0] == []
    assert sorted(aws.market.asked) == [B, C]
    with pytest.raises(cm.CumulonError, match=f"--zones {B},{C}, and the run's subnets are in {A}"):
        launch_spec(Settings(region=REGION, zone=A), plan)


def test_a_plan_that_waits_for_its_best_zone_asks_the_others_only_to_leave_its_reserve(
    aws, plan, retry_clock
):
    known = with_policy(plan, (A, B)).provisioning
    known = replace(known, zones=(known.zones[0], replace(known.zones[1], is_fallback=True)))
    aws.market.capacity[A] = 0
    fleet, zones = opened(replace(plan, provisioning=known))
    assert (zones.launch(2, "spot")[0], aws.market.asked) == ([], [A])
    assert not (zones.offer(2).nodes or zones.may_ask("spot"))
    assert zones.launch(2, "on-demand")[0] and zones.offer(2).nodes == 2
    assert len(zones.move(2, [B], fleet.terminate)) == 2


def test_the_plans_zones_come_first_and_then_the_accounts_others(aws, plan):
    spec = launch_spec(Settings(region=REGION), with_pools(plan, (C, "us-east-1z", B)))
    assert [each.zone for each in spec.placements][:4] == [C, B, A, f"{REGION}d"]
    assert spec.spot_placements(spec.placements[0]) == spec.placements
    # The plan has not priced the traffic with a primary node.
    spec = launch_spec(Settings(region=REGION), with_policy(plan), 1)
    assert spec.spot_placements(spec.placements[1]) == [spec.placements[1]]


@pytest.mark.parametrize("means", ["down", slow("queue")])
def test_templates_that_a_crash_leaves_are_listed_and_removed(aws, plan, cli, means):
    fleet, zones = opened(plan)
    zones.launch(1, "spot")
    ec2, data = aws.client("ec2"), {"ImageId": "ami-00006"}
    ec2.create_launch_template(LaunchTemplateName=f"cumulon-{fleet.run}", LaunchTemplateData=data)
    fleet.end_instances()
    ec2.delete_security_group(GroupId=aws.groups[0].id)
    (listed,) = json.loads(cli("cloud", "list", "--region", REGION, "--json").out)["runs"]
    assert (len(listed["launch_templates"]), listed["instances"]) == (2, [])
    if means == "down":
        cli("cloud", "down", "--region", REGION)
    else:
        end_leftovers({"run": fleet.run, "region": REGION}, lambda: None)
    assert [each.name for each in aws.remains] == [f"cumulon-{fleet.run}"]


def test_the_checks_know_of_fleets_and_of_the_other_types(aws, plan):
    small = replace(profile("c7i.large"), memory_bytes=2**30)
    others = profile("m7i.4xlarge"), small, replace(small, name="q9.large")
    plan = with_policy(with_pools(plan, others=others))
    aws.add_instance_profile("pools-checks")
    aws.account.quotas[STANDARD_SPOT], aws.account.has_fleet_role = 16, False
    aws.account.denied = {"ec2:CreateFleet", "ec2:*eLaunchTemplate"}
    findings = findings_for(plan, zone=B, instance_profile="pools-checks")
    (problem,) = findings.problems
    assert "ec2:CreateFleet, ec2:CreateLaunchTemplate, ec2:DeleteLaunchTemplate" in problem.message
    assert '"ec2:CreateFleet"' in problem.command
    facts = "c7i.large: it has less memory", "q9.large", "3 zones", "takes 32", "ec2fleet.amazonaws"
    assert [fact in text for fact, text in zip(facts, findings.cautions, strict=True)] == [True] * 5


@pytest.mark.slow
def test_listed_subnets_must_share_a_vpc_and_each_have_a_route(aws, plan):
    ec2 = aws.client("ec2")
    vpc = ec2.create_vpc(CidrBlock="10.8.0.0/16")["Vpc"]["VpcId"]
    far = ec2.create_subnet(VpcId=vpc, CidrBlock="10.8.0.0/24", AvailabilityZone=B)["Subnet"]
    found = findings_for(plan, subnet=[*subnets_of(aws, A), far["SubnetId"]])
    told = " ".join(map(str, found.problems))
    assert "several VPCs" in told and f"{far['SubnetId']} has no route" in told


@pytest.mark.parametrize("subnet", [[], ["subnet-1", ""], [1]])
def test_a_list_of_subnets_needs_names(subnet):
    with pytest.raises(ValueError, match="subnet"):
        Settings.of({"subnet": subnet})


@pytest.mark.slow
def test_the_quote_names_the_other_types_and_zones(aws, job, plan, cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    with_policy(with_pools(job.plan, (C, B)), (C, B)).save("plan.json")
    Path("ec2.toml").write_text(f'region = "{REGION}"\nsubnet = {subnets_of(aws, *ZONES)}')
    told = " ".join(cli(*job.command, "--out", "out").err.split())
    for fact in (f"EC2, in {C}", "from $0.11 now, at most $0.20", OTHER, f"one of {C}, {B} at a"):
        assert fact in told


@pytest.mark.slow
def test_a_run_that_plans_first_counts_only_on_its_cloud_files_zone(aws, job, cli, monkeypatch):
    asked = []

    def optimize(_, **terms):
        asked.append(terms.get("zones"))
        raise cm.CumulonError("enough")

    monkeypatch.setattr(sys.modules[cm.optimize.__module__], "optimize", optimize)
    Path("ec2.toml").write_text(f'zone = "{B}"')
    for flags in ([], ["--zones", "c"], ["--market", "ec2-2014"]):
        assert "enough" in cli(*job.command[:2], "--cloud", "ec2.toml", "--out", "out", *flags).err
    assert asked == [B, "c", None]


@pytest.mark.slow
def test_the_queue_takes_other_types_and_avoids_a_zone_that_refused(aws, plan):
    provider = Ec2Provider(Settings(region=REGION), OWN, 10)
    homes = []
    aws.market.capacity.update({A: 0, (B, OWN): 0})
    for _ in range(2):
        (fleet,) = provider.prepare(2, 10).start.args
        steady = fleet.launch_primaries()
        TransientZones(fleet, list).launch(1, "spot")
        homes.append(aws.nodes[steady[0]].pool[0])
    assert (homes, spot_pools(aws)) == ([A, B], [(B, OTHER)])
