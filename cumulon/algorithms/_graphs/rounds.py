"""How many rounds a graph algorithm should take, from the counts of nodes and edges alone.

A placeholder knows those too, so a plan made on one is priced as its file would be. The estimates
are for graphs with hubs and short paths, such as social networks and the web.
"""

import math
from typing import Any, NamedTuple

from cumulon.algorithms._common.arguments import integer
from cumulon.language.matrix import Matrix
from cumulon.plans.ir.expression import entries

DEADLINE_RATIO = 2
"""A deadline allows for so many times the estimated rounds."""
MIN_DEGREE = 2
"""With fewer edges for each node, most of a graph lies in small pieces."""


class Rounds(NamedTuple):
    """The keywords of `iterate`."""

    max_iter: int
    expected_iter: int
    deadline_iter: int

    @classmethod
    def of(cls, given: Any, estimate: float, max_iter: int) -> "Rounds":
        """A count that the user has `given` is taken as known, so a deadline adds no margin."""
        if given is not None:
            count = min(integer("expected_iter", given), max_iter)
            return cls(max_iter, count, count)
        count = min(max(math.ceil(estimate), 1), max_iter)
        return cls(max_iter, count, min(DEADLINE_RATIO * count, max_iter))


def path_rounds(G: Matrix, unweighted: bool) -> float:
    """A frontier grows by the mean degree in each round, and its last stragglers take about as long
    again. Weights make for detours, of up to a logarithmic number of edges."""
    steps = math.log(len(G), max(_mean_degree(G), MIN_DEGREE))
    return 2 * steps + (1 if unweighted else 1.5 * math.log(len(G)))


def frontier_share(rounds: int, unweighted: bool) -> float:
    """Of the nodes, in an average round. Weights make a distance fall several times: on social
    graphs and meshes, from 0.6 to 2.1 times the square root of the rounds."""
    return min((1 if unweighted else 1.5 * math.sqrt(rounds)) / rounds, 1)


def component_rounds(G: Matrix) -> float:
    """Each round about halves the longest way to a root."""
    return math.log2(path_rounds(G, unweighted=True)) + 2


def color_rounds(G: Matrix) -> float:
    """The dense core of such a graph takes about the cube root of its edges in colours, and each
    colour takes about five rounds."""
    degree = _mean_degree(G)
    colors = min(0.7 * (degree * len(G)) ** (1 / 3), (degree + 1) ** 2, len(G))
    return 5 * colors


def _mean_degree(G: Matrix) -> float:
    return entries(G.node) / len(G)
