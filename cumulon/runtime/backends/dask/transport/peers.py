"""Fetches tiles from other Dask workers, and pushes tiles to them."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from distributed import Worker
from distributed.core import ConnectionPool

from cumulon.runtime.backends.dask.transport.links import DaskLink
from cumulon.runtime.backends.dask.transport.loans import Borrower, Loan, ReadRefused
from cumulon.runtime.backends.dask.transport.parcels import parcel, tile_in
from cumulon.runtime.backends.dask.transport.worker_client import MAX_CONNECTIONS
from cumulon.runtime.worker.run_tiles import TileUnavailable
from cumulon.tiles.sparse import AnyTile
from cumulon.tiles.store.tile_store import TileKey


class DaskPeers:
    """Make it on the worker's event loop. `fetch`, `push` and `link` are for any thread."""

    def __init__(self, worker: Worker, is_primary: bool) -> None:
        self._rpc, self._is_primary, self._loop = worker.rpc, is_primary, asyncio.get_running_loop()
        # A link holds its connection for a whole batch, and must never wait for one.
        self.link_pool = ConnectionPool(MAX_CONNECTIONS, connection_args=worker.connection_args)
        self._borrower = Borrower()
        self._gone: defaultdict[str, set[str | None]] = defaultdict(set)
        """For each peer, the runs that it has left. None stands for all."""
        self._calls: defaultdict[str, dict[asyncio.Future[Any], str]] = defaultdict(dict)

    def fetch(self, peer: str, run: str, key: TileKey, upstream: str | None) -> Future[AnyTile]:
        return asyncio.run_coroutine_threadsafe(self._fetch(peer, run, key, upstream), self._loop)

    def push(
        self, peer: str, run: str, key: TileKey, tile: AnyTile, is_first: bool
    ) -> Future[None]:
        asking = self._ask(
            peer, "cumulon_copy", run, key=list(key), is_first=is_first, **parcel(tile)
        )
        return asyncio.run_coroutine_threadsafe(asking, self._loop)

    def link(self, peer: str, run: str, batch: int, crosses: bool) -> DaskLink:
        return DaskLink(self.link_pool, self._loop, peer, run=run, batch=batch, crosses=crosses)

    def on_news(self, peer: str, alive: bool, runs: Sequence[str] | None = None) -> None:
        """A peer has joined or left these runs, or all. Calls to one that left are cancelled."""
        if alive:
            self._gone[peer] -= self._gone[peer] if runs is None else set(runs)
            return
        self._gone[peer] |= {None} if runs is None else set(runs)
        for call, run in self._calls[peer].items():
            if runs is None or run in runs:
                call.cancel()

    async def _fetch(self, peer: str, run: str, key: TileKey, upstream: str | None) -> AnyTile:
        wanted = {"key": list(key), "upstream": upstream, "for_primary": self._is_primary}
        borrows = self._borrower.may_borrow_from(peer)
        found = await self._ask(peer, "cumulon_tile", run, borrows=borrows, **wanted)
        if not isinstance(found, Loan):
            return found
        try:
            return await self._borrower.read(found, 0, found.rows)
        except ReadRefused:
            return await self._fetch(peer, run, key, upstream)
        except OSError as error:
            raise TileUnavailable(f"cannot read {key} from {peer}: {error}") from None
        finally:
            await self._ask(peer, "cumulon_hand_back", run, number=found.number)

    async def _ask(self, peer: str, handler: str, run: str, **arguments: Any) -> Any:
        if self._gone[peer] & {None, run}:
            raise TileUnavailable(f"{peer} is gone")
        call = asyncio.ensure_future(getattr(self._rpc(peer), handler)(run=run, **arguments))
        self._calls[peer][call] = run
        try:
            answer = await call
        except (OSError, asyncio.CancelledError) as error:
            raise TileUnavailable(f"{peer} did not answer: {error!r}") from None
        finally:
            del self._calls[peer][call]
        return Loan(*answer["loan"]) if "loan" in answer else tile_in(answer)
