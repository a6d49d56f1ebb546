"""The time and memory of one task, for every split of a job at once."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.optimizer.machines import Machine
from cumulon.optimizer.markets.paths import Floats
from cumulon.plans.jobs import Job, Read, Spans
from cumulon.plans.leaves import Generated
from cumulon.tiles.grid import Shape, Tiling


class _Operand(NamedTuple):
    shape: Shape
    itemsize: int
    spans: Spans
    read: int | None
    """Its place in `Job.reads`, if it is read from a store."""
    passes: float


@dataclass(frozen=True)
class JobForm:
    """All that the model sees of a job. The jobs of a loop share one, and so share the work."""

    shape: Shape
    itemsize: int
    inners: tuple[int, ...]
    is_bare_product: bool
    reads: int
    operands: frozenset[tuple[_Operand, int]]

    @classmethod
    def of(cls, job: Job) -> "JobForm":
        places = {matrix: place for place, matrix in enumerate(job.reads)}
        operands = Counter(
            _Operand(
                step.shape,
                step.dtype.itemsize,
                spans,
                places[step.op.matrix] if isinstance(step.op, Read) else None,
                step.op.passes if isinstance(step.op, Generated) else 1,
            )
            for step, spans in job.steps()
        )
        return cls(
            job.shape,
            job.finish.steps[-1].dtype.itemsize,
            tuple(product.inner for product in job.products),
            job.is_bare_product,
            len(places),
            frozenset(operands.items()),
        )


class TaskModel:
    """The largest task of each candidate split. Arrays run over the candidates."""

    def __init__(
        self,
        form: JobForm,
        tiling: Tiling,
        machine: Machine,
        rows: int | None = None,
        columns: int | None = None,
        inner: int | None = None,
    ) -> None:
        """A number of groups, where given, is the only candidate for its axis."""
        self._machine = machine
        lengths = (*form.shape, form.inners[0] if form.is_bare_product else 1)
        counts = [tiling.count(length) if length > 1 else 1 for length in lengths]
        self.splits = _candidates(counts, (rows, columns, inner))
        self.tasks = self.splits.prod(axis=1)
        # The share of each axis that the largest task has.
        edges = [tiling.edge(length) / length if length > 1 else 1 for length in lengths]
        shares = np.minimum(np.ceil(np.array(counts) / self.splits) * edges, 1)

        block = form.shape[0] * form.shape[1] * shares[:, 0] * shares[:, 1]
        tile_bytes = math.prod(tiling.edge(length) for length in form.shape) * form.itemsize
        row_tiles, column_tiles = (counts[axis] * shares[:, axis] for axis in (0, 1))
        flops = 2 * block * sum(form.inners) * shares[:, 2]
        passes = np.zeros(len(shares))
        for length in form.inners:
            # Each product of two tiles packs both, and adds into a third.
            packed = length * (form.shape[0] * shares[:, 0] * column_tiles)
            packed += length * (form.shape[1] * shares[:, 1] * row_tiles)
            passes += (block * tiling.count(length) + packed) * shares[:, 2]

        self._read_bytes, self._read_tiles, self._buffer_bytes = np.zeros(
            (3, form.reads, len(shares))
        )
        held_blocks = len(form.inners) + (bool(form.inners) and not form.is_bare_product)
        self._own_bytes = held_blocks * block * form.itemsize + 3 * tile_bytes
        for operand, repeats in sorted(form.operands, key=repr):
            share = shares[:, list(operand.spans)].prod(axis=1)
            elements = repeats * math.prod(operand.shape) * share
            passes += elements * operand.passes
            held_bytes = repeats * _held_elements(operand, tiling, shares) * operand.itemsize
            if operand.read is not None:
                tiles = math.prod(tiling.grid(operand.shape).counts)
                self._read_tiles[operand.read] += repeats * tiles * share
                self._read_bytes[operand.read] += elements * operand.itemsize
                # One round of tiles is in use while the next is fetched.
                self._buffer_bytes[operand.read] += 2 * held_bytes
            elif operand.spans.inner:
                self._own_bytes += held_bytes

        node_seconds = flops / machine.flops_per_second + passes / machine.elements_per_second
        node_seconds += block * form.itemsize / machine.store_bytes_per_second
        self._own_seconds = machine.slots * node_seconds + machine.task_seconds
        self._own_seconds += row_tiles * column_tiles * machine.tile_seconds

    def memory_bytes(self, read_parts: tuple[int, ...]) -> Floats:
        """`read_parts` has the number of partial sums of each matrix that the job reads."""
        result: Floats = self._own_bytes + np.dot(read_parts, self._buffer_bytes)
        return result

    def job_seconds(self, nodes: int, read_parts: tuple[int, ...]) -> Floats:
        """Waves of tasks, with reads spread evenly over the nodes."""
        machine = self._machine
        per_byte = machine.slots * read_seconds_per_byte(machine, nodes)
        reading = self._read_bytes * per_byte + self._read_tiles * machine.tile_seconds
        waves = np.ceil(self.tasks / (nodes * machine.slots))
        result: Floats = waves * (self._own_seconds + np.dot(read_parts, reading))
        return result


def read_seconds_per_byte(machine: Machine, nodes: int) -> float:
    return 1 / machine.store_bytes_per_second + (1 - 1 / nodes) / machine.network_bytes_per_second


def _held_elements(operand: _Operand, tiling: Tiling, shares: Floats) -> Floats | int:
    """A product holds a panel of each operand, one tile deep; other steps hold one tile."""
    rows, columns = operand.shape
    if operand.spans.inner and operand.spans.rows:
        return rows * shares[:, 0] * tiling.edge(columns)
    if operand.spans.inner and operand.spans.columns:
        return columns * shares[:, 1] * tiling.edge(rows)
    return tiling.edge(rows) * tiling.edge(columns)


def _candidates(counts: list[int], given: tuple[int | None, ...]) -> NDArray[np.int64]:
    """Every useful split, fewest partial sums and fewest tasks first, so that they win ties."""
    axes = [[n] if n else _group_counts(tiles) for tiles, n in zip(counts, given, strict=True)]
    splits: NDArray[np.int64] = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
    return splits[np.lexsort((splits.prod(axis=1), splits[:, 2]))]


@cache
def _group_counts(tiles: int) -> list[int]:
    """Numbers of groups that each shrink the largest group; a sample where there are many."""
    groups = {*range(1, min(tiles, 8) + 1), *np.geomspace(1, tiles, 16).round().astype(int)}
    sizes = {*range(1, min(tiles, 8) + 1), *(-(-tiles // int(count)) for count in groups)}
    sizes |= {size for size in range(1, tiles + 1) if tiles % size == 0}
    return sorted({-(-tiles // size) for size in sizes})
