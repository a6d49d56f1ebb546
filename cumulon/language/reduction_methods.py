"""A matrix's sums, means, variances and extremes, with NumPy's options."""

import inspect
import math
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from cumulon.language.origins import user_line
from cumulon.language.semantics.arrays import as_dtype, copy_of
from cumulon.language.semantics.reductions import Axes, reduced_axes
from cumulon.tiles.errors import BadTypeError, BadValueError, real_number

_Method = TypeVar("_Method", bound=Callable[..., Any])
_PARAMETERS = {
    "axis": "int or tuple of int, optional\n    The axes to reduce; by default all.",
    "dtype": "dtype, optional\n    The result's type; by default the one that NumPy gives.",
    "out": "None\n    Only there for NumPy's functions, which pass it.",
    "ddof": "float\n    The divisor is the number of elements minus this.",
    "keepdims": "bool\n    Whether the reduced axes stay, with length 1.",
    "initial": "scalar, optional\n    It counts as one more element in each result.",
    "where": "array_like of bool\n    Which elements count. It broadcasts to the matrix's shape.",
    "mean": "array_like, optional\n    The mean if it is at hand, as `keepdims=True` gives it.",
}
_DOCSTRING = """{summary}

Parameters
----------
{parameters}

Returns
-------
Matrix

Examples
--------
>>> cm.asarray([[0, 5], [3, 4]]).{name}(axis=0).compute()
{result!r}
"""


def _documented(method: _Method) -> _Method:
    _, *names = inspect.signature(method).parameters
    method.__doc__ = _DOCSTRING.format(
        summary=method.__doc__,
        parameters="\n".join(f"{name} : {_PARAMETERS[name]}" for name in names),
        name=method.__name__,
        result=getattr(np, method.__name__)([[0, 5], [3, 4]], axis=0),
    )
    return method


