"""Counts the requests and bytes that pass between this process and files or buckets."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Traffic(NamedTuple):
    requests: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    s3_gets: int = 0
    s3_puts: int = 0
    """The requests that S3 bills. A listing or a copy costs as much as a PUT."""

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(sum, zip(self, other, strict=True)))


class TrafficMeter:
    """Safe to use from several threads."""

    def __init__(self, on_traffic: Callable[[Traffic], None] | None = None) -> None:
        self._total, self._lock, self._on_traffic = Traffic(), threading.Lock(), on_traffic

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count this thread's traffic, and that of threads which run in a copy of its context."""
        token = _METER.set(self)
        try:
            yield
        finally:
            _METER.reset(token)

    def add(self, traffic: Traffic) -> None:
        with self._lock:
            self._total = self._total.plus(traffic)
        if self._on_traffic:
            self._on_traffic(traffic)

    def take(self) -> Traffic:
        """What was counted since the last call."""
        with self._lock:
            taken, self._total = self._total, Traffic()
        return taken


_METER: ContextVar[TrafficMeter | None] = ContextVar("traffic_meter", default=None)


def record(traffic: Traffic) -> None:
    if meter := _METER.get():
        meter.add(traffic)
