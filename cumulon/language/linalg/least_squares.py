"""Systems that may have no solution, or many."""

from typing import Any

import numpy as np

from cumulon.language.building import with_labels
from cumulon.language.functions import where
from cumulon.language.linalg.decompositions import svd
from cumulon.language.linalg.operands import (
    matrix_of,
    on_primary,
    real_dtype,
    right_side,
    two_dimensional,
)
from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.semantics.tsqr import Tsqr
from cumulon.language.sources import zeros
from cumulon.plans.operators import factorizations
from cumulon.tiles.errors import BadValueError, LinAlgError, real_number

PINV_CUTOFF = 1e-15
_NOT_GIVEN: Any = ...


def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Matrix, Matrix, Matrix, Matrix]:
    """The x that minimises the norm of `a @ x - b`, computed on all nodes.

    Parameters
    ----------
    a : array_like
        A matrix whose shorter side, squared, fits on one node.
    b : array_like
        A vector, or a right side in each column.
    rcond : float, optional
        Singular values below this share of the largest count as zero. The default is at the
        level of rounding, whatever the units of a tall or square matrix's columns.

    Returns
    -------
    x, residuals, rank, singular_values : Matrix
        No shape can depend on data, so a tall matrix has residuals even if its rank is not full.

    Examples
    --------
    >>> x, *_ = cm.linalg.lstsq([[1, 0], [1, 1], [1, 2]], [1, 3, 5])
    >>> x.compute()
    array([1., 2.])
    """
    matrix, origin = two_dimensional(a, "lstsq"), user_line()
    right, is_vector = right_side(matrix, b, LinAlgError)
    (rows, columns), count = matrix.shape, right.shape[1]
    labels = matrix.labels[1], right.labels[1]
    dtype, double = real_dtype(matrix, right), np.dtype(float)
    ignores_units = rcond is None and rows >= columns
    if rcond is None:
        rcond = float(np.finfo(np.float64).eps) * max(rows, columns)
    if rows >= columns:
        r = matrix_of(Tsqr([matrix.node, right.node], double, origin).r)
        core, right = r[:, :columns], r[:, columns:]
    else:
        tree = Tsqr([matrix.T.node], double, origin)
        core = matrix_of(tree.r).T
    n = core.shape[1]
    op = factorizations.LeastSquares(real_number(f"{origin}: rcond", rcond), ignores_units)
    packed = on_primary(op, (n + 2, count), core, right.astype(double))
    x = packed[:n] if rows >= columns else matrix_of(tree.q(packed[:n].node))
    x = with_labels(x, *labels)
    return (
        (x.ravel() if is_vector else x).astype(dtype),
        with_labels(packed[n], labels[1]).astype(dtype) if rows > columns else zeros(0, dtype),
        packed[n + 1, :1].sum().astype(np.intc),
        svd(core[:n], compute_uv=False).astype(dtype),
    )


def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _NOT_GIVEN) -> Matrix:
    """The pseudo-inverse, computed on all nodes from the `svd`.

    Singular values of at most `rcond` or `rtol` times the largest count as zero.

    Examples
    --------
    >>> cm.linalg.pinv([[2, 0], [0, 0], [0, 0]]).compute().tolist()
    [[0.5, 0.0, 0.0], [0.0, 0.0, 0.0]]
    """
    matrix = two_dimensional(a, "pinv")
    if rtol is _NOT_GIVEN:
        rtol = PINV_CUTOFF if rcond is None else rcond
    elif rcond is not None:
        raise BadValueError(f"{user_line()}: give rcond or rtol, not both")
    elif rtol is None:
        rtol = max(matrix.shape) * np.finfo(real_dtype(matrix)).eps
    u, values, vh = svd(matrix, full_matrices=False, hermitian=hermitian)
    inverses = where(values > rtol * values[:1], 1 / values, 0).astype(values.dtype)
    inverse: Matrix = (vh.T * inverses) @ u.T
    return inverse
