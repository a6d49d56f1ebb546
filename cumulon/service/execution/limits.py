"""The server's fixed limits, which are not among the operator's settings."""

from typing import NamedTuple

from limits import RateLimitItem, RateLimitItemPerMinute


class ServerLimits(NamedTuple):
    unfinished_jobs_per_user: int = 200
    requests_per_user: RateLimitItem = RateLimitItemPerMinute(6000)
    submissions_per_user: RateLimitItem = RateLimitItemPerMinute(300)
    seconds_without_workdir: float = 600
    """A job that is expected to take longer keeps a work directory, from which it can resume."""


DEFAULT_LIMITS = ServerLimits()