class ReductionMethods:
    """A part of `Matrix`."""

    __slots__ = ()

    @property
    def dtype(self) -> np.dtype[Any]:
        raise NotImplementedError

    def _reduce(self, name: str, axis: Axes, out: None, keepdims: bool, **options: Any) -> Self:
        raise NotImplementedError

    @_documented
    def sum(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Self:
        """The sum. An integer total that does not fit its type fails the run."""
        wanted = None if dtype is None else as_dtype(dtype)
        total = selected(self, where, 0)._reduce("sum", axis, out, keepdims, dtype=wanted)
        return total if initial is None else cast(Self, total + as_initial(initial, total))

    @_documented
    def mean(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        keepdims: bool = False,
        *,
        where: Any = True,
    ) -> Self:
        """The arithmetic mean."""
        result = as_dtype(
            self.dtype if dtype is None and self.dtype.kind == "f" else dtype or float
        )
        wide = np.float32 if result == np.float16 else result
        total = self.sum(axis, wide, out, keepdims, where=where)
        return cast(Self, (total / _count(self, axis, keepdims, where)).astype(result))

    @_documented
    def var(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
    ) -> Self:
        """The variance."""
        if dtype is None and self.dtype.kind != "f":
            dtype = float
        if mean is None:
            mean = self.mean(axis, dtype, keepdims=True, where=where)
        total = np.square(self - mean).sum(axis, dtype, out, keepdims, where=where)
        freedom = _count(self, axis, keepdims, where) - real_number(f"{user_line()}: ddof", ddof)
        freedom = max(freedom, 0) if where is True else np.maximum(freedom, 0)
        return cast(Self, (total / freedom).astype(total.dtype))

    @_documented
    def std(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
    ) -> Self:
        """The standard deviation."""
        variance: Any = self.var(axis, dtype, out, ddof, keepdims, where=where, mean=mean)
        return cast(Self, np.sqrt(variance))

    @_documented
    def min(
        self,
        axis: Axes = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Self:
        """The smallest element, or NaN if there is a NaN."""
        return extreme("min", self, axis, out, keepdims, initial, where)

    @_documented
    def max(
        self,
        axis: Axes = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Self:
        """The largest element, or NaN if there is a NaN."""
        return extreme("max", self, axis, out, keepdims, initial, where)

    @_documented
    def argmin(self, axis: Axes = None, out: None = None, keepdims: bool = False) -> Self:
        """The position of the first smallest element, on one axis or all."""
        return self._reduce("argmin", axis, out, keepdims)

    @_documented
    def argmax(self, axis: Axes = None, out: None = None, keepdims: bool = False) -> Self:
        """The position of the first largest element, on one axis or all."""
        return self._reduce("argmax", axis, out, keepdims)

    @_documented
    def any(
        self, axis: Axes = None, out: None = None, keepdims: bool = False, *, where: Any = True
    ) -> Self:
        """Whether any element is not zero."""
        return selected(self, where, 0)._reduce("any", axis, out, keepdims)

    @_documented
    def all(
        self, axis: Axes = None, out: None = None, keepdims: bool = False, *, where: Any = True
    ) -> Self:
        """Whether no element is zero."""
        return selected(self, where, 1)._reduce("all", axis, out, keepdims)


_Matrix = TypeVar("_Matrix", bound=ReductionMethods)
_OF_TWO = {"min": np.minimum, "max": np.maximum, "nanmin": np.fmin, "nanmax": np.fmax}


def extreme(
    name: str, matrix: _Matrix, axis: Axes, out: None, keepdims: bool, initial: Any, where: Any
) -> _Matrix:
    if initial is None:
        if where is not True:
            raise BadValueError(f"{user_line()}: {name} with where= needs initial= too")
        return matrix._reduce(name, axis, out, keepdims)
    start = as_initial(initial, matrix)
    values: Any = selected(matrix, where, start)
    if values.size:
        return cast(_Matrix, _OF_TWO[name](values._reduce(name, axis, out, keepdims), start))
    return cast(_Matrix, np.full_like(values.any(axis, out, keepdims), start, start.dtype))


def selected(matrix: _Matrix, where: Any, others: Any) -> _Matrix:
    """The matrix with `others` in place of the elements that the option `where=` leaves out."""
    if where is True:
        return matrix
    values: Any = matrix
    return cast(_Matrix, np.where(_mask(matrix, where), values, as_initial(others, matrix)))


def as_initial(value: Any, like: Any) -> Any:
    """A scalar of that matrix's dtype."""
    if np.ndim(value):
        raise BadValueError(f"{user_line()}: initial is a scalar, not of shape {np.shape(value)}")
    is_lazy = isinstance(value, ReductionMethods)
    return value.astype(like.dtype) if is_lazy else copy_of(value, like.dtype)[()]


def _mask(matrix: Any, where: Any) -> Any:
    """With as many dimensions as the matrix, and its order of ids."""
    mask = matrix.__array_namespace__().asarray(where, bool if isinstance(where, list) else None)
    if mask.dtype.kind != "b":
        raise BadTypeError(f"{user_line()}: where= is boolean, not {mask.dtype}")
    ends = zip(mask.shape[::-1], matrix.shape[::-1], strict=False)
    if mask.ndim > matrix.ndim or any(length not in (1, room) for length, room in ends):
        raise BadValueError(
            f"{user_line()}: where= of shape {mask.shape} does not broadcast to {matrix.shape}"
        )
    return matrix._in_own_order(mask[(None,) * (matrix.ndim - mask.ndim)])


def _count(matrix: Any, axis: Axes, keepdims: bool, where: Any) -> Any:
    """Of the elements that go into each result."""
    axes = reduced_axes(axis, matrix.ndim, user_line())
    if where is True:
        return math.prod(matrix.shape[at] for at in axes)
    mask = _mask(matrix, where)
    repeats = math.prod(matrix.shape[at] for at in axes if mask.shape[at] == 1)
    return mask.sum(axis, keepdims=keepdims) * repeats
