"""Finds out which of the driver's files a node can use itself."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from cumulon.runtime.backends.dask.transport.worker_client import WorkerClient
from cumulon.runtime.durable.object_store import ObjectStore
from cumulon.tiles.formats.watched import WatchedFiles
from cumulon.tiles.formats.writing import Sink


class FileAccessProbe:
    """Each node is asked once. It runs on the client's event loop."""

    def __init__(
        self, workers: WorkerClient, in_thread: Callable[..., Coroutine[Any, Any, bool]]
    ) -> None:
        self._workers, self._in_thread = workers, in_thread
        self._answers: dict[Hashable, asyncio.Future[bool]] = {}

    async def reads(self, node: str, source: WatchedFiles) -> bool:
        """A file of the same path counts only if its size, time and a sample are the same too."""
        ask = partial(self._try, node, lambda: nullcontext(source.require_found))
        return await self._once((node, id(source)), ask)

    async def reaches(self, node: str, store: ObjectStore) -> bool:
        async def ask() -> bool:
            await self._once(store.run, partial(self._in_thread, store.leave_token))
            return await self._try(node, lambda: nullcontext(store.require_access))

        return await self._once((node, store.run), ask)

    async def writes(self, node: str, sink: Sink) -> bool:
        return await self._once((node, sink.id), partial(self._try, node, sink.draft.access_check))

    async def _try(
        self, node: str, new_check: Callable[[], AbstractContextManager[Callable[[], object]]]
    ) -> bool:
        """Raises the driver's own error if it fails too, since the store is then at fault."""
        with new_check() as check:
            if await self._workers.passes(node, check):
                return True
            await self._in_thread(check)
        # The store may have come back in between.
        with new_check() as check:
            return await self._workers.passes(node, check)

    async def _once(self, question: Hashable, ask: Callable[[], Coroutine[Any, Any, bool]]) -> bool:
        known = self._answers.get(question)
        if known is None or (known.done() and (known.cancelled() or known.exception())):
            known = self._answers[question] = asyncio.ensure_future(ask())
        return await asyncio.shield(known)
