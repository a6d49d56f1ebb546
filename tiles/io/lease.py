"""A lock on a folder at a URL, which another process may take once it is no longer renewed.

Each holder creates the next numbered file, on condition that it does not exist, and rewrites it
every few seconds. The highest number holds the lease.
"""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context

from cumulon.tiles.errors import FileError, RunError
from cumulon.tiles.io.remote_folder import RemoteFolder

RENEW_SECONDS = 10.0
EXPIRY_SECONDS = 40.0
CLOCK_SKEW_SECONDS = 60.0


class Lease:
    def __init__(
        self,
        folder: RemoteFolder,
        renew_seconds: float = RENEW_SECONDS,
        expiry_seconds: float = EXPIRY_SECONDS,
    ) -> None:
        """All who share the folder must renew well within each other's `expiry_seconds`."""
        self._renew_seconds, self._expiry_seconds = renew_seconds, expiry_seconds
        self._folder, self._holder, self._number = folder, uuid.uuid4().hex, 0
        self.was_lost = False
        """Set when a renewal finds it taken. Unlike `is_held`, it costs no request."""
        self._seen: dict[bytes, float] = {}
        """When each heartbeat of another holder was first read."""

    @contextmanager
    def held(self, waits: bool) -> Iterator[None]:
        """Unless it `waits`, a lease whose holder is alive raises TimeoutError."""
        self._acquire(waits)
        is_done = threading.Event()
        renewing = threading.Thread(
            target=copy_context().run, args=[self._renew, is_done], daemon=True
        )
        renewing.start()
        try:
            yield
        finally:
            is_done.set()
            renewing.join()
            # A lease that cannot be given back expires.
            with suppress(FileError):
                if self._is_ours(self._number):
                    self._folder.remove(str(self._number))

    @property
    def is_held(self) -> bool:
        return self._is_ours(self._number) and self._folder.read(str(self._number + 1)) is None

    def require_held(self) -> None:
        if not self.is_held:
            raise RunError(
                f"another run has taken over {self._folder.url_of('')}, since this one could not "
                f"write there for {self._expiry_seconds:g} s"
            )

    def watch(self) -> None:
        """Count another holder's silence from now, so that a later `held` waits less."""
        self._seen = dict.fromkeys(self._heartbeats(), time.monotonic())

    @property
    def has_changed(self) -> bool:
        """Whether it was taken, renewed or given back since `watch`."""
        return self._heartbeats() != self._seen.keys()

    def _acquire(self, waits: bool) -> None:
        while True:
            latest = max(self._numbers(), default=0)
            if latest and self._is_renewed(latest):
                if not waits:
                    raise TimeoutError
                continue
            # A request that was sent twice finds the file that it made itself.
            if not (
                self._folder.create(str(latest + 1), self._heartbeat()) or self._is_ours(latest + 1)
            ):
                continue
            # While we watched, the lease may have been given back and taken under another number.
            others = set(self._numbers()) - {latest + 1}
            if all(number < latest + 1 and not self._is_renewed(number) for number in others):
                self._number = latest + 1
                self._folder.remove(*map(str, others))
                return
            self._folder.remove(str(latest + 1))

    def _is_renewed(self, number: int) -> bool:
        """Watch a file until it changes, goes or expires."""
        if (first := self._folder.read(str(number))) is None:
            return False
        expiry = self._seen.setdefault(first, time.monotonic()) + self._expiry_seconds
        deadline = min(time.monotonic() + _seconds_left(first, self._expiry_seconds), expiry)
        while time.monotonic() < deadline:
            time.sleep(self._renew_seconds / 20)
            if (now := self._folder.read(str(number))) != first:
                return now is not None
        return False

    def _renew(self, is_done: threading.Event) -> None:
        while not is_done.wait(self._renew_seconds):
            with suppress(FileError):
                if not self.is_held:
                    self.was_lost = True
                    return
                self._folder.write(str(self._number), self._heartbeat())

    def _numbers(self) -> list[int]:
        return [int(name) for name in self._folder.listing() if name.isdecimal()]

    def _heartbeats(self) -> set[bytes]:
        return {self._folder.read(str(number)) or b"" for number in self._numbers()}

    def _heartbeat(self) -> bytes:
        return f"{self._holder} {time.time():.6f}\n".encode()

    def _is_ours(self, number: int) -> bool:
        return (self._folder.read(str(number)) or b"").startswith(self._holder.encode())


def _seconds_left(heartbeat: bytes, expiry_seconds: float) -> float:
    """By the holder's clock, so that nobody waits for a lease that expired long ago."""
    try:
        return float(heartbeat.split()[1]) + expiry_seconds + CLOCK_SKEW_SECONDS - time.time()
    except (IndexError, ValueError):
        return expiry_seconds
