"""Passes a small result of many nodes up a tree of them, and down again to its readers.

A sum over all nodes, or a verdict for all, would otherwise cost one node a message for each. Tiles
are passed on as they arrive, also while the node is computing.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from cumulon.runtime.protocol import BatchOutput
from cumulon.runtime.worker.batches.exchange import Place
from cumulon.runtime.worker.mail.bundles import Bundle, joined
from cumulon.runtime.worker.mail.inbox import Mail
from cumulon.runtime.worker.run_tiles import RunTiles
from cumulon.tiles.kernels.merge import Merge, merge_in_order
from cumulon.tiles.sparse import AnyTile
from cumulon.tiles.store.tile_store import WHOLE, TileKey

MAX_DIRECT_NODES = 24
"""A small result that involves more nodes goes through a tree."""
CHILDREN = 6


class Branch(NamedTuple):
    """A node's place in the tree of one job's result."""

    own: Sequence[Place]
    """The tiles that it writes."""
    writing_children: int
    parent: int | None
    """None for the root, which joins partial results, so that only whole tiles go down."""
    reading_children: Sequence[int]
    whole: Sequence[Place]
    merge: Merge


def uses_tree(output: BatchOutput) -> bool:
    if not output.is_small or output.is_replicated or not len(output.readers):
        return False
    return len(_nodes_of(output)) > MAX_DIRECT_NODES


def branch_of(node: int, output: BatchOutput) -> Branch | None:
    """None if the node neither writes nor reads it."""
    if node not in (nodes := _nodes_of(output)):
        return None

    def children(at: int) -> range:
        return range(CHILDREN * at + 1, min(CHILDREN * (at + 1) + 1, len(nodes)))

    def subtree(at: int) -> set[int]:
        return {nodes[at]}.union(*map(subtree, children(at)))

    at = nodes.index(node)
    below = {nodes[child]: subtree(child) for child in children(at)}
    writers, readers = set(output.writers.ravel().tolist()), set(output.readers[:, 0].tolist())
    own = np.argwhere(output.writers == node).tolist()
    return Branch(
        [(output.layers[part], row, column) for part, row, column in own],
        sum(not writers.isdisjoint(each) for each in below.values()),
        nodes[(at - 1) // CHILDREN] if at else None,
        [child for child, each in below.items() if not readers.isdisjoint(each)],
        [(WHOLE, row, column) for row, column in np.ndindex(output.writers.shape[1:])],
        output.merge,
    )


def _nodes_of(output: BatchOutput) -> list[int]:
    return sorted({*output.readers[:, 0].tolist(), *output.writers.ravel().tolist()})


@dataclass
class _Passing:
    branch: Branch
    has_gone_up: bool = False


class Relays:
    """The results that a node has yet to pass on. Safe to use from several threads."""

    def __init__(
        self, tiles: RunTiles, batch: int, send: Callable[[Sequence[int], Mail], None]
    ) -> None:
        self.failure: Exception | None = None
        self._tiles, self._batch, self._send = tiles, batch, send
        self._waiting: dict[int, _Passing] = {}
        self._lock = threading.Lock()

    def __contains__(self, instance: int) -> bool:
        return instance in self._waiting

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def begin(self, instance: int, branch: Branch) -> None:
        """Once the node's own tiles of it are made."""
        with self._lock:
            self._waiting[instance] = _Passing(branch)
        self.go_on()

    def go_on(self) -> None:
        with self._lock:
            try:
                for instance, passing in list(self._waiting.items()):
                    passing.has_gone_up = passing.has_gone_up or self._up(instance, passing.branch)
                    if passing.has_gone_up and self._down(instance, passing.branch):
                        del self._waiting[instance]
            except Exception as error:
                self.failure = error

    def _up(self, instance: int, branch: Branch) -> bool:
        tiles = self._tiles
        bundles = tiles.inbox.take_bundles(self._batch, instance, branch.writing_children)
        if bundles is None:
            return False
        keys = (TileKey(instance, *place) for place in branch.own)
        bundles += (Bundle.of(key, tiles.held(key)) for key in keys)
        if branch.parent is None:
            self._keep_whole(joined(bundles), branch.merge)
        elif bundles:
            self._send([branch.parent], joined(bundles))
        return True

    def _keep_whole(self, bundle: Bundle, merge: Merge) -> None:
        parts = defaultdict[tuple[int, int], list[AnyTile]](list)
        for (_, row, column), at in sorted(zip(bundle.places.tolist(), count())):
            parts[row, column].append(bundle.tiles[at])
        for index, tiles in parts.items():
            with np.errstate(all="ignore"):
                total = merge_in_order(tiles, merge)
            self._tiles.store.put(TileKey(bundle.instance, WHOLE, *index), total)

    def _down(self, instance: int, branch: Branch) -> bool:
        if branch.reading_children:
            keys = [TileKey(instance, *place) for place in branch.whole]
            if not all(key in self._tiles.store for key in keys):
                return False
            self._send(branch.reading_children, [(key, self._tiles.held(key)) for key in keys])
        return True
