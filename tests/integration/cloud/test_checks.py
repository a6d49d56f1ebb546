"""Accounts with each problem, and with all of them, get one message and start nothing."""

import json
import re
import shlex
import time
import uuid
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import cumulon as cm
from cumulon.cloud.aws.checks.quotas import quota_of
from cumulon.cloud.aws.settings import Settings, read_settings
from cumulon.optimizer.catalog.saved import load_quotas
from cumulon.plans.provisioning import AvailabilityHazards, Provisioning
from cumulon.service.execution.providers import Ec2Provider
from tests.integration.cloud.mock_account import STANDARD_ON_DEMAND, STANDARD_SPOT
from tests.integration.cloud.mock_aws import REGION
from tests.support.helpers import assert_pinned_keys
from tests.support.marks import slow

CHECK = "cloud", "check", "--cloud", "ec2.toml"
WITH_RESERVE = Provisioning(AvailabilityHazards((0.0, 1.0), (0.1, 0.1), (1.0, 1.0)), 0.1, 0.05, 2)


@pytest.fixture
def case(aws, job, cli):
    """A launch that would work: a head, two spot nodes and a reserve of two, of 8 vCPUs each."""
    aws.boots, name = lambda node: False, f"checked-{uuid.uuid4().hex[:8]}"
    aws.client("s3").create_bucket(Bucket=name)
    aws.add_instance_profile(name)
    case = SimpleNamespace(aws=aws, account=aws.account, name=name, out=f"s3://{name}/out")
    case.plan = replace(job.plan, store="bucket", primary=0, transient=2, provisioning=WITH_RESERVE)
    case.settings, case.workdir = {"region": REGION, "instance_profile": name}, f"s3://{name}/work"

    def command(*words):
        case.plan.save("plan.json")
        Path("ec2.toml").write_text("\n".join(f"{k} = {v!r}" for k, v in case.settings.items()))
        return cli(*words, "--out", case.out, "--workdir", case.workdir)

    case.check = lambda *flags: command(*CHECK, "--plan", "plan.json", *flags)
    case.check_without_plan = lambda: command(*CHECK)
    case.launch = lambda: command(*job.command, "--yes")
    return case


def lonely_subnet(case, block="10.9.0.0/24"):
    ec2 = case.aws.client("ec2")
    case.vpc = ec2.create_vpc(CidrBlock="10.9.0.0/16")["Vpc"]["VpcId"]
    made = ec2.create_subnet(VpcId=case.vpc, CidrBlock=block, AvailabilityZone="us-east-1a")
    case.settings["subnet"] = made["Subnet"]["SubnetId"]


def small_subnet(case):
    lonely_subnet(case, "10.9.0.0/28")
    case.plan = replace(case.plan, transient=11)


def subnet_without_public_addresses(case):
    lonely_subnet(case)
    ec2, in_vpc = case.aws.client("ec2"), [{"Name": "vpc-id", "Values": [case.vpc]}]
    gateway = ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
    (table,) = ec2.describe_route_tables(Filters=in_vpc)["RouteTables"]
    ec2.create_route(
        RouteTableId=table["RouteTableId"], DestinationCidrBlock="0.0.0.0/0", GatewayId=gateway
    )


def far_bucket(case):
    where = {"LocationConstraint": "eu-west-1"}
    case.aws.client("s3").create_bucket(Bucket=f"{case.name}-eu", CreateBucketConfiguration=where)
    case.workdir = f"s3://{case.name}-eu/work"


def setting(**values):
    return lambda case: case.settings.update(values)


def account(**values):
    return lambda case: vars(case.account).update(values)


def quota(code, vcpus):
    return lambda case: case.account.quotas.update({code: vcpus})


def priced(**changes):
    def change(case):
        case.plan = replace(case.plan, profiles=(replace(case.plan.profiles[0], **changes),))

    return change


def due_in(hours):
    def change(case):
        at = time.time() + hours * 3600
        case.plan = replace(case.plan, deadline_hours=9, deadline_at=at, least_hours=0.5)

    return change


