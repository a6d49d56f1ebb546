"""Asks a cloud's metadata service whether this machine is about to be reclaimed."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from http.client import HTTPException
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from dateutil.parser import parse

from cumulon.tiles.errors import BadValueError

POLL_SECONDS = 0.5
GCP_SECONDS = 30.0
"""Assumed, since GCP's service says only that the machine is preempted."""

HttpRequest = Callable[[str, dict[str, str], str], str]


def _aws(ask: HttpRequest) -> float | None:
    # A new token each time, so none can expire.
    token = ask("/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}, "PUT")
    path = "/latest/meta-data/spot/instance-action"
    return _seconds_until(json.loads(ask(path, {"X-aws-ec2-metadata-token": token}, "GET"))["time"])


def _gcp(ask: HttpRequest) -> float | None:
    answer = ask("/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"}, "GET")
    return GCP_SECONDS if answer.strip() == "TRUE" else None


def _azure(ask: HttpRequest) -> float | None:
    header = {"Metadata": "true"}
    answer = ask("/metadata/scheduledevents?api-version=2020-07-01", header, "GET")
    events = [e for e in json.loads(answer)["Events"] if e["EventType"] in ("Preempt", "Terminate")]
    if not events:
        return None
    # Neighbours' events are listed too.
    name = ask("/metadata/instance/compute/name?api-version=2021-02-01&format=text", header, "GET")
    times = [event["NotBefore"] for event in events if name.strip() in event["Resources"]]
    return min((_seconds_until(time) if time else 0.0 for time in times), default=None)


def _seconds_until(time: str) -> float:
    return max((parse(time).astimezone(UTC) - datetime.now(UTC)).total_seconds(), 0)


class _Service(NamedTuple):
    address: str
    seconds_left: Callable[[HttpRequest], float | None]
    timeout_seconds: float = 2.0


SERVICES = {
    "aws": _Service("http://169.254.169.254", _aws),
    "gcp": _Service("http://metadata.google.internal", _gcp),
    # The first request turns Azure's service on, which may take two minutes.
    "azure": _Service("http://169.254.169.254", _azure, timeout_seconds=150.0),
}


@dataclass(frozen=True)
class NoticeSource:
    cloud: str
    address: str | None = None
    reprieve_seconds: float = 60.0
    """A worker that outlives a withdrawn notice by this long is used again."""

    @classmethod
    def of(cls, notices: str | None, address: str | None) -> "NoticeSource | None":
        if notices is None:
            if address is not None:
                raise BadValueError(f"a notice address needs notices too: {', '.join(SERVICES)}")
            return None
        if (cloud := str(notices).lower()) not in SERVICES:
            raise BadValueError(f"unknown notices {notices!r}: choose from {', '.join(SERVICES)}")
        if address is not None and urlsplit(str(address)).scheme not in ("http", "https"):
            raise BadValueError(f"the notice address {address!r} must begin with http://")
        return cls(cloud, address)

    def seconds_left(self) -> float | None:
        """None without a notice, and also if the service is down or its answer is garbled."""
        if not (address := self._address_here()):
            return None
        # The service is on the machine's own link, which no proxy can reach.
        opener = build_opener(ProxyHandler({}))

        def ask(path: str, headers: dict[str, str], method: str) -> str:
            request = Request(address.rstrip("/") + path, headers=headers, method=method)
            with opener.open(request, timeout=SERVICES[self.cloud].timeout_seconds) as answer:
                return str(answer.read().decode())

        try:
            return SERVICES[self.cloud].seconds_left(ask)
        except (OSError, HTTPException, ValueError, LookupError, TypeError, OverflowError):
            return None

    def _address_here(self) -> str | None:
        """On AWS, the node's environment may move or disable the service."""
        if self.address or self.cloud != "aws":
            return self.address or SERVICES[self.cloud].address
        is_off = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
        usual = None if is_off else SERVICES["aws"].address
        return os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") or usual
