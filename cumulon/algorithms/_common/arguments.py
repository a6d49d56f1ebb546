"""Checks of arguments, made while the program is built."""

import math
from typing import Any

import numpy as np

from cumulon.language.matrix import Matrix, aligned, asarray
from cumulon.language.origins import user_line
from cumulon.language.semantics.views import OPEN_LOOPS
from cumulon.tiles.errors import BadTypeError, BadValueError, real_number, whole_number


def data_matrix(name: str, value: Any) -> tuple[Matrix, type[np.floating[Any]]]:
    """The matrix in float64 and without ids, and the dtype that results are given in."""
    matrix = asarray(value)
    if matrix.ndim != 2 or not matrix.size:
        raise BadValueError(
            f"{user_line()}: {name} must be a matrix with rows and columns, "
            f"not of shape {matrix.shape}"
        )
    dtype = np.float32 if matrix.dtype == np.float32 else np.float64
    return matrix.drop_labels().astype(float), dtype


def with_shape(name: str, value: Any, *shapes: tuple[int, ...]) -> Matrix:
    matrix = asarray(value)
    if matrix.shape not in shapes:
        raise BadValueError(
            f"{user_line()}: {name} must have shape {shapes[0]}, not {matrix.shape}"
        )
    return matrix


def align_by_ids(value: Any, data: Matrix, *axes: int | None) -> Matrix:
    """`value` without ids, and with each axis in the order of the axis of `data` listed for it."""
    matrix = asarray(value)
    for own, axis in zip(range(matrix.ndim), axes, strict=False):
        # The caller reports a wrong length.
        if axis is not None and matrix.shape[own] == data.shape[axis]:
            matrix, _ = aligned(matrix, own, data.labels[axis])
    return matrix.drop_labels()


def vector(name: str, value: Any, length: int) -> Matrix:
    return with_shape(name, value, (length,), (length, 1)).ravel()


def integer(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    return whole_number(f"{user_line()}: {name}", value, least, most)


def iteration_limit(max_iter: Any, default: int, tol: float) -> tuple[int, bool]:
    """The limit, and whether reaching it fails the run. With a limit of their own, or with tol=0,
    the user has asked for whatever the iterations reach."""
    return (default, tol > 0) if max_iter is None else (integer("max_iter", max_iter), False)


def expected_iterations(given: Any, usual: int, max_iter: int) -> int:
    """The iterations that costs assume."""
    return min(usual, max_iter) if given is None else integer("expected_iter", given, 1, max_iter)


def non_negative(name: str, value: Any, most: float = math.inf) -> float:
    return real_number(f"{user_line()}: {name}", value, 0, most)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise BadTypeError(f"{user_line()}: {name} is True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, *options: str) -> str:
    if not isinstance(value, str) or value not in options:
        listed = ", ".join(map(repr, options))
        raise BadValueError(f"{user_line()}: {name} is one of {listed}, not {value!r}")
    return value


def generator(random_state: Any) -> np.random.Generator | None:
    """None stands for new draws in each iteration of the user's loop."""
    if random_state is None and OPEN_LOOPS.get():
        return None
    if random_state is None or isinstance(
        random_state, np.random.Generator | np.random.RandomState
    ):
        return np.random.default_rng(random_state)
    return np.random.default_rng(integer("random_state", random_state, 0))


def new_seed(rng: np.random.Generator | None) -> int | None:
    return None if rng is None else int(rng.integers(2**63))
