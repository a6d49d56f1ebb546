"""The leading singular triplets, by subspace iteration with Chebyshev filters (Zhou and Saad).

A filter converges about as fast as a Krylov method, holds only a few thin matrices, and needs no QR
between its products, which on sparse data would cost more than they do.
"""

import math
from typing import NamedTuple

from cumulon.algorithms._common.centring import EPSILON
from cumulon.algorithms._common.gram import gram_times
from cumulon.algorithms._common.guards import require_no_underflow
from cumulon.language.building import apply_operator
from cumulon.language.functions import clip, where
from cumulon.language.linalg import SVDResult, norm, qr
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import full
from cumulon.language.ufuncs import arccosh, ceil, log, maximum, minimum, sqrt
from cumulon.plans.operators.gram_factors import GradedSvd

TOL = 1e-7
"""The largest residual of a triplet, relative to its own singular value."""
FILTER_TOL = TOL / 100
"""A filter aims lower than `TOL`, since a few more products cost less than another round."""
NOISE = 100 * EPSILON
"""The rounding of a product, relative to the singular values that take part in it."""
FIRST_DEGREE, MAX_DEGREE = 4, 64
"""A filter's limit doubles each round, as the estimates that it rests on improve."""
MAX_GROWTH = 1e6
"""A direction that a filter would magnify this much more than a vector is kept out of it."""
MAX_ROUNDS = 100


class Triplets(NamedTuple):
    U: Matrix
    S: Matrix
    V: Matrix
    residuals: Matrix
    """M.T @ U - V * S. The other residual, M @ V - U * S, is zero."""


class _Round(NamedTuple):
    U: Matrix
    S: Matrix
    V: Matrix
    residuals: Matrix
    sizes: Matrix
    """The lengths of the wanted triplets' residuals."""
    noise: Matrix
    """For each triplet, the size of a residual that rounding could explain."""
    max_degree: Matrix
    """The highest degree of the next filter."""


def graded_svd(tall: Matrix) -> SVDResult:
    """As `linalg.svd`, and keeps the small singular values of columns whose units differ."""
    (Q, R), side = qr(tall), tall.shape[1]
    packed = apply_operator(GradedSvd(), (2 * side + 1, side), R)
    return SVDResult(Q @ packed[:side], packed[2 * side], packed[side : 2 * side])


def rayleigh_ritz(M: Matrix, basis: Matrix) -> Triplets:
    """The best triplets whose right vectors lie in the span of the orthonormal `basis`."""
    U, S, rotation = graded_svd(M @ basis)
    V, image = basis @ rotation.T, M.T @ U
    # Unlike V * S, this also takes out the rounding that the largest triplets leave in the rest.
    return Triplets(U, S, V, image - V @ (V.T @ image))


def refine_triplets(M: Matrix, start: Triplets, rank: int, expected: tuple[int, int]) -> Triplets:
    """Improves the estimates until the first `rank` are singular triplets.

    Costs assume `expected`: so many rounds, and so many steps in each round's filter.
    """
    rounds, steps = expected

    def step(old: _Round) -> _Round:
        new = rayleigh_ritz(M, qr(_filtered(M, old, steps)).Q)
        return _round(new, rank, minimum(2 * old.max_degree, MAX_DEGREE))

    def is_done(old: _Round, new: _Round) -> Matrix:
        has_stalled = (new.sizes <= new.noise[:rank]) & (2 * new.sizes >= old.sizes)
        return ((new.sizes <= TOL * new.S[:rank]) | has_stalled).all()

    degree = require_no_underflow(full((), float(FIRST_DEGREE)), start.S[0], "the matrix")
    first = _round(start, rank, degree)
    return Triplets(*iterate(step, first, MAX_ROUNDS, is_done, rounds).state[:4])


def _round(found: Triplets, rank: int, max_degree: Matrix) -> _Round:
    # A large triplet rounds another only where their vectors overlap, on both sides. So one that
    # comes from a column in large units leaves the rest alone.
    overlaps = (found.S**2 @ ((side**2).T @ side**2) for side in (found.U, found.V))
    reach = sqrt(max(len(found.U), len(found.V)) * minimum(*overlaps))
    noise = NOISE * clip(reach, NOISE * found.S[0], found.S[0])
    return _Round(*found, norm(found.residuals, axis=0)[:rank], noise, max_degree)


def _filtered(M: Matrix, known: _Round, expected_steps: int) -> Matrix:
    """V, after the polynomial of M.T @ M that grows fastest above the unwanted eigenvalues.

    Each column has the matrix in units of its own eigenvalue, and the polynomial scaled to 1 there.
    """
    V, sizes, max_degree, rank = known.V, known.sizes, known.max_degree, len(known.sizes)
    values = where(known.S[0] > 0, maximum(known.S, known.noise), 1)
    # If the last vector ties with a wanted one, damping all below it would not tell them apart.
    bound = minimum(values[-1] ** 2, (1 - 2 / max_degree**2) * values[rank - 1] ** 2)
    middle = bound / 2 / values**2
    rates = arccosh(maximum(1 / middle - 1, 1))
    wanted = log(maximum(2 * sizes / (FILTER_TOL * values[:rank]), 1)) / rates[:rank]
    degree = minimum(ceil(wanted.max()), max_degree)
    outgrows = maximum(degree, 2) * (rates[:, None] - rates) > math.log(MAX_GROWTH)

    def deflated(block: Matrix) -> Matrix:
        return block - V @ where(outgrows, V.T @ block, 0)

    def step(old: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
        before, current, ratio, done = old
        image = deflated(gram_times(M, current) / values**2)
        following = 1 / (2 * (1 - middle) - middle**2 * ratio)
        after = following * (2 * (image - middle * current) - middle**2 * ratio * before)
        # Once more, or the next product would magnify the first deflation's rounding.
        return current, deflated(after), following, done + 1

    first = V, V + known.residuals / (values * (1 - middle)), 1 / (1 - middle), full((), 1)
    end = iterate(step, first, MAX_DEGREE, lambda _, new: ~(new[3] < degree), expected_steps)
    filtered: Matrix = end.state[1]
    return filtered
