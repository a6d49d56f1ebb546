"""A matrix of positions that stands for the ids at those positions."""

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.semantics.labels import is_pandas, known, pandas_labels
from cumulon.tiles.errors import BadTypeError, BadValueError
from cumulon.tiles.ids import ArrayIds, IdColumn, located
from cumulon.tiles.sparse import as_dense

if TYPE_CHECKING:
    from cumulon.runtime.cluster import Cluster


class IdMatrix:
    """A lazy array of ids, from `ids_at`. It can be sliced, computed and saved, but has no
    arithmetic.

    Attributes
    ----------
    positions : Matrix
        Where each id is along the axis that it comes from.

    Examples
    --------
    >>> import pandas as pd
    >>> x = cm.asarray(pd.Series({"ann": 3, "bob": 5}))
    >>> cm.ids_at(x, x.argmax())
    cumulon.IdMatrix(shape=())
    """

    __slots__ = ("column", "positions")

    def __init__(self, positions: Matrix, column: IdColumn) -> None:
        self.positions, self.column = positions, column

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the positions."""
        return self.positions.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self.positions.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the computed ids."""
        return self.column.values_at(np.empty(0, np.int64)).dtype

    @property
    def row_labels(self) -> Any:
        """The ids of its own rows, or None."""
        return self.positions.row_labels

    @property
    def T(self) -> "IdMatrix":
        """The transpose."""
        return IdMatrix(self.positions.T, self.column)

    def compute(self, cluster: "Cluster | None" = None, tile: int | None = None) -> Any:
        """Compute the positions, and look up their ids.

        Parameters
        ----------
        cluster : Cluster, optional
            Where to run. By default, in threads of this process.
        tile : int, optional
            Force square tiles of this side.

        Returns
        -------
        numpy.ndarray or scalar
            Text has the dtype `object`.

        Examples
        --------
        >>> import pandas as pd
        >>> x = cm.asarray(pd.Series({"ann": 3, "bob": 5}))
        >>> cm.ids_at(x, x.argmax()).compute()
        'bob'
        """
        return looked_up(self.column, self.positions.compute(cluster, tile))

    def __getitem__(self, key: Any) -> "IdMatrix":
        return IdMatrix(self.positions[key], self.column)

    def __len__(self) -> int:
        return len(self.positions)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(looked_up(self.column, np.asarray(self.positions)), dtype)

    def __eq__(self, other: object) -> NoReturn:
        raise BadTypeError(
            f"{user_line()}: lazy ids cannot be compared. Compare their .positions, or call "
            ".compute() first"
        )

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"cumulon.IdMatrix(shape={self.shape})"


def ids_at(a: Any, positions: Any, axis: int = 0) -> Any:
    """The ids at some positions along an axis: a lazy `a.row_labels[positions]`.

    Parameters
    ----------
    a : Matrix or pandas object
        What has the ids. Its values are not read.
    positions : Matrix or array_like
        Integers, such as those of `argsort`. -1 stands for no id, and gives None, or -1 among
        signed integers.
    axis : int
        0 for the ids of the rows, and 1 for those of the columns.

    Returns
    -------
    IdMatrix, Matrix or numpy.ndarray
        It has the shape and the labels of `positions`, and is lazy if they are. If the axis has
        no ids, it is the positions themselves.

    Examples
    --------
    >>> import pandas as pd
    >>> votes = cm.asarray(pd.DataFrame({"tea": [1, 4], "milk": [2, 3]}))
    >>> cm.ids_at(votes, votes.argmax(axis=1), axis=1).compute().tolist()
    ['milk', 'tea']
    """
    axes = pandas_labels(a) if is_pandas(a) else asarray(a).labels
    if isinstance(axis, bool) or axis not in range(-len(axes), len(axes)):
        raise BadValueError(f"{user_line()}: a matrix of {len(axes)} axes has no axis {axis!r}")
    is_lazy = isinstance(positions, Matrix)
    positions = positions.copy() if is_lazy else np.asarray(positions)
    if positions.dtype.kind not in "iu" and positions.size:
        raise BadTypeError(f"{user_line()}: positions must be integers, not {positions.dtype}")
    if (labels := known(axes[axis])) is None:
        return positions
    return IdMatrix(positions, labels.column) if is_lazy else looked_up(labels.column, positions)


def looked_up(column: IdColumn, positions: Any) -> Any:
    array = as_dense(positions) if np.ndim(positions) else np.asarray(positions)
    ids, places = located(array, column)
    return ids.values_at(places)[()]


def as_output(value: Any) -> tuple[Matrix, IdColumn | None]:
    """The matrix to compute, and the ids that its values stand for, if any."""
    if isinstance(value, IdMatrix):
        return value.positions, value.column
    if isinstance(value, np.ndarray) and value.size and all(isinstance(v, str) for v in value.flat):
        return asarray(np.arange(value.size).reshape(value.shape)), ArrayIds(value.flatten())
    return asarray(value), None
