"""The queue's client. It needs no extra."""

import ipaddress
import json
import os
import re
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import msgspec

from cumulon.language.graph_functions import functions_in
from cumulon.language.graph_json import to_graph
from cumulon.language.program import Program
from cumulon.tiles.errors import BadValueError, RunError, TooLargeError
from cumulon.tiles.io.locations import is_url
from cumulon.tiles.units import format_bytes

MAX_SUBMISSION_BYTES = 16 * 2**20
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
"""A pickled function holds bytecode, which no other version can run."""
TIMEOUT_SECONDS = 300
RETRY_SECONDS, RETRY_SECONDS_WHILE_WAITING = 5.0, 300.0
"""How long to retry a server that does not answer, for example during its restart."""
POLL_SECONDS, MAX_POLL_SECONDS = 0.1, 2.0
_SERVER = re.compile(
    r"((?P<scheme>https?)://)?(?P<address>(?P<host>[\w.-]+|\[[\da-f:]+\])(:\d+)?(/\S*)?)"
)

Job = dict[str, Any]


def is_loopback(host: str) -> bool:
    """The only name that counts is localhost: any other may resolve differently next time."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


class Client:
    def __init__(self, server: str, token: str, retry_seconds: float = RETRY_SECONDS) -> None:
        self._retry_seconds = retry_seconds
        parts = _SERVER.fullmatch(server.rstrip("/"))
        if parts is None:
            raise BadValueError(f"CUMULON_SERVER is like https://host:port, not {server}")
        is_local = is_loopback(parts["host"].strip("[]"))
        scheme = parts["scheme"] or ("http" if is_local else "https")
        if scheme == "http" and not is_local:
            raise BadValueError(
                f"your token would cross the network in clear to {server}. Use https://, and start "
                "the server with --tls-cert and --tls-key"
            )
        self._server = f"{scheme}://{parts['address']}"
        self._token = token.strip()
        if not (self._token and self._token.isascii() and self._token.isprintable()):
            raise BadValueError(
                "set CUMULON_TOKEN to your token. The first is in the server's DIR/token"
            )
        # A proxy would see plain HTTP, but only tunnels HTTPS.
        self._opener = build_opener(ProxyHandler({} if is_local else None))

    @classmethod
    def from_environment(cls, default_port: int) -> "Client":
        server = os.environ.get("CUMULON_SERVER") or f"127.0.0.1:{default_port}"
        return cls(server.strip(), os.environ.get("CUMULON_TOKEN", ""))

    def submit(self, program: Program, name: str, out: str, **options: Any) -> Job:
        """`options` are `priority`, `format` and `deadline_seconds`."""
        out = out if is_url(out) else str(Path(out).expanduser().absolute())
        submission = {"key": uuid.uuid4().hex, "name": name, "graph": to_graph(program), "out": out}
        if functions := functions_in(matrix.node for matrix in program.outputs.values()):
            submission |= {"functions": msgspec.to_builtins(functions), "python": PYTHON_VERSION}
        if len(body := json.dumps(submission | options).encode()) > MAX_SUBMISSION_BYTES:
            raise TooLargeError(
                f"the program takes {format_bytes(len(body))} with its arrays, and the limit is "
                f"{format_bytes(MAX_SUBMISSION_BYTES)}. Save them in an allowed folder, for cm.load"
            )
        return self._request("/jobs", body)

    def jobs(self) -> list[Job]:
        return list(self._request("/jobs")["jobs"])

    def status(self, job: int) -> Job:
        return self._request(f"/jobs/{job}")

    def cancel(self, job: int) -> Job:
        return self._request(f"/jobs/{job}/cancel", b"")

    def wait(self, job: int, on_held: Callable[[str], None] = lambda _: None) -> Job:
        """`on_held` is called with the reason why the queue holds the job back, if it does."""
        pause, path, reported = POLL_SECONDS, f"/jobs/{job}", None
        while not (status := self._request(path, None, RETRY_SECONDS_WHILE_WAITING))["finished"]:
            if status["error"] not in (None, reported):
                on_held(reported := status["error"])
            time.sleep(pause)
            pause = min(1.2 * pause, MAX_POLL_SECONDS)
        return status

    def _request(self, path: str, body: bytes | None = None, retry_seconds: float = 0) -> Job:
        """Every request is safe to send again."""
        request = Request(self._server + path, body, {"Content-Type": "application/json"})
        # A redirect could lead anywhere, so the token does not follow it.
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        deadline = time.monotonic() + max(retry_seconds, self._retry_seconds)
        while True:
            try:
                with self._opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                    return dict(json.load(response))
            except HTTPError as error:
                if error.code < 500:
                    kind = RunError if error.code in (402, 429) else BadValueError
                    raise kind(_error_message(error)) from None
                cause: object = error
            except (OSError, HTTPException) as error:
                cause = getattr(error, "reason", error)
            except (ValueError, TypeError):
                raise BadValueError(f"{self._server} is not a cumulon queue") from None
            if time.monotonic() > deadline:
                raise RunError(f"the queue at {self._server} does not answer: {cause}")
            time.sleep(5 * POLL_SECONDS)


def _error_message(error: HTTPError) -> str:
    if error.code == 401:
        return "the queue does not know the token in CUMULON_TOKEN"
    with suppress(ValueError, LookupError, TypeError, OSError):
        return str(json.load(error)["detail"])
    return str(error)
