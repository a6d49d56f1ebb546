"""The tilings among which the time model chooses."""

import math
from collections.abc import Container
from itertools import pairwise

import numpy as np

from cumulon.plans.ir.sketches import Sketch
from cumulon.plans.lowering.jobs import Gathered, Job
from cumulon.plans.lowering.template import Template
from cumulon.plans.operators.factorizations import Banded
from cumulon.plans.operators.panels.mosaics import Submatrix
from cumulon.plans.physical.bounded_evaluation import sparse_steps
from cumulon.plans.physical.input_access import file_layout
from cumulon.tiles.errors import TooLargeError, whole_number
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.grid import Cuts, Tiling, even_cuts
from cumulon.tiles.sparse import INDEX_BYTES, stored_bytes
from cumulon.tiles.units import format_bytes

TILE_EDGES = (4096, 2048, 1024, 512, 256)
LONG_EDGES = (2**22, 2**20, 2**18, 2**16, 2**14)
LONG_TILE_BYTES = 32 * 2**20
"""The most that a tile with a long edge is expected to hold."""
EVEN_FOR_SLOTS_EDGES = (2048, 1024, 512)
THOROUGH_EDGES = tuple(round(4096 / 2 ** (step / 8)) for step in range(33))
MAX_TILES = 1_000_000
"""In one stored matrix."""
FEW_TILES = 64
"""Along one axis."""
TILES_IN_A_TASK = 5
"""The least that a task holds at once: operands, a total, and their temporaries."""
VALUE_BYTES = 8
MAX_UNALIGNED_READS = 1.02
"""Of a file's bytes. Beyond it, tiles that follow the file's own cuts are candidates too."""


def candidate_tilings(
    template: Template, slots: int, tile: int | None = None, thorough: bool = False
) -> list[Tiling]:
    """For a cluster with so many slots in all. `tile` forces one tiling."""
    if tile is not None:
        _require_few_tiles(template, whole_number("tile", tile, 1))
        return [Tiling.fixed(template.lengths, tile)]
    long_edges = _long_edges(template)
    _require_few_tiles(template, max(long_edges, default=TILE_EDGES[0]))
    tilings = []
    for edge in long_edges:
        if _most_tiles(template, edge)[0] <= MAX_TILES:
            balanced = Tiling.balanced(template.lengths, edge)
            tilings += [balanced, _even_for_slots(balanced, edge, slots, TILE_EDGES[0])]
    if _most_tiles(template, TILE_EDGES[0])[0] <= MAX_TILES:
        tilings += _usual_tilings(template, slots, thorough)
    tilings += [aligned for t in tilings if (aligned := _for_files(template, t, slots)) != t]
    if widths := _panel_widths(template):
        tilings = [_for_panels(widths, tiling) for tiling in tilings]
    banded = [job for job in template.jobs if isinstance(job.bare, Banded)]
    fixed = _fixed_multiples(template)
    tilings = [_for_fixed_splits(fixed, _for_bands(banded, t, slots)) for t in tilings]
    return list(dict.fromkeys(_for_parts(template, tiling, widths) for tiling in tilings))


