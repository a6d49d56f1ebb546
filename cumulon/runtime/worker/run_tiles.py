"""One run's tiles on one node: reading them from peers, caching, and second copies."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol

from cumulon.runtime.durable.node_store import NodeStore
from cumulon.runtime.protocol import ReplicationTargets
from cumulon.runtime.routes import Route
from cumulon.runtime.worker.disk_threads import DiskThreads
from cumulon.runtime.worker.mail.bundles import Bundle
from cumulon.runtime.worker.mail.inbox import Inbox, Mail
from cumulon.runtime.worker.mail.outbox import Link
from cumulon.tiles.io.traffic import TrafficMeter
from cumulon.tiles.sparse import AnyTile, in_standard_layout, tile_bytes
from cumulon.tiles.store.tile_store import TileKey, TileMemory, TileStore

MAX_UNCONFIRMED_COPIES = 2


class TileUnavailable(Exception):
    """A tile's holder is gone, or does not have it."""


class Peers(Protocol):
    def fetch(self, peer: str, run: str, key: TileKey, upstream: str | None) -> Future[AnyTile]:
        """`upstream` is where the peer can get the tile if it has not arrived there yet."""

    def push(
        self, peer: str, run: str, key: TileKey, tile: AnyTile, is_first: bool
    ) -> Future[None]:
        """The peer replicates a first copy as it would a result of its own."""

    def link(self, peer: str, run: str, batch: int, crosses: bool) -> Link:
        """With `crosses`, the peer is of the other store."""


