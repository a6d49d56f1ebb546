"""How the nodes get at each input. The time model and the runtime both ask here.

A *streamed* input is read from its file by each task that needs it, and takes no room. Any other
is *loaded* first: the nodes read it once, and hold its tiles like those of a result.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise, product
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from cumulon.plans.lowering.jobs import INNER, Job, JobAxes, Read
from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.layout import Layout, read_factors_of
from cumulon.plans.resources import Machine
from cumulon.tiles.formats.entries.source import EntrySource
from cumulon.tiles.formats.reading.file_layout import (
    MAX_STREAM_BYTES,
    FileLayout,
    ReadCost,
    Sizes,
)
from cumulon.tiles.formats.reading.reads import TileSource
from cumulon.tiles.formats.watched import WatchedFiles, WatchedSource
from cumulon.tiles.grid import Grid, Index, Mask, Shape, Tiling, even_cuts

RETILING_RATIO = 1.25
"""An input is loaded if streaming it would cost this many times one pass in the file's order."""
LOADING_WASTE = 1.1
"""The most bytes that the load tasks read, over those of the file."""
LOCAL_LOADING_WASTE = 2
FREE_REQUESTS = 8

_FILE_LAYOUTS: WeakKeyDictionary[Template, dict[tuple[int, float], FileLayout]] = (
    WeakKeyDictionary()
)


def streamed_inputs(layout: Layout, room_bytes: float) -> frozenset[int]:
    """Those that are read once in ranges that suit the file, and those that do not fit in
    `room_bytes` beside the others.

    `room_bytes` is what all nodes together have left for inputs, in memory and on disk.
    """
    template, reads = layout.template, defaultdict[int, float](float)
    for job, factors in zip(template.jobs, layout.read_factors, strict=True):
        for matrix, factor in factors.items():
            reads[matrix] += factor * job.runs
    streamed = streamable_inputs(template)
    room_bytes -= sum(
        template.matrices[m].nbytes for m in range(len(template.inputs)) if m not in streamed
    )
    for matrix in sorted(streamed, key=lambda matrix: -reads[matrix]):
        nbytes = template.matrices[matrix].nbytes
        if nbytes <= room_bytes and (reads[matrix] > 1 or _is_worth_retiling(layout, matrix)):
            streamed.remove(matrix)
            room_bytes -= nbytes
    return frozenset(streamed)


def _is_worth_retiling(layout: Layout, matrix: int) -> bool:
    one_pass = file_layout(layout.template, matrix).cost(layout.grid(matrix))
    return not _is_close(streaming_cost(layout, matrix), one_pass, RETILING_RATIO)


def _is_close(cost: ReadCost, least: ReadCost, bytes_ratio: float) -> Any:
    # The few requests that a small file takes never count against it.
    most_weight = max(bytes_ratio, RETILING_RATIO) * least.weight + ReadCost(FREE_REQUESTS).weight
    return (cost.weight <= most_weight) & (cost.bytes_read <= bytes_ratio * least.bytes_read)


def local_inputs(template: Template) -> dict[int, int]:
    """The bytes of each input that must be sent from the driver to nodes on other computers."""
    return {
        matrix: template.matrices[matrix].nbytes
        for matrix, leaf in enumerate(template.inputs)
        if leaf.source is not None
        and (not isinstance(leaf.source, WatchedFiles) or leaf.source.files[0].is_local)
    }


def parsed_inputs(template: Template) -> list[EntrySource]:
    """The sparse files that the nodes parse, and sort into tiles."""
    return [leaf.source for leaf in template.inputs if isinstance(leaf.source, EntrySource)]


def streamable_inputs(template: Template) -> set[int]:
    """The files, and placeholders for files, that only jobs read."""
    named = set(template.outputs.values())
    for loop in template.loops:
        named |= {*loop.initial, *loop.following, *([] if loop.verdict is None else [loop.verdict])}
    return {
        matrix
        for matrix, leaf in enumerate(template.inputs)
        if isinstance(leaf.source, WatchedSource | None) and matrix not in named
    }


