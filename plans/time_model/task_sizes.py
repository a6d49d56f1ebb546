"""What the largest task of a split computes, reads and holds, on any machine.

A search tries many machines and node counts on the same tiles, so all of them share these figures.
They are worked out for all jobs and all of their candidate splits at once.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.lowering.jobs import COLUMNS, INNER, ROWS
from cumulon.plans.physical.input_access import (
    file_groups,
    stream_bytes,
    waiting_bytes,
    window_groups,
)
from cumulon.plans.resources import Machine
from cumulon.plans.time_model.job_form import ONE_TILE, JobColumns, JobForm, StepColumns, StepForm
from cumulon.plans.time_model.kernel_work import WorkColumns
from cumulon.tiles.caching import cached_property
from cumulon.tiles.formats.reading.file_layout import FileLayout, ReadCost
from cumulon.tiles.grid import Floats, Tiling

Counts = NDArray[np.int64]
Groups = tuple[int | None, ...]
"""Along each axis of a job. None leaves the choice open."""


class Read(NamedTuple):
    """How a job gets at one of the matrices that it reads."""

    parts: int = 1
    is_local: bool = False
    is_made: bool = False
    file: FileLayout | None = None
    """If tasks stream it from there."""
    remote_share: float = 1
    tile_share: float = 1
    """Along a graph's parts, a task finds most tiles on its own node, and skips the empty ones."""


@dataclass(frozen=True, eq=False)
class Case:
    """A job in its setting. Jobs that are the same case get the same split."""

    form: JobForm
    groups: Groups
    reads: tuple[Read, ...]

    @cached_property
    def job_columns(self) -> Floats:
        return np.array(self.form.job_columns, float)[:, None]

    @cached_property
    def file_reads(self) -> list[tuple[StepForm, float, FileLayout]]:
        """Each with its repeats, times the share of the file that the step covers."""
        return [
            (step, repeats * math.prod(step.shape) / max(math.prod(file.shape), 1), file)
            for step, repeats in self.form.steps
            if step.read is not None and (file := self.reads[step.read].file)
        ]

    @cached_property
    def step_parts(self) -> Floats:
        """By step: the partial sums that it reads, those that may be on another node, those
        that a job has made, and those that it takes a tile of."""
        parts = np.zeros((4, len(self.form.steps)))
        for at, (step, _) in enumerate(self.form.steps):
            if step.read is not None:
                count, is_local, is_made, file, remote_share, tile_share = self.reads[step.read]
                remote = 0 if is_local or file else remote_share * count
                parts[:, at] = count, remote, is_made * remote_share * count, tile_share * count
        return parts


class Streams(NamedTuple):
    """The candidates whose tasks read from files, and what that costs one task."""

    candidates: Counts
    cost: ReadCost


class Spools(NamedTuple):
    """For each read from a file, by each candidate that makes it."""

    candidates: Counts
    read_bytes: Floats
    waiting_bytes: Floats


