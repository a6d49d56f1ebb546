"""The lazy matrix. Operators check shapes and dtypes at once, and compute nothing."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cumulon.language.origins import user_line
from cumulon.plans.graph import Node
from cumulon.plans.leaves import Input, Leaf
from cumulon.plans.operators import Cast, Ufunc, matmul, transpose
from cumulon.tiles.errors import BadTypeError, BadValueError, from_numpy
from cumulon.tiles.sources import ArraySource, as_matrix, check_supported

if TYPE_CHECKING:
    from cumulon.runtime.cluster import Cluster


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., "Matrix"]:
    def method(*operands: Any) -> "Matrix":
        return _apply(ufunc, operands[::-1] if reflected else operands)

    return method


class Matrix:
    """A lazy array of 0, 1 or 2 dimensions."""

    __slots__ = ("node", "shape")
    # So that `table @ matrix` stays lazy.
    __pandas_priority__ = 5000

    def __init__(self, node: Node, shape: tuple[int, ...]) -> None:
        """Not for users, who start from `load`, `asarray` and the other sources."""
        self.node = node
        self.shape = shape

    @classmethod
    def from_leaf(cls, leaf: Leaf, shape: tuple[int, ...], dtype: np.dtype[Any]) -> "Matrix":
        return cls(Node(leaf, (), as_matrix(shape), dtype, user_line()), shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.node.shape[0] * self.node.shape[1]

    @property
    def row_labels(self) -> Any:
        """The original ids of a loaded matrix's rows, or None."""
        return self.node.op.row_labels if isinstance(self.node.op, Input) else None

    @property
    def column_labels(self) -> Any:
        """The original ids or header names of a loaded matrix's columns, or None."""
        return self.node.op.column_labels if isinstance(self.node.op, Input) else None

    @property
    def T(self) -> "Matrix":
        return Matrix(transpose(self.node), self.shape[::-1]) if self.ndim == 2 else self

    def astype(self, dtype: DTypeLike) -> "Matrix":
        dtype = as_dtype(dtype)
        if dtype == self.dtype:
            return self
        return Matrix(Cast(dtype.name).of([self.node], user_line()), self.shape)

    def compute(self, cluster: "Cluster | None" = None, tile: int | None = None) -> Any:
        """Run on `cluster`, or inside this process, and return a NumPy array."""
        from cumulon.running import compute

        return compute(self, cluster=cluster, tile=tile)[0]

    def persist(self, cluster: "Cluster", tile: int | None = None) -> "Matrix":
        """Compute the matrix and keep it on the cluster's primary store until `unpersist`."""
        from cumulon.running import persist

        return persist(self, cluster, tile)

    def unpersist(self) -> None:
        from cumulon.running import unpersist

        unpersist(self)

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
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__ = _operator(np.equal)  # type: ignore[assignment]
    __ne__ = _operator(np.not_equal)  # type: ignore[assignment]
    __neg__, __pos__ = _operator(np.negative), _operator(np.positive)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        known = getattr(np, ufunc.__name__, None) is ufunc and ufunc.nout == 1
        if not known or (ufunc.signature and ufunc is not np.matmul) or method != "__call__":
            name = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
            raise BadTypeError(f"{user_line()}: {name} does not take a lazy matrix")
        if options:
            raise BadTypeError(
                f"{user_line()}: {ufunc.__name__} of a lazy matrix takes no {', '.join(options)}=, "
                "and cannot update a NumPy array in place"
            )
        return _apply(ufunc, operands)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        from cumulon.running import compute_if_small

        return np.asarray(compute_if_small(self), dtype)

    def __bool__(self) -> NoReturn:
        raise BadTypeError(f"{user_line()}: a lazy matrix has no truth value; compute it first")

    def __repr__(self) -> str:
        return f"cumulon.Matrix(shape={self.shape}, dtype={self.dtype})"


def asarray(data: Any, dtype: DTypeLike | None = None) -> Matrix:
    """A lazy matrix over a copy of a NumPy array, SciPy sparse array, pandas table or list."""
    if not isinstance(data, Matrix):
        try:
            # The copy is the source from which lost tiles are made again, so it must not change.
            if hasattr(data, "tocsr"):
                array = data.tocsr(copy=True) if data.ndim == 2 else data.toarray()
            else:
                array = np.array(data, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise from_numpy(error, user_line()) from None
        if np.ma.is_masked(data):
            raise BadTypeError(f"{user_line()}: the array has masked values; fill them first")
        check_supported(f"{user_line()}: the array", array.shape, array.dtype)
        source = ArraySource(array)
        data = Matrix.from_leaf(Input(None, source), source.shape, source.dtype)
    matrix: Matrix = data
    return matrix if dtype is None else matrix.astype(dtype)


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        parsed = np.dtype(dtype)
    except TypeError as error:
        raise from_numpy(error, user_line()) from None
    check_supported(f"{user_line()}: the matrix", (), parsed)
    return parsed.newbyteorder("=")


def _constant(value: Any) -> Any:
    """A number as the kernel will get it, so that NumPy's own dtype rules apply; otherwise None."""
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        return as_dtype(value.dtype).type(value)
    return value if type(value) in (bool, int, float) else None


def _apply(ufunc: np.ufunc, arguments: Sequence[Any]) -> Matrix:
    if ufunc is np.matmul:
        return _multiply(*map(asarray, arguments))
    constants = tuple(map(_constant, arguments))
    operands = [asarray(arguments[at]) for at, known in enumerate(constants) if known is None]
    shapes, origin = [operand.shape for operand in operands], user_line()
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise BadValueError(
            f"{origin}: cannot {ufunc.__name__} shapes {' and '.join(map(str, shapes))} "
            "element-wise: they do not broadcast"
        ) from None
    try:
        node = Ufunc(ufunc.__name__, constants).of([operand.node for operand in operands], origin)
    except (ValueError, TypeError, OverflowError) as error:
        raise from_numpy(error, origin) from None
    return Matrix(node, shape)


def _multiply(left: Matrix, right: Matrix) -> Matrix:
    origin = user_line()
    problem = f"{origin}: cannot multiply {left.shape} by {right.shape}"
    if not (left.ndim and right.ndim):
        raise BadValueError(f"{problem}: @ takes no scalar; use *")
    if left.shape[-1] != right.shape[0]:
        raise BadValueError(
            f"{problem}: the inner lengths are {left.shape[-1]} and {right.shape[0]}"
        )
    shape = left.shape[:-1] + right.shape[1:]
    if right.ndim == 2:
        return Matrix(matmul(left.node, right.node, origin), shape)
    # A vector is held as a row, and so is the result.
    return Matrix(transpose(matmul(left.node, transpose(right.node), origin)), shape)
