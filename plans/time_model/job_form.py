"""All that the time model sees of a job. The jobs of an unrolled loop share one form, and so share
the model's work."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from cumulon.plans.ir.expression import Sized, entries, fill
from cumulon.plans.ir.leaves import Generated
from cumulon.plans.lowering.jobs import (
    COLUMNS,
    INNER,
    ROWS,
    Gathered,
    Job,
    JobAxes,
    Read,
    Size,
    Step,
    Visit,
)
from cumulon.plans.lowering.template import Template
from cumulon.plans.operators.factorizations import Banded
from cumulon.plans.operators.graphs.frontiers import NextFrontier
from cumulon.plans.operators.graphs.independent_sets import FirstInRank
from cumulon.plans.operators.graphs.semirings import MaskedSemiringProduct, SemiringProduct
from cumulon.plans.operators.indexed.picks import Pick
from cumulon.plans.operators.indexed.scatters import Scatter
from cumulon.plans.operators.ordering.sorts import SortBands
from cumulon.plans.operators.ordering.summaries import Summary
from cumulon.plans.operators.panels.elimination import Elimination, Residual, Substitute
from cumulon.plans.operators.panels.mosaics import Submatrix
from cumulon.plans.operators.products import Product
from cumulon.plans.operators.row_passes import RowPass, RowSum
from cumulon.plans.operators.sparsify import PIECE_EDGE
from cumulon.plans.time_model.kernel_work import blas_slowdown, work_table
from cumulon.tiles.caching import cached_property
from cumulon.tiles.grid import Floats, Shape
from cumulon.tiles.kernels.blocked_factors import useful_cores
from cumulon.tiles.sparse import MAX_SPARSE_DENSITY, bytes_per_element

ONE_TILE = -1


class StepForm(NamedTuple):
    shape: Shape
    element_bytes: float
    axes: JobAxes
    spans: tuple[bool, ...]
    share: float
    read: int | None
    """Its place in `Job.reads`, if it is read from a store."""
    passes_per_element: float
    is_gathered: bool
    stays_for_round: bool
    """It is computed, and a product uses it more than once."""
    round_axis: int | None
    round_share: float
    """Along that job axis, a round holds only this share of it, and a tile at either end."""
    blas_flops: float = 0
    sparse_flops: float = 0
    passes: float = 0
    band_overlap: float = 0
    workspace_bytes: float = 0
    column_bytes: float = 0
    """More workspace, for each column of a tile."""
    held_edge: float = math.inf
    """Of the most that it makes of a tile at once."""
    is_passing: bool = False
    """It is read into memory that is counted for another step."""


class StepColumns(NamedTuple):
    """A step as plain numbers, or many as arrays. A set of job axes has a bit for each."""

    rows: Any
    columns: Any
    row_axis: Any
    column_axis: Any
    axes: Any
    spanned_axes: Any
    repeats: Any
    share: Any
    element_bytes: Any
    passes_per_element: Any
    blas_flops: Any
    sparse_flops: Any
    passes: Any
    band_overlap: Any
    workspace_bytes: Any
    column_bytes: Any
    held_edge: Any
    held_rounds: Any
    panel_row_share: Any
    panel_column_share: Any
    """Of each side, the most that a round holds. Or else `ONE_TILE`."""

    @classmethod
    def of(cls, step: StepForm, repeats: int, on_primary: bool) -> "StepColumns":
        row_axis, column_axis = (0 if axis is None else 2**axis for axis in step.axes)
        row_share, column_share = (_panel_share(step, axis) for axis in step.axes)
        # One round of tiles is in use while the next is fetched.
        rounds_of_a_read = 0 if step.is_passing else 1 if on_primary else 2
        return cls(
            *step.shape,
            row_axis=row_axis,
            column_axis=column_axis,
            axes=row_axis | column_axis,
            spanned_axes=sum(2**axis for axis, spans in enumerate(step.spans) if spans),
            repeats=repeats,
            share=step.share,
            element_bytes=step.element_bytes,
            passes_per_element=step.passes_per_element,
            blas_flops=step.blas_flops,
            sparse_flops=step.sparse_flops,
            passes=step.passes,
            band_overlap=step.band_overlap,
            workspace_bytes=step.workspace_bytes,
            column_bytes=step.column_bytes,
            held_edge=step.held_edge,
            held_rounds=step.stays_for_round if step.read is None else rounds_of_a_read,
            panel_row_share=row_share,
            panel_column_share=column_share,
        )


class JobColumns(NamedTuple):
    """A job as plain numbers, or many as arrays."""

    rows: Any
    columns: Any
    inner: Any
    element_bytes: Any
    fill: Any
    is_symmetric: Any
    held_blocks: Any
    packed_per_row: Any
    packed_per_column: Any
    """The stored elements in a row of its products' left sides, and a column of their right."""


