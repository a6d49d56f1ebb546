"""What the kernels of a job do, in the units that a profile's `KernelCosts` puts a price on.

A pass moves eight bytes between a core and main memory. The constants here are the relative costs
of NumPy's and SciPy's loops, and calibration scales each kind of them to the machine.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.ir.expression import Sized, entries, fill
from cumulon.plans.ir.leaves import Generated, Random
from cumulon.plans.lowering.jobs import Gathered, Job, Pipeline, Read, Step, Visit
from cumulon.plans.operators.factorizations import Banded, BandQ, BandR
from cumulon.plans.operators.graphs.frontiers import Bookkeeping, NextFrontier, Settle
from cumulon.plans.operators.graphs.independent_sets import FirstInRank
from cumulon.plans.operators.graphs.semirings import MaskedSemiringProduct, SemiringProduct
from cumulon.plans.operators.indexed.picks import Pick
from cumulon.plans.operators.indexed.scatters import Scatter
from cumulon.plans.operators.ordering.sorts import SortBands
from cumulon.plans.operators.panels.elimination import Elimination, Substitute
from cumulon.plans.operators.panels.mosaics import Submatrix
from cumulon.plans.operators.products import (
    Gram,
    MaskedProduct,
    MaskedSparseProduct,
    MatMul,
    Product,
)
from cumulon.plans.operators.reductions import Fold, Locate, Reduction
from cumulon.plans.operators.row_passes import RowPass
from cumulon.plans.operators.tilewise import AtEntries, TileWise, Ufunc
from cumulon.plans.operators.user_function import MapBlocks
from cumulon.plans.physical.blocked_evaluation import MAX_REPEATED_ROW, runs_in_blocks
from cumulon.plans.resources import KernelCosts, Machine
from cumulon.tiles.grid import Floats
from cumulon.tiles.kernels.graphs.frontiers import LISTED_SHARE
from cumulon.tiles.kernels.mixed_products import pays_to_cut
from cumulon.tiles.kernels.products import MIN_BLAS_TOTAL, blas_adds_sums, is_quicker_transposed
from cumulon.tiles.sparse import MAX_SPARSE_DENSITY, MIN_ENTRIES_IN_CSR_ROW, MIN_LONG_ROWS

CACHED_BYTES, UNCACHED_BYTES = 2**19, 2**25
"""An array of the first size stays in a core's cache, and one of the second in none."""
VECTOR_FUNCTIONS = {
    **dict.fromkeys(["divide", "reciprocal"], 0.3),
    **dict.fromkeys(["sqrt", "sign", "maximum", "minimum"], 0.6),
    **dict.fromkeys(["exp", "exp2", "log", "log2", "log10", "sinh", "cosh", "cbrt"], 1.0),
    **dict.fromkeys(["tanh", "tan", "log1p", "expm1", "arcsin", "arccos", "arctan"], 1.5),
    **dict.fromkeys(["power", "arctan2", "arcsinh", "arccosh", "arctanh"], 3.0),
}
"""For each float64, relative to `exp`."""
SCALAR_FUNCTIONS = {
    **{"sin": 12, "cos": 12, "hypot": 13, "logaddexp": 20, "remainder": 10, "floor_divide": 17},
    **{"where": 3, "uniform": 4, "normal": 22, "integers": 8, "permutation": 30},
}
"""For each element, in scalar operations, of which a fast core does one in a nanosecond."""
SPARSE_ENTRY_OPERATIONS = 6
"""To find, gather or reorder an entry, outside a product."""
SPARSE_REDUCED_OPERATIONS = 3
"""To join an entry with the total of its row or column."""
LOOKUP_OPERATIONS = 50
"""To find an entry by a binary search."""
DENSE_TERM_OPERATIONS, EDGE_OPERATIONS, SORTED_TERM_OPERATIONS = 2, 6, 80
"""For one term of a semiring's product with no sparse side, with one, and with two."""
STRIP_SORTING_FETCHES = 8
"""To sort an entry into its strip, as so many scattered fetches."""
MAX_LOCKING_COLUMNS = 500
"""Up to this width, NumPy's QR holds Python's interpreter lock."""
SUBSTITUTION_SLOWDOWN = 1.3
CALL_RATIO = 0.3
"""What Python spends on one step of one tile, over what it spends to hand over a tile."""