def spent_inputs(layout: Layout) -> dict[int, Job]:
    """The files whose last job reads each tile once, with that job. If memory is short, a tile
    that it has read makes way for its results, so `X - mean` needs room for only one of the two."""
    template, spent = layout.template, {}
    for matrix in streamable_inputs(template):
        last = template.lifetimes[matrix][1]
        job = template.script[last - 1] if last else None
        if (
            isinstance(job, Job)
            and read_factors_of(template)(job.number, layout.split(job))[matrix] <= 1
        ):
            spent[matrix] = job
    return spent


def stream_bytes(machine: Machine) -> float:
    """The memory that a task may give to reading its inputs."""
    return min(machine.task_memory_bytes / 2, MAX_STREAM_BYTES)


def file_layout(
    template: Template, matrix: int, memory_bytes: float = MAX_STREAM_BYTES
) -> FileLayout:
    """A placeholder stands for a .npy in C order, in a bucket. `memory_bytes` is the memory of a
    `TileStream`, which sets the size of its ranges."""
    known = _FILE_LAYOUTS.setdefault(template, {})
    if (key := (matrix, memory_bytes)) not in known:
        source, stored = template.inputs[matrix].source, template.matrices[matrix]
        sizes, itemsize = (
            Sizes.within(memory_bytes),
            stored.nbytes / max(math.prod(stored.shape), 1),
        )
        if isinstance(source, WatchedSource | EntrySource | TileSource):
            known[key] = source.file_layout(sizes)
        else:
            known[key] = FileLayout.of_cells(stored.shape, itemsize, "C", False, sizes)
    return known[key]


def streaming_cost(layout: Layout, matrix: int, memory_bytes: float = MAX_STREAM_BYTES) -> ReadCost:
    """Of a streamed input, over the whole run."""
    file, total = file_layout(layout.template, matrix, memory_bytes), ReadCost()
    for (_, groups), passes in _passes(layout, matrix).items():
        total = total.plus(file.cost(layout.grid(matrix), *groups), passes)
    return total


def loading_cost(
    layout: Layout, matrix: int, tasks: int, memory_bytes: float = MAX_STREAM_BYTES
) -> ReadCost:
    """Of an input that is loaded by at most so many tasks."""
    file, grid = file_layout(layout.template, matrix, memory_bytes), layout.grid(matrix)
    if isinstance(layout.template.inputs[matrix].source, EntrySource | TileSource):
        return ReadCost(math.ceil(file.stored_bytes / file.request_bytes), file.stored_bytes)
    # The groups do not depend on a node's memory.
    return _loading_cost(file, file_layout(layout.template, matrix), grid, tasks)


@lru_cache(1024)
def _loading_cost(file: FileLayout, usual_file: FileLayout, grid: Grid, tasks: int) -> ReadCost:
    """A search asks this for each layout of a tiling, and again for each machine."""
    return file.cost(grid, *_load_split(usual_file, grid, tasks))


def spool_bytes(layout: Layout, matrix: int, machine: Machine) -> float:
    """About the most temporary disk that one task takes to stream an input."""
    held_bytes = Sizes.within(stream_bytes(machine)).held_bytes
    return max([0, *(waiting - held_bytes for waiting, _ in _waiting(layout, matrix, machine))])


def file_groups(shape: Shape, extent: Shape, axes: JobAxes, splits: Any) -> tuple[Any, ...]:
    """How many of a task's reads would make up each side of a matrix. Its job reads `extent` of it
    along these axes. `splits` has the groups along each axis, as numbers or arrays."""
    return tuple(
        (1 if axis is None else splits[axis]) * (round(length / used) if used else 1)
        for length, used, axis in zip(shape, extent, axes, strict=True)
    )


def waiting_bytes(
    file: FileLayout, tiling: Tiling, axes: JobAxes, groups: tuple[Any, ...], machine: Machine
) -> Any:
    """In the stream of a task that reads a matrix along these axes, in these `file_groups`."""
    rows, columns = file.shape[0] / groups[0], file.shape[1] / groups[1]
    tile = tiling.edge(file.shape[0]), tiling.edge(file.shape[1])
    return file.waiting_bytes(
        tile, (rows, columns), axes[1] == INNER, Sizes.within(stream_bytes(machine))
    )


def spooling_seconds_per_byte(waiting: Any, machine: Machine) -> Any:
    """For a node's disk. A small spool is gone again before the system has written it out."""
    cached_bytes = machine.store_memory_bytes / machine.slots
    spooled_share = 1 - cached_bytes / np.maximum(waiting, cached_bytes)
    return 2 * spooled_share / (machine.disk_bytes_per_second or math.inf)


