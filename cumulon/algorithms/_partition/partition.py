"""`partition`: a graph that is stored in parts."""

from typing import Any

from cumulon.algorithms._common.arguments import choice, integer
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.plans.ir.expression import all_expressions
from cumulon.plans.ir.leaves import Input
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.graph_parts.layout import MAX_PARTS
from cumulon.tiles.io.files import PathLike


def partition(
    G: Any, n_parts: int, method: str = "metis", *, path: PathLike | None = None
) -> Matrix:
    """Store a graph in parts with few edges between them, so that nodes exchange less.

    It runs at once, on this computer. A later call with the same graph and arguments finds the
    file, and does not partition again.

    Parameters
    ----------
    G : array_like
        A sparse square matrix, which may be lazy. G[i, j] is the edge from i to j.
    n_parts : int
        Up to 1,000. Take a few times the most nodes that a run may have.
    method : str
        "metis" cuts the fewest edges, and needs the graph in memory. "fennel" reads a file as a
        stream. "hash" ignores the edges, and only makes loading quick.
    path : str or os.PathLike, optional
        The file or URL to store it at, which `cm.load` reads too if it ends in ".parts". By default
        it goes into cumulon's data folder.

    Returns
    -------
    Matrix
        The same matrix as `G`, with the same order and ids.

    Examples
    --------
    >>> ring = cm.sparse(np.roll(np.eye(6), 1, axis=1))
    >>> (np.arange(6.0) @ cm.algorithms.partition(ring, 2)).compute()
    array([5., 0., 1., 2., 3., 4.])
    """
    G = asarray(G)
    if G.ndim != 2 or G.shape[0] != G.shape[1] or not G.size:
        raise BadValueError(f"{user_line()}: G must be square, not of shape {G.shape}")
    if not G.node.is_sparse:
        raise BadValueError(f"{user_line()}: G must be sparse. Pass cm.sparse(G)")
    leaves = (each.op for each in all_expressions([G.node]) if isinstance(each.op, Input))
    if G.node.scope or any(leaf.source is None for leaf in leaves):
        raise BadValueError(
            f"{user_line()}: partition needs G's edges, which a placeholder or the state of a loop "
            "does not have yet"
        )
    n_parts = integer("n_parts", n_parts, 1, min(MAX_PARTS, len(G)))
    method = choice("method", method, "metis", "fennel", "hash")
    # It loads Arrow and SciPy.
    from cumulon.algorithms._partition.storing import stored_in_parts

    stored = stored_in_parts(G, n_parts, method, path)
    stored.labels = G.labels
    return stored
