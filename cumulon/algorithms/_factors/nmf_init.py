"""The first factors of a non-negative factorisation."""

from typing import Any

from cumulon.algorithms._common.arguments import choice, generator, integer, new_seed, with_shape
from cumulon.algorithms._common.guards import require
from cumulon.algorithms._rsvd import rsvd
from cumulon.language.functions import where
from cumulon.language.linalg import norm
from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.random import normal
from cumulon.language.ufuncs import isfinite, maximum, sqrt
from cumulon.tiles.errors import BadValueError

Factors = tuple[Matrix, Matrix]

NEGLIGIBLE = 1e-6
"""An NNDSVD's entries count as zero below this share of a random start's."""
SVD_ROUNDS = 4
"""A start need not have converged."""


def initial_factors(
    X: Matrix,
    mean: Matrix,
    rank: int,
    init: str | None,
    given: tuple[Any, Any],
    is_masked: bool,
    random_state: Any,
) -> Factors:
    shapes = (X.shape[0], rank), (rank, X.shape[1])
    n_given, rng = sum(factor is not None for factor in given), generator(random_state)
    if init is None:
        # An SVD would take what the mask hides for zeros.
        init = "custom" if n_given else "random" if is_masked or rank > min(X.shape) else "nndsvda"
    choice("init", init, "nndsvda", "random", "custom")
    if n_given != (2 if init == "custom" else 0):
        raise BadValueError(f"{user_line()}: init='custom' needs both W and H; no other takes them")
    if init == "custom":
        W, H = (with_shape(*each).astype(float) for each in zip("WH", given, shapes, strict=True))
        totals = mean + non_negative_total("W", W) + non_negative_total("H", H)
        # A check runs only if the result depends on it.
        return W + 0 * totals, H
    # The factors grow with the root of X, and so must all that they are compared with.
    size = sqrt(mean / rank)
    if init == "random":
        W, H = (size * abs(normal(size=shape, seed=new_seed(rng))) for shape in shapes)
        return W, H
    W, H = _nndsvd(X, integer("with init='nndsvda', n_components", rank, 1, min(X.shape)), rng)
    return where(NEGLIGIBLE * size > W, size, W), where(NEGLIGIBLE * size > H, size, H)


def non_negative_total(name: str, matrix: Matrix) -> Matrix:
    total = matrix.sum()
    is_valid = isfinite(total) & (matrix.min() >= 0)
    return require(total, is_valid, f"{name} holds negative values, NaN or infinity")


def _nndsvd(X: Matrix, rank: int, random_state: Any) -> Factors:
    """Boutsidis and Gallopoulos: the heavier of each singular pair's two one-signed parts."""
    U, S, Vh = rsvd(X, rank, n_iter=SVD_ROUNDS, random_state=random_state)

    def parts(signs: Matrix | int) -> tuple[Matrix, Matrix, Matrix, Matrix]:
        left, right = maximum(U * signs, 0), maximum(Vh.T * signs, 0)
        return left, right, norm(left, axis=0), norm(right, axis=0)

    positive, negative = (a * b for *_, a, b in (parts(1), parts(-1)))
    left, right, left_norm, right_norm = parts(where(positive > negative, 1, -1))
    scale = sqrt(S * left_norm * right_norm)
    W = left * (scale / where(left_norm > 0, left_norm, 1))
    return W, (right * (scale / where(right_norm > 0, right_norm, 1))).T