class TaskSizes:
    """Arrays run over the candidate splits of the first case, then of the second, and so on."""

    def __init__(self, cases: Sequence[Case], tiling: Tiling) -> None:
        self.cases, self._tiling = cases, tiling
        table = np.concat([case.job_columns for case in cases], axis=1)
        lengths = table[:3]
        tiles, edges = self._tiles_and_edges(lengths)
        candidates = [
            _candidates(counts, case.form.fixed, case.groups)
            for case, counts in zip(cases, zip(*tiles.tolist(), strict=True), strict=True)
        ]
        self.counts = np.array([each.shape[1] for each in candidates])
        self.starts = self.counts.cumsum() - self.counts
        """Both of each case's candidates."""
        self.splits = np.concat(candidates, axis=1)
        """By axis and candidate."""
        self.tasks: Counts = self.splits[ROWS] * self.splits[COLUMNS] * self.splits[INNER]
        self._spools: dict[float, Spools] = {}

        job = JobColumns(*table.repeat(self.counts, axis=1))
        tile_shares = np.where(lengths > 1, edges / np.maximum(lengths, 1), 1)
        tiles = self.by_candidate(tiles)
        # The share of each axis that the largest task has.
        shares = np.minimum(np.ceil(tiles / self.splits) * self.by_candidate(tile_shares), 1)
        row_tiles, column_tiles, _ = tiles * shares
        self.written_tiles: Floats = row_tiles * column_tiles
        self.block_elements: Floats = job.rows * job.columns * shares[ROWS] * shares[COLUMNS]
        self.block_bytes: Floats = self.block_elements * job.element_bytes
        self.excess_share: Floats = job.is_symmetric * _above_average(shares)
        """Of its flops, what a symmetric job's slowest task has on top."""

        self._add_up_steps(shares, edges[ROWS] * edges[COLUMNS] * JobColumns(*table).element_bytes)
        self.memory_bytes += job.held_blocks * self.block_bytes
        # Each product of two tiles packs both, and adds into a third.
        packed = job.packed_per_row * job.rows * shares[ROWS] * column_tiles
        packed += job.packed_per_column * job.columns * shares[COLUMNS] * row_tiles
        depths = [0] * len(cases)
        for at, case in enumerate(cases):
            for length, _, _ in case.form.packing_products:
                depths[at] += tiling.count(length)
        added = self.block_elements * job.fill * self.by_candidate(depths)
        self.passes += (added + packed) * shares[INNER]

    def by_candidate(self, by_case: Any) -> Any:
        """Repeats each case's value, along the last axis."""
        return np.asarray(by_case).repeat(self.counts, axis=-1)

    def span(self, case: int) -> slice:
        start = int(self.starts[case])
        return slice(start, start + int(self.counts[case]))

    @cached_property
    def kernel_work(self) -> Floats:
        """By `Kind` and candidate. With `KernelCosts`, it takes the place of flops and passes."""
        tables = [case.form.work_table for case in self.cases]
        work = WorkColumns.of(np.concat(tables, axis=1))
        amounts = work.by_kind(
            self._tiles_and_edges(work.for_each_tile)[0], self._tiles_and_edges(work.footprint)[1]
        )
        case_of_work = np.arange(len(tables)).repeat([table.shape[1] for table in tables])
        by_axes = np.zeros((8, len(amounts), len(tables)))
        spanned_axes = work.spanned_axes.astype(np.intp)
        np.add.at(by_axes.swapaxes(1, 2), (spanned_axes, case_of_work), amounts.T)
        total = np.zeros((len(amounts), len(self.tasks)))
        for axes in set(spanned_axes.tolist()):
            total += self.by_candidate(by_axes[axes]) * self._share_products[axes]
        return total

    @cached_property
    def fewest_reads_of_a_result(self) -> Floats:
        """The least read factor among the results of other jobs, or infinity without any."""
        fewest = np.full(len(self.tasks), np.inf)
        for at, case in enumerate(self.cases):
            span, factors = self.span(at), dict[int, Any]()
            for step, repeats in case.form.steps:
                if step.read is not None and case.reads[step.read].is_made:
                    factor = repeats * self._read_share(step, span) * self.tasks[span]
                    factors[step.read] = factors.get(step.read, 0) + factor
            if factors:
                fewest[span] = np.min([*factors.values()], axis=0)
        return fewest

    @cached_property
    def streams(self) -> Streams | None:
        """A local file is timed as if it were read in ranges too."""
        if not self._file_reads:
            return None
        requests, nbytes, least_requests = np.zeros((3, len(self.tasks)))
        for span, step, file, share, bands in self._file_reads:
            splits = bands or self.splits[ROWS, span], *self.splits[1:, span]
            groups = file_groups(file.shape, step.shape, step.axes, splits)
            cost = file.cost(self._tiling.grid(file.shape), *groups)
            if file.is_local:
                cost = cost._replace(requests=cost.bytes_read / max(file.request_bytes, 1))
            requests[span] += share * cost.requests
            nbytes[span] += share * cost.bytes_read
            # One request serves a window for several iterations.
            least_requests[span] = share * bands if bands else 1
        at = least_requests.nonzero()[0]
        requests = np.maximum(requests, np.minimum(least_requests, 1))
        return Streams(at, ReadCost(requests[at], nbytes[at]))

    def spools(self, machine: Machine) -> Spools:
        """They depend only on the memory that the machine gives a stream."""
        if (memory_bytes := stream_bytes(machine)) not in self._spools:
            columns = zip(*self._each_spool(machine), strict=True)
            self._spools[memory_bytes] = Spools(*map(np.concat, columns))
        return self._spools[memory_bytes]

    def _each_spool(self, machine: Machine) -> Iterator[Spools]:
        for span, step, file, share, bands in self._file_reads:
            splits = bands or self.splits[ROWS, span], *self.splits[1:, span]
            groups = file_groups(file.shape, step.shape, step.axes, splits)
            waiting = waiting_bytes(file, self._tiling, step.axes, groups, machine)
            nbytes = share * math.prod(file.shape) * step.element_bytes
            yield Spools(np.arange(span.start, span.stop), nbytes, waiting + np.zeros(len(share)))

    @cached_property
    def _file_reads(self) -> list[tuple[slice, StepForm, FileLayout, Floats, int | None]]:
        """Each with its case's candidates, the share of the file that a task reads, and its
        `window_groups`."""
        return [
            (span := self.span(at), step, file, passes * self._read_share(step, span), bands)
            for at, case in enumerate(self.cases)
            for bands in [window_groups(case.form.example, self._tiling)]
            for step, passes, file in case.file_reads
        ]

    def _read_share(self, step: StepForm, span: slice) -> Floats:
        axes = sorted({axis for axis in step.axes if axis is not None})
        share: Floats = step.share * self._shares[axes, span].prod(axis=0)
        return share

    def _add_up_steps(self, shares: Floats, result_tile_bytes: Floats) -> None:
        """Works on pairs of a step and a candidate of its case."""
        cases, count, self._shares = self.cases, len(self.tasks), shares
        step = StepColumns(*np.concat([case.form.step_columns for case in cases], axis=1))
        step_counts = np.array([len(case.form.steps) for case in cases])
        pair_counts = self.counts.repeat(step_counts)
        shifts = self.starts.repeat(step_counts) - (pair_counts.cumsum() - pair_counts)
        candidate = np.arange(pair_counts.sum()) + shifts.repeat(pair_counts)
        self._share_products = share_products = np.ones((8, count))
        for axis in (ROWS, COLUMNS, INNER):
            share_products[2**axis : 2 ** (axis + 1)] = share_products[: 2**axis] * shares[axis]

        def paired(by_step: Any) -> Any:
            return by_step.repeat(pair_counts)

        def share_along(axes: Floats) -> Any:
            return share_products.take(paired(axes.astype(np.intp) * count) + candidate)

        def total(by_step: Floats, by_pair: Floats) -> Floats:
            if not by_step.any():
                return np.zeros(count)
            return np.asarray(np.bincount(candidate, paired(by_step) * by_pair, count), float)

        # A band that two tasks overlap is factorised by both.
        work_share = np.minimum(share_along(step.spanned_axes) + paired(step.band_overlap), 1)
        share = share_along(step.axes)
        elements = step.repeats * step.share * step.rows * step.columns
        self.flops = total(step.repeats * step.blas_flops, work_share)
        self.sparse_flops = total(step.repeats * step.sparse_flops, work_share)
        self.passes = total(step.repeats * step.passes, work_share)
        self.passes += total(elements * step.passes_per_element, share)

        lengths = np.array([step.rows, step.columns])
        tiles, edges = self._tiles_and_edges(lengths)
        parts, remote_parts, made_parts, taken = np.concat([c.step_parts for c in cases], axis=1)
        self.read_tiles = total(taken * step.repeats * step.share * tiles[0] * tiles[1], share)
        self.read_bytes = total(parts * elements * step.element_bytes, share)
        self.remote_bytes = total(remote_parts * elements * step.element_bytes, share)
        """Those of the bytes read that lie evenly over the nodes."""
        self.made_bytes = total(made_parts * elements * step.element_bytes, share)

        # A gather holds a panel of each operand, one tile deep; other steps hold one tile.
        panel_shares = np.array([step.panel_row_share, step.panel_column_share])
        longest_panels = np.minimum(panel_shares * lengths + 2 * edges, lengths)
        most = np.where(panel_shares == ONE_TILE, edges, longest_panels)
        height, width = (
            np.minimum(np.maximum(paired(n) * share_along(axis), paired(edge)), paired(limit))
            for n, axis, edge, limit in zip(
                lengths, (step.row_axis, step.column_axis), edges, most, strict=True
            )
        )
        held_bytes = step.repeats * step.held_rounds * np.maximum(parts, 1) * step.element_bytes
        firsts = step_counts.cumsum() - step_counts
        made_edges = np.minimum(edges, step.held_edge)
        made_tile_bytes = (parts == 0) * made_edges[0] * made_edges[1] * step.element_bytes
        tile_bytes = np.maximum(np.maximum.reduceat(made_tile_bytes, firsts), result_tile_bytes)
        self.memory_bytes = total(held_bytes, height * width)
        self.memory_bytes += self.by_candidate(
            3 * tile_bytes
            + np.add.reduceat(step.workspace_bytes + step.column_bytes * edges[1], firsts)
        )

    def _tiles_and_edges(self, lengths: Floats) -> tuple[Counts, Floats]:
        known, tiles, edges = self._axes
        at = known.searchsorted(lengths)
        return tiles[at], edges[at]

    @cached_property
    def _axes(self) -> tuple[Floats, Counts, Floats]:
        """Each length, with its tiles and their edge."""
        tiling, lengths = self._tiling, sorted({0, 1, *self._tiling.cuts})
        edges = [tiling.edge(n) if n > 1 else n for n in lengths]
        tiles = np.array([tiling.count(n) for n in lengths])
        return np.array(lengths, float), tiles, np.array(edges, float)


