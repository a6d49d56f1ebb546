"""The small graph whose vertices are the parts of a large one, and how nodes share those parts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.grid import Cuts, Floats, Tile

MAX_STARTS, STARTS_TIMES_PARTS = 8, 512
MAX_PASSES, MAX_LOSING_SWAPS, MAX_PAIRS_IN_A_PASS = 4, 12, 10**7
"""All these bound the time that a grouping takes, since the nodes wait for it."""


@dataclass(frozen=True, eq=False)
class PartGraph:
    cuts: Cuts
    """Of the large graph's vertices, in the order of their parts."""
    entries: Tile
    """By (row, column) of parts. A mask will do where only their presence counts."""
    _by_cuts: dict[Cuts, Tile] = field(default_factory=dict, init=False, repr=False)

    @property
    def count(self) -> int:
        return len(self.cuts) - 1

    def entries_at(self, cuts: Cuts) -> Tile:
        """By tile, for any cuts. It is exact for its own, and zero only where a tile is empty."""
        if cuts == self.cuts:
            return self.entries
        if cuts not in self._by_cuts:
            own, other = np.array(self.cuts), np.array(cuts)[:, None]
            common = np.minimum(own[1:], other[1:]) - np.maximum(own[:-1], other[:-1])
            shares = common.clip(0) / np.diff(own)
            self._by_cuts[cuts] = np.ceil(shares @ self.entries @ shares.T).astype(np.int64)
        return self._by_cuts[cuts]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_cuts": {}}


def group_parts(entries: Tile, slots: Sequence[int]) -> NDArray[np.intp]:
    """For each part, one of the nodes that have so many slots, such that few entries join two.

    The parts are about equally heavy, so a node takes a number in proportion to its slots. They
    come in the order of a recursive bisection, which makes consecutive ones a good start.
    """
    count, edges = len(entries), np.add(entries, entries.T, dtype=float)
    np.fill_diagonal(edges, 0)
    ends = np.ceil(np.cumsum([0, *slots]) * count / sum(slots) - 0.5).astype(np.intp)
    in_order = np.arange(len(slots)).repeat(np.diff(ends))
    starts = min(MAX_STARTS, max(STARTS_TIMES_PARTS // count, 1), count)
    found = (_refined(edges, np.roll(in_order, at * count // starts)) for at in range(starts))
    return min(found, key=lambda groups: edges[groups[:, None] != groups].sum())


def _refined(edges: Floats, groups: NDArray[np.intp]) -> NDArray[np.intp]:
    """Kernighan and Lin's method: the best two parts that have not moved yet swap nodes, even at
    a loss, and a pass keeps its swaps up to the one after which the fewest edges were cut."""
    count, best = len(groups), groups
    for _ in range(MAX_PASSES):
        groups, has_moved = best.copy(), np.zeros(count, bool)
        ties: Floats = edges @ np.equal.outer(groups, np.arange(groups.max() + 1))
        gained, most_gained, since_best = 0.0, 0.0, 0
        for _ in range(MAX_PAIRS_IN_A_PASS // count**2):
            moving = ties[:, groups] - ties[np.arange(count), groups][:, None]
            moving[has_moved[:, None] | (groups[:, None] == groups)] = -np.inf
            gains = moving + moving.T - 2 * edges
            one, other = divmod(int(gains.argmax()), count)
            if gains[one, other] == -np.inf or since_best == MAX_LOSING_SWAPS:
                break
            ties[:, groups[one]] += edges[other] - edges[one]
            ties[:, groups[other]] += edges[one] - edges[other]
            groups[[one, other]], has_moved[[one, other]] = groups[[other, one]], True
            gained, since_best = gained + gains[one, other], since_best + 1
            if gained > most_gained:
                best, most_gained, since_best = groups.copy(), gained, 0
        if not most_gained:
            break
    return best


def fetched_share(entries: Tile, groups: NDArray[np.intp]) -> float:
    """Of the parts of a vector that other nodes hold, those that a node needs for a product."""
    members = np.equal.outer(np.unique(groups), groups)
    is_touched = members @ ((entries + entries.T) > 0)
    return float((is_touched & ~members).sum() / max((~members).sum(), 1))
