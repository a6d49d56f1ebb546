"""Linear systems on one node. What counts as singular does not depend on the data's units."""

from functools import partial

import numpy as np

from cumulon.tiles.cores import in_parallel, row_bands
from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels.blocked_factors import LU, MIN_BLOCKED_SIDE

PROBES = 8
"""Random right sides, whose solutions estimate the inverse's norm (Kenney and Laub's method)."""
ROUNDINGS = 5
"""A matrix within this many roundings of a singular one is singular."""
MAX_SCALING_PASSES = 30
POWER_STEPS = 3
CACHED_ELEMENTS = 2**16
RESIDUE_CUTOFFS = 1000
"""A column shorter than so many cutoffs is what rounding leaves of numbers up to the thousands, as
when a constant column is centred. Its size is no sign of small units."""


def solve(a: Tile, b: Tile | None = None) -> Tile:
    """`numpy.linalg.solve`, or without `b` the inverse. It may overwrite `a`."""
    if not a.size or not np.isfinite((sizes := _largest_entries(a))[0]).all():
        return np.linalg.inv(a) if b is None else np.linalg.solve(a, b)
    dtype, a = a.dtype, a.astype(float, copy=False)
    probes = np.random.default_rng(0).normal(size=(len(a), PROBES))
    rows, columns = np.ones((2, len(a)))
    for scale in (partial(_scale_by_entries, sizes=sizes), _scale_by_inverse):
        rows, columns = np.multiply((rows, columns), scale(a))
        if b is None:
            x = _inverse(a)
            solved_probes = x @ probes
            x *= rows
        else:
            both = _solution(a, np.hstack([b * rows[:, None], probes]))
            x, solved_probes = np.hsplit(both, [b.shape[1]])
        inverse_norm = np.linalg.norm(solved_probes) / PROBES**0.5
        limit = 1 / (ROUNDINGS * float(np.finfo(dtype).eps))
        # The Frobenius norm is no smaller, takes one pass, and clears most matrices.
        if (condition := np.linalg.norm(a) * inverse_norm) >= limit or np.isnan(condition):
            condition = _largest_singular_value(a, probes) * inverse_norm
        if condition < limit:
            x *= columns[:, None]
            return x.astype(dtype if b is None else b.dtype, copy=False)
    raise np.linalg.LinAlgError(
        f"Singular matrix: its condition number is about {condition:.0e}, so it is singular to the "
        f"precision of {dtype}. Use cm.linalg.lstsq, or drop the columns that depend on others"
    )


def least_squares(a: Tile, b: Tile, cutoff: float, ignores_units: bool) -> tuple[Tile, int]:
    """The shortest solution, and the rank. With `ignores_units`, a column is not dropped merely
    because others are far larger, unless it is as small as rounding error."""
    x, _, rank, _ = np.linalg.lstsq(a, b, cutoff)
    if ignores_units and rank < a.shape[1]:
        scales = _inverse_roots(np.abs(a).max(axis=0))[:, None] ** 2
        # A square system has the answer that `solve` gives.
        if a.shape[0] > a.shape[1]:
            scales[np.linalg.norm(a, axis=0) < RESIDUE_CUTOFFS * cutoff] = 0
        u, values, vh = np.linalg.svd(a * scales.T, full_matrices=False)
        if (kept := int((values > cutoff * values[0]).sum())) > rank:
            x = scales * (vh[:kept].T @ (u[:, :kept].T @ b / values[:kept, None]))
            # Entries that are rounding error would grow with their column's scale.
            null_space = np.where(np.abs(vh[kept:]) > cutoff, vh[kept:], 0).T * scales
            return x - null_space @ np.linalg.lstsq(null_space, x)[0], kept
    return x, int(rank)


def _solution(a: Tile, b: Tile) -> Tile:
    return np.linalg.solve(a, b) if len(a) < MIN_BLOCKED_SIDE else LU.of(a).solve(b)


def _inverse(a: Tile) -> Tile:
    return np.linalg.inv(a) if len(a) < MIN_BLOCKED_SIDE else LU.of(a).solve(np.eye(len(a)).T)


def _largest_entries(a: Tile, scales: tuple[Tile, Tile] | None = None) -> tuple[Tile, Tile]:
    """Of each row and each column, in size. The same pass first applies `scales` to them."""
    of_rows = np.empty(len(a))

    def of_columns(band: slice) -> Tile:
        largest = np.zeros(a.shape[1])
        for strip in row_bands(a[band].shape, CACHED_ELEMENTS):
            entries = a[band][strip]
            if scales:
                entries *= scales[0][band][strip, None]
                entries *= scales[1]
            entries = np.abs(entries)
            of_rows[band][strip] = entries.max(axis=1)
            np.maximum(largest, entries.max(axis=0), out=largest)
        return largest

    return of_rows, np.max(in_parallel(of_columns, row_bands(a.shape)), axis=0)


def _scale_by_entries(a: Tile, sizes: tuple[Tile, Tile]) -> tuple[Tile, Tile]:
    """Scale in place until each row's and column's largest entry is near 1, by Ruiz's method.
    Returns the factors of rows and columns, which are powers of two and so round nothing."""
    rows, columns = np.ones((2, len(a)))
    for _ in range(MAX_SCALING_PASSES):
        down, across = map(_inverse_roots, sizes)
        if (down == 1).all() and (across == 1).all():
            break
        sizes = _largest_entries(a, (down, across))
        rows *= down
        columns *= across
    return rows, columns


def _scale_by_inverse(a: Tile) -> tuple[Tile, Tile]:
    """Bauer's scaling, by the Perron vector of |inv(a)| @ |a|. It costs an inverse, but it also
    finds the units of a matrix with many zeros."""
    sizes, inverse, vector = np.abs(a), _inverse(a), np.ones(len(a))
    np.abs(inverse, out=inverse)
    for _ in range(POWER_STEPS):
        vector = inverse @ (sizes @ vector)
        vector /= vector.max()
    rows, columns = _inverse_roots(sizes @ vector) ** 2, _inverse_roots(vector) ** -2
    a *= rows[:, None]
    a *= columns
    return rows, columns


def _inverse_roots(sizes: Tile) -> Tile:
    """A power of two near 1 / sqrt(size), and 1 for a size of zero."""
    roots: Tile = np.ldexp(1.0, -(np.frexp(sizes)[1] // 2))
    return roots


def _largest_singular_value(a: Tile, probes: Tile) -> float:
    vector = probes[:, 0]
    for _ in range(POWER_STEPS):
        vector = a.T @ (a @ (vector / np.linalg.norm(vector)))
    return float(np.sqrt(np.linalg.norm(vector)))