TOGETHER = {
    "spot quota": (quota(STANDARD_SPOT, 5), "--quota-code L-34B43A08 --desired-value 16 "),
    "on-demand quota": (quota(STANDARD_ON_DEMAND, 17), "L-1216C47A --desired-value 18 "),
    "spot role": (account(has_spot_role=False), "--aws-service-name spot.amazonaws.com"),
    "free plan": (account(plan="FREE"), "aws freetier upgrade-account-plan"),
    "verification": (account(is_verified=False), "still verifying the account"),
    "permissions": (
        account(denied={"ec2:CreateSecurityGroup", "ec2:TerminateInstances"}),
        "not allowed ec2:CreateSecurityGroup, ec2:TerminateInstances.",
    ),
    "profile": (setting(instance_profile="nobody"), "create-instance-profile"),
    "route": (lonely_subnet, "aws ec2 create-route --route-table-id rtb-"),
    "zone": (lambda c: (lonely_subnet(c), c.settings.update(zone="us-east-1b")), "not in the zone"),
    "no bucket": (lambda case: setattr(case, "out", "s3://none/out"), "aws s3 mb s3://none "),
    "far bucket": (far_bucket, "is in eu-west-1 and the nodes in us-east-1"),
    "max_cost": (setting(max_cost=0.0001), "max_cost is less than"),
    "max_hours": (setting(max_hours=0.01), "no node could start"),
    "prices": (priced(price_region="ap-south-1"), "cumulon market fetch --region us-east-1"),
    "deadline": (due_in(0.4), "the run may need 30 min"),
}
ALONE = {
    "pass role": (account(denied={"iam:PassRole"}), "is not allowed iam:PassRole"),
    "look-ups": (account(denied={"ec2:DescribeImages"}), "is not allowed ec2:DescribeImages"),
    "no subnet": (setting(subnet="subnet-1"), "InvalidSubnetID.NotFound"),
    "addresses": (small_subnet, "has 11 free addresses, and the run starts 12"),
    "public": (subnet_without_public_addresses, "--map-public-ip-on-launch"),
    "unwritable": (lambda case: case.aws.denied_keys.add("dummy"), "PutObject and DeleteObject"),
    "hidden plan": (account(plan="FREE", denied={"freetier:*"}), "refuses c7i.2xlarge"),
    "hidden role": (account(has_spot_role=False, denied={"iam:GetRole"}), "spot.amazonaws.com"),
    "family": (priced(name="x2idn.16xlarge"), "spot quota for X types in us-east-1 is 0"),
    "past": (due_in(-1), "has passed"),
}


def assert_refused(case, done, *facts):
    assert (done.status, done.err.count("Error:")) == (2, 1), done.err
    assert [fact for fact in facts if fact not in done.err] == [], done.err
    assert (case.aws.nodes, case.aws.groups) == ({}, [])


def test_a_launch_lists_all_problems_at_once(case):
    for cause, _ in TOGETHER.values():
        cause(case)
    facts = [fact for _, fact in TOGETHER.values()]
    assert_refused(case, case.launch(), f"{len(TOGETHER)} problems", *facts)
    done = case.check("--json")
    assert_refused(case, done, f"{len(TOGETHER)} problems", *facts)
    assert_pinned_keys("cloud check", found := json.loads(done.out))
    assert not found["ok"] and len(found["problems"]) == len(TOGETHER)


@pytest.mark.parametrize("name", [slow(name) for name in TOGETHER | ALONE])
def test_each_problem_stops_a_launch(case, name):
    cause, fact = (TOGETHER | ALONE)[name]
    cause(case)
    count = 2 if name in ("zone", "addresses", "family", "unwritable") else 1
    for command in (case.launch, case.check):
        assert_refused(case, command(), f"Error: {count} problem", fact)


def test_a_sound_account_passes_and_its_quotas_are_saved(case):
    case.account.quotas = {STANDARD_SPOT: 16, STANDARD_ON_DEMAND: 18}
    case.aws.client("s3").upload_file("X.npy", case.name, "X.npy")
    done = case.check("--input", f"s3://{case.name}/X.npy")
    assert (done.status, done.err, "No problem" in done.out) == (0, "", True)
    assert (load_quotas(REGION).spot_vcpus, load_quotas(REGION).on_demand_vcpus) == (16, 18)
    assert all(action.startswith("Describe") for action, _ in case.aws.calls if action)
    assert case.aws.client("s3").list_objects_v2(Bucket=case.name)["KeyCount"] == 1


def test_what_cannot_be_read_is_named_and_blocks_nothing(case):
    case.account.denied = {"servicequotas:*", "freetier:*", "iam:Get*", "ec2:DescribeRouteTables"}
    done = case.check()
    assert (done.status, done.err.count("could not be checked")) == (0, 5), done.err
    assert "servicequotas:GetServiceQuota" in done.err and load_quotas(REGION) is None


