"""BLAS and LAPACK routines that work in place on blocks of a larger array, without the GIL.

NumPy has no such routines, and SciPy's Python wrappers hold the GIL and copy each block. So these
call the functions that SciPy exports for Cython, as Numba does.
"""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels.blas_threads import one_blas_thread

Pivots = NDArray[np.intc]
"""For each row in turn, the row that it is swapped with, counted from 1."""

_PREFIXES = {np.dtype(np.float32): "s", np.dtype(np.float64): "d"}
_PYTHON = ctypes.pythonapi
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", _PYTHON))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", _PYTHON)
)


def one_thread_a_call() -> AbstractContextManager[None]:
    """Call the routines within it. Importing them may bring a BLAS that nothing has limited yet."""
    _capsules()
    return one_blas_thread()


def accepts(*arrays: Any) -> bool:
    """Whether `add_product` can take them as they are."""
    return all(
        isinstance(a, np.ndarray)
        and a.dtype == arrays[0].dtype
        and a.flags.aligned
        and (_is_by_columns(a) or _is_by_columns(a.T))
        for a in arrays
    )


def add_product(total: Tile, left: Tile, right: Tile, factor: float = 1) -> None:
    """`total += factor * left @ right`."""
    if (*left.shape, right.shape[1]) != (len(total), len(right), total.shape[1]):
        raise ValueError(f"cannot add {left.shape} times {right.shape} to {total.shape}")
    if not _is_by_columns(total):
        total, left, right = total.T, right.T, left.T
    (left_order, a), (right_order, b) = _stored(left), _stored(right)
    sizes = *total.shape, len(right)
    _call("gemm", left_order, right_order, *sizes, float(factor), a, b, 1.0, total)


def subtract_gram(total: Tile, a: Tile) -> None:
    """`total -= a.T @ a`, in the upper triangle. From here on, arrays are in Fortran order."""
    if total.shape != (a.shape[1], a.shape[1]):
        raise ValueError(f"cannot subtract the square of {a.shape} from {total.shape}")
    _call("syrk", "U", "T", *a.T.shape, -1.0, a, 1.0, total)


def solve_triangular(a: Tile, b: Tile, lower: bool, unit_diagonal: bool) -> None:
    """Overwrite `b` with the solution. `a` may be in either order."""
    if a.shape != (len(b), len(b)):
        raise ValueError(f"cannot solve {a.shape} for a right side of {b.shape}")
    order, stored = _stored(a)
    triangle = "L" if lower == (order == "N") else "U"
    _call("trsm", "L", triangle, order, "U" if unit_diagonal else "N", *b.shape, 1.0, stored, b)


def factor_cholesky(a: Tile) -> bool:
    """Of the upper triangle. False if it is not positive definite."""
    _call("potrf", "U", len(a), a, failure := ctypes.c_int())
    return not failure.value


def factor_lu(a: Tile) -> Pivots | None:
    """None if it is exactly singular."""
    pivots = np.empty(min(a.shape), np.intc)
    _call("getrf", *a.shape, a, pivots, failure := ctypes.c_int())
    return None if failure.value else pivots


def swap_rows(a: Tile, pivots: Pivots) -> None:
    _call("laswp", a.shape[1], a, 1, len(pivots), pivots, 1)


def _is_by_columns(a: Tile) -> bool:
    is_packed = a.strides[0] == a.itemsize or len(a) == 1
    return is_packed and (a.strides[1] >= len(a) * a.itemsize or a.shape[1] == 1)


def _stored(a: Tile) -> tuple[str, Tile]:
    return ("N", a) if _is_by_columns(a) else ("T", a.T)


def _call(name: str, *arguments: Any) -> None:
    """A matrix stands for its address and its leading dimension."""
    matrices = [each for each in arguments if isinstance(each, np.ndarray) and each.ndim == 2]
    dtype, passed = matrices[0].dtype, list[Any]()
    if not all(a.size for a in matrices):
        return
    if not all(a.dtype == dtype and a.flags.aligned and _is_by_columns(a) for a in matrices):
        raise ValueError(f"{name} needs aligned columns of one dtype")
    for each in arguments:
        if isinstance(each, np.ndarray):
            passed.append(ctypes.c_void_p(each.ctypes.data))
            if each.ndim == 2:
                leading = max(each.strides[1] // each.itemsize, len(each))
                passed.append(ctypes.byref(ctypes.c_int(leading)))
        elif isinstance(each, str):
            passed.append(each.encode())
        elif isinstance(each, float):
            passed.append(ctypes.byref(np.ctypeslib.as_ctypes_type(dtype)(each)))
        else:
            passed.append(ctypes.byref(ctypes.c_int(each) if isinstance(each, int) else each))
    _routine(_PREFIXES[dtype] + name)(*passed)


@cache
def _capsules() -> dict[str, Any]:
    blas, lapack = (import_module(f"scipy.linalg.cython_{each}") for each in ("blas", "lapack"))
    return {**blas.__pyx_capi__, **lapack.__pyx_capi__}


@cache
def _routine(name: str) -> Callable[..., None]:
    capsule = _capsules()[name]
    return ctypes.CFUNCTYPE(None)(_capsule_pointer(capsule, _capsule_name(capsule)))
