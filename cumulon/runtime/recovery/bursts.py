"""How long a node's burst of load will last, and whether to wait for it. Learned from past bursts.

After Gomes, Costa and Georges, "Enhancing the Efficiency of Resource Usage on Opportunistic
Grids", MGC 2009, who predict a mean by load level and process. Bursts are heavy-tailed, so here the
whole distribution is kept, given the time that the burst has already lasted.
"""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

BURST_LEVEL = 0.5
"""A burst lasts while other processes take at least this share of the node's processors."""
BAND = 0.1
"""Levels of load are rounded to multiples of this."""
MAX_BURSTS = 1000
BORROWED_BURSTS = 3
"""Each group of merely similar bursts weighs at most as much as this many identical ones."""
_PRIOR_SHARES = 1 - np.arange(1, 20) / 20
"""The prior is one burst whose chance to outlast t times its present age is 1 / t. On its own it
waits as long as leaving would cost, which is never worse than twice the best choice."""


class BurstForecast(NamedTuple):
    left_seconds: float
    """The median."""
    break_even_seconds: float
    """Waiting is expected to pay if leaving the node would cost more than this."""


@dataclass
class _Burst:
    node: str
    began: float
    seconds: float = 0.0
    has_ended: bool = False
    """If not, it was still going on when its node was last heard of."""
    ages: list[float] = field(default_factory=list)
    states: list[tuple[int, str | None]] = field(default_factory=list)
    """Its band of load and its cause, from each of `ages` on."""

    def state_at(self, age: float) -> tuple[int, str | None]:
        return self.states[bisect_right(self.ages, age) - 1]


class BurstHistory:
    """The bursts of all nodes of a cluster. It has no clock: each reading brings its time."""

    def __init__(self, burst_level: float = BURST_LEVEL) -> None:
        self._burst_level = burst_level
        self._past: deque[_Burst] = deque(maxlen=MAX_BURSTS)
        self._current: dict[str, _Burst] = {}

    def __contains__(self, node: str) -> bool:
        """Whether it is in a burst."""
        return node in self._current

    def note(self, node: str, at: float, level: float, cause: str | None = None) -> None:
        if level < self._burst_level:
            if burst := self._current.get(node):
                burst.seconds, burst.has_ended = at - burst.began, True
                self.forget(node)
            return
        burst = self._current.setdefault(node, _Burst(node, at))
        burst.seconds = at - burst.began
        if burst.states[-1:] != [state := (round(level / BAND), cause)]:
            burst.ages.append(burst.seconds)
            burst.states.append(state)

    def forget(self, node: str) -> None:
        """A node that is lost during a burst still shows that a burst can last so long."""
        if burst := self._current.pop(node, None):
            self._past.append(burst)

    def age_seconds(self, node: str) -> float:
        return self._current[node].seconds if node in self._current else 0.0

    def outlook(self, node: str, least_age_seconds: float) -> BurstForecast:
        """For a node in a burst. The prior takes it to be at least `least_age_seconds` old."""
        now = self._current[node]
        age, (band, cause) = now.seconds, now.states[-1]
        longer = [burst for burst in self._past if burst.seconds > age]
        states = [burst.state_at(age) for burst in longer]
        same_node = np.array([burst.node == node for burst in longer], bool)
        same_band = np.array([state[0] == band for state in states], bool)
        same_cause = np.array([state[1] == cause for state in states], bool)
        weights = (same_node & same_band & same_cause).astype(float)
        for alike in (same_band & same_cause, same_cause, same_band, np.ones_like(same_node)):
            weights += alike * min(1, BORROWED_BURSTS / max(alike.sum(), 1))

        prior = max(age, least_age_seconds) * (1 / _PRIOR_SHARES - 1)
        left = np.concat([[burst.seconds - age for burst in longer], prior])
        ended = np.concat([[burst.has_ended for burst in longer], np.ones(len(prior))])
        weights = np.concat([weights, np.full(len(prior), 1 / len(prior))])
        # Kaplan and Meier's estimate, since some bursts were never seen to end.
        order = np.lexsort((-ended, left))
        left, ended, weights = left[order], ended[order], weights[order]
        lasting = np.cumprod(1 - ended * weights / weights[::-1].cumsum()[::-1])
        waited = np.cumsum(np.diff(left, prepend=0) * np.append(1, lasting[:-1]))
        # Waiting up to some time beats leaving now if the mean wait is less than the chance that
        # the burst ends by then, times the cost of leaving.
        wait_per_end = float((waited / np.maximum(1 - lasting, 1e-12)).min())
        median = float(left[np.count_nonzero(lasting[:-1] > 0.5)])
        return BurstForecast(median, band * BAND * wait_per_end)
