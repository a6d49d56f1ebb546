"""What NumPy and Python ask of an array, and the methods that only call a NumPy function."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cumulon.language.needed_values import Need, needed_values
from cumulon.language.origins import is_in_pandas_product, library_call, user_line
from cumulon.language.semantics.labels import AxisLabels, known
from cumulon.language.semantics.reductions import reduced_axes
from cumulon.plans.ir.expression import Expression
from cumulon.tiles.errors import BadTypeError, BadValueError
from cumulon.tiles.sparse import as_dense


class Handlers(NamedTuple):
    """What a matrix passes on to the modules that are built on it. The package's root sets them."""

    call_function: Callable[..., Any]
    call_ufunc: Callable[..., Any]
    namespace: ModuleType
    get_item: Callable[[Any, Any], Any]
    set_item: Callable[[Any, Any, Any], None]


def _numpy_method(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return getattr(np, name)(self, *arguments, **options)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"`numpy.{name}` of this matrix."
    return method


class NdarrayMethods:
    """A part of `Matrix`."""

    __slots__ = ()
    _handlers: ClassVar[Handlers]
    shape: tuple[int, ...]
    labels: tuple[AxisLabels, ...]
    device = "cpu"

    @property
    def node(self) -> Expression:
        raise NotImplementedError

    argpartition, argsort = _numpy_method("argpartition"), _numpy_method("argsort")
    clip, round = _numpy_method("clip"), _numpy_method("round")
    cumprod, cumsum = _numpy_method("cumprod"), _numpy_method("cumsum")
    diagonal, trace = _numpy_method("diagonal"), _numpy_method("trace")
    dot, prod = _numpy_method("dot"), _numpy_method("prod")
    nonzero, squeeze = _numpy_method("nonzero"), _numpy_method("squeeze")
    repeat, take = _numpy_method("repeat"), _numpy_method("take")
    conj, conjugate = _numpy_method("conj"), _numpy_method("conjugate")
    put, searchsorted = _numpy_method("put"), _numpy_method("searchsorted")

    @property
    def real(self) -> Any:
        """The matrix itself, since it is never complex."""
        return self

    @property
    def imag(self) -> Any:
        """Zeros."""
        return np.zeros_like(self)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.node.dtype.itemsize

    @property
    def nbytes(self: Any) -> int:
        """The bytes that it would take as a dense array."""
        return int(self.size * self.itemsize)

    @property
    def mT(self) -> Any:
        """The array API's name for the transpose."""
        return np.matrix_transpose(self)

    def transpose(self, *axes: Any) -> Any:
        """`numpy.transpose` of this matrix."""
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def swapaxes(self: Any, axis1: int, axis2: int) -> Any:
        """A view with those axes exchanged."""
        first, second = (reduced_axes((axis,), self.ndim, user_line()) for axis in (axis1, axis2))
        return self if first == second else self.T

    def flatten(self: Any, order: str = "C") -> Any:
        """A copy with one dimension."""
        return self.ravel(order).copy()

    def fill(self: Any, value: Any) -> None:
        """Set every element."""
        self[...] = value

    def sort(self: Any, axis: int = -1, **options: Any) -> None:
        """Sort in place."""
        self[...] = np.sort(self, axis, **options)

    def partition(self: Any, kth: Any, axis: int = -1, **options: Any) -> None:
        """Partition in place."""
        self[...] = np.partition(self, kth, axis, **options)

    def item(self: Any, *index: Any) -> Any:
        """Compute the only element, or that one, keep it, and return it as a Python number."""
        if len(index) == 1 and not isinstance(index[0], tuple):
            return np.take(self, index[0]).item()
        element = self[index[0] if len(index) == 1 else index] if index else self
        return element._only_element(Need.NUMBER, BadValueError)

    def tolist(self) -> Any:
        """Compute the elements, keep them, and return them as lists of Python numbers."""
        return as_dense(needed_values(self.node, Need.NUMBER)).reshape(self.shape).tolist()

    def _only_element(self, need: Need, error: type[Exception]) -> Any:
        if self.node.shape != (1, 1):
            advice = ". Use .any() or .all()" if need is Need.TRUTH else ""
            raise error(
                f"{user_line()}: {need.value[0]} needs one element, not shape {self.shape}{advice}"
            )
        return as_dense(needed_values(self.node, need)).item()

    def __bool__(self) -> bool:
        return bool(self._only_element(Need.TRUTH, BadValueError))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(np.equal(self, value)))

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> Any:
        return other // self, other % self

    def __float__(self) -> float:
        return float(self._only_element(Need.NUMBER, BadTypeError))

    def __int__(self) -> int:
        return int(self._only_element(Need.NUMBER, BadTypeError))

    def __index__(self) -> int:
        if self.shape or self.node.dtype.kind not in "iu":
            raise BadTypeError(f"{user_line()}: only an integer scalar can be a length or an index")
        return int(self)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._only_element(Need.NUMBER, BadTypeError), digits)

    def __format__(self, specification: str) -> str:
        if not specification:
            return repr(self)
        return format(self._only_element(Need.NUMBER, BadTypeError), specification)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        from cumulon.language.evaluation import as_small_array

        rows = known(self.labels[0]) if self.labels else None
        if rows and not rows.are_row_numbers and is_in_pandas_product():
            raise BadTypeError(
                f"{user_line()}: pandas would multiply by position, and ignore the matrix's ids. "
                "Wrap the left side in cm.asarray"
            )
        return np.asarray(as_small_array(self.node, self.shape, library_call()), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        return self._handlers.call_ufunc(ufunc, method, operands, options)

    def __array_function__(
        self, function: Any, types: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        return self._handlers.call_function(function, arguments, options)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        # NumPy refuses a version that it does not know.
        np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
        return self._handlers.namespace