def is_faster_from_disk(layout: Layout, matrix: int, machine: Machine) -> bool:
    """Whether to re-tile an input that is read often, although the disk is slower than the bucket.
    That pays if streaming reads much more than it needs, or goes through the disk itself."""
    nbytes, passes = layout.template.matrices[matrix].nbytes, 0.0
    cost = streaming_cost(layout, matrix, stream_bytes(machine))
    seconds = cost.bytes_read / machine.bucket_speed.node_bytes_per_second
    for waiting, times in _waiting(layout, matrix, machine):
        seconds += times * nbytes * spooling_seconds_per_byte(waiting, machine)
        passes += times
    loaded_seconds = (1 + passes) * nbytes / (machine.disk_bytes_per_second or math.inf)
    return bool(passes > 1 and 0 < loaded_seconds < seconds)


def _waiting(layout: Layout, matrix: int, machine: Machine) -> Iterator[tuple[float, float]]:
    """For each read of an input: what waits in a task's stream, and the passes that it makes."""
    file = file_layout(layout.template, matrix, stream_bytes(machine))
    for (axes, groups), passes in _passes(layout, matrix).items():
        yield float(waiting_bytes(file, layout.tiling, axes, groups, machine)), passes


def _passes(layout: Layout, matrix: int) -> dict[tuple[JobAxes, tuple[int, ...]], float]:
    """Over a matrix in the whole run, by the job's axes that it is read along and its groups."""
    passes = defaultdict[tuple[JobAxes, tuple[int, ...]], float](float)
    for job, split in zip(layout.template.jobs, layout.splits, strict=True):
        for visit in job.visits if matrix in job.reads else ():
            if isinstance(visit.step.op, Read) and visit.step.op.matrix == matrix:
                repeats = (n for n, spanned in zip(split, visit.spans, strict=True) if not spanned)
                bands = split._replace(rows=window_groups(job, layout.tiling) or split.rows)
                groups = file_groups(visit.step.stored_shape, visit.extent, visit.axes, bands)
                passes[visit.axes, groups] += job.runs * visit.share * math.prod(repeats)
    return passes


def window_groups(job: Job, tiling: Tiling) -> int | None:
    """A window reads each row of tiles by itself, as if so many tasks shared the rows."""
    return tiling.count(job.gathers[0].operands[0].shape[0]) if job.window else None


def load_groups(source: WatchedSource, grid: Grid, wanted: Mask, count: int) -> list[list[Index]]:
    """The wanted (row, column) tiles in at most `count` groups, in the order of the file.

    One task loads each group, so no two groups should need the same bytes.
    """
    file = source.file_layout(Sizes.within(MAX_STREAM_BYTES))
    lines = np.flatnonzero(wanted.any(axis=1)), np.flatnonzero(wanted.any(axis=0))
    row_groups, column_groups = (
        [axis[start:stop].tolist() for start, stop in pairwise(even_cuts(len(axis), groups))]
        for axis, groups in zip(lines, _load_split(file, grid, count), strict=True)
    )
    groups = [
        [at for at in product(rows, columns) if wanted[at]]
        for rows, columns in product(row_groups, column_groups)
    ]
    if file.order == "F":
        groups = [sorted(group, key=lambda at: at[::-1]) for group in groups]
    return [group for group in groups if group]


def _load_split(file: FileLayout, grid: Grid, count: int) -> tuple[int, int]:
    """As many groups of rows and of columns as can be had with little waste."""
    (rows, columns), is_fortran = grid.counts, file.order == "F"
    along, across = (columns, rows) if is_fortran else (rows, columns)
    first = np.arange(min(along, count), 0, -1)
    first, second = np.tile(first, 2), np.append(first**0, np.minimum(count // first, across))
    row_groups, column_groups = (second, first) if is_fortran else (first, second)
    cost, least = file.cost(grid, row_groups, column_groups), file.cost(grid)
    waste = LOCAL_LOADING_WASTE if file.is_local else LOADING_WASTE
    best = np.argmax(_is_close(cost, least, waste) * first * second)
    return int(row_groups[best]), int(column_groups[best])
