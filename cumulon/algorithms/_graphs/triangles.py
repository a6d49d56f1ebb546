"""Triangle counts, from the common neighbours of each edge's two ends."""

from typing import Any, NamedTuple

import numpy as np

from cumulon.algorithms._graphs.arguments import graph_matrix, node_ids, undirected_edges
from cumulon.language.building import with_labels
from cumulon.language.functions import where
from cumulon.language.matrix import Matrix
from cumulon.language.routines.shapes import triu


class TrianglesResult(NamedTuple):
    """The lazy result of `triangles`.

    Attributes
    ----------
    counts : Matrix
        For each node, the triangles that it is a corner of. They add up to three times the graph's.
    ids : Matrix
        The nodes' ids, or their positions if the ids are text, which no matrix can hold.

    Examples
    --------
    >>> print(cm.algorithms.triangles(np.ones((4, 4))).counts.sum().compute() // 3)
    4
    """

    counts: Matrix
    ids: Matrix


def triangles(G: Any) -> TrianglesResult:
    """Count the triangles at each node, as NetworkX's `triangles` does.

    Parameters
    ----------
    G : array_like
        The adjacency matrix. Directions and self-loops are ignored. In a sparse matrix every stored
        entry is an edge, even a zero. In a dense one, zero, infinity and NaN are no edge.

    Returns
    -------
    TrianglesResult

    Examples
    --------
    >>> G = [[0, 1, 1, 0], [0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]]
    >>> cm.algorithms.triangles(G).counts.compute()
    array([1, 1, 1, 0])
    """
    G, labels = graph_matrix(G)
    # An edge has fewer common neighbours than there are nodes, and float32 counts to 2**24.
    edges = undirected_edges(G).astype(np.float32 if len(G) <= 2**24 else float)
    common = where(triu(edges), edges @ edges, 0).astype(float)
    # Two edges of a triangle meet at each of its corners.
    counts = ((common.sum(axis=0) + common.sum(axis=1)) / 2).astype(np.int64)
    return TrianglesResult(with_labels(counts, labels), node_ids(labels, len(G)))