class RunTiles:
    """Safe to call from task threads and from the thread that serves peers."""

    def __init__(
        self, address: str, run: str, peers: Peers, memory: TileMemory, disk: DiskThreads | None
    ) -> None:
        """`disk` is needed if fetches complete on an event loop."""
        self.store = TileStore(memory)
        self.inbox = Inbox(self.store)
        self.meter = TrafficMeter()
        self.targets = ReplicationTargets()
        """Those of the last command. They apply to the tiles that come from peers."""
        self.has_ended = False
        self._address, self.run, self._peers = address, run, peers
        self._memory, self._disk = memory, disk
        self._arriving: dict[TileKey, Future[AnyTile]] = {}
        self._copies: deque[Future[None]] = deque()
        self._crossed_bytes = 0
        self._lock = threading.RLock()

    def node_store(self, targets: ReplicationTargets) -> NodeStore:
        """These tiles as a store whose writes also reach the targets."""
        mirror = partial(self._copy_to, targets.mirror) if targets.mirror else None
        return NodeStore(self.store, mirror)

    def require_running(self) -> None:
        if self.has_ended:
            raise TileUnavailable("the run has ended")

    def held(self, key: TileKey) -> AnyTile:
        self.require_running()
        if (tile := self.store.get(key)) is None:
            raise TileUnavailable(f"{self._address} does not hold {key}")
        return in_standard_layout(tile)

    def obtain(self, key: TileKey, route: Route) -> Future[AnyTile]:
        """Try this node, then its home store, then the other one."""
        self.require_running()
        result: Future[AnyTile] = Future()
        # Several readers may share it, so none of them may cancel it.
        result.set_running_or_notify_cancel()
        # It may come from disk, so the first look is outside the lock.
        tile = self.store.get(key)
        with self._lock:
            if tile is not None or (tile := self.store.get(key)) is not None:
                result.set_result(tile)
            elif route.home is not None and route.home != self._address:
                fetching = self._peers.fetch(route.home, self.run, key, route.other)
                if key.matrix in self.store.spares:
                    fetching.add_done_callback(partial(self._keep_spare, key))
                return fetching
            elif route.other is None:
                raise TileUnavailable(f"{self._address} does not hold {key}")
            elif key in self._arriving:
                return self._arriving[key]
            else:
                if cache := route.home == self._address:
                    self._arriving[key] = result
                fetching = self._peers.fetch(route.other, self.run, key, None)
                fetching.add_done_callback(partial(self._on_fetched, key, cache, result))
            return result

    def put(self, key: TileKey, tile: AnyTile, targets: ReplicationTargets) -> None:
        """Store a task's tile. It blocks while the mirror is too far behind."""
        self.node_store(targets).put(key, tile)
        self.confirm_copies(MAX_UNCONFIRMED_COPIES)

    def send(self, key: TileKey, tile: AnyTile, peer: str) -> Future[None]:
        return self._peers.push(peer, self.run, key, in_standard_layout(tile), True)

    def receive(self, key: TileKey, tile: AnyTile, is_first: bool) -> None:
        """Store a tile from a peer. Only a first copy is replicated."""
        store = self.node_store(self.targets) if is_first else self.store
        store.put(key, tile)

    def link_to(self, peer: str, batch: int, crosses: bool) -> Link:
        return self._peers.link(peer, self.run, batch, crosses)

    def receive_in_batch(self, batch: int, mail: Mail, crosses: bool) -> None:
        if crosses and not isinstance(mail, Bundle):
            with self._lock:
                self._crossed_bytes += sum(tile_bytes(tile) for _, tile in mail)
        self.inbox.receive(batch, mail)

    @property
    def free_bytes(self) -> float:
        return self._memory.free_bytes

    def has_room_for(self, mail: Mail) -> bool:
        return isinstance(mail, Bundle) or self._memory.has_room(*(tile for _, tile in mail))

    def receiving_uses_disk(self, key: TileKey, tile: AnyTile) -> bool:
        return self.store.is_on_disk(key) or not self._memory.has_room(tile)

    def confirm_copies(self, allowed: int = 0) -> None:
        """A mirror that is gone is no error, since the coordinator will hear. A full one is."""
        while len(self._copies) > allowed:
            with suppress(IndexError, TileUnavailable, CancelledError):
                self._copies.popleft().result()

    def await_arrivals(self) -> None:
        with self._lock:
            arriving = list(self._arriving.values())
        wait(arriving)

    def take_crossed_bytes(self) -> int:
        """What was fetched from the other store since the last call."""
        with self._lock:
            taken, self._crossed_bytes = self._crossed_bytes, 0
        return taken

    @contextmanager
    def caching_ahead(self, routes: Iterable[tuple[TileKey, Route]]) -> Iterator[None]:
        """Fetch, one by one in the background, the tiles that this node is to cache anyway.

        Tasks sweep the inner dimension in step. If each tile waited for its turn, the primary
        store would fill much later in a job than the optimizer's cost model assumes.
        """
        queue = deque(routes)

        def fetch_next(_: object = None) -> None:
            with self._lock, suppress(TileUnavailable):
                while queue:
                    key, route = queue.popleft()
                    if key not in self.store and not (fetching := self.obtain(key, route)).done():
                        fetching.add_done_callback(fetch_next)
                        return

        fetch_next()
        try:
            yield
        finally:
            with self._lock:
                queue.clear()

    def _copy_to(self, mirror: str, key: TileKey, tile: AnyTile) -> None:
        self._copies.append(self._peers.push(mirror, self.run, key, tile, False))

    def _keep_spare(self, key: TileKey, fetching: Future[AnyTile]) -> None:
        if not (fetching.cancelled() or fetching.exception()):
            self.store.keep_spare(key, fetching.result())

    def _on_fetched(
        self, key: TileKey, cache: bool, result: Future[AnyTile], fetching: Future[AnyTile]
    ) -> None:
        finish = partial(self._finish_fetch, key, cache, result, fetching)
        stores = cache and not (fetching.cancelled() or fetching.exception())
        if self._disk and stores and self.receiving_uses_disk(key, fetching.result()):
            self._disk.submit(finish)
        else:
            finish()

    def _finish_fetch(
        self, key: TileKey, cache: bool, result: Future[AnyTile], fetching: Future[AnyTile]
    ) -> None:
        try:
            tile = in_standard_layout(fetching.result())
            if cache:
                self.receive(key, tile, is_first=True)
            else:
                self.store.keep_spare(key, tile)
        except Exception as error:
            settle = partial(result.set_exception, error)
        else:
            settle = partial(result.set_result, tile)
            with self._lock:
                self._crossed_bytes += tile_bytes(tile)
        if cache:
            with self._lock:
                del self._arriving[key]
        settle()