@pytest.mark.slow
def test_what_runs_already_counts_against_its_own_quota(case):
    ec2, spot = case.aws.client("ec2"), {"InstanceMarketOptions": {"MarketType": "spot"}}
    for kind, market in [("m5.xlarge", spot), ("m5.2xlarge", {}), ("g5.xlarge", spot)]:
        ec2.run_instances(ImageId="ami-00006", InstanceType=kind, MinCount=2, MaxCount=2, **market)
    case.account.quotas = {STANDARD_SPOT: 16 + 8, STANDARD_ON_DEMAND: 18 + 16}
    assert case.check().status == 0
    case.aws.end(case.aws.living[0])
    case.account.quotas = {STANDARD_SPOT: 16 + 3, STANDARD_ON_DEMAND: 18 + 15}
    assert re.findall(r"(\d+) are in use", refusal := case.check().err) == ["16", "4"]
    assert f"Plan again with --region {REGION} --spot-quota 15," in refusal


@pytest.mark.slow
def test_what_may_not_matter_is_only_a_warning(case):
    case.plan = replace(case.plan, provisioning=None)
    case.account.denied_to_nodes, case.account.has_spot_role = {"s3:Delete*"}, False
    case.settings["ignore_checks"] = ["spot-role"]
    for cause in (quota(STANDARD_ON_DEMAND, 5), due_in(0.6)):
        cause(case)
    done = case.check()
    assert (done.status, done.err.count("Warning:")) == (0, 3), done.err
    assert "lacks s3:DeleteObject" in done.err
    # IAM accepts the policy, as a shell would pass it.
    *_, role, _, name, _, policy = shlex.split(re.search("aws iam put-role.*", done.err)[0])
    case.aws.client("iam").put_role_policy(RoleName=role, PolicyName=name, PolicyDocument=policy)
    assert f"arn:aws:s3:::{case.name}/work/*" in policy


@pytest.mark.slow
def test_without_a_plan_the_smallest_run_is_checked(case):
    case.account.quotas = {STANDARD_SPOT: 5, STANDARD_ON_DEMAND: 5}
    del case.settings["instance_profile"]
    done = case.check_without_plan()
    assert done.status == 0 and "no instance_profile" in done.err and "is 5 vCPUs" in done.out
    account(plan="FREE", has_spot_role=False, quotas={STANDARD_ON_DEMAND: 5})(case)
    assert_refused(case, case.check_without_plan(), "3 problems", "free plan", "is 0 vCPUs")


@pytest.mark.slow
def test_python_and_the_queue_check_too(case):
    account(plan="FREE", has_spot_role=False)(case)
    with pytest.raises(ValueError, match=r"(?s)2 problems.*free plan.*EC2Spot"):
        cm.EC2Cluster(case.plan, **case.settings)
    with pytest.raises(ValueError, match=r"(?s)2 problems.*free plan.*EC2Spot"):
        Ec2Provider(Settings(**case.settings), "c7i.2xlarge", 10)
    # The queue goes on with the spot nodes that it gets, but needs its primary node.
    account(plan="PAID", has_spot_role=True, quotas={STANDARD_ON_DEMAND: 8})(case)
    with pytest.warns(RuntimeWarning, match="spot quota"):
        provider = Ec2Provider(Settings(**case.settings), "c7i.2xlarge", 10)
    case.account.quotas.clear()
    with pytest.raises(ValueError, match=r"(?s)1 problem.*on-demand quota"):
        provider.prepare(4, 10)
    assert (case.aws.nodes, case.aws.groups) == ({}, [])


@pytest.mark.slow
def test_without_credentials_the_rest_is_still_listed(case, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    case.settings = {"region": REGION, "max_hours": 0.01}
    done = case.check("--input", "missing.npy")
    assert_refused(case, done, "aws configure", "max_hours", "Set instance_profile", "missing.npy")


def test_a_missing_cloud_file_shows_one_that_works(cli):
    done = cli(*CHECK)
    lines = [line for line in done.err.splitlines() if " = " in line]
    Path("ec2.toml").write_text("\n".join(lines))
    assert done.status == 2 and read_settings("ec2.toml").region == REGION


def test_each_type_counts_against_its_familys_quota():
    families = {"c7i.large": "standard", "im4gn.large": "standard", "inf2.xlarge": "Inf"}
    families |= {"dl1.24xlarge": "DL", "d3.xlarge": "standard", "trn1.2xlarge": "Trn"}
    families |= {"x2idn.16xlarge": "X", "u-6tb1.56xlarge": "high-memory", "hpc7g.4xlarge": "HPC"}
    assert {name: quota_of(name, False).family for name in families} == families
    assert quota_of("mac2.metal", False) is quota_of("hpc7g.4xlarge", True) is None
