"""The least squares of all rows at once, by conjugate gradients.

Each row has its own small system. None is formed: a product with all of them is one masked product
and one sparse product, so the work follows the number of entries.
"""

from typing import NamedTuple

from cumulon.algorithms._common import conjugate_gradients as cg
from cumulon.algorithms._common.guards import require_converged
from cumulon.language.functions import diag, where
from cumulon.language.linalg import cholesky, eigh, solve
from cumulon.language.loops import Iterated, iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import eye, full, zeros
from cumulon.language.ufuncs import maximum, minimum

STEPS = 3
"""From the last factors. More steps save few iterations."""
SOLVED, EXPECTED_STEPS = 1e-7, 15
"""For a last solve: the share of a row's right-hand side that may remain, and the usual steps."""
NEGLIGIBLE_STEP = 1e-28
"""Of a row's first squared residual. Further steps would divide rounding errors."""
MIN_EXPLAINED_SHARE = 1e-6
JITTER, MIN_JITTER = 1e-6, 1e-100
"""They keep the Gram matrices invertible when the penalty has shrunk components to nothing."""


class Ratings(NamedTuple):
    """Less a constant, the loss of the scores S is `(weights * S**2 - 2 * targets * S).sum()`, and
    with implicit feedback also `(S**2).sum()`."""

    seen: Matrix
    """Not zero wherever a weight or a target is not."""
    weights: Matrix
    targets: Matrix
    is_implicit: bool
    regularization: float

    def errors(self, scores: Matrix, aims: bool) -> Matrix:
        """Weighted, and less the targets if it `aims`. The compiler computes no other scores."""
        weighted = self.weights * scores if self.is_implicit else scores
        return where(self.seen, weighted - self.targets if aims else weighted, 0)

    def totals(self, side: int) -> Matrix:
        """A column with the weight of each user for side 0, and of each item for side 1."""
        return self.weights.sum(axis=1 - side).astype(float)[:, None]

    def penalties(self, side: int) -> Matrix | float:
        return self.regularization * (1 if self.is_implicit else maximum(self.totals(side), 1))


def alternate(
    ratings: Ratings, items: Matrix, constant: Matrix, tol: float, limits: tuple[int, int]
) -> Iterated:
    """The state is the users' and the items' factors. `constant` is the loss of zero factors."""

    def step(old: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
        users, items = old[:2]
        # The loss before the step shares its product with the first residual.
        explained = _explained(ratings, users, items) if tol else old[2]
        users = _improved(ratings, 0, users, items)
        return *_balanced(ratings, users, _improved(ratings, 1, items, users)), explained

    def has_settled(old: tuple[Matrix, ...], new: tuple[Matrix, ...]) -> Matrix:
        # Most of the loss may be beyond any factors, or hardly any of it.
        scale = minimum(maximum(new[2], MIN_EXPLAINED_SHARE * constant), constant - new[2])
        return new[2] - old[2] <= tol * abs(scale)

    start = zeros((len(ratings.weights), items.shape[1])), items, full((), -float("inf"))
    end = iterate(step, start, limits[0], *((has_settled, limits[1]) if tol else ()))
    return end._replace(state=end.state[:2])


def solve_users(ratings: Ratings, items: Matrix, start: Matrix | None = None) -> Matrix:
    """The best factors of the users for these items."""
    system, right = _system(ratings, 0, items), ratings.targets @ items
    residual = right if start is None else _residual(ratings, 0, start, items)
    limit = SOLVED**2 * maximum(*(cg.residual_size(each, system) for each in (right, residual)))
    expected = min(items.shape[1], EXPECTED_STEPS)
    search, _, is_solved = cg.descend(system, residual, limit, (cg.MAX_ITER, expected))
    found = search.solution if start is None else start + search.solution
    return require_converged([found], is_solved, "als", "Raise regularization")[0]


def _improved(ratings: Ratings, side: int, own: Matrix, other: Matrix) -> Matrix:
    system = _system(ratings, side, other)
    search = cg.start_search(system, _residual(ratings, side, own, other))
    limit = NEGLIGIBLE_STEP * search.size
    end: cg.Search = iterate(
        lambda old: cg.advance(system, old, old.size <= limit)[0], search, STEPS
    ).state
    return own + end.solution


def _gathered(ratings: Ratings, side: int, own: Matrix, other: Matrix, aims: bool) -> Matrix:
    """Each row's Gram matrix times its factors, less its right-hand side if it `aims`."""
    # Scores keep the layout of the ratings on both sides, so that no tile is converted.
    errors = ratings.errors(other @ own.T if side else own @ other.T, aims)
    gathered = (errors.T if side else errors) @ other
    return gathered + own @ +(other.T @ other) if ratings.is_implicit else gathered


def _residual(ratings: Ratings, side: int, own: Matrix, other: Matrix) -> Matrix:
    return -(_gathered(ratings, side, own, other, True) + ratings.penalties(side) * own)


def _system(ratings: Ratings, side: int, other: Matrix) -> cg.System:
    """Balanced factors have a diagonal Gram matrix, so a diagonal preconditions well."""
    totals, penalties = ratings.totals(1 - side), ratings.penalties(side)
    typical = (totals * other**2).sum(axis=0) / where(totals.sum() > 0, totals.sum(), 1)
    diagonal = ratings.totals(side) * typical + penalties
    return cg.System(
        lambda V: _gathered(ratings, side, V, other, False),
        penalties,
        1 / (diagonal + (other**2).sum(axis=0) if ratings.is_implicit else diagonal),
        zeros(()),
        lambda terms: terms.sum(axis=1, keepdims=True),
    )


def _explained(ratings: Ratings, users: Matrix, items: Matrix) -> Matrix:
    """How far the loss, with its penalty, is below that of zero factors."""
    pull = ratings.targets @ items + _residual(ratings, 0, users, items)
    return (users * pull).sum() - (ratings.penalties(1) * items**2).sum()


def _balanced(ratings: Ratings, users: Matrix, items: Matrix) -> tuple[Matrix, Matrix]:
    """Factors with the same product and the least penalty, the largest component first. Alternating
    alone gets there only by a small share in each iteration."""

    def gram(side: int, factors: Matrix) -> Matrix:
        product = factors.T @ (ratings.penalties(side) * factors)
        return product + (JITTER * diag(product).sum() + MIN_JITTER) * eye(len(product))

    lower = cholesky(gram(0, users))
    squares, vectors = eigh(lower.T @ gram(1, items) @ lower)
    vectors, sizes = vectors[:, ::-1], squares[::-1] ** 0.25
    return users @ (solve(lower.T, vectors) * sizes), items @ (lower @ vectors / sizes)
