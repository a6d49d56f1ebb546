"""Finds the nodes that a greedy pass in order of rank takes into an independent set."""

import numpy as np

from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels.graphs.compiling import HotLoop
from cumulon.tiles.sparse import AnyTile, as_csr

NO_RANK = np.iinfo(np.int64).max
"""Of a node that cannot be taken."""
_TAKEN, _WAITING, _BARRED = 0, 1, 2


def swept(ranks: Tile, lowest_outside: Tile, edges: AnyTile) -> Tile:
    """Which of a tile's nodes are sure to be taken. `edges` join them to each other, and
    `lowest_outside` is each one's lowest rank among its neighbours in other tiles."""
    states = np.where(ranks < lowest_outside, _TAKEN, _WAITING).astype(np.int8)
    candidates, edges = np.flatnonzero(ranks < NO_RANK), as_csr(edges)
    order = candidates[ranks[candidates].argsort(kind="stable")]
    _SWEEP(states, order, ranks, edges.indices, edges.indptr)
    is_taken: Tile = states == _TAKEN
    return is_taken


def _sweep(states: Tile, order: Tile, ranks: Tile, neighbours: Tile, starts: Tile) -> None:
    """A taken node bars its later neighbours, and one that waits makes them wait."""
    for node in order:
        if states[node] != _BARRED:
            passed_on = _BARRED if states[node] == _TAKEN else _WAITING
            for other in neighbours[starts[node] : starts[node + 1]]:
                if ranks[other] > ranks[node] and states[other] < passed_on:
                    states[other] = passed_on


_SWEEP = HotLoop(lambda jit: jit(_sweep))
