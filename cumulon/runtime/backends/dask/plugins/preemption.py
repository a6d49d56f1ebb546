"""Reports a worker's preemption notice, and keeps the worker alive while its tiles are saved."""

import asyncio
import signal
import threading
from contextlib import suppress
from typing import Any

from distributed import Worker

from cumulon.runtime.notices import POLL_SECONDS, NoticeSource

SIGTERM_SECONDS = 15.0
"""What GKE allows a pod on a spot node; others allow more. The signal itself does not say."""
CLOSING_SECONDS = 8.0
"""What a nanny that got the signal allows its worker."""
_CHECK_SECONDS = 0.1


class PreemptionHandler:
    """Make it on the worker's event loop."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._loop = worker, asyncio.get_running_loop()
        self._polls: dict[NoticeSource, asyncio.Task[None]] = {}
        self._reporting: asyncio.Future[None] | None = None
        self._earlier_handler: Any = None
        if threading.current_thread() is threading.main_thread():
            self._earlier_handler = signal.signal(signal.SIGTERM, self._on_sigterm)

    def poll(self, sources: set[NoticeSource]) -> None:
        """Poll these metadata services, and stop polling any others."""
        for source in self._polls.keys() - sources:
            self._polls.pop(source).cancel()
        for source in sources - self._polls.keys():
            self._polls[source] = asyncio.create_task(self._poll(source))

    async def say(self, seconds: float) -> None:
        """Report a notice, and wait until no run needs this worker or the time is up."""
        self._reporting = self._reporting or asyncio.ensure_future(self._call_scheduler(seconds))
        deadline = self._loop.time() + seconds
        # A call to a scheduler that is gone would take 30 s to fail.
        while not (self._reporting.done() or self._worker.batched_stream.closed()):
            await asyncio.wait([self._reporting], timeout=_CHECK_SECONDS)
            if self._loop.time() > deadline:
                return

    def close(self) -> None:
        self.poll(set())
        self._restore_handler()

    async def _call_scheduler(self, seconds: float) -> None:
        with suppress(OSError, RuntimeError):
            await self._worker.scheduler.cumulon_notice(node=self._worker.address, seconds=seconds)

    async def _poll(self, source: NoticeSource) -> None:
        has_notice = False
        while True:
            if (seconds := await asyncio.to_thread(source.seconds_left)) is not None:
                has_notice = True
                outliving = asyncio.sleep(seconds + source.reprieve_seconds)
                await asyncio.gather(self.say(seconds), outliving)
            elif has_notice:
                has_notice, self._reporting = False, None
                await self._worker.scheduler.cumulon_reprieve(node=self._worker.address)
            await asyncio.sleep(POLL_SECONDS)

    def _on_sigterm(self, *_: object) -> None:
        # A second signal then ends the worker at once.
        self._restore_handler()
        self._ending = asyncio.run_coroutine_threadsafe(self._end(), self._loop)

    async def _end(self) -> None:
        await self.say(SIGTERM_SECONDS)
        signal.raise_signal(signal.SIGTERM)

    def _restore_handler(self) -> None:
        if self._earlier_handler is not None:
            signal.signal(signal.SIGTERM, self._earlier_handler)
            self._earlier_handler = None
