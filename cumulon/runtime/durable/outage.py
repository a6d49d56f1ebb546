"""A store that is down: which errors say so, and how long to go on trying."""

from collections.abc import Iterator

from cumulon.tiles.errors import CumulonError, FileError, RunError

LEAST_PAUSE_SECONDS, MOST_PAUSE_SECONDS = 1.0, 15.0
_TOO_MANY_REQUESTS, _SERVER_ERRORS = 429, 500
_NO_ANSWER = {
    *("ConnectionError", "TimeoutError"),
    *("HTTPClientError", "ClientConnectionError", "ClientPayloadError"),
}
"""Base classes in Python, botocore and aiohttp. By name, since those libraries are optional."""


class Outage:
    def __init__(self, most_seconds: float) -> None:
        self._most_seconds = most_seconds
        self._since: float | None = None
        self.retry_at = 0.0

    def failed(self, error: CumulonError, now: float) -> None:
        """Fails the run once nothing has worked for too long."""
        self._since = now if self._since is None else self._since
        if (seconds := now - self._since) >= self._most_seconds:
            raise RunError(f"{error}. The run gave up after {seconds:.0f} s of such errors")
        self.retry_at = now + min(max(seconds / 2, LEAST_PAUSE_SECONDS), MOST_PAUSE_SECONDS)

    def end(self) -> None:
        self._since = None


def is_outage(error: CumulonError) -> bool:
    """Whether a store was busy, broken or silent, and did not refuse. The causes of an error are
    known only in the process that raised it."""
    return isinstance(error, FileError) and any(map(_may_pass, _causes(error)))


def _causes(error: BaseException) -> Iterator[BaseException]:
    while cause := error.__cause__ or error.__context__:
        yield (error := cause)


def _may_pass(error: BaseException) -> bool:
    status = getattr(error, "status", None)
    if isinstance(response := getattr(error, "response", None), dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if isinstance(status, int):
        return status == _TOO_MANY_REQUESTS or status >= _SERVER_ERRORS
    return any(kind.__name__ in _NO_ANSWER for kind in type(error).__mro__)
