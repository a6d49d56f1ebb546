"""The cheapest way to bracket a chain of matrix products, from a description of its factors."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cumulon.plans.operators.products import product_density

MAX_EXACT_FACTORS = 128

Span = tuple[int, int]
"""The factors from start to before stop."""


class Factor(NamedTuple):
    rows: int
    columns: int
    density: float | None = None
    runs: int = 1
    """How often it changes. A product of loop invariants is paid for once."""
    identity: int = 0
    """A factor and its transpose have opposite ones."""

    def times(self, other: "Factor") -> tuple["Factor", float]:
        """The product, and the flops of all its runs."""
        runs = max(self.runs, other.runs)
        flops: float = 2 * self.rows * self.columns * other.columns * runs
        for density in (self.density, other.density):
            flops *= 1 if density is None else density
        density = product_density(self.density, other.density, self.columns)
        return Factor(self.rows, other.columns, density, runs), flops


class Merge(NamedTuple):
    """Multiply the product of factors [start, middle) by that of [middle, stop)."""

    start: int
    middle: int
    stop: int
    mirrored: bool = False
    """The right half is the transpose of the left, and is not computed."""


class Bracketing(NamedTuple):
    flops: float
    merges: list[Merge]
    """In an order in which they can be carried out."""


@lru_cache(256)
def bracket(factors: tuple[Factor, ...], shares: tuple[tuple[Span, float], ...] = ()) -> Bracketing:
    """`shares` has this chain's part in the cost of spans that others need too."""
    if len(factors) <= MAX_EXACT_FACTORS:
        return _cheapest(factors, dict(shares))
    merges = _bracket_from_shortest_axis([factors[0].rows, *(factor.columns for factor in factors)])
    from_start, total = list(factors), 0.0
    for start, middle, *_ in merges:
        from_start[start], flops = from_start[start].times(from_start[middle])
        total += flops
    return Bracketing(total, merges)


def _cheapest(factors: Sequence[Factor], shares: dict[Span, float]) -> Bracketing:
    """The textbook dynamic programme. Ties go from left to right."""
    count = len(factors)
    product = {(at, at + 1): factor for at, factor in enumerate(factors)}
    cost = dict.fromkeys(product, 0.0)
    symmetric = {(at, at) for at in range(count)}
    last: dict[Span, Merge] = {}
    for width in range(2, count + 1):
        for start in range(count + 1 - width):
            span = _, stop = start, start + width
            ends = factors[start].identity, -factors[stop - 1].identity
            if (start + 1, stop - 1) in symmetric and ends[0] == ends[1] != 0:
                symmetric.add(span)
            for middle in range(stop - 1, start, -1):
                result, flops = product[start, middle].times(product[middle, stop])
                mirrored = span in symmetric and 2 * middle == start + stop
                if mirrored:
                    flops *= (result.rows + 1) / max(2 * result.rows, 1)
                total = flops * shares.get(span, 1) + cost[start, middle]
                total += 0 if mirrored else cost[middle, stop]
                if span not in cost or is_cheaper(total, cost[span]):
                    cost[span], product[span] = total, result
                    last[span] = Merge(start, middle, stop, mirrored)
    merges, spans = [], [(0, count)]
    while spans:
        if merge := last.get(spans.pop()):
            merges.append(merge)
            spans.append((merge.start, merge.middle))
            if not merge.mirrored:
                spans.append((merge.middle, merge.stop))
    return Bracketing(cost[0, count], merges[::-1])


def is_cheaper(flops: float, other_flops: float) -> bool:
    """By more than the rounding of the estimates."""
    return flops < other_flops * (1 - 1e-9)


def _bracket_from_shortest_axis(lengths: list[int]) -> list[Merge]:
    """Keep the shortest dimension in every product: linear time, at most twice the cheapest."""
    count = len(lengths) - 1
    thinnest = lengths.index(min(lengths))
    merges = [Merge(start, start + 1, thinnest) for start in range(thinnest - 2, -1, -1)]
    merges += [Merge(thinnest, stop - 1, stop) for stop in range(thinnest + 2, count + 1)]
    if 0 < thinnest < count:
        merges.append(Merge(0, thinnest, count))
    return merges
