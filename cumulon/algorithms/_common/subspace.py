"""The leading singular triplets, by subspace iteration with Chebyshev filters (Zhou and Saad).

A filter converges about as fast as a Krylov method, holds only a few thin matrices, and needs no QR
between its products, which on sparse data would cost more than they do.

A row or column in huge units magnifies the rounding in one entry of a small singular vector, until
it drowns the rest. So entries that may be only rounding are set to zero before each product.
"""

import math
from typing import NamedTuple

from cumulon.algorithms._common.centring import EPSILON
from cumulon.algorithms._common.guards import require_converged, require_no_underflow
from cumulon.language.building import apply_operator
from cumulon.language.functions import where
from cumulon.language.linalg import SVDResult, inv, norm, qr
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import arange, eye, full, zeros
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
HEAVY_RATIO = 1e12
"""A filter skips a row or column that is this much longer than the singular value that it seeks."""
RESOLVED_RATIO, MAX_PASSES = 1e8, 40
"""Each pass of `complete_triplets` resolves singular values that are this much smaller."""


class Triplets(NamedTuple):
    U: Matrix
    S: Matrix
    V: Matrix
    images: Matrix
    """M.T @ U, which would be V * S for exact triplets. M @ V is always U * S."""


class _Round(NamedTuple):
    U: Matrix
    S: Matrix
    V: Matrix
    images: Matrix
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
    basis = _flushed(basis)
    U, S, rotation = graded_svd(_flushed_product(M, basis))
    U = _flushed(U)
    return Triplets(U, S, _flushed(basis @ rotation.T), _flushed_product(M.T, U))


def complete_triplets(M: Matrix, basis: Matrix, rank: int) -> tuple[Matrix, Matrix, Matrix]:
    """U, S and V from a square `basis`. One pass is enough unless units are far apart."""

    def step(old: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
        return *rayleigh_ritz(M, old[2])[:3], old[3] / RESOLVED_RATIO

    def is_done(_: tuple[Matrix, ...], new: tuple[Matrix, ...]) -> Matrix:
        S, resolved_share = new[1][:rank], new[3]
        return ((resolved_share * S[0] <= S) | (S == 0)).all()

    start = zeros((len(M), len(basis))), zeros(len(basis)), basis, full((), 1.0)
    U, S, V, _ = iterate(step, start, MAX_PASSES, is_done, 1).state
    return U, S, V


def _term_sizes(product: Matrix, basis: Matrix) -> Matrix:
    """Estimates abs(M) @ abs(basis) from M @ basis. Each entry is rounded in proportion to it."""
    return abs(product) @ +(abs(basis).T @ abs(basis))


def _flushed(block: Matrix, sizes: Matrix | int = 1) -> Matrix:
    """With zero for each entry that may be only rounding."""
    return where(abs(block) <= NOISE * sizes, 0, block)


def _flushed_product(M: Matrix, basis: Matrix) -> Matrix:
    product = M @ basis
    return _flushed(product, _term_sizes(product, basis))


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
    end, _, converged = iterate(step, first, MAX_ROUNDS, is_done, rounds)
    advice = "Raise n_oversamples, or set a number of iterations to take a rougher answer"
    return Triplets(*require_converged(end[:4], converged, "the singular vectors", advice))


def _round(found: Triplets, rank: int, max_degree: Matrix) -> _Round:
    # A large triplet rounds another only where their vectors overlap, on both sides. So one that
    # comes from a column in large units leaves the rest alone.
    overlaps = (found.S**2 @ ((side**2).T @ side**2) for side in (found.U, found.V))
    reach = sqrt(max(len(found.U), len(found.V)) * minimum(*overlaps))
    noise = NOISE * minimum(reach, found.S[0])
    # Unlike V * S, this also takes out the rounding that the largest triplets leave in the rest.
    residuals = found.images - found.V @ (found.V.T @ found.images)
    return _Round(*found, residuals, norm(residuals, axis=0)[:rank], noise, max_degree)


def _filtered(M: Matrix, known: _Round, expected_steps: int) -> Matrix:
    """V, after the polynomial of M.T @ M that grows fastest above the unwanted eigenvalues.

    Each column has the matrix in units of its own eigenvalue, and the polynomial scaled to 1 there.
    """
    V, sizes, max_degree, rank = known.V, known.sizes, known.max_degree, len(known.sizes)
    values = maximum(known.S, known.noise)
    values = where(values > 0, values, where(values > 0, values, maximum(known.S[0], 1)).min())
    # If the last vector ties with a wanted one, damping all below it would not tell them apart.
    bound = minimum(values[-1] ** 2, (1 - 2 / max_degree**2) * values[rank - 1] ** 2)
    middle = bound / 2 / values**2
    rates = arccosh(maximum(1 / middle - 1, 1))
    wanted = log(maximum(2 * sizes / (FILTER_TOL * values[:rank]), 1)) / rates[:rank]
    degree = minimum(ceil(wanted.max()), max_degree)
    outgrows = maximum(degree, 2) * (rates[:, None] - rates) > math.log(MAX_GROWTH)

    graded, dual = _graded_vectors(known, values, outgrows.any(axis=1))
    is_heavy_row = _term_sizes(known.U * known.S, V) > HEAVY_RATIO * values
    is_heavy_column = _term_sizes(known.images, known.U) > HEAVY_RATIO * values

    def deflated(block: Matrix) -> Matrix:
        """This also gives the entries of heavy columns their tiny true values."""
        light = where(is_heavy_column, 0, block)
        return light - dual @ where(outgrows, graded.T @ light, 0)

    def step(old: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
        before, current, ratio, done = old
        image = M.T @ where(is_heavy_row, 0, M @ current) / values**2
        image = image - graded @ where(outgrows, V.T @ image, 0)
        following = 1 / (2 * (1 - middle) - middle**2 * ratio)
        after = following * (2 * (image - middle * current) - middle**2 * ratio * before)
        # Once more, or the next product would magnify the first deflation's rounding.
        return current, deflated(after), following, done + 1

    moved = V + known.residuals / (values * (1 - middle))
    first = V, deflated(moved), 1 / (1 - middle), full((), 1)
    end = iterate(step, first, MAX_DEGREE, lambda _, new: ~(new[3] < degree), expected_steps)
    filtered: Matrix = end.state[1]
    return filtered


def _graded_vectors(known: _Round, values: Matrix, is_used: Matrix) -> tuple[Matrix, Matrix]:
    """Two matrices near V. Even the smallest entries of the first are accurate, and each column of
    the second is orthogonal to the first's earlier columns, where those are used."""
    V, is_earlier = known.V, arange(len(values))[:, None] < arange(len(values))
    graded = (known.images - V @ where(is_earlier, V.T @ known.images, 0)) / values
    overlaps = where(is_earlier & is_used[:, None], graded.T @ V, 0)
    return graded, V @ inv(eye(len(values)) + overlaps)
