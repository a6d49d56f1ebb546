"""Sends a node's results to the peers that read them in a batch."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from cumulon.runtime.worker.mail.inbox import Mail, Tiles
from cumulon.tiles.sparse import AnyTile, tile_bytes
from cumulon.tiles.store.tile_store import TileKey

FULL_LETTER_BYTES = 2**22
"""Sender and reader each hold a whole letter in memory, beside their tiles."""


@dataclass
class Letter:
    mail: Mail
    encoded: Any = None
    """A link may keep its form here, for the other links that send it."""


class Link(Protocol):
    """A one-way stream of tiles to a peer's inbox. No tile has an answer of its own."""

    @property
    def ended(self) -> Future[None]:
        """Done once the peer has all that was sent before `close`. It fails as soon as the link
        breaks, and cancelling it breaks the link."""

    def send(self, letter: Letter) -> Future[None] | None:
        """If it has to keep the letter for now, the future is done once it lets go of it."""

    def close(self) -> None: ...


def in_letters(tiles: Iterable[tuple[TileKey, AnyTile]]) -> Iterator[tuple[Tiles, int]]:
    """Each with its bytes. A tile is asked for only once the letters before it have been taken."""
    mail, nbytes = [], 0
    for key, tile in tiles:
        mail.append((key, tile))
        if (nbytes := nbytes + tile_bytes(tile)) >= FULL_LETTER_BYTES:
            yield mail, nbytes
            mail, nbytes = [], 0
    if mail:
        yield mail, nbytes


class Outbox:
    def __init__(self, open_link: Callable[[int], Link], on_change: Callable[[], None]) -> None:
        self.failure: BaseException | None = None
        self.unsent_bytes = 0
        """Counted for each link that still keeps them."""
        self._open_link, self._on_change = open_link, on_change
        self._links: dict[int, Link] = {}
        self._lock = threading.Lock()

    @property
    def has_ended(self) -> bool:
        return all(link.ended.done() for link in self._links.values())

    def send(self, nodes: Iterable[int], mail: Mail, nbytes: int = 0) -> None:
        letter, kept = Letter(mail), []
        with self._lock:
            for node in nodes:
                if node not in self._links:
                    self._links[node] = self._open_link(node)
                    self._links[node].ended.add_done_callback(self._on_end)
                if (sending := self._links[node].send(letter)) and nbytes:
                    self.unsent_bytes += nbytes
                    kept.append(sending)
        for sending in kept:
            sending.add_done_callback(partial(self._on_sent, nbytes))

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def confirm(self) -> None:
        """Once it has ended: raise the error of a link that broke."""
        for link in self._links.values():
            link.ended.result()

    def abandon(self) -> None:
        for link in self._links.values():
            link.ended.cancel()

    def _on_sent(self, nbytes: int, _: Future[None]) -> None:
        with self._lock:
            self.unsent_bytes -= nbytes
        self._on_change()

    def _on_end(self, ended: Future[None]) -> None:
        self.failure = self.failure or (None if ended.cancelled() else ended.exception())
        self._on_change()
