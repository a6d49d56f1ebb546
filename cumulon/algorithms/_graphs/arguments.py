"""What the graph algorithms share: their graph, its edges, and its nodes' ids."""

from pathlib import PurePath
from typing import Any

import numpy as np

from cumulon.language.building import apply_operator
from cumulon.language.functions import where
from cumulon.language.matrix import Matrix, aligned, asarray
from cumulon.language.origins import user_line
from cumulon.language.routines.values import sparse
from cumulon.language.semantics.labels import Labels, LoadedIds, known
from cumulon.language.sources import arange
from cumulon.language.ufuncs import isfinite
from cumulon.plans.ir.leaves import Input
from cumulon.plans.operators.tilewise import IsEntry
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.sources import ArraySource

MAX_LISTED_POSITIONS = 10**7


def graph_matrix(G: Any) -> tuple[Matrix, Labels | None]:
    """The adjacency matrix without ids and with its columns in the order of its rows; the ids."""
    G = asarray(G)
    if G.ndim != 2 or G.shape[0] != G.shape[1] or not G.size:
        raise BadValueError(
            f"{user_line()}: G must be square, with at least one node, not of shape {G.shape}"
        )
    G, shared = aligned(G, 1, G.labels[0])
    return G.drop_labels(), known(shared) or known(G.labels[0])


def edge_pattern(G: Matrix) -> Matrix:
    """True at each edge: any entry of a sparse graph, or a dense one's finite non-zeros."""
    if G.node.is_sparse:
        return apply_operator(IsEntry(), G.shape, G, dtype=bool)
    return (G != 0) & isfinite(G)


def undirected_edges(G: Matrix) -> Matrix:
    """True both ways at each edge, but for self-loops."""
    pattern, positions = edge_pattern(G), arange(len(G))
    return where(positions[:, None] != positions, pattern | pattern.T, False)


def undirected_sparse_edges(G: Matrix) -> Matrix:
    """To a semiring, every element of a dense matrix would be an edge."""
    edges = undirected_edges(G)
    return edges if edges.node.is_sparse else sparse(edges, 1)


def node_ids(labels: Labels | None, n_nodes: int) -> Matrix:
    """The ids, or the positions if the ids are text, which no matrix can hold."""
    if labels and labels.ids.dtype.kind in "iuf":
        ids = np.array(labels.ids)
    elif n_nodes > MAX_LISTED_POSITIONS:
        return arange(n_nodes)
    else:
        # An input like the ids of a file, so that a plan made on a placeholder matches the file.
        ids = np.arange(n_nodes)
    name = "ids"
    if labels and isinstance(labels.source, LoadedIds):
        name = f"ids({PurePath(labels.source.loading.path).name})"
    source = ArraySource(ids)
    return Matrix.from_leaf(Input(name, source), source.shape, source.dtype)
