"""Takes in the tiles that peers send during a batch, and wakes the node when they are there."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cumulon.runtime.worker.mail.bundles import Bundle
from cumulon.tiles.sparse import AnyTile
from cumulon.tiles.store.tile_store import TileKey, TileStore

Tiles = Sequence[tuple[TileKey, AnyTile]]
Mail = Tiles | Bundle


class Wait(NamedTuple):
    """What a node cannot go on without. It is not asked again until `changed` is notified."""

    is_over: Callable[[], bool]
    changed: threading.Condition

    def block(self) -> None:
        with self.changed:
            self.changed.wait_for(self.is_over)


class Inbox:
    """Of one run. A peer may be ahead, so a batch's tiles can come before its command."""

    def __init__(self, store: TileStore) -> None:
        self._store, self._changed = store, threading.Condition()
        self._listeners: dict[int, Callable[[], None]] = {}
        self._bundles: dict[tuple[int, int], list[Bundle]] = {}
        """By batch and instance."""
        self._last_closed = 0.0
        self._freed: set[int] = set()

    def is_closed(self, batch: int) -> bool:
        return batch <= self._last_closed

    def close(self, batch: float) -> None:
        """This batch and those before it take no more tiles, and wait no longer."""
        with self._changed:
            if batch > self._last_closed:
                self._last_closed, self._freed = batch, set()
            self._bundles = {at: each for at, each in self._bundles.items() if at[0] > batch}
            self._listeners = {n: each for n, each in self._listeners.items() if n > batch}
            self._changed.notify_all()

    def listen(self, batch: int, on_receive: Callable[[], None]) -> None:
        with self._changed:
            self._listeners[batch] = on_receive

    def receive(self, batch: int, mail: Mail) -> None:
        # The lock keeps a late tile from outliving its instance, whose number may be used again.
        with self._changed:
            if self.is_closed(batch):
                return
            if isinstance(mail, Bundle):
                self._bundles.setdefault((batch, mail.instance), []).append(mail)
            else:
                for key, tile in mail:
                    if key.matrix not in self._freed:
                        self._store.put(key, tile)
        # Outside the lock, since it sends, and a link's end takes the lock.
        if listener := self._listeners.get(batch):
            listener()
        self.wake()

    def take_bundles(self, batch: int, instance: int, count: int) -> list[Bundle] | None:
        """None until so many have come."""
        with self._changed:
            if len(self._bundles.get((batch, instance), ())) < count:
                return None
            return self._bundles.pop((batch, instance), [])

    def free(self, batch: int, instances: Iterable[int]) -> None:
        with self._changed:
            if not self.is_closed(batch):
                self._freed.update(instances)
                self._store.drop(instances)

    def until(self, batch: int, is_over: Callable[[], bool]) -> Wait:
        return Wait(lambda: self.is_closed(batch) or is_over(), self._changed)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()