class Kind(IntEnum):
    FLOPS = 0
    """Of BLAS, in float64."""
    SPARSE_FLOPS = auto()
    PASSES = auto()
    CACHED_PASSES = auto()
    """The share of `PASSES` that a tiling keeps in the cache."""
    PACKED = auto()
    """Elements that BLAS copies into its own layout."""
    VECTOR = auto()
    SCALAR = auto()
    SCATTERED = auto()
    """Elements fetched from anywhere in a tile. They cost nothing if it fits in the cache."""
    LOCKED = auto()
    """Scalar operations during which the node's other slots wait."""
    CALLS = auto()
    ADDITIONS = auto()
    """Passes that add up products of tiles. BLAS spares them where tiles are large."""
    SECONDS = auto()
    """Of a user's function, as timed on this computer."""
    LOCKED_SECONDS = auto()


class Work(NamedTuple):
    kind: Kind
    amount: float
    for_each_tile: tuple[int, ...] = ()
    """It is repeated for each tile along up to three axes of these lengths."""
    footprint: tuple[int, int, int] = (1, 1, 1)
    """The shape and item size of the matrix of which a tile should fit in the cache."""
    limit: float = math.inf
    """The most that it comes to, however often it is repeated."""


class WorkColumns(NamedTuple):
    """Many pieces of work, as arrays."""

    kind: Floats
    spanned_axes: Floats
    """The job axes along which tasks divide it, with a bit for each."""
    item_bytes: Floats
    footprint: Floats
    for_each_tile: Floats
    limit: Floats
    amount: Floats

    @classmethod
    def of(cls, table: Floats) -> "WorkColumns":
        return cls(table[0], table[1], table[2], table[3:5], table[5:8], table[8], table[9])

    def by_kind(self, tile_counts: NDArray[np.int64], edges: Floats) -> Floats:
        """By kind and piece, given the tiles of `for_each_tile` and the edges of `footprint`."""
        tile_bytes = np.maximum(edges.prod(axis=0) * self.item_bytes, CACHED_BYTES)
        excess = np.log(tile_bytes / CACHED_BYTES) / math.log(UNCACHED_BYTES / CACHED_BYTES)
        missed = np.minimum(excess, 1) ** 2
        repeated = np.minimum(self.amount * tile_counts.prod(axis=0), self.limit)
        amounts: Floats = (self.kind == _KINDS) * repeated
        amounts[Kind.PASSES] += amounts[Kind.ADDITIONS] * (edges.prod(axis=0) < MIN_BLAS_TOTAL)
        amounts[Kind.CACHED_PASSES] = amounts[Kind.PASSES] * (1 - missed)
        amounts[[Kind.PASSES, Kind.SCATTERED]] *= missed
        return amounts


_KINDS = np.arange(len(Kind))[:, None]


