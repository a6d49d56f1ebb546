"""Passes a small result of many nodes up a tree of them, and down again to its readers.

A sum over all nodes, or a verdict for all, would otherwise cost one node a message for each. Tiles
are passed on as they arrive, also while the node is computing.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cumulon.runtime.protocol import BatchOutput
from cumulon.runtime.routes import HeldHere
from cumulon.runtime.worker.batches.exchange import Place, Sending
from cumulon.runtime.worker.compute_task import start_read
from cumulon.runtime.worker.run_tiles import RunTiles
from cumulon.tiles.store.tile_store import WHOLE, TileKey

MAX_DIRECT_NODES = 24
"""A small result that involves more nodes goes through a tree."""
CHILDREN = 6


class Hop(NamedTuple):
    awaited: Sequence[Place]
    sending: Sending
    merges: bool = False
    """The root joins partial results, so that only their total goes down."""


def hops_of(node: int, output: BatchOutput) -> list[Hop] | None:
    """What a node passes on, in order. None if the tiles go straight to their readers."""
    readers = set(output.readers[:, 0].tolist())
    nodes = sorted(readers.union(output.writers.ravel().tolist()))
    if not output.is_small or output.is_replicated or len(nodes) <= MAX_DIRECT_NODES:
        return None
    if not readers or node not in nodes:
        return []

    def children(at: int) -> range:
        return range(CHILDREN * at + 1, min(CHILDREN * (at + 1) + 1, len(nodes)))

    def subtree(at: int) -> list[int]:
        return [nodes[at], *(each for child in children(at) for each in subtree(child))]

    at = nodes.index(node)
    below = np.argwhere(np.isin(output.writers, subtree(at))).tolist()
    written = [(output.layers[part], row, column) for part, row, column in below]
    whole = [(WHOLE, row, column) for row, column in np.ndindex(output.writers.shape[1:])]
    down = Sending(whole, [nodes[c] for c in children(at) if not readers.isdisjoint(subtree(c))])
    if not at:
        return [Hop(written, down, merges=len(output.layers) > 1)]
    hops = Hop(written, Sending(written, [nodes[(at - 1) // CHILDREN]])), Hop(whole, down)
    return [hop for hop in hops if hop.awaited and hop.sending.nodes]


class Relays:
    """A node's hops that are under way. Safe to use from several threads."""

    def __init__(self, tiles: RunTiles, send: Callable[[int, Sending], None]) -> None:
        self.failure: Exception | None = None
        self._tiles, self._send, self._lock = tiles, send, threading.Lock()
        self._waiting: dict[int, tuple[BatchOutput, deque[Hop], list[Place]]] = {}

    def __contains__(self, instance: int) -> bool:
        return instance in self._waiting

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def begin(self, instance: int, output: BatchOutput, hops: Sequence[Hop]) -> None:
        with self._lock:
            self._waiting[instance] = output, deque(hops), list(hops[0].awaited)
        self.go_on()

    def go_on(self) -> None:
        with self._lock:
            try:
                for instance in list(self._waiting):
                    self._pass_on(instance)
            except Exception as error:
                self.failure = error

    def _pass_on(self, instance: int) -> None:
        (output, hops, missing), store = self._waiting[instance], self._tiles.store
        while hops:
            while missing and TileKey(instance, *missing[-1]) in store:
                missing.pop()
            if missing:
                return
            hop, parts = hops.popleft(), HeldHere(instance, output.layers, output.merge)
            for place in hop.sending.tiles if hop.merges else ():
                with np.errstate(all="ignore"):
                    total = start_read(self._tiles, parts.read(*place[1:]))()
                store.put(TileKey(instance, *place), total)
            self._send(instance, hop.sending)
            missing += hops[0].awaited if hops else ()
        del self._waiting[instance]
