"""All that runs know of a market without prices to watch: when they were refused."""

import numpy as np

from cumulon.optimizer.markets.market import Indices
from cumulon.tiles.grid import Floats, Mask

HOPED_AGE_SHARE = 0.5
"""Of the time since a run was last refused. If nodes have come back, it was at any time since."""


class Refusals:
    """A run takes spot nodes to be available, except in a step in which it is refused."""

    def __init__(self, count: int) -> None:
        self._hopeful_since, self._refused_since = np.zeros(count), np.full(count, np.inf)

    def note(self, at: Indices, is_refused: Mask, hours: float, length_hours: float) -> None:
        """These runs have asked in that step."""
        since = np.minimum(self._refused_since[at], hours)
        self._refused_since[at] = np.where(is_refused, since, np.inf)
        self._hopeful_since[at[is_refused]] = hours + length_hours

    def ages_hours(self, at: Indices, is_up: Mask, hours: float) -> Floats:
        """For the policy: of the period with nodes that each run hopes for, or else of the one
        without. Only nodes that were given end the latter."""
        since = np.where(is_up, self._hopeful_since[at], self._refused_since[at])
        return np.maximum(hours - since, 0) * np.where(is_up, HOPED_AGE_SHARE, 1)
