"""Finds the user's line, so that an error or a job can point to it."""

import dis
import inspect
import os
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

_LIBRARY_MODULES = (
    "cumulon.language",
    "cumulon.algorithms",
    "cumulon.api",
    "numpy.",
    "scipy.",
    "pandas.",
)
_ARRAY_LIBRARIES = "numpy", "scipy", "pandas", "sklearn", "matplotlib"
_ASSIGNING_MODULES = __name__, "cumulon.language.matrix"


@lru_cache(64)
def _file_name(path: str) -> str:
    return Path(path).name


def user_line() -> str:
    """The "file:line" of the innermost call from outside the library, NumPy, SciPy and pandas."""
    frame = inspect.currentframe()
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(_LIBRARY_MODULES):
            return f"{_file_name(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return "<unknown>"


def library_call() -> str | None:
    """The function of NumPy, SciPy or pandas that the user has called, if it is in Python."""
    frame, name = inspect.currentframe(), None
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(_LIBRARY_MODULES):
        if not module.startswith("cumulon"):
            package = ".".join(takewhile(lambda part: part[0] != "_", module.split(".")))
            name = f"{package}.{frame.f_code.co_name}"
            if frame.f_code.co_qualname == "AxisConcatenator.__getitem__":
                name = "numpy.c_" if frame.f_locals["self"].axis else "numpy.r_"
        frame = frame.f_back
    # An operator, as in `array @ matrix`, has no name that the user would know.
    return None if name is None or name.endswith("__") else name


def caller_expects_arrays() -> bool:
    """Whether the NumPy function that is being dispatched was called by a library that takes its
    result for an array, and may hand it to compiled code."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "__array_function__":
        frame = frame.f_back
    caller = frame.f_back if frame else None
    package = caller.f_globals.get("__name__", "").partition(".")[0] if caller else None
    # With this variable, SciPy and scikit-learn follow the array API.
    follows_api = package in ("scipy", "sklearn") and os.environ.get("SCIPY_ARRAY_API") == "1"
    return package in _ARRAY_LIBRARIES and not follows_api


def is_in_shuffle() -> bool:
    """Whether a shuffle is assigning an item. NumPy's is compiled, and so has no frame: the user's
    line is then making a call, where it would otherwise be storing."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") in _ASSIGNING_MODULES:
        frame = frame.f_back
    if frame is None or not {"setitem", "__setitem__"}.isdisjoint(frame.f_code.co_names):
        return False
    is_storing = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("STORE")
    return not is_storing or frame.f_code.co_qualname == "Random.shuffle"


def is_in_pandas_product() -> bool:
    """Whether pandas, which never leaves `@` to its right side, is asking that side for values."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_LIBRARY_MODULES):
        if frame.f_code.co_qualname in ("Series.dot", "DataFrame.dot"):
            return True
        frame = frame.f_back
    return False
