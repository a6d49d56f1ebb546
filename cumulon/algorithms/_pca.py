"""Principal component analysis."""

from typing import Any, NamedTuple

from cumulon.algorithms._common.arguments import choice, data_matrix, integer
from cumulon.algorithms._common.centring import EPSILON, centre_on_mean
from cumulon.algorithms._common.fitted import Fitted, new_rows
from cumulon.algorithms._common.gram import gram_matrix, principal_axes
from cumulon.algorithms._common.passes import fit_by_gram, is_narrow
from cumulon.algorithms._common.subspace import (
    Triplets,
    complete_triplets,
    graded_svd,
    refine_triplets,
)
from cumulon.algorithms._rsvd import block_width, power_rounds, sketched_svd
from cumulon.language.building import with_labels
from cumulon.language.functions import where
from cumulon.language.linalg import eigh, leading_signs
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.sources import eye, zeros
from cumulon.language.ufuncs import maximum, sqrt
from cumulon.plans.operators.estimators.gram_fits import AxesStep
from cumulon.tiles.errors import BadValueError

MAX_EXACT_SIDE = 1000
MOST_COMPONENTS = 0.8
"""From this share on, all components cost little more than those wanted."""


class _Fields(NamedTuple):
    components: Matrix
    explained_variance: Matrix
    explained_variance_ratio: Matrix
    singular_values: Matrix
    mean: Matrix
    noise_variance: Matrix


class PCAResult(Fitted, _Fields):
    """The lazy result of `pca`.

    Attributes
    ----------
    components : Matrix
        A direction in each row, by descending variance.
    explained_variance, explained_variance_ratio, singular_values : Matrix
        For each direction: its variance, its share of the total, and its singular value.
    mean : Matrix
        The mean of each column.
    noise_variance : Matrix
        The mean variance of the directions that are left out.

    Examples
    --------
    >>> cm.algorithms.pca([[0, 0], [2, 4]], 1).mean.compute()
    array([1., 2.])
    """

    def transform(self, X: Any) -> Matrix:
        """The coordinates of the rows of X along the components.

        Examples
        --------
        >>> cm.algorithms.pca([[0, 0], [3, 4], [6, 8]], 1).transform([[6, 8]]).compute()
        array([[5.]])
        """
        components = self._lazy("components")
        return (new_rows("X", X, components) - self._lazy("mean")) @ components.T

    def inverse_transform(self, X: Any) -> Matrix:
        """The rows that have these coordinates.

        Examples
        --------
        >>> cm.algorithms.pca([[0, 0], [3, 4], [6, 8]], 1).inverse_transform([[5]]).compute()
        array([[6., 8.]])
        """
        components = self._lazy("components")
        return new_rows("X", X, components, 0) @ components + self._lazy("mean")


def pca(
    X: Any,
    n_components: int | None = None,
    *,
    svd_solver: str = "auto",
    iterated_power: int | str = "auto",
    n_oversamples: int = 10,
    random_state: Any = None,
) -> PCAResult:
    """Find the principal components of X, as scikit-learn's `PCA` does.

    Parameters
    ----------
    X : array_like
        A sample in each row. It may be lazy or sparse.
    n_components : int, optional
        The number of directions; by default all.
    svd_solver : {"auto", "covariance_eigh", "full", "randomized"}
        "auto" is "randomized" if the shorter side is above 1,000 and under 80% of the components
        are wanted, and otherwise "covariance_eigh".
    iterated_power : int or "auto"
        The iterations of "randomized". "auto" iterates until it has converged.
    n_oversamples : int
        The extra vectors that the iteration carries, which speed up its convergence.
    random_state : int or numpy.random.Generator, optional
        The seed; by default a new one.

    Returns
    -------
    PCAResult

    Examples
    --------
    >>> cm.algorithms.pca([[0, 0], [3, 4], [6, 8]], 1).components.compute()
    array([[0.6, 0.8]])
    """
    X, dtype = data_matrix("X", table := asarray(X))
    samples, side = len(X), min(X.shape)
    if samples < 2:
        raise BadValueError(f"{user_line()}: pca needs at least 2 rows, to have a variance")
    rank = side if n_components is None else integer("n_components", n_components, 1, side)
    width = block_width(X, rank, n_oversamples)
    rounds = power_rounds("iterated_power", iterated_power)
    solver = choice("svd_solver", svd_solver, "auto", "covariance_eigh", "full", "randomized")
    if solver == "auto":
        is_exact = side <= MAX_EXACT_SIDE or rank >= MOST_COMPONENTS * side
        solver = "covariance_eigh" if is_exact else "randomized"

    is_tall = samples >= X.shape[1]
    if solver == "covariance_eigh" and is_tall and is_narrow(side):
        field = fit_by_gram([table.drop_labels()], AxesStep(side, rank))
        values, components = field("summary")[:rank], field("answer")[:rank]
        mean, scatter = field("centre"), field("scatter")
    else:
        data = centre_on_mean(X, "X").check_underflow(X)
        centred = data.matrix
        if solver == "randomized":
            _, values, components = sketched_svd(centred, rank, width, rounds, random_state)
        elif solver == "full" and is_tall:
            _, values, components = graded_svd(centred)
        elif solver == "full":
            vectors, values, _ = complete_triplets(centred.T, eye(samples), min(rank, samples - 1))
            components = vectors.T
        elif is_tall:
            values, components = principal_axes(centred, rank)
        else:
            values, components = _by_gram_of_rows(centred, rank, width)
        values, components = values[:rank], components[:rank]
        components = components * leading_signs(components.T)[:, None]
        mean, scatter = data.centre, (centred**2).sum(axis=0).sum()

    variance, total = values**2 / (samples - 1), scatter / (samples - 1)
    ratio = variance / where(total > 0, total, 1)
    noise = maximum(total - variance.sum(), 0) / (side - rank) if rank < side else zeros(())
    components, mean = (
        with_labels(components, None, table.labels[1]),
        with_labels(mean, table.labels[1]),
    )
    fields = components, variance, ratio, values, mean, noise
    return PCAResult(*(field.astype(dtype) for field in fields))


def _by_gram_of_rows(centred: Matrix, rank: int, width: int) -> tuple[Matrix, Matrix]:
    """Singular values and right vectors of a wide matrix. A column in large units drowns the others
    in the Gram matrix, so its eigenvectors are only a start, though usually a converged one."""
    gram = gram_matrix(centred @ centred.T)
    squares, vectors = eigh(gram)
    if width >= MOST_COMPONENTS * len(gram):
        # Centring leaves the last singular value 0.
        right, values, _ = complete_triplets(centred.T, vectors[:, ::-1], min(rank, len(gram) - 1))
        return values, right.T
    basis, columns = vectors[:, ::-1][:, :width], centred.shape[1]
    values = sqrt(maximum(squares[::-1][:width], EPSILON * squares[-1]))
    start = Triplets(zeros((columns, width)), values, basis, basis * values)
    found = refine_triplets(centred.T, start, rank, expected=(1, 1))
    return found.S, found.U.T
