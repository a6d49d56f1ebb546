"""The EC2 client, and the translation of its errors into cumulon's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cumulon.tiles.errors import BadValueError, RunError
from cumulon.tiles.extras import require_extra

ATTEMPTS = 5
"""How often botocore tries a call that is throttled or loses its connection, by default."""
CONNECT_SECONDS, READ_SECONDS = 10, 30

Client = Any
Record = dict[str, Any]


def ec2_client(region: str | None) -> Client:
    return aws_client("ec2", region)


def aws_client(service: str, region: str | None) -> Client:
    return Account(region).client(service)


class Account:
    """Clients that share one sign-in. It is for one thread."""

    def __init__(self, region: str | None, attempts: int = ATTEMPTS) -> None:
        require_extra("aws", "boto3")
        import boto3
        from botocore.config import Config

        retries: Record = {"mode": "standard"}
        if "AWS_MAX_ATTEMPTS" not in os.environ:
            retries["total_max_attempts"] = attempts
        self._config = Config(
            retries=retries, connect_timeout=CONNECT_SECONDS, read_timeout=READ_SECONDS
        )
        with translating_errors("be reached"):
            self._session = boto3.session.Session(region_name=region)
        self._clients: dict[tuple[str, str | None], Client] = {}

    def client(self, service: str, region: str | None = None) -> Client:
        if (key := (service, region)) not in self._clients:
            with translating_errors("be reached"):
                self._clients[key] = self._session.client(service, region, config=self._config)
        return self._clients[key]


def enabled_regions() -> list[str]:
    require_extra("aws", "boto3")
    import boto3

    with translating_errors("list its regions"):
        ec2 = ec2_client(boto3.session.Session().region_name or "us-east-1")
        return sorted(region["RegionName"] for region in ec2.describe_regions()["Regions"])


@contextmanager
def translating_errors(what: str, service: str = "EC2") -> Iterator[None]:
    """Raises boto's errors as cumulon's, with the message "EC2 could not `what`"."""
    from botocore import exceptions
    from botocore.parsers import ResponseParserError

    try:
        yield
    except exceptions.NoRegionError:
        raise BadValueError(
            "name a region: in the cloud file, else by --region or AWS_DEFAULT_REGION"
        ) from None
    except (
        exceptions.NoCredentialsError,
        exceptions.ProfileNotFound,
        exceptions.InvalidRegionError,
        exceptions.ParamValidationError,
    ) as error:
        raise BadValueError(f"{service} could not {what}: {error}") from None
    except (exceptions.BotoCoreError, exceptions.ClientError, ResponseParserError) as error:
        kind = BadValueError if error_code(error).startswith("Invalid") else RunError
        raise kind(f"{service} could not {what}: {error}") from None


def error_code(error: BaseException) -> str:
    return str((getattr(error, "response", None) or {}).get("Error", {}).get("Code", ""))


def denied_operation(error: BaseException) -> str | None:
    """The call that the caller may not make, if that is why `translating_errors` raised this."""
    cause: Any = error.__context__
    is_denied = error_code(cause).startswith(("UnauthorizedOperation", "AccessDenied"))
    return str(cause.operation_name) if is_denied else None


def paginate(ec2: Client, operation: str, key: str, **query: Any) -> list[Record]:
    return [each for page in ec2.get_paginator(operation).paginate(**query) for each in page[key]]


def filters(wanted: dict[str, str | list[str]]) -> list[Record]:
    return [
        {"Name": name, "Values": [values] if isinstance(values, str) else values}
        for name, values in wanted.items()
    ]


def region_of(zone: str) -> str:
    """Also works for a local zone, such as us-west-2-lax-1a."""
    parts = zone.split("-")
    last = next((at for at, part in enumerate(parts) if part[:1].isdigit()), len(parts))
    return "-".join(parts[: last + 1]).rstrip("abcdefghijklmnopqrstuvwxyz")
