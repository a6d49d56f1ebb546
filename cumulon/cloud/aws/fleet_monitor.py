"""Looks after a fleet in the background, whether or not a run is under way."""

import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from cumulon.cloud.aws.fleet import Fleet
from cumulon.tiles.errors import CumulonError


class FleetMonitor:
    """Ends the instances of lost nodes, and all of them at a limit or once the head is gone."""

    def __init__(self, fleet: Fleet, poll_seconds: float = 0.5) -> None:
        self._poll_seconds = poll_seconds
        self.on_end: Callable[[str], None] = lambda _: None
        """Gets the cause, before the instances are ended."""
        self.on_refresh: Callable[[], object] = lambda: None
        self._fleet, self._closed = fleet, threading.Event()
        self._end_at: dict[str, float] = {}
        # A slow call to EC2 must not hold up the watch on the limits.
        for watch in (self._watch_limits, self._maintain):
            threading.Thread(target=watch, name="cumulon-fleet-monitor", daemon=True).start()

    @property
    def ending(self) -> set[str]:
        """The instances that have been given a time to end."""
        return set(self._end_at)

    def end_after(self, name: str, seconds: float) -> None:
        self._end_at[name] = monotonic() + seconds

    def close(self) -> None:
        self._closed.set()

    def _watch_limits(self) -> None:
        while not self._closed.wait(self._poll_seconds) and not self._fleet.has_ended:
            if (limit := self._fleet.limit()).seconds_left <= 0:
                self.on_end(f"the nodes were ended at {limit.name}")
                self._fleet.close()

    def _maintain(self) -> None:
        fleet, refreshed = self._fleet, monotonic()
        while not self._closed.wait(self._poll_seconds) and not fleet.is_closed:
            # Whatever fails is tried again.
            with suppress(CumulonError):
                due = {name for name, at in list(self._end_at.items()) if at <= monotonic()}
                fleet.terminate(due & set(fleet.meter.living))
                if monotonic() - refreshed > fleet.timing.running_poll_seconds:
                    refreshed = monotonic()
                    fleet.refresh()
                    self._end_if_headless()
                    self.on_refresh()
                    fleet.refresh_prices()

    def _end_if_headless(self) -> None:
        """A machine that fails may close no connection, so its peers would be slow to notice."""
        fleet = self._fleet
        if fleet.boot_seconds and fleet.head not in fleet.meter.living and not fleet.is_closed:
            self.on_end(f"the scheduler's machine {fleet.head} is gone")
            fleet.close()
