"""Warnings, and errors that are also the built-in type that NumPy would raise."""

import math
import numbers
import operator
import warnings
from typing import Any

import numpy as np


class CumulonError(Exception):
    """Base of every error that cumulon raises on purpose.

    Each is also the built-in error that suits it, such as a ValueError or an OSError.

    Examples
    --------
    >>> try:
    ...     cm.eye(2) @ cm.eye(3)
    ... except cm.CumulonError as error:
    ...     print(isinstance(error, ValueError))
    True
    """


class BadValueError(CumulonError, ValueError):
    """A wrong shape, a value out of range or a damaged file."""


class BadTypeError(CumulonError, TypeError):
    """An argument or a dtype that the operation does not take."""


class NoLazyFormError(BadValueError):
    """A call that is valid in NumPy, and that cumulon cannot make lazily."""


class NoLazyTypeError(NoLazyFormError, BadTypeError):
    """The same, where the obstacle is a type, such as text or complex numbers."""


class OutOfRangeError(CumulonError, OverflowError):
    """A number that the matrix's dtype cannot hold."""


class BadIndexError(CumulonError, IndexError):
    """An index that is out of range, or of a kind that a lazy matrix does not take."""


class BadAxisError(CumulonError, np.exceptions.AxisError):
    """An axis that the matrix does not have."""


class LinAlgError(CumulonError, np.linalg.LinAlgError):
    """A matrix that the linear algebra routine cannot take."""


class FileError(CumulonError, OSError):
    """A file that cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file that does not exist."""


class TooLargeError(CumulonError, MemoryError):
    """Work that is refused because it would not fit."""


class RunError(CumulonError, RuntimeError):
    """A cluster or a run that failed although its input was accepted."""


def warn(*messages: str) -> None:
    """Warn without pointing at the caller's line: the messages name their own place, if any."""
    for message in messages:
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def from_numpy(error: BaseException, context: str) -> CumulonError:
    """Restate an error of NumPy's as ours, keeping its built-in type."""
    for built_in, ours in (
        (np.linalg.LinAlgError, LinAlgError),
        (IndexError, BadIndexError),
        (OverflowError, OutOfRangeError),
        (TypeError, BadTypeError),
        (ValueError, BadValueError),
    ):
        if isinstance(error, built_in):
            return ours(f"{context}: {error}")
    return RunError(f"{context}: {type(error).__name__}: {error}")


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    """Return `value` as an int, or say why the argument `name` cannot take it."""
    try:
        number = operator.index(value)
    except TypeError:
        raise BadTypeError(f"{name} must be a whole number, not {value!r}") from None
    if number < least:
        raise BadValueError(f"{name} must be at least {least}, not {number}")
    if most is not None and number > most:
        raise BadValueError(f"{name} must be at most {most:,}, not {number:,}")
    return number


def real_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    """Return `value` as a finite float, or say why the argument `name` cannot take it."""
    if not isinstance(value, numbers.Real):
        raise BadTypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not math.isfinite(number):
        raise BadValueError(f"{name} must be finite, not {number}")
    if not least <= number <= most:
        bounds = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise BadValueError(f"{name} must be {bounds}, not {number:g}")
    return number
