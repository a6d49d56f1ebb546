"""Asks one zone for spot instances of several types, with an EC2 Fleet of the type "instant".

Such a fleet launches what it can before it answers, and never anything later. Its answer may hold
both instances and errors, of which there is one for each type that gave none.
"""

import base64
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from cumulon.cloud.aws.account import launch
from cumulon.cloud.aws.account.ec2_api import Client, Record, error_code, translating_errors
from cumulon.cloud.aws.account.launch import LaunchRefused, in_batches, known_refusal, launch_once
from cumulon.cloud.aws.account.tagged import REQUEST_TAG, tag_specifications
from cumulon.tiles.errors import RunError

LARGEST_MINIMUM = 1000
"""EC2 takes no higher `MinTargetCapacity`."""
_UNEXPLAINED = "UnfulfillableCapacity"
"""A fleet also says this of the types that it has not tried."""


class SpotChoice(NamedTuple):
    """One type that a fleet may launch."""

    type_name: str
    template: str
    subnet: str
    max_price: float | None
    """None leaves it at the type's on-demand price."""


def template_request(name: str, instance: Record, tags: dict[str, str]) -> Record:
    """`instance` has RunInstances' arguments. Here botocore does not encode the script."""
    script = base64.b64encode(instance.get("UserData", "").encode()).decode()
    return {
        "LaunchTemplateName": name,
        "LaunchTemplateData": instance | ({"UserData": script} if script else {}),
        "TagSpecifications": tag_specifications(tags, "launch-template"),
    }


def make_template(ec2: Client, name: str, instance: Record, tags: dict[str, str]) -> None:
    from botocore.exceptions import ClientError

    with translating_errors(f"make the launch template {name}"):
        try:
            ec2.create_launch_template(**template_request(name, instance, tags))
        except ClientError as error:
            # An earlier call worked, and only its answer was lost.
            if error_code(error) != "InvalidLaunchTemplateName.AlreadyExistsException":
                raise


def fleet_request(
    choices: Sequence[SpotChoice], tags: dict[str, str], count: int, all_or_none: bool = False
) -> Record:
    options: Record = {"AllocationStrategy": "price-capacity-optimized"}
    if all_or_none:
        options |= {
            "SingleAvailabilityZone": True,
            "MinTargetCapacity": min(count, LARGEST_MINIMUM),
        }
    return {
        "Type": "instant",
        "SpotOptions": options,
        "TargetCapacitySpecification": {
            "TotalTargetCapacity": count,
            "DefaultTargetCapacityType": "spot",
        },
        "LaunchTemplateConfigs": [_config(choice) for choice in choices],
        "TagSpecifications": tag_specifications(tags, "instance", "volume", "fleet"),
    }


def launch_spot(
    ec2: Client,
    choices: Sequence[SpotChoice],
    tags: dict[str, str],
    count: int,
    pauses_seconds: Sequence[float],
    all_or_none: bool = False,
    is_cancelled: Callable[[], bool] = bool,
) -> Iterator[Record]:
    """Yields the id and type of each instance, and raises `LaunchRefused` if there are fewer than
    `count`. Even with `all_or_none` there may be some, if an answer was lost."""
    requests = _Requests(ec2, choices, tags, pauses_seconds, all_or_none, is_cancelled)
    if not all_or_none:
        yield from in_batches(requests.ask, count)
        return
    while count > 0:
        yield from (instances := requests.ask(count))
        count -= len(instances)


class _Requests:
    """The fleets of one launch. A type that has no capacity is left out of the later ones."""

    def __init__(
        self,
        ec2: Client,
        choices: Sequence[SpotChoice],
        tags: dict[str, str],
        pauses_seconds: Sequence[float],
        all_or_none: bool,
        is_cancelled: Callable[[], bool],
    ) -> None:
        self._ec2, self._choices, self._tags = ec2, list(choices), tags
        self._all_or_none, self._is_cancelled = all_or_none, is_cancelled
        self._pauses_seconds = pauses_seconds
        self._errors: list[Record] = []
        """Of the last answer."""
        self._lack: LaunchRefused | None = None
        """Why the last type was left out."""
        self._has_launched = False

    def ask(self, most: int) -> list[Record]:
        """At least one instance, or else it raises."""
        pauses, create = iter(self._pauses_seconds), partial(self._create, most)
        while self._choices:
            with translating_errors("start spot instances"):
                instances = launch_once(self._ec2, create, self._pauses_seconds, self._is_cancelled)
            has_fewer_types = self._leave_out_empty_types()
            if instances:
                self._has_launched = True
                return instances
            is_transient = any(
                each["ErrorCode"] in launch.TRANSIENT_ERRORS for each in self._errors
            )
            if is_transient and (seconds := next(pauses, None)) is not None:
                time.sleep(seconds)
            elif not has_fewer_types:
                raise self._failure()
        assert self._lack
        raise self._lack

    def _create(self, most: int, token: str) -> list[Record]:
        tags, self._errors = self._tags | {REQUEST_TAG: token}, []
        request = fleet_request(self._choices, tags, most, self._all_or_none)
        answer = self._ec2.create_fleet(ClientToken=token, **request)
        self._errors = answer.get("Errors", [])
        return [
            {"InstanceId": name, "InstanceType": group["InstanceType"]}
            for group in answer.get("Instances", ())
            for name in group.get("InstanceIds", ())
        ]

    def _leave_out_empty_types(self) -> bool:
        before = len(self._choices)
        for error in self._errors:
            refusal = _refusal_in(error)
            if refusal and refusal.zone_lacks_capacity and error["ErrorCode"] != _UNEXPLAINED:
                name = error.get("LaunchTemplateAndOverrides", {}).get("Overrides", {})
                others = [c for c in self._choices if c.type_name != name.get("InstanceType")]
                self._choices, self._lack = others, refusal
        return len(self._choices) < before

    def _failure(self) -> RunError:
        """For an answer with no instance. The cause that reaches furthest counts."""
        errors = [
            each for each in self._errors if each["ErrorCode"] != _UNEXPLAINED
        ] or self._errors
        if refusals := list(filter(None, map(_refusal_in, errors))):
            return max(refusals, key=lambda each: (each.is_for_account, each.may_fit_in_parts))
        if not errors:
            return LaunchRefused("it answered with no instance")
        code = errors[0]["ErrorCode"]
        cause = f"{code}: {errors[0].get('ErrorMessage', '')}"
        if self._lack:
            # Only some types have this error, and the next zone may have the others.
            return self._lack
        if self._has_launched or code in launch.TRANSIENT_ERRORS:
            return LaunchRefused(cause, code)
        return RunError(f"EC2 could not start spot instances: {cause}")


def _refusal_in(error: Record) -> LaunchRefused | None:
    return known_refusal(error["ErrorCode"], error.get("ErrorMessage", ""))


def _config(choice: SpotChoice) -> Record:
    override = {"InstanceType": choice.type_name}
    override |= {"SubnetId": choice.subnet} if choice.subnet else {}
    override |= {} if choice.max_price is None else {"MaxPrice": f"{choice.max_price:.6f}"}
    return {
        "LaunchTemplateSpecification": {"LaunchTemplateName": choice.template, "Version": "1"},
        "Overrides": [override],
    }
