"""Sends a node's results to the peers that read them in a batch."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from cumulon.runtime.worker.mail.inbox import Mail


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

    def send(self, letter: Letter) -> None: ...

    def close(self) -> None: ...


class Outbox:
    def __init__(self, open_link: Callable[[int], Link], on_change: Callable[[], None]) -> None:
        self.failure: BaseException | None = None
        self._open_link, self._on_change = open_link, on_change
        self._links: dict[int, Link] = {}
        self._lock = threading.Lock()

    @property
    def has_ended(self) -> bool:
        return all(link.ended.done() for link in self._links.values())

    def send(self, nodes: Iterable[int], mail: Mail) -> None:
        letter = Letter(mail)
        with self._lock:
            for node in nodes:
                if node not in self._links:
                    self._links[node] = self._open_link(node)
                    self._links[node].ended.add_done_callback(self._on_end)
                self._links[node].send(letter)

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

    def _on_end(self, ended: Future[None]) -> None:
        self.failure = self.failure or (None if ended.cancelled() else ended.exception())
        self._on_change()
