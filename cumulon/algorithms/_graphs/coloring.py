"""Greedy colouring, in which each colour is an independent set that grows in parallel rounds."""

from typing import Any, NamedTuple

from cumulon.algorithms._common.arguments import generator
from cumulon.algorithms._common.guards import require_all
from cumulon.algorithms._graphs.arguments import graph_matrix, node_ids, undirected_sparse_edges
from cumulon.algorithms._graphs.components import bipartition
from cumulon.algorithms._graphs.rounds import Rounds, color_rounds
from cumulon.language.building import apply_operator, with_labels
from cumulon.language.functions import matmul, where
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import arange, full
from cumulon.plans.operators.graphs.independent_sets import FirstInRank
from cumulon.plans.operators.loops import MAX_ITERATIONS
from cumulon.tiles.kernels.graphs.independent_sets import NO_RANK

PLAIN_ROUNDS = 32
"""Once one colour has taken so many rounds, each node waits for the one before it, as along a mesh
or a strip. From then on, each tile goes through its own nodes in order."""


class ColoringResult(NamedTuple):
    """The lazy result of `greedy_color`.

    Attributes
    ----------
    colors : Matrix
        For each node, a number from 0 that none of its neighbours has.
    n_colors : Matrix
    ids : Matrix
        The nodes' ids, or their positions if the ids are text, which no matrix can hold.
    n_iter : Matrix
        The number of rounds.

    Examples
    --------
    >>> print(cm.algorithms.greedy_color(np.ones((3, 3))).n_colors.compute())
    3
    """

    colors: Matrix
    n_colors: Matrix
    ids: Matrix
    n_iter: Matrix


class _State(NamedTuple):
    colors: Matrix
    """-1 for a node that has none yet."""
    ranks: Matrix
    """Of the nodes that could still take the present colour. The lowest goes first."""
    color: Matrix
    rounds: Matrix
    """Of the present colour. Once it has reached `PLAIN_ROUNDS`, it does not start again."""


def greedy_color(
    G: Any, random_state: Any = None, *, expected_iter: int | None = None
) -> ColoringResult:
    """Give neighbours different colours, as NetworkX's `greedy_color` does, largest degree first.

    A bipartite graph, such as a path, a tree or a grid, always gets at most two.

    Parameters
    ----------
    G : array_like
        The adjacency matrix. Directions and self-loops are ignored. In a sparse matrix every stored
        entry is an edge, even a zero. In a dense one, zero, infinity and NaN are no edge.
    random_state : int or numpy.random.Generator, optional
        It changes nothing: ties between equal degrees go by position, as in NetworkX.
    expected_iter : int, optional
        The rounds that costs and a deadline assume, such as `n_iter` of an earlier run.

    Returns
    -------
    ColoringResult

    Examples
    --------
    >>> cm.algorithms.greedy_color([[0, 1, 0], [0, 0, 1], [0, 0, 0]]).colors.compute()
    array([0, 1, 0])
    """
    G, labels = graph_matrix(G)
    n_nodes, edges = len(G), undirected_sparse_edges(G)
    generator(random_state)
    in_order = arange(n_nodes) - n_nodes * edges.sum(axis=1)

    def step(old: _State) -> _State:
        sweeps = full(n_nodes, True) & (is_slow := old.rounds >= PLAIN_ROUNDS)
        wins = apply_operator(FirstInRank(), (n_nodes,), old.ranks, sweeps, edges, dtype=bool)
        colors = where(wins, old.color, old.colors)
        may_join = (old.ranks < NO_RANK) & ~wins & ~matmul(wins, edges, semiring="or_and")
        is_full = ~may_join.any()
        ranks = where(where(is_full, colors < 0, may_join), in_order, NO_RANK)
        rounds = where(is_full & ~is_slow, 0, old.rounds + 1)
        return _State(colors, ranks, old.color + is_full, rounds)

    sides, is_bipartite = bipartition(G)
    start = _State(
        where(is_bipartite, sides, -1),
        where(is_bipartite, NO_RANK, in_order),
        where(is_bipartite, sides.max(), 0),
        full((), 0),
    )
    # Each round colours at least one node.
    rounds = Rounds.of(expected_iter, color_rounds(G), min(n_nodes, MAX_ITERATIONS))
    (colors, _, n_colors, _), n_iter, converged = iterate(
        step,
        start,
        until=lambda _, new: new.colors.min() >= 0,
        **rounds._asdict(),
    )
    problem = f"greedy_color did not finish in {rounds.max_iter:,} rounds"
    colors, n_colors = require_all([colors, n_colors], converged, problem)
    return ColoringResult(with_labels(colors, labels), n_colors, node_ids(labels, n_nodes), n_iter)
