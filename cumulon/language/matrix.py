"""The lazy matrix. Operators check shapes and dtypes at once, and compute nothing."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from cumulon.language.ndarray_methods import NdarrayMethods
from cumulon.language.origins import is_in_shuffle, user_line
from cumulon.language.reduction_methods import ReductionMethods
from cumulon.language.semantics.arrays import as_dtype, copy_of
from cumulon.language.semantics.counters import has_moving_slice
from cumulon.language.semantics.indexing import (
    LEADING_ITEMS,
    is_plain,
    reshape,
    select,
    too_many_dimensions,
)
from cumulon.language.semantics.labels import (
    AxisLabels,
    is_pandas,
    known,
    match,
    pandas_labels,
)
from cumulon.language.semantics.reductions import Axes, reduce_axes, reduced_axes
from cumulon.language.semantics.views import View
from cumulon.plans.ir.expression import Expression
from cumulon.plans.ir.leaves import Input, Leaf, loaded_paths
from cumulon.plans.lowering.estimates import estimated_density
from cumulon.plans.operators.products import MatMul, TwoSided
from cumulon.plans.operators.tilewise import Ufunc, cast, sparse_if_diagonal, transpose
from cumulon.tiles.errors import (
    BadTypeError,
    BadValueError,
    NoLazyFormError,
    NoLazyTypeError,
    from_numpy,
)
from cumulon.tiles.sources import ArraySource, as_matrix, check_supported

if TYPE_CHECKING:
    from cumulon.runtime.cluster import Cluster


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., "Matrix"]:
    def method(*operands: Any) -> "Matrix":
        return apply(ufunc.__name__, operands[::-1] if reflected else operands)

    return method


def _in_place(ufunc: np.ufunc) -> Callable[..., "Matrix"]:
    """`x += y` keeps the shape and dtype, and changes x for every name and view of it."""

    def method(self: "Matrix", other: Any) -> "Matrix":
        result = apply(ufunc.__name__, (self, other))
        keeps_kind = np.can_cast(result.dtype, self.dtype, "same_kind")
        if self._is_scalar:
            return result.astype(self.dtype) if keeps_kind and not result.shape else result
        problem = f"{user_line()}: {ufunc.__name__} in place cannot turn"
        if result.shape != self.shape:
            raise BadValueError(f"{problem} shape {self.shape} into {result.shape}")
        if not keeps_kind:
            raise BadTypeError(f"{problem} {self.dtype} into {result.dtype}")
        result = result.astype(self.dtype)
        self._view.write(result.node, user_line())
        # Other ids on the right, as in x[1:] -= x[:-1], do not take x's own away.
        self.labels = tuple(new or old for new, old in zip(result.labels, self.labels, strict=True))
        return self

    return method


class Matrix(NdarrayMethods, ReductionMethods):
    """A lazy array of 0, 1 or 2 dimensions, with NumPy's operators, broadcasting and dtypes.

    Start from `load`, `asarray` or another source. Only a new operator needs the constructor.

    Parameters
    ----------
    expression : Expression
        What computes it. A vector is held as one row, and a scalar as one element.
    shape : tuple of int
        The shape that users see, kept as the attribute `shape`.
    labels : sequence, optional
        The ids along each axis.

    Examples
    --------
    >>> A = cm.ones((2, 3))
    >>> A @ A.T
    cumulon.Matrix(shape=(2, 2), dtype=float64)
    >>> print((A @ A.T).sum().compute())
    12.0
    """

    __slots__ = ("_is_scalar", "_view", "labels", "shape")
    # So that `table + matrix` stays lazy. pandas ignores it for `@`.
    __pandas_priority__ = 5000

    def __init__(
        self,
        expression: Expression | View,
        shape: tuple[int, ...],
        labels: Sequence[AxisLabels] = (),
    ) -> None:
        self._view = expression if isinstance(expression, View) else View(expression)
        self.shape = shape
        self.labels = tuple(labels) or (None,) * len(shape)
        # Where NumPy gives a scalar and not a 0-d array, `+=` makes a new one.
        self._is_scalar = not shape

    @classmethod
    def from_leaf(cls, leaf: Leaf, shape: tuple[int, ...], dtype: np.dtype[Any]) -> "Matrix":
        matrix = cls(Expression(leaf, (), as_matrix(shape), dtype, user_line()), shape)
        matrix._is_scalar = False
        return matrix

    @property
    def node(self) -> Expression:
        """The expression that computes the matrix's current value."""
        return self._view.expr

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of the elements.

        Examples
        --------
        >>> cm.arange(3).dtype
        dtype('int64')
        """
        return self.node.dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions: 0, 1 or 2.

        Examples
        --------
        >>> cm.ones(3).ndim
        1
        """
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, zeros included.

        Examples
        --------
        >>> cm.ones((2, 3)).size
        6
        """
        return self.node.shape[0] * self.node.shape[1]

    @property
    def row_labels(self) -> Any:
        """The ids of the rows, or of a vector's elements; None if there are none.

        Examples
        --------
        >>> import pandas as pd
        >>> cm.asarray(pd.Series({"a": 1, "b": 2})).row_labels.tolist()
        ['a', 'b']
        """
        return self._ids(0)

    @property
    def column_labels(self) -> Any:
        """The ids or header names of the columns; None if there are none.

        Examples
        --------
        >>> import pandas as pd
        >>> cm.asarray(pd.DataFrame({"age": [30, 40]})).column_labels.tolist()
        ['age']
        """
        return self._ids(1)

    def _ids(self, axis: int) -> Any:
        labels = known(self.labels[axis]) if axis < self.ndim else None
        return labels.ids if labels else None

    def drop_labels(self) -> "Matrix":
        """A copy without ids, which is combined with other matrices by position.

        Returns
        -------
        Matrix
            The same values, with `row_labels` and `column_labels` of None.

        Examples
        --------
        >>> import pandas as pd
        >>> print(cm.asarray(pd.Series({"a": 1})).drop_labels().row_labels)
        None
        """
        return Matrix(self.node, self.shape)

    def copy(self, order: str = "C") -> "Matrix":
        """A matrix that `+=` on this one does not change. No data is copied.

        Parameters
        ----------
        order : str
            Only there for NumPy code. A lazy matrix has no layout in memory.

        Returns
        -------
        Matrix
            The same values and ids.

        Examples
        --------
        >>> x = cm.zeros(2)
        >>> before = x.copy()
        >>> x += 1
        >>> before.compute()
        array([0., 0.])
        """
        return Matrix(self.node, self.shape, self.labels)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "Matrix":
        return self.copy()

    @property
    def T(self) -> "Matrix":
        """The transpose, as a view. A vector or a scalar is its own.

        Examples
        --------
        >>> cm.ones((2, 3)).T.shape
        (3, 2)
        """
        if self.ndim < 2:
            return self
        return Matrix(self._view.transposed(), self.shape[::-1], self.labels[::-1])

    @T.setter
    def T(self, value: Any) -> None:
        # Python ends `x.T += y` by assigning the view, which has already changed x.
        if not (isinstance(value, Matrix) and value._view.is_same(self.T._view)):
            raise BadTypeError(f"{user_line()}: T cannot be replaced. Write x.T[...] = value")

    def astype(self, dtype: DTypeLike, order: str = "K", *, copy: bool = True) -> "Matrix":
        """Convert the elements. A value that does not fit an integer type fails the run.

        Parameters
        ----------
        dtype : dtype
            A boolean, integer or real type.
        order : str
            Only there for NumPy code. A lazy matrix has no layout in memory.
        copy : bool
            If false, a matrix that has the dtype already is returned itself.

        Returns
        -------
        Matrix

        Examples
        --------
        >>> cm.arange(3).astype(float).compute()
        array([0., 1., 2.])
        """
        if not copy and as_dtype(dtype) == self.dtype:
            return self
        return Matrix(cast(self.node, as_dtype(dtype), user_line()), self.shape, self.labels)

    def reshape(self, *shape: Any, order: str = "C") -> "Matrix":
        """Give the elements, row after row, another shape.

        Parameters
        ----------
        *shape : int or tuple of int
            The new lengths, of which one may be -1.
        order : str
            "F" goes column after column.

        Returns
        -------
        Matrix
            A view where NumPy's is one, and otherwise a copy.

        Examples
        --------
        >>> cm.arange(6).reshape(-1, 2).shape
        (3, 2)
        """
        wanted = tuple(shape[0]) if len(shape) == 1 and np.ndim(shape[0]) else shape
        if self._goes_by_columns(order):
            return self.T.reshape(wanted[::-1]).T
        expr, lengths = reshape(self.node, self.shape, wanted, user_line())
        labels: list[AxisLabels] = [None] * len(lengths)
        if lengths == self.shape:
            labels = list(self.labels)
        elif self.size in lengths and self.size in self.shape:
            labels[lengths.index(self.size)] = self.labels[self.shape.index(self.size)]
        return Matrix(expr if self._is_scalar else self._view.reshaped(expr), lengths, labels)

    def _goes_by_columns(self, order: str | None) -> bool:
        if order not in (None, "C", "F", "A", "K"):
            raise BadValueError(f"{user_line()}: order is 'C', 'F', 'A' or 'K', not {order!r}")
        if order in ("A", "K"):
            # They follow the memory, which would be in C order but for a transpose.
            return self._view.is_transposed and (order == "K" or self.T._view.stride == 1)
        return order == "F"

    def ravel(self, order: str = "C") -> "Matrix":
        """The elements, row after row, as a vector.

        Parameters
        ----------
        order : str
            "F" goes column after column.

        Returns
        -------
        Matrix
            A view where NumPy's is one, and otherwise a copy.

        Examples
        --------
        >>> cm.ones((3, 1)).ravel().shape
        (3,)
        """
        matrix = self.T if self._goes_by_columns(order) else self
        vector = matrix.reshape(self.size)
        return vector if matrix._view.stride == 1 else vector.copy()

    @property
    def flat(self) -> "Matrix":
        """The elements, row after row, as a vector that is always a view."""
        if self._view.stride is not None:
            return self.reshape(self.size)
        vector = self.ravel()
        return Matrix(self._view.reshaped(vector.node, may_copy=False), vector.shape)

    def _reduce(self, name: str, axis: Axes, out: None, keepdims: bool, **options: Any) -> "Matrix":
        if out is not None:
            raise NoLazyTypeError(f"{user_line()}: {name} of a lazy matrix takes no out=")
        return reduce_matrix(name, self, axis, keepdims, **options)

    def _in_own_order(self, other: "Matrix") -> "Matrix":
        for axis, ids in enumerate(self.labels):
            if other.shape[axis] == self.shape[axis]:
                other, _ = aligned(other, axis, ids)
        return other

    def __getitem__(self, key: Any) -> "Matrix":
        if not is_plain(key) or has_moving_slice(key):
            return asarray(self._handlers.get_item(self, key))
        result = self._part(key)
        return result if result.shape and not self._is_scalar else result.copy()

    def _part(self, key: Any) -> "Matrix":
        """What a plain key selects. Without an array it is a view, even of a single element."""
        expr, shape, labels, slices = select((self.node, self.shape), self.labels, key, user_line())
        return Matrix(self._view.part(expr, *slices) if slices else expr, shape, labels)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, Matrix) and isinstance(key, int) and is_in_shuffle():
            raise BadTypeError(
                f"{user_line()}: shuffle cannot swap the rows of a lazy matrix. Write "
                "X = X[rng.permutation(len(X))]"
            )
        self._handlers.set_item(self, key, value)

    def _applied_later(self, name: str, arguments: Sequence[Any]) -> "Matrix | None":
        """The result of `apply`, if this operand has no length yet and the step needs none."""
        return None

    def frozen(self) -> "Matrix":
        """A copy whose expression stays as it is, whatever is computed and kept later."""
        return Matrix(View(self.node, is_live=False), self.shape, self.labels)

    def __len__(self) -> int:
        if not self.shape:
            raise BadTypeError(f"{user_line()}: a 0-d matrix has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Matrix"]:
        return (self[row] for row in range(len(self)))

    def compute(self, cluster: "Cluster | None" = None, tile: int | None = None) -> Any:
        """Compute the matrix.

        Parameters
        ----------
        cluster : Cluster, optional
            Where to run. By default, in threads of this process.
        tile : int, optional
            Force square tiles of this side.

        Returns
        -------
        numpy.ndarray, scipy.sparse.csr_array or scalar

        Examples
        --------
        >>> (cm.ones(3) + 1).compute()
        array([2., 2., 2.])
        """
        from cumulon.language.evaluation import compute

        return compute(self.node, self.shape, cluster, tile)

    def persist(self, cluster: "Cluster", tile: int | None = None) -> "Matrix":
        """Compute the matrix, and keep it on a cluster's primary nodes.

        Parameters
        ----------
        cluster : Cluster
            Where to keep it. Expressions that use the result run there.
        tile : int, optional
            Force square tiles of this side.

        Returns
        -------
        Matrix
            It is freed by `unpersist`, or when nothing refers to it any more.

        Examples
        --------
        >>> with cm.connect("tcp://127.0.0.1:8786") as cluster:  # doctest: +SKIP
        ...     cm.ones((3, 3)).persist(cluster).sum().compute()
        np.float64(9.0)
        """
        from cumulon.language.evaluation import persist

        leaf = Input(
            None,
            persist(self.node, self.shape, cluster, tile),
            made_from=tuple(loaded_paths([self.node])),
        )
        kept = Matrix.from_leaf(leaf, self.shape, self.dtype)
        kept.labels = tuple(map(known, self.labels))
        return kept

    def unpersist(self) -> None:
        """Free the tiles of a matrix that `persist` returned. Any other matrix is left as it is.

        Examples
        --------
        >>> cm.ones(3).unpersist()
        """
        from cumulon.language.evaluation import unpersist

        unpersist(self.node)

    __add__, __radd__ = _operator(np.add), _operator(np.add, True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, True)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _operator(np.floor_divide, True)
    __mod__, __rmod__ = _operator(np.remainder), _operator(np.remainder, True)
    __pow__, __rpow__ = _operator(np.power), _operator(np.power, True)
    __matmul__, __rmatmul__ = _operator(np.matmul), _operator(np.matmul, True)
    __and__, __rand__ = _operator(np.bitwise_and), _operator(np.bitwise_and, True)
    __or__, __ror__ = _operator(np.bitwise_or), _operator(np.bitwise_or, True)
    __xor__, __rxor__ = _operator(np.bitwise_xor), _operator(np.bitwise_xor, True)
    __lshift__, __rlshift__ = _operator(np.left_shift), _operator(np.left_shift, True)
    __rshift__, __rrshift__ = _operator(np.right_shift), _operator(np.right_shift, True)
    __ilshift__, __irshift__ = _in_place(np.left_shift), _in_place(np.right_shift)
    __iadd__, __isub__, __imul__ = map(_in_place, (np.add, np.subtract, np.multiply))
    __itruediv__, __ifloordiv__ = _in_place(np.divide), _in_place(np.floor_divide)
    __imod__, __ipow__ = _in_place(np.remainder), _in_place(np.power)
    __iand__, __ior__, __ixor__ = map(_in_place, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))
    __imatmul__ = _in_place(np.matmul)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__ = _operator(np.equal)  # type: ignore[assignment]
    __ne__ = _operator(np.not_equal)  # type: ignore[assignment]
    __neg__, __pos__ = _operator(np.negative), _operator(np.positive)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)

    def __hash__(self) -> int:
        # So that `set(y)` and `Counter(y)` work, as on NumPy's scalars.
        if not self._is_scalar:
            raise BadTypeError(f"{user_line()}: unhashable type: 'Matrix'")
        return hash(self.item())

    def __repr__(self) -> str:
        sparse = f", density={estimated_density(self.node):.3g}" if self.node.is_sparse else ""
        return f"cumulon.Matrix(shape={self.shape}, dtype={self.dtype}{sparse})"

    def _repr_html_(self) -> str:
        from cumulon.reports.notebook import matrix_html

        return matrix_html(self.node, self.shape)


def asarray(data: Any, dtype: DTypeLike | None = None) -> Matrix:
    """A lazy matrix over a copy of some data.

    Parameters
    ----------
    data : array_like
        A NumPy array, SciPy sparse array, pandas table or list. A pandas index and columns
        become the matrix's ids. Lazy items of a list stay lazy.
    dtype : dtype, optional
        By default that of the data.

    Returns
    -------
    Matrix
        `data` itself, if it is already a lazy matrix of that dtype.

    Examples
    --------
    >>> cm.asarray([[1, 2], [3, 4]], float)
    cumulon.Matrix(shape=(2, 2), dtype=float64)
    """
    if isinstance(data, Matrix):
        matrix = data
    elif has_lazy_items(data):
        parts = [asarray(item, dtype) for item in data]
        if (ndim := 1 + max(part.ndim for part in parts)) > 2:
            raise NoLazyFormError(too_many_dimensions(ndim, user_line()))
        matrix = asarray(np.stack(parts))
    else:
        array = copy_of(data, dtype)
        check_supported(f"{user_line()}: the array", array.shape, array.dtype)
        source = ArraySource(array)
        matrix = Matrix.from_leaf(Input(None, source), source.shape, source.dtype)
        if is_pandas(data):
            matrix.labels = pandas_labels(data)
    return matrix if dtype is None or as_dtype(dtype) == matrix.dtype else matrix.astype(dtype)


def has_lazy_items(data: Any) -> bool:
    """Whether it is a list that has a lazy matrix near its start, or in its first rows."""
    if not isinstance(data, list | tuple):
        return False
    return any(isinstance(item, Matrix) for item in data[:LEADING_ITEMS]) or any(
        map(has_lazy_items, data[:2])
    )


def aligned(
    matrix: Matrix, axis: int, leading: AxisLabels, strict: bool = True
) -> tuple[Matrix, AxisLabels]:
    """The matrix with that axis in the order of `leading`, and the ids that the two then share."""
    order, labels = match(leading, matrix.labels[axis], strict)
    if order is not None:
        matrix = matrix[:, order] if axis % matrix.ndim else matrix[order]
    return matrix, labels


def reduce_matrix(name: str, matrix: Matrix, axis: Axes, keepdims: bool, **options: Any) -> Matrix:
    origin = user_line()
    reduced = reduce_axes(name, (matrix.node, matrix.shape), axis, keepdims, origin, **options)
    axes = reduced_axes(axis, matrix.ndim, origin)
    kept = (at for at in range(matrix.ndim) if keepdims or at not in axes)
    return Matrix(*reduced, [None if at in axes else matrix.labels[at] for at in kept])


def _constant(value: Any) -> Any:
    """A number as the kernel will get it, so that NumPy's own dtype rules apply; otherwise None."""
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        return as_dtype(value.dtype).type(value)
    return value if type(value) in (bool, int, float) else None


