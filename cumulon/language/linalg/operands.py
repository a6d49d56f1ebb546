"""Checks the operands of the linear algebra routines, and finds their results' dtypes."""

from typing import Any

import numpy as np

from cumulon.language.building import apply_operator, with_labels
from cumulon.language.functions import where
from cumulon.language.matrix import Matrix, aligned, asarray
from cumulon.language.origins import user_line
from cumulon.language.sources import arange
from cumulon.plans.ir.expression import Expression
from cumulon.plans.operators import factorizations
from cumulon.tiles.errors import BadTypeError, LinAlgError, NoLazyFormError


def on_primary(op: factorizations.Banded, shape: tuple[int, ...], *operands: Matrix) -> Matrix:
    return apply_operator(op, shape, *operands, dtype=real_dtype(*operands))


def matrix_of(expr: Expression) -> Matrix:
    return Matrix(expr, expr.shape)


def real_dtype(*matrices: Matrix) -> np.dtype[Any]:
    dtypes = {matrix.dtype.name for matrix in matrices}
    if "float16" in dtypes:
        raise BadTypeError(f"{user_line()}: linalg takes no float16; convert it with .astype")
    return np.dtype(np.float32 if dtypes == {"float32"} else float)


def two_dimensional(a: Any, name: str) -> Matrix:
    matrix = _operand(a)
    if matrix.ndim != 2:
        raise LinAlgError(f"{user_line()}: {name} needs a matrix, not shape {matrix.shape}")
    return matrix


def square_matrix(a: Any, name: str) -> Matrix:
    matrix = _operand(a)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise LinAlgError(f"{user_line()}: {name} needs a square matrix, not {matrix.shape}")
    return matrix


def symmetric_matrix(a: Any, name: str) -> Matrix:
    matrix = square_matrix(a, name)
    return aligned(matrix, 1, matrix.labels[0], strict=False)[0]


def mirrored(lower: Matrix) -> Matrix:
    """The symmetric matrix that has this one's lower triangle."""
    places, plain = arange(lower.shape[0]), lower.drop_labels()
    return with_labels(where(places <= places[:, None], plain, plain.T), *lower.labels)


def right_side(matrix: Matrix, b: Any, error: type[Exception]) -> tuple[Matrix, bool]:
    """As columns in the order of the matrix's rows, and whether it was a vector."""
    right = _operand(b)
    if right.shape[:1] != matrix.shape[:1]:
        raise error(f"{user_line()}: cannot solve {matrix.shape} for a right side of {right.shape}")
    right, _ = aligned(right, 0, matrix.labels[0])
    return (right[:, None], True) if right.ndim == 1 else (right, False)


def _operand(a: Any) -> Matrix:
    if isinstance(a, np.ndarray) and (a.ndim > 2 or a.dtype.kind == "c"):
        raise NoLazyFormError(
            f"{user_line()}: linalg takes no stacks of matrices, nor complex ones"
        )
    return asarray(a)
