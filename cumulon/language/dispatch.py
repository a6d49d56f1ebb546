"""Answers a call of NumPy or of SciPy's special functions that has a lazy operand.

The lazy form is cumulon's public function of the same name, or else the matrix's method. Without
one, NumPy gets the operands' values if they are small.
"""

import inspect
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np

import cumulon
from cumulon.language.functions import where
from cumulon.language.matrix import Matrix, apply, asarray
from cumulon.language.needed_values import Need, needed_values
from cumulon.language.origins import caller_expects_arrays, user_line
from cumulon.language.routines.scans import log_sum_exp, running_extreme
from cumulon.language.routines.stacking import same_kind
from cumulon.language.semantics.arrays import as_dtype
from cumulon.language.subscripts.items import apply_at
from cumulon.plans.operators.tilewise import name_of_ufunc
from cumulon.tiles.errors import BadTypeError, BadValueError, NoLazyFormError, TooLargeError
from cumulon.tiles.sources import ArraySource
from cumulon.tiles.sparse import as_dense

Function = Callable[..., Any]
Options = Mapping[str, Any]

_OTHER_NAMES = {
    "amax": "max",
    "amin": "min",
    "around": "round",
    "permute_dims": "transpose",
    "row_stack": "vstack",
}
_METHODS = {"sum", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all"}
_METHODS |= {"astype", "copy", "ravel", "reshape", "swapaxes"}
_READ_NO_VALUES = {np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.common_type}
_READ_NO_VALUES |= {np.iscomplexobj, np.isrealobj}
_READ_NO_VALUES |= {np.diag_indices_from, np.triu_indices_from, np.tril_indices_from}
_USUAL_OPTIONS = {"order": "CK", "casting": ["same_kind"], "device": ["cpu"], "where": [True]}
"""With one of these values, or None, an option changes nothing."""
_UFUNC_METHODS: dict[tuple[np.ufunc, str], Function] = {
    (np.add, "reduce"): np.sum,
    (np.multiply, "reduce"): np.prod,
    (np.minimum, "reduce"): np.min,
    (np.maximum, "reduce"): np.max,
    (np.fmin, "reduce"): np.nanmin,
    (np.fmax, "reduce"): np.nanmax,
    (np.logical_or, "reduce"): np.any,
    (np.logical_and, "reduce"): np.all,
    (np.add, "accumulate"): np.cumsum,
    (np.multiply, "accumulate"): np.cumprod,
}
_UFUNC_ROUTINES: dict[tuple[np.ufunc, str], Function] = {
    (np.minimum, "accumulate"): partial(running_extreme, "minimum"),
    (np.maximum, "accumulate"): partial(running_extreme, "maximum"),
    (np.logical_and, "accumulate"): partial(running_extreme, "minimum", dtype=bool),
    (np.logical_or, "accumulate"): partial(running_extreme, "maximum", dtype=bool),
    (np.logaddexp, "reduce"): log_sum_exp,
}
"""The methods that no function of NumPy stands for."""


def call_function(function: Function, arguments: Sequence[Any], options: Options) -> Any:
    if function is np.where and len(arguments) == 1:
        function = np.nonzero
    if function in (np.real, np.imag):
        (operand,) = *arguments, *options.values()
        return getattr(operand, function.__name__)
    if function in _READ_NO_VALUES:
        return function(*_replaced(arguments, _stand_in), **_replaced(options, _stand_in))
    name, reason = f"{function.__module__}.{function.__name__}", ""
    if lazy := _lazy_form(function):
        if caller_expects_arrays():
            # Without values, or with too many, the lazy form is the only chance.
            with suppress(BadTypeError, TooLargeError):
                return _eagerly(function, name, arguments, options)
        try:
            result = _call(lazy, arguments, {k: v for k, v in options.items() if k != "out"})
            return result if options.get("out") is None else _written(options["out"], result)
        except NoLazyFormError as error:
            reason = str(error)
    return _eagerly(function, name, arguments, options, reason)


def call_ufunc(ufunc: np.ufunc, method: str, operands: Sequence[Any], options: Options) -> Any:
    name = name_of_ufunc(ufunc)
    rest = {key: value for key, value in options.items() if key != "out"}
    (out, *_), result, reason = options.get("out", [None]), None, ""
    try:
        if name and method == "__call__" and not options:
            return apply(name, operands)
        if name and method == "__call__":
            result = _call(_with_options, (name, operands, out), rest)
        elif name and method == "outer" and all(np.ndim(each) == 1 for each in operands):
            pair = asarray(operands[0])[:, None], operands[1]
            result = _call(_with_options, (name, pair, out), rest)
        elif name and method == "at":
            return apply_at(name, *operands)
        elif function := _UFUNC_METHODS.get((ufunc, method)):
            result = call_function(function, operands, {"axis": 0} | rest)
        elif routine := _UFUNC_ROUTINES.get((ufunc, method)):
            result = _call(routine, operands, rest)
        elif method == "__call__" and ufunc.signature and (lazy := _lazy_form(ufunc)):
            result = _call(lazy, operands, rest)
    except NoLazyFormError as error:
        reason = str(error)
    if result is not None:
        return result if out is None else _written(out, result)
    full_name = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
    return _eagerly(getattr(ufunc, method), full_name, operands, options, reason)


def _with_options(
    name: str, operands: Sequence[Any], out: Any, dtype: Any = None, **options: Any
) -> Matrix:
    is_wanted = options.pop("where", True)
    if options:
        raise NoLazyFormError(f"it takes no {', '.join(options)}=")
    if dtype is not None:
        # NumPy chooses the loop by the result's dtype, so a comparison keeps its operands.
        is_test = as_dtype(dtype).kind == "b"
        operands = operands if is_test else [same_kind(each, dtype) for each in operands]
    result = apply(name, operands)
    if dtype is not None and result.dtype != dtype:
        raise NoLazyFormError
    if is_wanted is True:
        return result
    return where(is_wanted, result, result.dtype.type(0) if out is None else out)


@cache
def _lazy_form(function: Function) -> Function | None:
    name = _OTHER_NAMES.get(function.__name__, function.__name__)
    if getattr(np, function.__name__, None) is function:
        if name in _METHODS:
            return _as_function(getattr(Matrix, name))
        modules: list[Any] = [cumulon]
    elif getattr(np.linalg, name, None) is function:
        modules = [cumulon.linalg, cumulon]
    else:
        return None
    return next((getattr(module, name) for module in modules if name in module.__all__), None)


def _as_function(method: Function) -> Function:
    def function(a: Any, *arguments: Any, order: str = "C", **options: Any) -> Any:
        options["order"] = order
        if method is Matrix.reshape:
            options |= zip(("shape", "order"), arguments, strict=False)
            arguments = (options.pop("shape"),)
        if "correction" in options:
            options["ddof"] = options.pop("correction")
        return _call(method, (asarray(a), *arguments), options)

    return function


def _call(lazy: Function, arguments: Sequence[Any], options: Options) -> Any:
    signature = _signature(lazy)
    options = {k: v for k, v in options.items() if k in signature.parameters or _matters(k, v)}
    try:
        signature.bind(*arguments, **options)
    except TypeError as error:
        raise NoLazyFormError(str(error)) from None
    return lazy(*arguments, **options)


_signature = cache(inspect.signature)


def _matters(option: str, value: Any) -> bool:
    is_usual = isinstance(value, str | bool) and value in list(_USUAL_OPTIONS.get(option, ()))
    return not (value is None or is_usual)


def _written(out: Any, result: Any) -> Any:
    result = asarray(result)
    problem = f"{user_line()}: cannot write a result of"
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise BadTypeError(f"{problem} {result.dtype} into {out.dtype}")
    ends = zip(result.shape[::-1], out.shape[::-1], strict=False)
    if result.ndim > out.ndim or any(length not in (1, room) for length, room in ends):
        raise BadValueError(f"{problem} shape {result.shape} into {out.shape}")
    result = result.astype(out.dtype)
    if not isinstance(out, Matrix):
        result = as_dense(needed_values(result.node, Need.ARRAY)).reshape(result.shape)
    out[...] = result
    return out


def _eagerly(
    function: Function, name: str, arguments: Sequence[Any], options: Options, reason: str = ""
) -> Any:
    from cumulon.language.evaluation import as_small_array

    reason = reason.removeprefix(f"{user_line()}: ")
    given: dict[int, tuple[Matrix, Any, str]] = {}

    def values_of(matrix: Matrix) -> Any:
        if id(matrix) not in given:
            array = np.asarray(as_small_array(matrix.node, matrix.shape, name, reason))
            given[id(matrix)] = matrix, array, ArraySource(array).identity()
        return given[id(matrix)][1]

    result = function(*_replaced(arguments, values_of), **_replaced(options, values_of))
    for matrix, array, before in given.values():
        # Such as numpy.put, or any function with `out`.
        if ArraySource(array).identity() != before:
            matrix[...] = array
    return result


def _replaced(value: Any, replace: Callable[[Matrix], Any]) -> Any:
    if isinstance(value, Matrix):
        return replace(value)
    if isinstance(value, list | tuple | deque):
        items = [_replaced(item, replace) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if type(value) is dict:
        return {key: _replaced(item, replace) for key, item in value.items()}
    return value


def _stand_in(matrix: Matrix) -> Any:
    return np.broadcast_to(matrix.dtype.type(0), matrix.shape)


class _Namespace(ModuleType):
    """The array API: NumPy's names, of which those that make an array make a lazy one."""

    def __getattr__(self, name: str) -> Any:
        if name == "asarray":
            return _asarray
        if name in ("arange", "eye", "full", "ones", "zeros"):
            return partial(_create, getattr(np, name))
        if name.startswith("__") and not name.startswith("__array"):
            raise AttributeError(name)
        return getattr(np, name)


def _create(function: Function, *arguments: Any, **options: Any) -> Any:
    return call_function(function, arguments, {k: v for k, v in options.items() if v is not None})


def _asarray(
    obj: Any, /, dtype: Any = None, device: Any = None, copy: bool | None = None
) -> Matrix:
    return asarray(obj, dtype).copy() if copy else asarray(obj, dtype)


NAMESPACE = _Namespace("cumulon.array_api")
