"""Linear algebra, under NumPy's and SciPy's names."""

from cumulon.language.linalg.decompositions import SVDResult as SVDResult
from cumulon.language.linalg.decompositions import cholesky, eigh, eigvalsh, qr, svd, svdvals
from cumulon.language.linalg.decompositions import leading_signs as leading_signs
from cumulon.language.linalg.least_squares import lstsq, pinv
from cumulon.language.linalg.measures import cond, det, matrix_rank, slogdet
from cumulon.language.linalg.norms import matrix_norm, norm, vector_norm
from cumulon.language.linalg.products import matrix_power, multi_dot
from cumulon.language.linalg.systems import cho_factor, cho_solve, inv, solve, solve_triangular

__all__ = [
    "cho_factor",
    "cho_solve",
    "cholesky",
    "cond",
    "det",
    "eigh",
    "eigvalsh",
    "inv",
    "lstsq",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "multi_dot",
    "norm",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "vector_norm",
]
