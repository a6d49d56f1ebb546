"""Turns matrices into arrays, without a program of their own."""

from collections.abc import Callable
from typing import Any

from cumulon.api.run import run
from cumulon.language.id_matrix import IdMatrix
from cumulon.language.matrix import Matrix
from cumulon.language.program import Program
from cumulon.runtime.cluster import Cluster


def compute(*matrices: Any, cluster: Cluster | None = None, tile: int | None = None) -> Any:
    """Compute several matrices in one run, so that they share common work.

    Parameters
    ----------
    *matrices : Matrix, array_like or result tuple
        The matrices to compute. A result, such as that of `pca`, is a tuple or a dict that has lazy
        matrices in it, at any depth.
    cluster : Cluster, optional
        Where to run. By default, in threads of this process.
    tile : int, optional
        Force square tiles of this side.

    Returns
    -------
    tuple
        A NumPy or SciPy array for each matrix, in order. A result keeps its type, with arrays in
        place of its matrices. If it is the only argument, it is returned itself.

    Examples
    --------
    >>> A = cm.asarray([[2, 0], [0, 4]])
    >>> cm.compute(A.sum(axis=0), A.max(axis=1))
    (array([2, 4]), array([2, 4]))
    >>> cm.compute(cm.linalg.eigh(A)).eigenvalues
    array([2., 4.])
    """

    def replaced(change: Callable[[Any], Any]) -> tuple[Any, ...]:
        return tuple(_replaced(m, change) if _is_result(m) else change(m) for m in matrices)

    wanted: list[Any] = []
    replaced(wanted.append)
    outputs = {f"output{number}": matrix for number, matrix in enumerate(wanted, 1)}
    arrays = iter(run(Program(**outputs), cluster, tile=tile).values() if outputs else ())
    computed = replaced(lambda _: next(arrays))
    return computed[0] if len(matrices) == 1 and _is_result(matrices[0]) else computed


def _is_result(value: Any) -> bool:
    """A list, or a plain tuple of numbers, is an array."""
    if isinstance(value, dict) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return True
    lazy: list[Any] = []
    if isinstance(value, tuple):
        _replaced(value, lazy.append)
    return bool(lazy)


def _replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy with `change(matrix)` for each lazy matrix in it."""
    if isinstance(value, Matrix | IdMatrix):
        return change(value)
    if isinstance(value, dict):
        return {name: _replaced(item, change) for name, item in value.items()}
    if not isinstance(value, tuple | list):
        return value
    items = [_replaced(item, change) for item in value]
    if isinstance(value, list):
        return items
    copy = tuple.__new__(type(value), items)
    # A result may keep more than its fields for its methods. That stays lazy.
    getattr(copy, "__dict__", {}).update(getattr(value, "__dict__", {}))
    return copy
