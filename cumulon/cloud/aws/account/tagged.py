"""Finds and ends what cumulon has started, by its tags. It touches nothing else."""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from cumulon.cloud.aws.account.ec2_api import (
    Client,
    Record,
    error_code,
    filters,
    paginate,
    translating_errors,
)
from cumulon.cloud.aws.account.timing import FleetTiming

RUN_TAG, ROLE_TAG, REQUEST_TAG = "cumulon:run", "cumulon:role", "cumulon:request"
ENDS_TAG, LOG_TAG, OWNER_TAG = "cumulon:ends-by", "cumulon:log", "cumulon:owner"
MAX_TAG_LENGTH = 256
HEAD = "head"
"""The role of the instance that runs the scheduler."""
ENDED_STATES = ("shutting-down", "terminated")
ENDING_SECONDS = 300.0
"""A security group can be deleted only once its instances are fully terminated."""
MAX_POLLS_FOR_UNKNOWN = 10
"""A new instance may be unknown to other calls for a while."""


@dataclass
class Run:
    name: str
    region: str
    instances: list[Record] = field(default_factory=list)
    groups: list[Record] = field(default_factory=list)
    templates: list[Record] = field(default_factory=list)

    @property
    def living(self) -> list[Record]:
        return [instance for instance in self.instances if is_living(instance)]

    @property
    def has_remains(self) -> bool:
        return bool(self.living or self.groups or self.templates)

    def tag(self, key: str) -> str | None:
        values = (
            tags_of(each).get(key) for each in (*self.instances, *self.groups, *self.templates)
        )
        return next(filter(None, values), None)


def is_living(instance: Record) -> bool:
    return instance["State"]["Name"] not in ENDED_STATES


def tags_of(resource: Record) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in resource.get("Tags", ())}


def tag_specifications(tags: dict[str, str], *resources: str) -> list[Record]:
    pairs = [{"Key": key, "Value": value} for key, value in tags.items()]
    return [{"ResourceType": resource, "Tags": pairs} for resource in resources]


def instances_with(ec2: Client, wanted: dict[str, str | list[str]]) -> list[Record]:
    with translating_errors("list instances"):
        found = paginate(ec2, "describe_instances", "Reservations", Filters=filters(wanted))
    return [instance for reservation in found for instance in reservation["Instances"]]


def find_runs(ec2: Client) -> list[Run]:
    """Includes runs whose instances have ended, which EC2 lists for about an hour."""
    runs: dict[str, Run] = {}

    def run_of(resource: Record) -> Run:
        name = tags_of(resource)[RUN_TAG]
        return runs.setdefault(name, Run(name, ec2.meta.region_name))

    for instance in instances_with(ec2, {"tag-key": RUN_TAG}):
        run_of(instance).instances.append(instance)
    for group in _groups_with(ec2, {"tag-key": RUN_TAG}):
        run_of(group).groups.append(group)
    for template in _templates_with(ec2, {"tag-key": RUN_TAG}):
        run_of(template).templates.append(template)
    return list(runs.values())


def terminate(ec2: Client, names: Collection[str]) -> set[str]:
    """Returns the instances that EC2 does not know."""
    from botocore.exceptions import ClientError

    with translating_errors(f"end the instances {', '.join(sorted(names))}"):
        try:
            if names:
                ec2.terminate_instances(InstanceIds=sorted(names))
            return set()
        except ClientError as error:
            if error_code(error) != "InvalidInstanceID.NotFound":
                raise
    # One unknown name fails the whole call.
    if len(names) == 1:
        return set(names)
    return {name for name in sorted(names) if terminate(ec2, [name])}


def end_instances(
    ec2: Client,
    run: str,
    known: Iterable[str] = (),
    poll_seconds: float = FleetTiming.ending_poll_seconds,
) -> None:
    """Terminates a run's instances, and those in `known`, which EC2 may not list yet."""
    unknown = terminate(ec2, set(known))
    for poll in range(MAX_POLLS_FOR_UNKNOWN):
        if poll:
            time.sleep(poll_seconds)
        found = filter(is_living, instances_of(ec2, run))
        if not (unknown := terminate(ec2, unknown | {each["InstanceId"] for each in found})):
            return


def remove_setup(
    ec2: Client, run: str, poll_seconds: float = FleetTiming.ending_poll_seconds
) -> bool:
    """Deletes a run's launch templates and security groups. Returns whether all are gone."""
    try:
        _remove_templates(ec2, run)
    finally:
        are_gone = _remove_groups(ec2, run, poll_seconds)
    return are_gone


def _remove_templates(ec2: Client, run: str) -> None:
    from botocore.exceptions import ClientError

    for template in _templates_with(ec2, {f"tag:{RUN_TAG}": run}):
        with translating_errors(f"delete the launch template {template['LaunchTemplateName']}"):
            try:
                ec2.delete_launch_template(LaunchTemplateId=template["LaunchTemplateId"])
            except ClientError as error:
                if "NotFound" not in error_code(error):
                    raise


def _remove_groups(ec2: Client, run: str, poll_seconds: float) -> bool:
    """An instance that appears meanwhile is ended."""
    from botocore.exceptions import ClientError

    deadline = time.monotonic() + ENDING_SECONDS
    for group in _groups_with(ec2, {f"tag:{RUN_TAG}": run}):
        while True:
            with translating_errors(f"delete the security group {group['GroupId']}"):
                try:
                    ec2.delete_security_group(GroupId=group["GroupId"])
                    break
                except ClientError as error:
                    if error_code(error) == "InvalidGroup.NotFound":
                        break
                    if error_code(error) != "DependencyViolation":
                        raise
            if time.monotonic() > deadline:
                return False
            time.sleep(poll_seconds)
            end_instances(ec2, run, (), poll_seconds)
    return True


def instances_of(ec2: Client, run: str) -> list[Record]:
    # A filter takes * and ? as wildcards.
    return [i for i in instances_with(ec2, {f"tag:{RUN_TAG}": run}) if tags_of(i)[RUN_TAG] == run]


def _groups_with(ec2: Client, wanted: dict[str, str | list[str]]) -> list[Record]:
    with translating_errors("list security groups"):
        return paginate(ec2, "describe_security_groups", "SecurityGroups", Filters=filters(wanted))


def _templates_with(ec2: Client, wanted: dict[str, str | list[str]]) -> list[Record]:
    with translating_errors("list launch templates"):
        query = {"Filters": filters(wanted)}
        return paginate(ec2, "describe_launch_templates", "LaunchTemplates", **query)