def apply(name: str, arguments: Sequence[Any]) -> Matrix:
    """NumPy's function of that name, on matrices, numbers and whatever `asarray` takes."""
    if name == "matmul":
        return multiply(asarray(arguments[0]), asarray(arguments[1]), MatMul())
    for each in arguments:
        if isinstance(each, Matrix) and (later := each._applied_later(name, arguments)) is not None:
            return later
    constants = tuple(map(_constant, arguments))
    if all(constant is not None for constant in constants):
        constants = (None, *constants[1:])
    given = [arguments[at] for at, constant in enumerate(constants) if constant is None]
    operands = [asarray(argument) for argument in given]
    shapes, origin = [operand.shape for operand in operands], user_line()
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise BadValueError(
            f"{origin}: cannot apply {name} to shapes {' and '.join(map(str, shapes))}: "
            "they do not broadcast"
        ) from None
    labels: list[AxisLabels] = [None] * len(shape)
    # The result has the order of the largest lazy operand.
    for at in sorted(range(len(given)), key=lambda at: (is_pandas(given[at]), -operands[at].size)):
        for axis in range(-operands[at].ndim, 0):
            if operands[at].shape[axis] == shape[axis]:
                operands[at], labels[axis] = aligned(operands[at], axis, labels[axis])
    exprs = [operand.node for operand in operands]
    if name in ("add", "subtract") and any(expr.is_sparse for expr in exprs):
        # A Laplacian, or a graph with loops, has few entries although `eye` is dense.
        exprs = list(map(sparse_if_diagonal, exprs))
    try:
        expr = Ufunc(name, constants).of(exprs, origin)
    except (ValueError, TypeError, OverflowError) as error:
        raise from_numpy(error, origin) from None
    if expr.dtype.kind == "c":
        raise NoLazyFormError(f"{origin}: {name} gives complex numbers, which cumulon lacks")
    return Matrix(expr, shape, labels)


def multiply(left: Matrix, right: Matrix, op: TwoSided) -> Matrix:
    origin = user_line()
    problem = f"{origin}: cannot multiply {left.shape} by {right.shape}"
    if not (left.ndim and right.ndim):
        raise BadValueError(f"{problem}: @ takes no scalar; use *")
    if left.shape[-1] != right.shape[0]:
        raise BadValueError(
            f"{problem}: the inner lengths are {left.shape[-1]} and {right.shape[0]}"
        )
    if left.size < right.size:
        left, _ = aligned(left, -1, right.labels[0])
    else:
        right, _ = aligned(right, 0, left.labels[-1])
    shape, labels = left.shape[:-1] + right.shape[1:], left.labels[:-1] + right.labels[1:]
    if right.ndim == 2:
        return Matrix(op.of(left.node, right.node, origin), shape, labels)
    # A vector is held as a row, and so is the result.
    return Matrix(transpose(op.of(left.node, transpose(right.node), origin)), shape, labels)
