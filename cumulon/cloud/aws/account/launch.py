"""Asks EC2 for instances: takes what it gives, and never launches one twice."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress

from cumulon.cloud.aws.account.ec2_api import Client, Record, error_code, translating_errors
from cumulon.cloud.aws.account.tagged import REQUEST_TAG, instances_with, tag_specifications
from cumulon.tiles.errors import RunError

RETRY_PAUSES_SECONDS = (2.0, 5.0, 15.0)
"""The pauses after botocore has used up its own retries."""
_NO_CAPACITY = (
    "InsufficientInstanceCapacity",
    "UnfulfillableCapacity",
    "Unsupported",
    "InsufficientFreeAddressesInSubnet",
    "InsufficientVolumeCapacity",
    "InsufficientAddressCapacity",
    "SpotMaxPriceTooLow",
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
NO_SPOT_ROLE = "ServiceLinkedRoleCreationNotPermitted"
ACCOUNT_REMEDIES = {
    "PendingVerification": (
        "AWS is still verifying the account for this region. That takes from minutes to four "
        "hours, and it sends an email when it is done"
    ),
    NO_SPOT_ROLE: f"Have an administrator create the role {SPOT_ROLE}: {SPOT_ROLE_COMMAND}",
}
"""Neither a smaller request nor another zone helps with these."""
# A new security group may be unknown to other calls for a while.
_TRANSIENT_ERRORS = (
    "RequestLimitExceeded",
    "InternalError",
    "Unavailable",
    "InvalidGroup.NotFound",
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


def launch(
    ec2: Client,
    request: Record,
    tags: dict[str, str],
    count: int,
    is_cancelled: Callable[[], bool] = bool,
) -> Iterator[Record]:
    """Yields each instance, and raises `LaunchRefused` if there are fewer than `count`."""
    batch = count
    while count:
        try:
            instances = _launch_some(ec2, request, tags, min(batch, count), is_cancelled)
        except LaunchRefused as refusal:
            # A request that is too large is refused as a whole, so try half of it.
            if not (refusal.may_fit_in_parts and (batch := min(batch, count) // 2)):
                raise
        else:
            yield from instances
            count -= len(instances)


def _launch_some(
    ec2: Client, request: Record, tags: dict[str, str], most: int, is_cancelled: Callable[[], bool]
) -> list[Record]:
    from botocore import exceptions
    from botocore.parsers import ResponseParserError

    # With the same idempotency token, a repeated call launches nothing new.
    token = uuid.uuid4().hex
    specifications = tag_specifications(tags | {REQUEST_TAG: token}, "instance", "volume")
    request = request | {"MinCount": 1, "MaxCount": most, "TagSpecifications": specifications}
    with translating_errors(f"start {request['InstanceType']}"):
        for pause_seconds in (*RETRY_PAUSES_SECONDS, 0):
            if is_cancelled():
                raise LaunchRefused("the cluster is closed")
            try:
                if instances := ec2.run_instances(ClientToken=token, **request)["Instances"]:
                    return list(instances)
                raise LaunchRefused("it answered with no instance")
            except exceptions.ClientError as error:
                code, status = error_code(error), error.response.get("ResponseMetadata", {})
                cause = f"{code}: {error.response['Error'].get('Message', '')}"
                if code in PASSING_REFUSALS:
                    raise LaunchRefused(cause, code) from None
                if remedy := ACCOUNT_REMEDIES.get(code.removeprefix("AuthFailure.")):
                    raise LaunchRefused(f"{code}. {remedy}", code) from None
                if code not in _TRANSIENT_ERRORS and status.get("HTTPStatusCode", 0) < 500:
                    raise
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
