"""The small graph whose vertices are the parts of a large one, and how nodes share those parts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.grid import Cuts, Floats, Tile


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
    come in the order of a recursive bisection, which makes consecutive ones a good start. Two
    parts then swap nodes for as long as that cuts fewer entries, as in Kernighan and Lin's method.
    """
    count, edges = len(entries), np.add(entries, entries.T, dtype=float)
    np.fill_diagonal(edges, 0)
    ends = np.ceil(np.cumsum([0, *slots]) * count / sum(slots) - 0.5).astype(np.intp)
    groups = np.arange(len(slots)).repeat(np.diff(ends))
    ties: Floats = edges @ np.eye(len(slots))[groups]
    for _ in range(2 * count):
        moving = ties[:, groups] - ties[np.arange(count), groups][:, None]
        gains = moving + moving.T - 2 * edges
        one, other = divmod(int(gains.argmax()), count)
        if gains[one, other] <= 0:
            break
        ties[:, groups[one]] += edges[other] - edges[one]
        ties[:, groups[other]] += edges[one] - edges[other]
        groups[[one, other]] = groups[[other, one]]
    return groups


def fetched_share(entries: Tile, groups: NDArray[np.intp]) -> float:
    """Of the parts of a vector that other nodes hold, those that a node needs for a product."""
    members = np.equal.outer(np.unique(groups), groups)
    is_touched = members @ ((entries + entries.T) > 0)
    return float((is_touched & ~members).sum() / max((~members).sum(), 1))
