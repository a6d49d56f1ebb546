"""The cheapest way to bracket a chain of matrix products, from its dimensions alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_EXACT_FACTORS = 128


class Merge(NamedTuple):
    """Multiply the product of factors [start, middle) by that of [middle, stop)."""

    start: int
    middle: int
    stop: int


class Bracketing(NamedTuple):
    flops: int
    merges: list[Merge]
    """In an order in which they can be carried out."""


def bracket(lengths: Sequence[int]) -> Bracketing:
    """Order the product of factors, of which the i-th is `lengths[i]` x `lengths[i + 1]`."""
    exact = len(lengths) - 1 <= MAX_EXACT_FACTORS
    merges = _cheapest(lengths) if exact else _outwards_from_thinnest(lengths)
    return Bracketing(sum(2 * lengths[a] * lengths[b] * lengths[c] for a, b, c in merges), merges)


def _cheapest(lengths: Sequence[int]) -> list[Merge]:
    """The textbook dynamic programme. Ties go from left to right."""
    sizes = np.array(lengths, float)
    count = len(lengths) - 1
    cost = np.zeros((count + 1, count + 1))
    middle = np.zeros((count + 1, count + 1), int)
    for width in range(2, count + 1):
        starts = np.arange(count + 1 - width)[:, None]
        stops = starts + width
        middles = stops - np.arange(1, width)
        options = cost[starts, middles] + cost[middles, stops]
        options += sizes[starts] * sizes[middles] * sizes[stops]
        cost[starts, stops] = options.min(axis=1, keepdims=True)
        middle[starts, stops] = stops - 1 - options.argmin(axis=1, keepdims=True)
    merges, spans = [], [(0, count)]
    while spans:
        start, stop = spans.pop()
        if stop - start > 1:
            merges.append(Merge(start, int(middle[start, stop]), stop))
            spans += [(start, merges[-1].middle), (merges[-1].middle, stop)]
    return merges[::-1]


def _outwards_from_thinnest(lengths: Sequence[int]) -> list[Merge]:
    """Keep the shortest dimension in every product: linear time, at most twice the cheapest."""
    count = len(lengths) - 1
    thinnest = lengths.index(min(lengths))
    merges = [Merge(start, start + 1, thinnest) for start in range(thinnest - 2, -1, -1)]
    merges += [Merge(thinnest, stop - 1, stop) for stop in range(thinnest + 2, count + 1)]
    if 0 < thinnest < count:
        merges.append(Merge(0, thinnest, count))
    return merges
