"""Turns matrices into arrays, without a program of their own."""

from typing import Any

from cumulon.api.run import run
from cumulon.language.program import Program
from cumulon.runtime.cluster import Cluster


def compute(*matrices: Any, cluster: Cluster | None = None, tile: int | None = None) -> Any:
    """Compute several matrices in one run, so that they share common work.

    Parameters
    ----------
    *matrices : Matrix or array_like
        The matrices to compute.
    cluster : Cluster, optional
        Where to run. By default, in threads of this process.
    tile : int, optional
        Force square tiles of this side.

    Returns
    -------
    tuple
        A NumPy or SciPy array for each matrix, in order.

    Examples
    --------
    >>> A = cm.asarray([[1, 2], [3, 4]])
    >>> cm.compute(A.sum(axis=0), A.sum(axis=1))
    (array([4, 6]), array([3, 7]))
    """
    if not matrices:
        return ()
    outputs = {f"output{number}": matrix for number, matrix in enumerate(matrices, 1)}
    return tuple(run(Program(**outputs), cluster, tile=tile).values())
