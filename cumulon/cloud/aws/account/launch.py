"""Asks EC2 for instances: takes what it gives, and never launches one twice."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from cumulon.cloud.aws.account.ec2_api import Client, Record, error_code, translating_errors
from cumulon.cloud.aws.account.tagged import REQUEST_TAG, instances_with, tag_specifications
from cumulon.tiles.errors import RunError

_NO_CAPACITY = (
    "InsufficientInstanceCapacity",
    "UnfulfillableCapacity",
    "Unsupported",
    "InsufficientFreeAddressesInSubnet",
    "InsufficientVolumeCapacity",
    "InsufficientAddressCapacity",
    "SpotMaxPriceTooLow",
    # A fleet says this of a type that the zone does not offer.
    "InvalidFleetConfiguration",
)
_OVER_QUOTA = (
    "MaxSpotInstanceCountExceeded",
    "VcpuLimitExceeded",
    "InstanceLimitExceeded",
    "VolumeLimitExceeded",
)
_TOO_MANY_AT_ONCE = "ResourceCountExceeded"
"""A limit on one request, and no quota: smaller requests get all that was wanted."""
PASSING_REFUSALS = (*_NO_CAPACITY, *_OVER_QUOTA, _TOO_MANY_AT_ONCE)
"""Another zone, a smaller request or a later one may succeed."""
SPOT_ROLE = "AWSServiceRoleForEC2Spot"
SPOT_ROLE_COMMAND = "aws iam create-service-linked-role --aws-service-name spot.amazonaws.com"
FLEET_ROLE = "AWSServiceRoleForEC2Fleet"
FLEET_ROLE_COMMAND = SPOT_ROLE_COMMAND.replace("spot.", "ec2fleet.")
NO_SPOT_ROLE = "ServiceLinkedRoleCreationNotPermitted"
ACCOUNT_REMEDIES = {
    "PendingVerification": (
        "AWS is still verifying the account for this region. That takes from minutes to four "
        "hours, and it sends an email when it is done"
    ),
    NO_SPOT_ROLE: (
        f"Have an administrator create the roles {SPOT_ROLE} and {FLEET_ROLE}: "
        f"{SPOT_ROLE_COMMAND}; {FLEET_ROLE_COMMAND}"
    ),
}
"""Neither a smaller request nor another zone helps with these."""
# A new security group or launch template may be unknown to other calls for a while.
TRANSIENT_ERRORS = (
    "RequestLimitExceeded",
    "InternalError",
    "Unavailable",
    "InvalidGroup.NotFound",
    "InvalidLaunchTemplateName.NotFoundException",
)


class LaunchRefused(RunError):
    """EC2 will give no more instances for now."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.zone_lacks_capacity = code in _NO_CAPACITY
        self.may_fit_in_parts = code in (*_OVER_QUOTA, _TOO_MANY_AT_ONCE)
        self.is_for_account = code.removeprefix("AuthFailure.") in ACCOUNT_REMEDIES
        self.is_certain = bool(code)
        """Whether EC2 said so itself. Otherwise the call may yet bring an instance."""


def known_refusal(code: str, message: str) -> LaunchRefused | None:
    """None for an error that waiting, another zone or a smaller request would not explain."""
    if remedy := ACCOUNT_REMEDIES.get(code.removeprefix("AuthFailure.")):
        return LaunchRefused(f"{code}. {remedy}", code)
    return LaunchRefused(f"{code}: {message}", code) if code in PASSING_REFUSALS else None


def launch(
    ec2: Client,
    request: Record,
    tags: dict[str, str],
    count: int,
    pauses_seconds: Sequence[float],
    is_cancelled: Callable[[], bool] = bool,
) -> Iterator[Record]:
    """Yields each instance, on demand. Raises `LaunchRefused` if there are fewer than `count`."""

    def run_instances(most: int, token: str) -> list[Record]:
        specifications = tag_specifications(tags | {REQUEST_TAG: token}, "instance", "volume")
        own = {"MinCount": 1, "MaxCount": most, "TagSpecifications": specifications}
        if instances := ec2.run_instances(ClientToken=token, **request, **own)["Instances"]:
            return list(instances)
        raise LaunchRefused("it answered with no instance")

    def ask(most: int) -> list[Record]:
        with translating_errors(f"start {request['InstanceType']}"):
            return launch_once(ec2, partial(run_instances, most), pauses_seconds, is_cancelled)

    return in_batches(ask, count)


def in_batches(ask: Callable[[int], list[Record]], count: int) -> Iterator[Record]:
    """Calls `ask(most)` until it has given `count` instances, or refuses even one."""
    batch = count
    while count > 0:
        try:
            instances = ask(min(batch, count))
        except LaunchRefused as refusal:
            # A request that is too large is refused as a whole, so try half of it.
            if not (refusal.may_fit_in_parts and (batch := min(batch, count) // 2)):
                raise
        else:
            yield from instances
            count -= len(instances)


def launch_once(
    ec2: Client,
    call: Callable[[str], list[Record]],
    pauses_seconds: Sequence[float],
    is_cancelled: Callable[[], bool],
) -> list[Record]:
    """Repeats `call(token)` until it is answered. The call gives EC2 the token as its idempotency
    token and as the instances' request tag, so that a repeat launches nothing new."""
    from botocore import exceptions
    from botocore.parsers import ResponseParserError

    token = uuid.uuid4().hex
    for pause_seconds in (*pauses_seconds, 0):
        if is_cancelled():
            raise LaunchRefused("the cluster is closed")
        try:
            return call(token)
        except exceptions.ClientError as error:
            code, status = error_code(error), error.response.get("ResponseMetadata", {})
            message = error.response["Error"].get("Message", "")
            if refusal := known_refusal(code, message):
                raise refusal from None
            if code not in TRANSIENT_ERRORS and status.get("HTTPStatusCode", 0) < 500:
                raise
            cause = f"{code}: {message}"
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            ResponseParserError,
        ) as error:
            cause = str(error)
        time.sleep(pause_seconds)
        # The call may have worked, and only its answer been lost.
        with suppress(RunError):
            if instances := instances_with(ec2, {f"tag:{REQUEST_TAG}": token}):
                return instances
    raise LaunchRefused(cause)