def work_table(job: Job) -> Floats:
    """For `WorkColumns`. It leaves out one read or write of each stored tile, which the store's
    rate covers."""
    gathers = (visit.step.op for visit in job.visits if isinstance(visit.step.op, Gathered))
    pipelines = job.finish, *(operand for gather in gathers for operand in gather.operands)
    owners = {id(step): pipeline for pipeline in pipelines for step in pipeline.steps}
    totals, limits = (defaultdict[tuple[int, ...], float](float) for _ in range(2))

    def add(works: Iterable[Work], spans: Iterable[bool], share: float) -> None:
        axes = sum(2**axis for axis, is_spanned in enumerate(spans) if is_spanned)
        for kind, amount, lengths, (rows, columns, item_bytes), limit in works:
            key = kind, axes, item_bytes, rows, columns, *(*lengths, 1, 1, 1)[:3]
            totals[key] += share * amount
            limits[key] += share * limit

    for visit in job.visits:
        works = list(_step_work(visit, owners[id(visit.step)]))
        add(works, visit.spans, visit.share)
        op = visit.step.op
        if isinstance(op, Gathered) and isinstance(op.op, Banded) and op.op.bands > 1:
            # A band that two tasks overlap is factorised by both.
            add(works, (), 0.5 / op.op.bands)
        elif isinstance(op, Gathered) and isinstance(op.op, SortBands):
            bands = op.op.bands(op.operands[0])
            add(works if bands > 2 else (), (False, True, False), 1 / bands)
    add(_storing(job.finish), (True, True, False), 1)
    rows = [(*key, limits[key], amount) for key, amount in totals.items()]
    return np.array(rows, float).reshape(-1, 10).T


def unit_seconds(machine: Machine, costs: KernelCosts) -> Floats:
    """For one of each `Kind`, on one slot."""
    slots, pass_seconds = machine.slots, machine.slots / machine.elements_per_second
    passes = 1, costs.cached_passes, costs.packing_passes, costs.exp_passes, costs.scalar_passes
    return np.array(
        [
            slots / machine.flops_per_second,
            slots / machine.sparse_rate,
            *(each * pass_seconds for each in (*passes, costs.scattered_passes)),
            slots * costs.scalar_passes * pass_seconds,
            CALL_RATIO * machine.tile_seconds,
            0,
            1,
            slots,
        ]
    )


def _step_work(visit: Visit, pipeline: Pipeline) -> Iterator[Work]:
    step, op = visit.step, visit.step.op
    if isinstance(op, Read):
        if not _is_sparse(step):
            # Its user counts this pass too.
            yield _passes(step, -1)
        return
    yield Work(Kind.CALLS, 1, step.shape)
    if isinstance(op, Generated):
        yield _passes(step, 1)
        if isinstance(op, Random):
            yield Work(Kind.SCALAR, SCALAR_FUNCTIONS[op.distribution] * entries(step))
    elif isinstance(op, TileWise):
        is_folded = bool(visit.within) and isinstance(visit.within[-1].op, Fold)
        yield from _tile_wise(step, op, pipeline, is_folded)
    elif op.op.element_operations:
        yield Work(Kind.SCALAR, op.op.element_operations * entries(op.operands[0]))
        if not _is_sparse(op.operands[0]):
            yield _passes(op.operands[0].steps[-1], 1)
    elif isinstance(op.op, Pick | Scatter):
        yield Work(Kind.SCALAR, op.op.scalar_operations(op.operands, step))
        if not _is_sparse(step):
            yield _passes(step, 3)
    elif isinstance(op.op, SemiringProduct | MaskedSemiringProduct | FirstInRank):
        yield from _without_skipped(op, _semiring_product(step, op))
    elif isinstance(op.op, NextFrontier):
        yield from _without_skipped(op, _next_frontier(step, op))
    elif isinstance(op.op, Bookkeeping):
        yield Work(Kind.CALLS, 6, step.shape)
        yield Work(Kind.SCALAR, SPARSE_ENTRY_OPERATIONS * step.flops())
        if isinstance(op.op, Settle):
            yield _passes(step, 2 * op.op.copied_share(op.operands[-1]) - 1)
    elif isinstance(op.op, Product):
        yield from _without_skipped(op, _product(visit, op))
    elif isinstance(op.op, Reduction):
        yield from _reduction(op.op, op.operands[0])
    elif isinstance(op.op, MapBlocks):
        seconds, holds_lock = op.op.timing
        yield Work(
            Kind.LOCKED_SECONDS if holds_lock else Kind.SECONDS, seconds * step.stored_shape[0]
        )
    elif isinstance(op.op, RowPass):
        yield from _row_pass(step, op.op, op.operands)
    elif isinstance(op.op, Banded):
        yield from _factorization(step, op.op, op.operands[0])
    elif isinstance(op.op, Elimination):
        yield from _elimination(step, op.op, op.operands)
    elif isinstance(op.op, Submatrix):
        return
    elif _is_sparse(step):
        yield Work(Kind.SCALAR, SPARSE_ENTRY_OPERATIONS * entries(step))
    else:
        yield _passes(step, 2)
        if any(_is_column_major(operand, operand.steps[-1]) for operand in op.operands):
            yield from _transposing(step, in_cache=False)


