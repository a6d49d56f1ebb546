"""The small programs that calibration times. Each is a loop that mostly does one kind of work."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import random_array

from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.program import Program
from cumulon.language.random import normal, uniform
from cumulon.language.ufuncs import exp, log, sin, tanh
from cumulon.runtime.cluster import Cluster


class TiledProgram(NamedTuple):
    program: Program
    tile: int


def calibration_programs(cluster: Cluster) -> Iterator[TiledProgram]:
    """Their inputs are persisted on the cluster."""
    slots, rng = cluster.machine.slots, np.random.default_rng(0)
    # Each slot gets about the same work, however many there are, within the node's memory.
    scale = min(slots, max(1, int(cluster.machine.store_memory_bytes // 2**29)))

    def dense(rows: int, columns: int, tile: int) -> Matrix:
        values = uniform(0, 2 / columns, (rows, columns), seed=rows + columns)
        return values.persist(cluster, tile=tile)

    def sparse(rows: int, columns: int, row_entries: int, tile: int) -> Matrix:
        shape, density = (rows, columns), row_entries / columns
        entries: Any = random_array(shape, density=density, rng=rng, format="csr")
        return asarray(entries / row_entries).persist(cluster, tile=tile)

    def loop(step: Callable[[Matrix], Any], start: Matrix, count: int, tile: int) -> TiledProgram:
        program = Program(total=iterate(step, start, count).state[:1, :1], rewrite=False)
        return TiledProgram(program, tile)

    # Dense products, from square to thin. Sides that are powers of two would collide in the cache.
    tall, square = dense(4000 * scale, 2000, 2000), dense(2000, 2000, 2000)
    yield loop(lambda X: X @ square, dense(2000 * scale, 2000, 2000), 1, 2000)
    yield loop(lambda X: tall.T @ (tall @ X), dense(2000, 300, 2000), 1, 2000)
    yield loop(lambda X: tall.T @ (tall @ X), dense(2000, 24, 2000), 4, 2000)
    tiled, start = dense(1500, 1500, 500), dense(1500 * scale, 1500, 500)
    yield loop(lambda X: X @ tiled, start, 2, 500)
    small = dense(72, 72, 15_000)
    yield loop(lambda X: X @ small, dense(60_000 * scale, 72, 15_000), 8, 15_000)
    yield loop(lambda x: tall.T @ (tall @ x), dense(2000, 1, 2000), 12, 2000)

    # Element-wise steps: on tiles in memory and in the cache, and with dearer functions.
    def arithmetic(X: Matrix, Y: Matrix) -> Matrix:
        return ((X * Y - (Y + 1) + Y) * 0.5 - X) * 0.5 + Y

    yield loop(lambda X: X + 1, tall, 8, 2000)
    yield loop(lambda X: arithmetic(X, tall), tall, 2, 2000)
    yield loop(lambda X: arithmetic(arithmetic(X, start), start), start, 6, 500)
    yield loop(lambda X: tanh(log(exp(tanh(X)) + 1)), start, 8, 500)
    yield loop(lambda X: sin(X + normal(size=X.shape, seed=0)), start, 2, 500)

    # Sparse products whose dense side fits in the cache, and does not.
    narrow = sparse(2**14 * scale, 2**11, 64, 2**14)
    yield loop(lambda X: narrow.T @ (narrow @ X), dense(2**11, 32, 2**14), 4, 2**14)
    wide = sparse(2**16 * scale, 2**16, 12, 2**16)
    yield loop(lambda X: wide.T @ (wide @ X), dense(2**16, 48, 2**16), 1, 2**16)

    # Many small tiles, and many short jobs.
    yield loop(lambda X: X + 1, dense(400 * scale, 400, 16), 2, 16)
    yield loop(lambda X: X + 1, dense(384 * scale, 384, 384), 40, 384)
