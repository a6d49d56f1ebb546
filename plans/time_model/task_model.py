"""The time and memory of one task, for every split of a job at once."""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.lowering.jobs import COLUMNS, INNER, ROWS
from cumulon.plans.physical.input_access import (
    spooling_seconds_per_byte,
    stream_bytes,
    waiting_bytes,
)
from cumulon.plans.resources import Machine
from cumulon.plans.time_model.job_form import JobForm, StepForm
from cumulon.tiles.formats.reading.file_layout import FileLayout, ReadCost, Sizes
from cumulon.tiles.formats.reading.read_ahead import MAX_THREADS
from cumulon.tiles.grid import Floats, Tiling


class Reads(NamedTuple):
    """Of each matrix that a job reads."""

    parts: tuple[int, ...]
    is_local: tuple[bool, ...]
    is_made: tuple[bool, ...]
    streamed: tuple[FileLayout | None, ...]
    """The layout of its file, if tasks read it from there."""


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
        self._machine, self._tiling = machine, tiling
        lengths = (*form.shape, form.inner)
        counts = [tiling.count(length) for length in lengths]
        given = [
            wanted or (fixed and min(fixed, count))
            for wanted, fixed, count in zip((rows, columns, inner), form.fixed, counts, strict=True)
        ]
        self.splits = _candidates(tuple(counts), tuple(given))
        self.tasks = self.splits.prod(axis=1)
        # The share of each axis that the largest task has.
        edges = [tiling.edge(length) / length if length > 1 else 1 for length in lengths]
        self._shares = shares = np.minimum(np.ceil(np.array(counts) / self.splits) * edges, 1)

        block = form.shape[0] * form.shape[1] * shares[:, ROWS] * shares[:, COLUMNS]
        self.block_elements = block
        row_tiles, column_tiles = (counts[axis] * shares[:, axis] for axis in (ROWS, COLUMNS))
        self._flops, self._sparse_flops, self._passes, self._own_bytes = np.zeros((4, len(shares)))
        # A product with a vector streams its matrix once, which the read has paid for.
        for length, left_fill, right_fill in form.products if min(form.shape) > 1 else ():
            # Each product of two tiles packs both, and adds into a third.
            packed = left_fill * form.shape[0] * shares[:, ROWS] * column_tiles
            packed += right_fill * form.shape[1] * shares[:, COLUMNS] * row_tiles
            added = block * form.fill * tiling.count(length)
            self._passes += (added + length * packed) * shares[:, INNER]

        reads = np.zeros((4, form.reads, len(shares)))
        self._read_bytes, self._read_tiles, self._buffer_bytes, self.read_factors = reads
        self._read_shares: list[tuple[int, StepForm, Floats]] = []
        for step, repeats in form.steps:
            self._add(step, repeats, 1 if form.on_primary else 2)
        made = [(step.shape, step.element_bytes) for step, _ in form.steps if step.read is None]
        largest_tile_bytes = max(
            math.prod(map(tiling.edge, shape)) * element_bytes
            for shape, element_bytes in [(form.shape, form.element_bytes), *made]
        )
        block_bytes = block * form.element_bytes
        self._own_bytes += form.held_blocks * block_bytes + 3 * largest_tile_bytes

        blas_seconds = machine.slots * self._flops / machine.flops_per_second
        node_seconds = self._passes / machine.elements_per_second
        node_seconds += self._sparse_flops / machine.sparse_rate
        node_seconds += block_bytes / machine.store_bytes_per_second
        self.own_seconds = blas_seconds + machine.slots * node_seconds + machine.task_seconds
        self.own_seconds += row_tiles * column_tiles * machine.tile_seconds
        self.straggling_seconds = form.is_symmetric * blas_seconds * _above_average(shares)

    def tiles_read(self) -> float:
        """By the first candidate."""
        return float(self._read_tiles[:, 0].sum())

    def memory_bytes(self, read_parts: tuple[int, ...]) -> Floats:
        """`read_parts` has the number of partial sums of each matrix that the job reads."""
        result: Floats = self._own_bytes + np.dot(read_parts, self._buffer_bytes)
        return result

    def task_seconds(self, nodes: int, reads: Reads) -> Floats:
        """With reads spread evenly over the nodes, unless they are local or streamed."""
        machine = self._machine
        holders = [
            1 if is_local or file else nodes
            for is_local, file in zip(reads.is_local, reads.streamed, strict=True)
        ]
        per_byte = [machine.slots * read_seconds_per_byte(machine, n) for n in holders]
        reading = np.multiply(reads.parts, per_byte) @ self._read_bytes
        seconds: Floats = self.own_seconds + reading
        seconds += np.dot(reads.parts, self._read_tiles) * machine.tile_seconds
        if not any(reads.streamed):
            return seconds
        # A stream runs ahead of the work, once its first range is there. It shares the network.
        from_peers = np.multiply(reads.parts, 1 - 1 / np.array(holders)) @ self._read_bytes
        link_seconds = machine.slots * from_peers / machine.network_bytes_per_second
        cost = self._streaming_cost(reads)
        seconds += machine.bucket_speed.request_seconds(cost.bytes_read / cost.requests)
        seconds += self._spooling_seconds(reads)
        slower: Floats = np.maximum(seconds, link_seconds + self._fetching_seconds(cost))
        return slower

    def streaming_seconds(self, reads: Reads) -> Floats:
        """What the task's reads of files would keep its link busy for, with each request counted
        as the bytes that it costs as much as."""
        machine, weight = self._machine, self._streaming_cost(reads).weight
        seconds: Floats = machine.slots * weight / machine.bucket_speed.node_bytes_per_second
        return seconds

    def _fetching_seconds(self, cost: ReadCost) -> Floats:
        """Limited by the task's share of the node's bandwidth, or else by its connections."""
        bucket, each_bytes = self._machine.bucket_speed, cost.bytes_read / cost.requests
        ahead_bytes = Sizes.within(stream_bytes(self._machine)).ahead_bytes
        at_once = np.clip(ahead_bytes // np.maximum(each_bytes, 1), 1, MAX_THREADS)
        in_turn = np.ceil(cost.requests / at_once) * bucket.request_seconds(each_bytes)
        shared = self._machine.slots * cost.bytes_read / bucket.node_bytes_per_second
        seconds: Floats = np.maximum(shared, in_turn)
        return seconds

    def _spooling_seconds(self, reads: Reads) -> Floats | float:
        machine, seconds = self._machine, 0.0
        for place, step, share in self._read_shares:
            if file := reads.streamed[place]:
                waiting = waiting_bytes(file, self._tiling, step.axes, self.splits.T, machine)
                nbytes = share * math.prod(step.shape) * step.element_bytes
                seconds += machine.slots * nbytes * spooling_seconds_per_byte(waiting, machine)
        return seconds

    def _streaming_cost(self, reads: Reads) -> ReadCost:
        """A local file is timed as if it were read in ranges too."""
        total = ReadCost()
        for place, step, share in self._read_shares:
            if file := reads.streamed[place]:
                groups = (1 if axis is None else self.splits[:, axis] for axis in step.axes)
                cost = file.cost(self._tiling.grid(step.shape), *groups)
                if file.is_local:
                    cost = cost._replace(requests=cost.bytes_read / max(file.request_bytes, 1))
                total = total.plus(cost, share)
        return total._replace(requests=np.maximum(total.requests, 1))

    def _add(self, step: StepForm, repeats: int, rounds_held: int) -> None:
        shares, tiling = self._shares, self._tiling
        share = step.share * shares[
            :, sorted({axis for axis in step.axes if axis is not None})
        ].prod(axis=1)
        elements = repeats * math.prod(step.shape) * share
        # A band that two tasks overlap is factorised by both.
        work_share = np.minimum(shares[:, list(step.spans)].prod(axis=1) + step.band_overlap, 1)
        self._flops += repeats * step.blas_flops * work_share
        self._sparse_flops += repeats * step.sparse_flops * work_share
        self._passes += repeats * step.passes * work_share + elements * step.passes_per_element
        self._own_bytes += step.workspace_bytes
        held_bytes = repeats * self._held_elements(step) * step.element_bytes
        if step.read is not None:
            self._read_tiles[step.read] += (
                repeats * math.prod(tiling.grid(step.shape).counts) * share
            )
            self._read_shares.append((step.read, step, repeats * share))
            self.read_factors[step.read] += repeats * share * self.tasks
            self._read_bytes[step.read] += elements * step.element_bytes
            # One round of tiles is in use while the next is fetched.
            self._buffer_bytes[step.read] += rounds_held * held_bytes
        elif step.stays_for_round:
            self._own_bytes += held_bytes

    def _held_elements(self, step: StepForm) -> Floats | float:
        """A gather holds a panel of each operand, one tile deep; other steps hold one tile."""
        extents: list[Floats | float] = []
        for length, axis in zip(step.shape, step.axes, strict=True):
            edge = self._tiling.edge(length)
            if axis == INNER or not step.is_gathered:
                extents.append(edge)
            elif axis is None:
                extents.append(length)
            else:
                most = step.round_share * length + 2 * edge if axis == step.round_axis else length
                extents.append(np.clip(length * self._shares[:, axis], edge, min(most, length)))
        return extents[0] * extents[1]


def read_seconds_per_byte(machine: Machine, nodes: int) -> float:
    return 1 / machine.store_bytes_per_second + (1 - 1 / nodes) / machine.network_bytes_per_second


def _above_average(shares: Floats) -> Floats:
    """How much more than the average a symmetric job's top right block has of the triangle."""
    rows, columns = shares[:, ROWS], shares[:, COLUMNS]
    excess: Floats = 1 - np.maximum(rows + columns - 1, 0) ** 2 / (rows * columns)
    return excess


@lru_cache(64)
def _candidates(counts: tuple[int, ...], given: tuple[int | None, ...]) -> NDArray[np.int64]:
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