def _tile_wise(step: Step, op: TileWise, pipeline: Pipeline, is_folded: bool) -> Iterator[Work]:
    operands = {at: pipeline.steps[at] for at in step.operands}
    count = entries(step) if _is_sparse(step) else math.prod(step.shape)
    yield from _function(op.inner if isinstance(op, AtEntries) else op, step, count)
    if _is_sparse(step):
        yield Work(Kind.SCALAR, SPARSE_ENTRY_OPERATIONS * count * (len(operands) - 0.5))
        return
    whole = {at: each for at, each in operands.items() if each.shape == step.shape}
    in_blocks = runs_in_blocks(pipeline) and step.shape == pipeline.shape
    for at, operand in whole.items():
        # In blocks, only the first use of a source comes from memory.
        is_first = not operand.operands and step is next(
            each for each in pipeline.steps if at in each.operands
        )
        yield _passes(operand, 2 if _is_sparse(operand) else 1, in_blocks and not is_first)
    is_in_place = isinstance(op, Ufunc) and any(
        isinstance(operand.op, TileWise | Gathered)
        and operand.dtype == step.dtype
        and pipeline.steps[pipeline.last_uses[at]] is step
        for at, operand in whole.items()
    )
    if in_blocks and step is pipeline.steps[-1] and not is_folded:
        yield _passes(step, 1)
    elif not is_in_place:
        yield _passes(step, 1, in_blocks)
    if thin := [each for each in operands.values() if 1 < math.prod(each.shape) < count]:
        axis = int(not _is_column_major(pipeline, step))
        if in_blocks and all(1 < each.shape[axis] <= MAX_REPEATED_ROW for each in thin):
            yield _passes(step, 1, in_cache=True)
        else:
            # Broadcasting goes through a buffer, a row at a time.
            yield Work(Kind.SCALAR, 0.5 * count + 3 * _lines(pipeline, step))
    if len({_is_column_major(pipeline, operand) for operand in whole.values()}) > 1:
        yield from _transposing(step, in_cache=in_blocks)


def _function(op: TileWise, step: Step, count: float) -> Iterator[Work]:
    if not isinstance(op, Ufunc) or (op.name == "power" and op.constants[1] == 2):
        return
    is_narrow = step.dtype.itemsize < 8
    if op.name in VECTOR_FUNCTIONS or (op.name in ("sin", "cos") and is_narrow):
        yield Work(Kind.VECTOR, VECTOR_FUNCTIONS.get(op.name, 1.5) * count / (1 + 2 * is_narrow))
    elif op.name in SCALAR_FUNCTIONS:
        yield Work(Kind.SCALAR, SCALAR_FUNCTIONS[op.name] * count)


def _without_skipped(gathered: Gathered, works: Iterator[Work]) -> Iterator[Work]:
    """The empty tiles of a graph in parts take no work."""
    for work in works:
        if gathered.touched and gathered.inner in work.for_each_tile:
            yield work._replace(amount=work.amount * gathered.touched.filled_share)
        else:
            yield work