@dataclass(frozen=True)
class JobForm:
    shape: Shape
    inner: int
    element_bytes: float
    fill: float
    fixed: tuple[int | None, ...]
    """The groups along each axis, where the model has no choice."""
    on_primary: bool
    is_symmetric: bool
    held_blocks: int
    products: tuple[tuple[int, float, float], ...]
    """The inner length of each, and the fill of its two sides."""
    reads: int
    steps: tuple[tuple[StepForm, int], ...] = field(hash=False)
    kernels: tuple[object, ...] = field(hash=False)
    """What else tells its kernels from those of another job."""
    example: Job = field(compare=False, repr=False)

    @classmethod
    def of(cls, job: Job) -> "JobForm":
        places = {matrix: place for place, matrix in enumerate(job.reads)}
        flipped = {id(step.op) for step in job.finish.steps if step.transposed}
        last, passing = job.finish.steps[-1], _passing_steps(job)
        steps = (_step_form(visit, places, flipped, passing) for visit in job.visits)
        blocks = len(job.gathers) + (bool(job.gathers) and not job.bare)
        return cls(
            shape=job.shape,
            inner=job.inner,
            element_bytes=bytes_per_element(last.dtype, last.density),
            fill=_stored_fill(last),
            fixed=job.fixed_split or _useful_groups(job),
            on_primary=job.on_primary,
            is_symmetric=job.is_symmetric,
            held_blocks=blocks * (1 + job.is_symmetric),
            products=tuple(product for gather in job.gathers for product in _products(gather)),
            reads=len(places),
            steps=tuple(Counter(steps).items()),
            kernels=tuple(_kernel(visit.step) for visit in job.visits),
            example=job,
        )

    @cached_property
    def packing_products(self) -> tuple[tuple[int, float, float], ...]:
        """A product with a vector streams its matrix once, which the read has paid for."""
        return self.products if min(self.shape) > 1 else ()

    @cached_property
    def job_columns(self) -> JobColumns:
        return JobColumns(
            *self.shape,
            inner=self.inner,
            element_bytes=self.element_bytes,
            fill=self.fill,
            is_symmetric=self.is_symmetric,
            held_blocks=self.held_blocks,
            packed_per_row=sum(length * left for length, left, _ in self.packing_products),
            packed_per_column=sum(length * right for length, _, right in self.packing_products),
        )

    @cached_property
    def step_columns(self) -> Floats:
        """By field of `StepColumns`, and by step."""
        return np.array([StepColumns.of(*each, self.on_primary) for each in self.steps], float).T

    @cached_property
    def useful_cores(self) -> float:
        """How many its one task can keep busy."""
        op = self.example.bare
        return useful_cores(self.shape[0]) if isinstance(op, Banded) and op.is_blocked else 1

    @cached_property
    def work_table(self) -> Floats:
        """Only a profile with `kernel_costs` needs it."""
        return work_table(self.example)


_KNOWN: WeakKeyDictionary[Template, list[JobForm]] = WeakKeyDictionary()


def job_forms(template: Template) -> list[JobForm]:
    """Equal forms are the same object, so that cache look-ups are fast."""
    if template not in _KNOWN:
        forms: dict[JobForm, JobForm] = {}
        _KNOWN[template] = [forms.setdefault(form, form) for form in map(JobForm.of, template.jobs)]
    return _KNOWN[template]


def _useful_groups(job: Job) -> tuple[int | None, ...]:
    """Along an axis with 1, tasks would all do the same work."""
    op = job.bare
    is_one_sort = isinstance(op, SortBands) and op.bands(job.gathers[0].operands[0]) <= 2
    rows = 1 if isinstance(op, RowSum | Summary) or is_one_sort else None
    return rows, 1 if isinstance(op, Banded | RowPass | Substitute) else None, job.inner_groups


def _products(gather: Gathered) -> list[tuple[int, float, float]]:
    if isinstance(gather.op, Residual):
        return [(left.shape[1], 1, 1) for left in gather.operands[1::2]]
    if isinstance(gather.op, Product):
        return [(gather.inner, _stored_fill(gather.operands[0]), _stored_fill(gather.operands[-1]))]
    return []