def _above_average(shares: Floats) -> Floats:
    """How much more than the average a symmetric job's top right block has of the triangle."""
    rows, columns = shares[ROWS], shares[COLUMNS]
    excess: Floats = 1 - np.maximum(rows + columns - 1, 0) ** 2 / (rows * columns)
    return excess


@lru_cache(4096)
def _candidates(tiles: tuple[int, ...], fixed: Groups, wanted: Groups) -> Counts:
    """Every useful split, fewest partial sums and fewest tasks first, so that they win ties."""
    given = (w or (f and min(f, n)) for w, f, n in zip(wanted, fixed, tiles, strict=True))
    rows, columns, inner = (
        np.array([groups]) if groups else _group_counts(n)
        for groups, n in zip(given, tiles, strict=True)
    )
    order = np.outer(columns, rows).argsort(axis=None, kind="stable")
    splits = np.empty((3, len(inner), len(order)), np.int64)
    splits[ROWS], splits[COLUMNS] = rows[order % len(rows)], columns[order // len(rows)]
    splits[INNER] = inner[:, None]
    return splits.reshape(3, -1)


@cache
def _group_counts(tiles: int) -> Counts:
    """Numbers of groups that each shrink the largest group; a sample where there are many."""
    groups = {*range(1, min(tiles, 8) + 1), *(round(tiles ** (step / 15)) for step in range(16))}
    divisors = [n for n in range(1, math.isqrt(tiles) + 1) if tiles % n == 0]
    sizes = {*range(1, min(tiles, 8) + 1), *divisors}
    sizes |= {-(-tiles // count) for count in (*groups, *divisors)}
    return np.array(sorted({-(-tiles // size) for size in sizes}))