def _product(visit: Visit, gathered: Gathered) -> Iterator[Work]:
    step, op, inner = visit.step, gathered.op, gathered.inner
    (rows, columns), width = step.stored_shape, step.dtype.itemsize / 8
    left, right = gathered.operands[0], gathered.operands[-1]
    yield Work(Kind.CALLS, 2, (rows, inner, columns))
    if isinstance(op, MaskedSparseProduct):
        yield Work(Kind.SCALAR, LOOKUP_OPERATIONS * step.flops() / 2)
        # Each product of tiles sorts the entries of all three.
        for operand, length in zip(gathered.operands, (inner, columns, rows), strict=True):
            yield Work(Kind.SCALAR, LOOKUP_OPERATIONS * entries(operand), (length,))
        return
    if isinstance(op, MaskedProduct) and _is_sparse(left):
        yield Work(Kind.SCALAR, entries(left) * (25 + 1.5 * inner))
        yield Work(Kind.SCATTERED, entries(left) * inner, (), (*right.shape, step.dtype.itemsize))
        return
    if _is_sparse(left) and _is_sparse(right):
        yield Work(Kind.SCALAR, SPARSE_ENTRY_OPERATIONS * (step.flops() / 2 + 2 * entries(step)))
        return
    has_sparse_side = _is_sparse(left) or _is_sparse(right)
    # Each product of tiles is written, and all but the first are then added to the total. With a
    # sparse side, one of float64 is added as it is made.
    additions = 0 if has_sparse_side and step.dtype == np.float64 else 2
    is_gemm = isinstance(op, MatMul) and not has_sparse_side and blas_adds_sums(step.dtype, inner)
    adding = Kind.ADDITIONS if is_gemm else Kind.PASSES
    yield _passes(step, 1)._replace(for_each_tile=(inner,))
    yield _passes(step, additions)._replace(kind=adding, for_each_tile=(inner,))
    yield _passes(step, -additions)._replace(kind=adding)
    if has_sparse_side:
        yield from _sparse_product(step, left, right)
        return
    if isinstance(op, MaskedProduct):
        left = gathered.operands[1]
    is_gram = isinstance(op, Gram)
    flops = rows * inner * columns * (1 if is_gram and not visit.within else 2)
    yield Work(Kind.FLOPS, width * flops)
    # OpenBLAS spends twice as much on the left side.
    is_flipped = is_quicker_transposed(step.dtype, rows, inner, columns)
    on_left, on_right = (0.5, 1) if is_flipped else (1, 0.5)
    for operand, length, copies in ((left, columns, on_left), (right, rows, on_right)):
        passes = _passes(operand.steps[-1], 0.5 if is_gram else 1)._replace(for_each_tile=(length,))
        yield passes
        if min(rows, columns) > 1:
            yield Work(Kind.PACKED, copies * width * math.prod(operand.shape), (length,))


def _semiring_product(step: Step, gathered: Gathered) -> Iterator[Work]:
    """No plan knows a frontier, so this is the work of a full one."""
    (rows, columns), inner, terms = step.stored_shape, gathered.inner, step.flops() / 2
    left, right = gathered.operands[isinstance(gathered.op, MaskedProduct)], gathered.operands[-1]
    yield Work(Kind.CALLS, 6, (rows, inner, columns))
    if left.density is not None and right.density is not None:
        yield Work(Kind.SCALAR, SORTED_TERM_OPERATIONS * terms)
    elif _is_sparse(left) or _is_sparse(right):
        dense, across = (right, rows) if _is_sparse(left) else (left, columns)
        yield Work(Kind.SCALAR, EDGE_OPERATIONS * terms)
        yield Work(Kind.SCATTERED, terms, (), (1, across, step.dtype.itemsize))
        # The frontier is found again for each tile that it meets.
        yield Work(Kind.SCALAR, 2 * math.prod(dense.shape), (across,))
    elif step.density is not None:
        yield Work(Kind.SCALAR, EDGE_OPERATIONS * terms)
        yield Work(Kind.SCALAR, SORTED_TERM_OPERATIONS * entries(step), (inner,))
    else:
        yield Work(Kind.SCALAR, DENSE_TERM_OPERATIONS * rows * inner * columns)
    if step.density is None:
        yield _passes(step, 1)