def _passing_steps(job: Job) -> set[int]:
    """By their ids: the steps of `Gather.passing` operands, and of their submatrices."""
    steps: list[Step] = []
    for visit in job.visits:
        if isinstance(gather := visit.step.op, Gathered):
            passing = gather.op.passing(gather.operands)
            steps += (s for at, o in enumerate(gather.operands) if at in passing for s in o.steps)
    parts = [s.op for s in steps if isinstance(s.op, Gathered) and isinstance(s.op.op, Submatrix)]
    return {*map(id, steps), *(id(step) for each in parts for step in each.operands[0].steps)}


def _step_form(
    visit: Visit, places: dict[int, int], flipped: set[int], passing: set[int]
) -> StepForm:
    step, op, within, share = visit.step, visit.step.op, visit.within, visit.share
    if visit.crop:
        share *= math.prod(step.shape) / max(math.prod(visit.crop), 1)
    form = StepForm(
        shape=visit.extent,
        element_bytes=bytes_per_element(step.dtype, step.density),
        axes=visit.axes,
        spans=visit.spans,
        share=share,
        read=places[op.matrix] if isinstance(op, Read) else None,
        passes_per_element=op.passes if isinstance(op, Generated) else _stored_fill(step),
        is_gathered=bool(within),
        stays_for_round=visit.ends_operand
        and isinstance(within[-1].op, Product | Banded | RowPass),
        round_axis=COLUMNS if within and id(within[0]) in flipped else ROWS,
        round_share=within[0].op.round_share if within else 1,
        held_edge=PIECE_EDGE if visit.is_in_pieces else math.inf,
        is_passing=id(step) in passing,
    )
    feeds_blas = visit.ends_operand and isinstance(within[-1].op, Product) and step.density is None
    if isinstance(op, Read) and feeds_blas and any(1 in o.shape for o in within[-1].operands):
        return form._replace(passes_per_element=0)
    if not isinstance(op, Gathered):
        return form
    result = Size(step.stored_shape, step.density)
    if isinstance(op.op, Submatrix):
        return form._replace(passes_per_element=0, stays_for_round=False)
    if isinstance(op.op, Elimination):
        return form._replace(blas_flops=blas_slowdown(op.op) * step.flops())
    if isinstance(op.op, Banded):
        return form._replace(
            blas_flops=_lapack_slowdown(op) * step.flops(),
            band_overlap=1 / op.op.bands,
            workspace_bytes=8 * op.op.copies * _elements(op) / op.op.bands,
        )
    if isinstance(op.op, RowPass):
        is_dense = _stored_fill(op.operands[0]) == 1
        return form._replace(
            blas_flops=is_dense * step.flops(),
            sparse_flops=(not is_dense) * step.flops(),
            passes=op.op.other_operations(op.operands),
            workspace_bytes=op.op.workspace_bytes(op.operands, result),
        )
    if isinstance(op.op, Pick | Scatter):
        return form._replace(passes=visit.repeats * op.op.scalar_operations(op.operands, result))
    if op.op.element_operations:
        return form._replace(
            passes=visit.repeats * (1 + op.op.element_operations) * entries(op.operands[0]),
            band_overlap=1 / op.op.bands(op.operands[0]) if isinstance(op.op, SortBands) else 0,
            column_bytes=op.op.column_bytes,
        )
    if isinstance(op.op, SemiringProduct | MaskedSemiringProduct | NextFrontier | FirstInRank):
        return form._replace(passes=visit.repeats * step.flops())
    has_sparse_tiles = isinstance(op.op, Product) and min(map(_stored_fill, op.operands)) < 1
    if isinstance(op.op, Product) and not has_sparse_tiles:
        dense = [Size(operand.shape, None) for operand in op.operands]
        return form._replace(blas_flops=visit.repeats * op.op.flops(dense, result))
    flops = visit.repeats * step.flops()
    return form._replace(sparse_flops=flops) if has_sparse_tiles else form._replace(passes=flops)


def _kernel(step: Step) -> tuple[object, ...]:
    op = step.op.op if isinstance(step.op, Gathered) else step.op
    name = getattr(op, "name", None) or getattr(op, "distribution", None)
    return type(op), name, step.operands, step.transposed, getattr(op, "timing", None)


def _panel_share(step: StepForm, axis: int | None) -> float:
    if axis == INNER or not step.is_gathered:
        return ONE_TILE
    return step.round_share if axis == step.round_axis else 1


def _lapack_slowdown(gathered: Gathered) -> float:
    """Against a product. QR was measured at 12 times on 10 columns, and 1.6 times on 1,000."""
    return 1.5 + 120 / max(gathered.operands[0].shape[1], 1)


def _stored_fill(matrix: Sized) -> float:
    return fill(matrix) if fill(matrix) <= MAX_SPARSE_DENSITY else 1


def _elements(gathered: Gathered) -> int:
    return sum(math.prod(operand.shape) for operand in gathered.operands)
