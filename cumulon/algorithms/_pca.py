"""Principal component analysis."""

from typing import Any, NamedTuple

from cumulon.algorithms._arguments import choice, count, data_matrix
from cumulon.algorithms._guards import finite
from cumulon.algorithms._rsvd import power_rounds, projected_svd, sketched_svd
from cumulon.language.functions import where
from cumulon.language.linalg import eigh, svd
from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.sources import zeros
from cumulon.language.ufuncs import maximum, sqrt
from cumulon.tiles.errors import BadValueError

MAX_EXACT_SIDE = 1000


class PCAResult(NamedTuple):
    components: Matrix
    explained_variance: Matrix
    explained_variance_ratio: Matrix
    singular_values: Matrix
    mean: Matrix
    noise_variance: Matrix


def pca(
    X: Any,
    n_components: int | None = None,
    *,
    svd_solver: str = "auto",
    iterated_power: int | str = "auto",
    n_oversamples: int = 10,
    random_state: Any = None,
) -> PCAResult:
    """As scikit-learn's `PCA`. Rows of X are samples, and rows of `components` are directions."""
    X, dtype = data_matrix("X", X)
    samples, side = len(X), min(X.shape)
    if samples < 2:
        raise BadValueError(f"{user_line()}: pca needs at least 2 rows, to have a variance")
    rank = side if n_components is None else count("n_components", n_components, 1, side)
    rounds = power_rounds("iterated_power", iterated_power, X, rank)
    solver = choice("svd_solver", svd_solver, "auto", "covariance_eigh", "full", "randomized")
    if solver == "auto":
        is_exact = side <= MAX_EXACT_SIDE or rank >= 0.8 * side
        solver = "covariance_eigh" if is_exact else "randomized"

    mean = finite(X.mean(axis=0), "X")
    centred = X - mean
    if solver == "randomized":
        _, values, components = sketched_svd(centred, rank, n_oversamples, rounds, random_state)
    elif solver == "full":
        _, values, components = svd(centred, full_matrices=False)
    else:
        values, components = _by_gram_matrix(centred, rank)
    values, components = values[:rank], components[:rank]

    variance = values**2 / (samples - 1)
    total = (centred**2).sum(axis=0).sum() / (samples - 1)
    ratio = variance / where(total > 0, total, 1)
    noise = maximum(total - variance.sum(), 0) / (side - rank) if rank < side else zeros(())
    fields = components, variance, ratio, values, mean, noise
    return PCAResult(*(field.astype(dtype) for field in fields))


def _by_gram_matrix(centred: Matrix, rank: int) -> tuple[Matrix, Matrix]:
    """Singular values and right vectors, from the Gram matrix of the shorter side."""
    rows, columns = centred.shape
    if rows >= columns:
        squares, vectors = eigh(centred.T @ centred)
        return sqrt(maximum(squares[::-1], 0)), vectors.T[::-1]
    basis = eigh(centred @ centred.T).eigenvectors[:, -rank:]
    return projected_svd(centred, basis, rank)[1:]