def _next_frontier(step: Step, gathered: Gathered) -> Iterator[Work]:
    """The edges of a small frontier are listed and sorted. More take passes over whole tiles."""
    (rows, columns), terms = step.stored_shape, step.flops() / 2
    whole_share = min(terms / (LISTED_SHARE * rows * columns), 1)
    yield Work(Kind.CALLS, 6, (rows, columns, columns))
    yield Work(Kind.SCALAR, EDGE_OPERATIONS * terms + SORTED_TERM_OPERATIONS / 2 * entries(step))
    yield Work(Kind.SCATTERED, terms, (), (1, columns, 8))
    yield Work(Kind.SCALAR, 2 * whole_share * rows * columns, (columns,))
    yield _passes(step, 4 * whole_share)


def _sparse_product(step: Step, left: Pipeline, right: Pipeline) -> Iterator[Work]:
    """SciPy goes through the rows of the tile as it is stored, and each entry picks one row of the
    dense side or, if the tile is transposed, of the result."""
    is_left = _is_sparse(left)
    sparse, dense = (left, right) if is_left else (right, left)
    count, width = entries(sparse), dense.shape[is_left]
    rows, columns = sparse.steps[-1].stored_shape
    yield Work(Kind.SPARSE_FLOPS, 2 * count * width * step.dtype.itemsize / 8)
    yield Work(Kind.SCALAR, count * (1 if width == 1 else 2), (width,))
    # Long tiles with shorter rows are COO, which spends nothing on a row.
    most_rows = count / MIN_ENTRIES_IN_CSR_ROW if min(rows, columns) >= MIN_LONG_ROWS else math.inf
    yield Work(Kind.SCALAR, 7 * rows, (columns, width), limit=7 * most_rows)
    in_strips = pays_to_cut(rows, columns, count, width * step.dtype.itemsize)
    fetches = STRIP_SORTING_FETCHES if in_strips else width + 4
    yield Work(Kind.SCATTERED, count * fetches, (), (columns, width, step.dtype.itemsize))
    if min(dense.shape) > 1 and _is_column_major(dense, dense.steps[-1]) == is_left:
        yield from _transposing(dense.steps[-1], (sparse.shape[not is_left],))


def _reduction(op: Reduction, operand: Pipeline) -> Iterator[Work]:
    last, count = operand.steps[-1], math.prod(operand.shape)
    yield Work(Kind.CALLS, 1, operand.shape)
    if _is_sparse(operand):
        yield Work(Kind.SCALAR, entries(operand) * SPARSE_REDUCED_OPERATIONS)
        return
    yield _passes(last, 1, isinstance(op, Fold) and runs_in_blocks(operand))
    is_along_lines = _is_column_major(operand, last)
    by_line = (15 if op.name == "sum" else 35) * _lines(operand, last)
    # A fold joins short lines, or transposes them.
    most = count * (1 if is_along_lines else 0.2) if isinstance(op, Fold) else math.inf
    yield Work(Kind.SCALAR, min(by_line, most))
    if isinstance(op, Locate) and not is_along_lines:
        yield from _transposing(last, in_cache=False)
    elif last.dtype.itemsize < 8 and op.name == "sum":
        # It is cast to a wider type on the way.
        yield Work(Kind.SCALAR, 0.5 * count)


def _row_pass(step: Step, op: RowPass, operands: tuple[Pipeline, ...]) -> Iterator[Work]:
    yield Work(Kind.CALLS, 4, operands[0].shape)
    yield Work(Kind.SPARSE_FLOPS if _is_sparse(operands[0]) else Kind.FLOPS, step.flops())
    yield Work(Kind.SCALAR, op.other_operations(operands))
    for operand in operands[: op.tall]:
        if not _is_sparse(operand):
            yield _passes(operand.steps[-1], 1)


