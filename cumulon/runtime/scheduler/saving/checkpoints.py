"""When to take a checkpoint: soon at first, and then less and less often."""

import math
from collections.abc import Collection

from cumulon.runtime.scheduler.config import Timing

QUICK_SECONDS = 5.0
"""So much of a checkpoint's time does not put off the next. The first also loads libraries."""


class CheckpointClock:
    def __init__(self, timing: Timing, is_periodic: bool) -> None:
        self._timing, self._is_periodic = timing, is_periodic
        self._due = -math.inf if is_periodic else math.inf
        self._first: float | None = None
        self._began = 0.0
        self._retry_at: float | None = None
        self.saving: Collection[int] = ()
        """The instances of the checkpoint that is under way."""

    @property
    def is_pending(self) -> bool:
        """Whether one was demanded and has not begun, or one is not yet stored."""
        return self._due == -math.inf or bool(self.saving) or self._retry_at is not None

    def demand(self) -> None:
        self._due, self.saving = -math.inf, ()

    def repeat_at(self, when: float) -> None:
        """Some of the one under way was not stored."""
        self._retry_at = when

    def is_due(self, now: float) -> bool:
        return now >= self._due

    def begin(self, now: float, instances: Collection[int]) -> None:
        self._first = now if self._first is None else self._first
        self._due, self._began, self.saving, self._retry_at = math.inf, now, instances, None
        if not instances:
            self.end(now)

    def end(self, now: float) -> None:
        assert self._first is not None
        share, self.saving = self._timing.checkpoint_share, ()
        at_risk_seconds = min(share * (now - self._first), self._timing.checkpoint_seconds)
        if self._retry_at is not None:
            self._due = self._retry_at
        elif self._is_periodic:
            slow_seconds = max(now - self._began - QUICK_SECONDS, 0)
            self._due = now + max(at_risk_seconds, slow_seconds / share)
