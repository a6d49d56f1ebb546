"""Cholesky and LU factors of large matrices, on all the cores that a task may use.

Both go through fixed blocks: factor a *panel*, then update each later block with it. A block gets
its updates in order, each from one call of BLAS, so the bits do not depend on the number of cores.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from cumulon.tiles.cores import in_parallel, spans, thread_pool
from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels import lapack

MIN_BLOCKED_SIDE = 1024
"""NumPy is done with a smaller matrix before SciPy could be imported."""
BLOCK_SIDE = 384
DIRECT_SIDE = 32
"""OpenBLAS solves triangles at a sixth of its speed for products, so larger ones are halved."""


def useful_cores(side: int) -> float:
    """About how many a matrix keeps busy, given that its panels follow each other."""
    return 1 if side < MIN_BLOCKED_SIDE else max(side / BLOCK_SIDE / 4, 1)


def cholesky(a: Tile) -> Tile:
    """As `numpy.linalg.cholesky`, which also works in float64. It may overwrite `a`."""
    if len(a) < MIN_BLOCKED_SIDE:
        return np.linalg.cholesky(a)
    upper = np.ascontiguousarray(a, float).T

    def factor(own: slice) -> None:
        if not lapack.factor_cholesky(corner := upper[own, own]):
            raise np.linalg.LinAlgError("Matrix is not positive definite")
        solve_triangular(corner.T, upper[own, own.stop :], lower=True)

    def update(own: slice, panel: slice) -> None:
        above, rest = upper[panel, own], slice(own.stop, None)
        lapack.subtract_gram(upper[own, own], above)
        lapack.add_product(upper[own, rest], above.T, upper[panel, rest], -1)

    def clear(own: slice) -> None:
        upper[own, own], upper[own.stop :, own] = np.triu(upper[own, own]), 0

    _factor_in_blocks(len(a), factor, update)
    in_parallel(clear, spans(len(a), BLOCK_SIDE))
    return upper.T.astype(a.dtype, copy=False)


def slogdet(a: Tile) -> tuple[float, float]:
    """As `numpy.linalg.slogdet`."""
    if len(a) < MIN_BLOCKED_SIDE:
        return np.linalg.slogdet(a)
    try:
        lu = LU.of(a)
    except np.linalg.LinAlgError:
        return 0.0, -np.inf
    swaps = sum(np.count_nonzero(p != np.arange(1, len(p) + 1)) for p in lu.pivots.values())
    pivots = lu.factors.diagonal()
    return (-1) ** int(swaps) * np.sign(pivots).prod(), np.log(np.abs(pivots)).sum()


class LU(NamedTuple):
    """With the pivots that LAPACK would choose. A panel's swaps are not applied to earlier ones."""

    factors: Tile
    pivots: dict[int, lapack.Pivots]
    """By the first column of each panel."""

    @classmethod
    def of(cls, a: Tile) -> "LU":
        lu = cls(_by_columns(a), {})

        def factor(own: slice) -> None:
            if (pivots := lapack.factor_lu(lu.factors[own.start :, own])) is None:
                raise np.linalg.LinAlgError("Singular matrix")
            lu.pivots[own.start] = pivots

        _factor_in_blocks(len(a), factor, lambda own, by: lu._eliminate(lu.factors[:, own], by))
        return lu

    def solve(self, b: Tile) -> Tile:
        """It may overwrite `b`."""
        x = b if b.flags.f_contiguous and b.dtype == float else _by_columns(b)

        def solve_columns(columns: slice) -> None:
            for panel in spans(len(x), BLOCK_SIDE):
                self._eliminate(x[:, columns], panel)
            solve_triangular(self.factors, x[:, columns], lower=False)

        with lapack.one_thread_a_call():
            in_parallel(solve_columns, spans(x.shape[1], BLOCK_SIDE))
        return x

    def _eliminate(self, columns: Tile, panel: slice) -> None:
        lapack.swap_rows(columns[panel.start :], self.pivots[panel.start])
        solve_triangular(self.factors[panel, panel], columns[panel], lower=True, unit_diagonal=True)
        below = slice(panel.stop, None)
        lapack.add_product(columns[below], self.factors[below, panel], columns[panel], -1)


def _factor_in_blocks(
    side: int, factor: Callable[[slice], None], update: Callable[[slice, slice], None]
) -> None:
    """The next panel is factored while the later blocks are still being updated."""

    def after(earlier: list[Future[None]], own: slice, panel: slice) -> None:
        for step in earlier:
            step.result()
        update(own, panel)
        if own.start == panel.stop:
            factor(own)

    blocks = spans(side, BLOCK_SIDE)
    with lapack.one_thread_a_call(), thread_pool() as submit:
        latest = [submit(factor, blocks[0])] * len(blocks)
        for done, panel in enumerate(blocks):
            for at in range(done + 1, len(blocks)):
                latest[at] = submit(after, [latest[done], latest[at]], blocks[at], panel)
        latest[-1].result()


def solve_triangular(a: Tile, b: Tile, lower: bool, unit_diagonal: bool = False) -> None:
    """Overwrite `b`, which is in Fortran order. Call it within `lapack.one_thread_a_call`."""
    if len(a) <= DIRECT_SIDE:
        lapack.solve_triangular(a, b, lower, unit_diagonal)
        return
    first, second = spans(len(a), -(-len(a) // 2))[:: 1 if lower else -1]
    solve_triangular(a[first, first], b[first], lower, unit_diagonal)
    lapack.add_product(b[second], a[second, first], b[first], -1)
    solve_triangular(a[second, second], b[second], lower, unit_diagonal)


def _by_columns(a: Tile) -> Tile:
    """A copy in float64 and Fortran order, made in squares that stay in the cache."""
    copy = np.empty(a.shape, order="F")

    def fill(columns: slice) -> None:
        for rows in spans(len(a), BLOCK_SIDE):
            copy[rows, columns] = a[rows, columns]

    in_parallel(fill, spans(a.shape[1], BLOCK_SIDE))
    return copy