def _factorization(step: Step, op: Banded, operand: Pipeline) -> Iterator[Work]:
    """LAPACK works on narrow panels, a column at a time, between its products."""
    elements, columns = math.prod(operand.shape), operand.shape[1]
    panel_operations = min(math.sqrt(columns), 10) * elements
    yield Work(Kind.FLOPS, 1.2 * step.flops() * step.dtype.itemsize / 8)
    if isinstance(op, BandR | BandQ) and op.bands > 1 and columns <= MAX_LOCKING_COLUMNS:
        yield Work(Kind.LOCKED, 2 * panel_operations)
        yield Work(Kind.SCALAR, (op.copies - 2) * panel_operations)
    else:
        yield Work(Kind.SCALAR, op.copies * panel_operations)


def blas_slowdown(op: Elimination) -> float:
    """Against a product of as many flops."""
    return SUBSTITUTION_SLOWDOWN if isinstance(op, Substitute) else 1


def _elimination(step: Step, op: Elimination, operands: tuple[Pipeline, ...]) -> Iterator[Work]:
    """Each product of two tiles reads and packs both, and adds to a third in place."""
    rows, columns = step.shape
    yield Work(Kind.FLOPS, blas_slowdown(op) * step.flops())
    yield _passes(step, 2)
    widths = [columns] if isinstance(op, Substitute) else [x.shape[1] for x in operands[1::2]]
    share = 0.5 if isinstance(op, Substitute) else 1
    for inner, count in Counter(widths).items():
        yield Work(Kind.CALLS, 2 * share * count, (rows, inner, columns))
        for length, other in ((rows, columns), (columns, rows)):
            elements = share * count * length * inner
            yield Work(Kind.PASSES, elements, (other,), (length, inner, step.dtype.itemsize))
            yield Work(Kind.PACKED, 0.75 * elements, (other,))


def _storing(pipeline: Pipeline) -> Iterator[Work]:
    if not _is_sparse(last := pipeline.steps[-1]):
        yield _passes(last, -1)
        if _is_column_major(pipeline, last):
            yield from _transposing(last)


def _passes(step: Step, times: float, in_cache: bool = False) -> Work:
    item_bytes = step.dtype.itemsize
    amount = times * math.prod(step.shape) * item_bytes / 8
    if in_cache:
        return Work(Kind.PASSES, amount)
    return Work(Kind.PASSES, amount, (), (min(step.shape), max(step.shape), item_bytes))


def _transposing(
    step: Step, for_each_tile: tuple[int, ...] = (), in_cache: bool = True
) -> Iterator[Work]:
    count = math.prod(step.shape)
    yield Work(Kind.SCALAR, count, for_each_tile)
    if not in_cache:
        yield Work(Kind.SCATTERED, 3 * count, for_each_tile, (*step.shape, step.dtype.itemsize))


def _lines(pipeline: Pipeline, step: Step) -> int:
    """How often NumPy starts its innermost loop."""
    return step.shape[_is_column_major(pipeline, step)] if min(step.shape) > 1 else 1


def _is_column_major(pipeline: Pipeline, step: Step) -> bool:
    """A transpose is a view, and NumPy keeps the order that all operands share."""
    if min(step.shape) == 1:
        return False
    orders: list[bool] = []
    for each in pipeline.steps:
        if each.operands:
            whole = (at for at in each.operands if pipeline.steps[at].shape == each.shape)
            orders.append({orders[at] for at in whole} == {True})
        else:
            orders.append(each.transposed != _is_dense_times_sparse(each))
        if each is step:
            break
    return orders[-1]


def _is_dense_times_sparse(step: Step) -> bool:
    """SciPy computes the transpose of such a product."""
    if not (isinstance(step.op, Gathered) and isinstance(step.op.op, Product)):
        return False
    return _is_sparse(step.op.operands[-1]) and not _is_sparse(step.op.operands[0])


def _is_sparse(matrix: Sized) -> bool:
    return fill(matrix) <= MAX_SPARSE_DENSITY and min(matrix.shape) > 1