def _for_parts(template: Template, tiling: Tiling, in_panels: Container[int]) -> Tiling:
    """A graph's parts are its tiles. They are cut further only for the sake of a wide matrix."""
    cuts = dict(tiling.cuts)
    for length, parts in template.parts.items():
        sizes = np.diff(parts.cuts)
        pieces = -(-sizes // tiling.edge(length))
        if _has_small_tiles(template, int(sizes.max())) or pieces.sum() ** 2 > MAX_TILES:
            pieces[:] = 1
        within = zip(parts.cuts, map(even_cuts, sizes.tolist(), pieces.tolist()), strict=False)
        if length not in in_panels:
            cuts[length] = (0, *(start + cut for start, own in within for cut in own[1:]))
    return Tiling(cuts)


def _usual_tilings(template: Template, slots: int, thorough: bool) -> list[Tiling]:
    lengths = template.lengths
    edges = [edge for edge in TILE_EDGES if _most_tiles(template, edge)[0] <= MAX_TILES]
    tilings = [Tiling.balanced(lengths, edge) for edge in edges]
    for edge in THOROUGH_EDGES if thorough else EVEN_FOR_SLOTS_EDGES:
        if edge < edges[-1]:
            break
        for others in (2 * edge, TILE_EDGES[0])[: 1 + thorough]:
            tilings.append(
                _even_for_slots(Tiling.balanced(lengths, others), edge, slots, edges[-1])
            )
    return tilings


def _even_for_slots(tiling: Tiling, edge: int, slots: int, least_edge: int) -> Tiling:
    """A multiple of the slots leaves none idle, without making every tile small."""
    long = (length for length in tiling.cuts if length >= slots * least_edge)
    return Tiling(
        tiling.cuts | {n: even_cuts(n, slots * math.ceil(n / edge / slots)) for n in long}
    )


def _for_files(template: Template, tiling: Tiling, slots: int) -> Tiling:
    """Cut so that each slot's share of an input starts where a large row group or chunk does."""
    cuts = dict(tiling.cuts)
    for matrix, leaf in enumerate(template.inputs):
        if not isinstance(leaf.source, WatchedSource):
            continue
        file = file_layout(template, matrix)
        rows, groups = file.shape[0], min(slots, tiling.count(file.shape[0]))
        if file.row_cuts is None or rows not in cuts or file.shape[1] not in cuts:
            continue
        read_bytes = file.cost(tiling.grid(file.shape), groups).bytes_read
        if read_bytes > MAX_UNALIGNED_READS * file.stored_bytes:
            wanted = np.array(even_cuts(rows, groups))
            nearest = np.interp(wanted, file.row_cuts, np.arange(len(file.row_cuts))).round()
            ends = np.unique(file.row_cuts[nearest.astype(int)]).tolist()
            each = math.ceil(max(np.diff(ends)) / tiling.edge(rows))
            shares = (np.add(a, even_cuts(b - a, each)).tolist() for a, b in pairwise(ends))
            cuts[rows] = tuple(sorted({cut for share in shares for cut in share}))
    return Tiling(cuts)


def _fixed_multiples(template: Template) -> dict[int, int]:
    """For each length, a number of tiles that each split that the user has fixed divides."""
    multiples: dict[int, int] = {}
    for job in template.jobs:
        if job.fixed_split:
            for length, groups in zip((*job.shape, job.inner), job.fixed_split, strict=True):
                multiples[length] = math.lcm(multiples.get(length, 1), groups)
    return multiples


def _for_fixed_splits(multiples: dict[int, int], tiling: Tiling) -> Tiling:
    """Cut so that those splits come out even."""
    counts = {n: m * math.ceil(tiling.count(n) / m) for n, m in multiples.items() if m > 1}
    return Tiling(tiling.cuts | {n: even_cuts(n, min(count, n)) for n, count in counts.items()})


def _panel_widths(template: Template) -> dict[int, int]:
    """For each length that a factorisation cuts into panels, or that is a part of one."""
    widths: dict[int, int] = {}
    for step in (visit.step for job in template.jobs for visit in job.visits):
        if isinstance(step.op, Gathered) and isinstance(op := step.op.op, Submatrix):
            for part, whole in zip(step.stored_shape, step.op.operands[0].shape, strict=True):
                if part != whole:
                    widths[part] = widths[whole] = op.panel_width
    return widths


def _for_panels(widths: dict[int, int], tiling: Tiling) -> Tiling:
    """Cut each panel alike, so that the tiles of all its parts line up."""
    cuts = dict(tiling.cuts)
    for length, width in widths.items():
        count = tiling.count(width) if width in tiling.cuts else 1
        panels = pairwise([0, *reversed(range(length, 0, -width))])
        cuts[length] = tuple(sorted({a + at for a, b in panels for at in even_cuts(b - a, count)}))
    return Tiling(cuts)


def _for_bands(jobs: list[Job], tiling: Tiling, slots: int) -> Tiling:
    """The stacked Rs of a TSQR are few rows, but their tiles decide how many tasks it has."""
    cuts = dict(tiling.cuts)
    for job in jobs:
        rows = job.shape[0]
        if isinstance(job.bare, Banded) and len(cuts[rows]) - 1 < min(job.bare.bands, slots):
            edges = even_cuts(rows, job.bare.bands)
            groups = even_cuts(job.bare.bands, min(job.bare.bands, slots))
            cuts[rows] = tuple(edges[band] for band in groups)
    return Tiling(cuts)


def _has_small_tiles(template: Template, edge: int) -> bool:
    """Whether every matrix that so long an edge would change is sparse or thin enough for it."""
    long = {shape: d for shape, d in template.sizes.items() if max(shape) > TILE_EDGES[0]}
    return bool(long) and all(
        stored_bytes((min(rows, edge), min(columns, edge)), np.dtype(float), density)
        <= LONG_TILE_BYTES
        for (rows, columns), density in long.items()
    )


def _long_edges(template: Template) -> list[int]:
    """Tiles that are made in pieces gain nothing from being long, so they are no longer than the
    limit on their number asks. A thin matrix, such as a vector beside a graph, does not count."""
    in_pieces = (v.step.shape for job in template.jobs for v in job.visits if v.is_in_pieces)
    if all(min(shape) <= TILE_EDGES[-1] for shape in in_pieces):
        return [edge for edge in LONG_EDGES if _has_small_tiles(template, edge)]
    edges = (TILE_EDGES[0] << doublings for doublings in range(11))
    shortest = [edge for edge in edges if _most_tiles(template, edge)[0] <= MAX_TILES][:2]
    return [] if TILE_EDGES[0] in shortest else shortest


def with_room_for_sparse_tiles(
    template: Template, tilings: list[Tiling], task_bytes: float
) -> list[Tiling]:
    """Those in which a task can also take the fullest tile of each sparse matrix; or else all."""

    def fullest_bytes(sketch: Sketch, tiling: Tiling) -> float:
        if not set(sketch.shape) <= tiling.cuts.keys():
            return 0
        entries = sketch.fullest_tile_entries(tiling.grid(sketch.shape))
        elements = math.prod(map(tiling.edge, sketch.shape))
        return min(entries * (VALUE_BYTES + INDEX_BYTES), elements * VALUE_BYTES)

    most_bytes, sketches = task_bytes / TILES_IN_A_TASK, dict.fromkeys(template.sketches)
    fitting = [t for t in tilings if all(fullest_bytes(s, t) <= most_bytes for s in sketches)]
    return fitting or tilings


def finer_tiling(template: Template, tiling: Tiling, matrix: int, task_bytes: float) -> Tiling:
    """For a run in which one tile of `matrix`, or one that it is made from, was too large.

    The results of products are cut first. That leaves their inner axes, and so their sums, alone.
    """
    stored, job = template.matrices[matrix], template.producer(matrix)
    steps = sparse_steps(job) if job else []
    gathered = [step.shape for step in steps if isinstance(step.op, Gathered)]
    dense_edge = math.isqrt(int(task_bytes / TILES_IN_A_TASK / VALUE_BYTES))
    for shapes in (gathered, [stored.shape, *(step.shape for step in steps)]):
        lengths = {n for shape in shapes for n in shape if tiling.edge(n) > TILE_EDGES[-1]}
        # Tiles that would fit even if they were dense are not the cause, unless all would.
        lengths = {n for n in lengths if tiling.edge(n) > dense_edge} or lengths
        finer = Tiling(tiling.cuts | {n: _finer_cuts(tiling, n, dense_edge) for n in lengths})
        counts = (math.prod(finer.grid(shape).counts) for shape in template.tracked_shapes)
        if lengths and max(counts) <= MAX_TILES:
            return finer
    raise TooLargeError(
        f"{stored.origin}: the entries of {stored.name} are so crowded that even its smallest "
        f"tiles need more than the {format_bytes(task_bytes)} that a task may use. Use more memory"
    )


def _finer_cuts(tiling: Tiling, length: int, dense_edge: int) -> Cuts:
    """Straight to tiles that fit even when dense, unless they would be very many."""
    edge = tiling.edge(length)
    wanted = max(min(dense_edge, edge // 2), min(edge // 4, length // FEW_TILES), TILE_EDGES[-1])
    return even_cuts(length, max(math.ceil(length / wanted), tiling.count(length) + 1))


def for_any_job(template: Template, tilings: list[Tiling], slots: int) -> Tiling:
    """With no job to time, as when an input is persisted: large tiles, but two for each slot."""
    for tiling in tilings:
        if max(math.prod(tiling.grid(shape).counts) for shape in template.sizes) >= 2 * slots:
            return tiling
    return tilings[-1]


def _most_tiles(template: Template, edge: int) -> tuple[int, tuple[int, int]]:
    shapes = template.tracked_shapes
    return max((math.prod(max(-(-n // edge), 1) for n in shape), shape) for shape in shapes)


def _require_few_tiles(template: Template, edge: int) -> None:
    count, (rows, columns) = _most_tiles(template, edge)
    if count > MAX_TILES:
        raise TooLargeError(
            f"a {rows:,} x {columns:,} matrix has {count:,} tiles of edge {edge:,}; "
            f"the limit is {MAX_TILES:,}. Use a larger tile"
        )
