"""Finds all that would stop a launch, before anything is created or spent.

Each module adds what it finds to the `Findings`. They only read and make dry runs, except for one
empty file that is written to each output folder and removed.
"""

from dataclasses import replace

from cumulon.cloud.aws.account.ec2_api import Account
from cumulon.cloud.aws.bucket_access import PROFILE_REMEDY
from cumulon.cloud.aws.checks.buckets import NO_FILES, RunFiles, check_buckets
from cumulon.cloud.aws.checks.iam_roles import check_instance_profile, check_spot_role
from cumulon.cloud.aws.checks.limits import check_limits
from cumulon.cloud.aws.checks.permissions import check_free_plan, check_permissions
from cumulon.cloud.aws.checks.quotas import check_quotas
from cumulon.cloud.aws.checks.subnet import check_subnet
from cumulon.cloud.aws.findings import Finding, Findings
from cumulon.cloud.aws.launch_spec import LaunchSpec, make_launch_spec
from cumulon.cloud.aws.settings import Settings
from cumulon.plans.resources import HEAD_MACHINE

ATTEMPTS = 2
"""Few, since a private network may not reach every service, and a launch needs only EC2."""
_SMALLEST_NODE = replace(HEAD_MACHINE, name="m6i.large")
"""A type of every region. Only its name is used."""


def check_launch(spec: LaunchSpec, findings: Findings, files: RunFiles = NO_FILES) -> None:
    check_limits(spec, findings)
    _check_account(spec, findings, files)


def check_without_plan(settings: Settings, findings: Findings, files: RunFiles) -> None:
    """What the smallest run needs: a head machine, and one spot node of two vCPUs."""
    spec = make_launch_spec(settings, None, 0, 1, _SMALLEST_NODE, findings=findings)
    if not settings.instance_profile:
        message = "there is no instance_profile, which a run needs if its store is a bucket"
        findings.warning("instance-profile", message, PROFILE_REMEDY)
    _check_account(spec, findings, files)


def _check_account(spec: LaunchSpec, findings: Findings, files: RunFiles) -> None:
    if findings.has_problem("credentials"):
        findings.not_checked.append(Finding("credentials", "the account could not be checked"))
        return
    account = Account(spec.region, ATTEMPTS)
    check_free_plan(account, spec, findings)
    check_quotas(account, spec, findings)
    check_spot_role(account, spec, findings)
    check_instance_profile(account, spec, findings, files)
    check_subnet(account, spec, findings)
    check_buckets(account, spec, findings, files)
    # Last, since a dry run is also refused for the problems above, which then need no repeating.
    check_permissions(account, spec, findings)
