"""A job: what every one of its tasks computes, whatever the tiling and the split."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cumulon.plans.ir.expression import Operator
from cumulon.plans.ir.leaves import Generated
from cumulon.plans.lowering.touched import Touched
from cumulon.plans.operators.factorizations import Banded
from cumulon.plans.operators.gather import Access, Axis, Contraction, Frame, Gather, Tiled
from cumulon.plans.operators.iterations import PerIteration, Window
from cumulon.plans.operators.panels.mosaics import Submatrix
from cumulon.plans.operators.products import Gram, Product
from cumulon.plans.operators.reductions import Reduction
from cumulon.plans.operators.row_passes import RowSum
from cumulon.plans.operators.sparsify import Sparsify
from cumulon.plans.operators.tilewise import TileWise, ZeroSets
from cumulon.tiles.caching import cached_property
from cumulon.tiles.grid import Shape, Tiling
from cumulon.tiles.kernels.elementwise import OnInfinity
from cumulon.tiles.kernels.merge import Merge, WideSum
from cumulon.tiles.kernels.ordering.leaders import LeadersOfParts
from cumulon.tiles.pickled_once import PickledOnce

ROWS, COLUMNS, INNER = range(3)
"""A job's axes, in the order of a split."""
JobAxes = tuple[int | None, int | None]
"""Which of them a matrix's rows and columns follow. Every task needs all of an axis with None."""

REDUCING_RATIO = 16
"""A product whose inner axis is this much longer than its result counts as a reduction."""


@dataclass(frozen=True)
class Read:
    """A tile of a stored matrix."""

    matrix: int


@dataclass(frozen=True)
class Gathered:
    """A tile of a gather. In a job's own pipeline it is computed for a whole block of tiles; in
    another gather it is computed tile by tile."""

    op: Gather
    operands: tuple["Pipeline", ...]
    touched: Touched | None = None
    """If an operand is a graph in parts, whose empty tiles are skipped."""

    @cached_property
    def inner(self) -> int:
        return self.op.inner(self.operands)


class Size(NamedTuple):
    shape: Shape
    density: float | None


class Work(NamedTuple):
    op: Operator
    operands: tuple[Size, ...]
    result: Size


@dataclass(frozen=True)
class Step:
    op: Read | Gathered | Generated | TileWise
    operands: tuple[int, ...]
    """Earlier steps."""
    shape: Shape
    """As the pipeline sees it: after `transposed`, before broadcasting."""
    dtype: np.dtype[Any]
    density: float | None
    transposed: bool
    origin: str
    zero_sets: ZeroSets = ()
    on_infinity: OnInfinity | None = None

    @property
    def stored_shape(self) -> Shape:
        return (self.shape[1], self.shape[0]) if self.transposed else self.shape

    @property
    def work(self) -> Work | None:
        """None for a step that only reads or generates."""
        result = Size(self.stored_shape, self.density)
        if isinstance(self.op, Gathered):
            sizes = tuple(Size(operand.shape, operand.density) for operand in self.op.operands)
            return Work(self.op.op, sizes, result)
        return Work(self.op, (), result) if isinstance(self.op, TileWise) else None

    def flops(self) -> float:
        return work.op.flops(work.operands, work.result) if (work := self.work) else 0

    def frame(self, tiling: Tiling, parts: int = 1, iterations: tuple[int, ...] = ()) -> Frame:
        assert isinstance(self.op, Gathered)
        ends = (operand.steps[-1] for operand in self.op.operands)
        return Frame(
            Tiled(tiling.grid(self.stored_shape), self.dtype, self.density is not None),
            tuple(
                Tiled(tiling.grid(end.shape), end.dtype, end.density is not None) for end in ends
            ),
            tiling.count(self.op.inner),
            parts,
            iterations,
        )


@dataclass(frozen=True)
class Pipeline:
    """Steps that turn matching tiles into one tile, the last step's, storing nothing between."""

    steps: tuple[Step, ...]

    @property
    def shape(self) -> Shape:
        return self.steps[-1].shape

    @property
    def density(self) -> float | None:
        return self.steps[-1].density

    @cached_property
    def sources(self) -> list[tuple[int, Step]]:
        """The steps without operands, and their positions."""
        return [(at, step) for at, step in enumerate(self.steps) if not step.operands]

    @cached_property
    def last_uses(self) -> dict[int, int]:
        return {used: at for at, step in enumerate(self.steps) for used in step.operands}

    @cached_property
    def discardable(self) -> set[int]:
        """The steps whose values reach the result only through branches of `where`."""
        needed = {len(self.steps) - 1}
        for at, step in reversed(list(enumerate(self.steps))):
            if at in needed and isinstance(op := step.op, TileWise):
                needed.update(o for side, o in enumerate(step.operands) if side not in op.branches)
        return set(range(len(self.steps))) - needed

    def spans(self, step: Step) -> tuple[bool, bool]:
        """For rows and columns: False where `step` is broadcast."""
        return step.shape[0] == self.shape[0], step.shape[1] == self.shape[1]

    def axes_of(self, step: Step, axes: JobAxes) -> JobAxes:
        """The job axes of a step's `stored_shape`, given the pipeline's."""
        rows, columns = (
            a if spans else None for a, spans in zip(axes, self.spans(step), strict=True)
        )
        return (columns, rows) if step.transposed else (rows, columns)

    @cached_property
    def memo(self) -> dict[object, Any]:
        """For what a node works out from the steps. It stays in its own process."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {"steps": self.steps}


class Visit(NamedTuple):
    """A step, and how it is divided among the job's tasks."""

    step: Step
    axes: JobAxes
    """The job axes that its `stored_shape` follows."""
    share: float
    """The share of the matrix that this visit stands for."""
    within: tuple[Gathered, ...]
    ends_operand: bool
    crop: Shape | None = None
    """Of its `stored_shape`, the rectangle that is used, if that is not all. `share` counts it."""

    @property
    def extent(self) -> Shape:
        return self.crop or self.step.stored_shape

    @property
    def spans(self) -> tuple[bool, ...]:
        """Tasks that differ only along the other axes repeat the step."""
        sweeps = isinstance(self.step.op, Gathered) and not self.within
        return ROWS in self.axes, COLUMNS in self.axes, INNER in self.axes or sweeps

    @property
    def is_in_pieces(self) -> bool:
        """Whether it is a dense step of which a task holds only a piece of a large tile."""
        is_dense_step = self.step.density is None and not isinstance(self.step.op, Read)
        return is_dense_step and any(isinstance(each.op, Sparsify) for each in self.within)

    @property
    def repeats(self) -> float:
        """A factor on the step's flops. A nested symmetric product computes both triangles."""
        op = self.step.op
        is_nested_gram = self.within and isinstance(op, Gathered) and isinstance(op.op, Gram)
        return 2 * self.share if is_nested_gram else self.share


@dataclass(frozen=True)
class Job(PickledOnce):
    number: int
    """From 1."""
    output: int
    finish: Pipeline
    runs: int = 1
    """How often it is expected to run, if it is in a loop."""
    iterations: tuple[int, ...] = ()
    """The iteration of each loop around it, from 1, if its result depends on that."""
    inner_groups: int | None = None
    """For a sum over the parts of a graph: it leaves a partial result for each."""

    def in_iteration(self, iterations: Sequence[int]) -> "Job":
        if not self._depends_on_iteration:
            return self
        job = replace(self, iterations=tuple(iterations))
        # Working these out again would take longer than a small job does.
        vars(job).update(visits=self.visits, flops=self.flops, window=self.window)
        return job

    @cached_property
    def _depends_on_iteration(self) -> bool:
        return bool(self.window) or any(isinstance(v.step.op, PerIteration) for v in self.visits)

    @cached_property
    def window(self) -> Window | None:
        """If the job cuts other rows out of one stored matrix in each iteration."""
        return self.bare if isinstance(self.bare, Window) else None

    @property
    def shape(self) -> Shape:
        return self.finish.shape

    @cached_property
    def gathers(self) -> list[Gathered]:
        return [step.op for step in self.finish.steps if isinstance(step.op, Gathered)]

    @property
    def bare(self) -> Gather | None:
        """The gather that is all the job does, if so."""
        return self.gathers[0].op if self.gathers and len(self.finish.steps) == 1 else None

    @property
    def merge(self) -> Merge | None:
        """Only a bare gather can leave partial results: nothing has to be done with the total."""
        step = self.finish.steps[0]
        if not self.bare or (step.transposed and isinstance(self.bare.merge, LeadersOfParts)):
            return None
        if self.gathers[0].touched:
            # Partial results would be whole vectors, however few entries they had.
            return None
        if self.bare.merge != "add":
            return self.bare.merge
        if step.dtype.kind in "iu" or self.bare.working_dtype(step.dtype) != step.dtype:
            return WideSum(step.dtype, step.origin, step.transposed)
        return "add"

    @property
    def inner(self) -> int:
        """The length of the axis that partial results split, or 1."""
        return self.gathers[0].inner if self.merge else 1

    @cached_property
    def on_primary(self) -> bool:
        return bool(self.bare and self.bare.on_primary)

    @property
    def is_symmetric(self) -> bool:
        """Then a tile and its mirror image belong in one task."""
        return any(isinstance(gather.op, Gram) for gather in self.gathers)

    @cached_property
    def is_reduction(self) -> bool:
        """Its result stands for much more work than its size suggests."""
        if isinstance(self.bare, Product):
            return self.inner >= REDUCING_RATIO * max(self.shape)
        return any(isinstance(gather.op, Reduction | Banded | RowSum) for gather in self.gathers)

    @property
    def fixed_split(self) -> tuple[int, int, int] | None:
        if self.on_primary:
            return 1, 1, 1
        return self.bare.fixed_split if isinstance(self.bare, Product) else None

    def tile_counts(self, tiling: Tiling) -> tuple[int, int, int]:
        """The most groups that a split can have."""
        return *tiling.grid(self.shape).counts, tiling.count(self.inner)

    @cached_property
    def flops(self) -> int:
        return round(sum(visit.repeats * visit.step.flops() for visit in self.visits))

    @cached_property
    def reads(self) -> tuple[int, ...]:
        """The stored matrices that the job reads."""
        ops = (visit.step.op for visit in self.visits)
        return tuple(dict.fromkeys(op.matrix for op in ops if isinstance(op, Read)))

    @cached_property
    def placing_reads(self) -> tuple[int, ...]:
        """Those near which its tasks should run."""
        if self.bare is None or (side := self.bare.placing_operand) is None:
            return self.reads
        steps = self.gathers[0].operands[side].steps
        return tuple(step.op.matrix for step in steps if isinstance(step.op, Read))

    @cached_property
    def aligned_reads(self) -> tuple[tuple[int, Shape, JobAxes], ...] | None:
        """Each read's matrix, shape and axes; None if some gather's tiles do not line up."""
        gathers = (gather for visit in self.visits for gather in visit.within)
        if any(gather.touched or not isinstance(gather.op, Contraction) for gather in gathers):
            return None
        reads = ((v.step.op, v.step.stored_shape, v.axes) for v in self.visits)
        return tuple(dict.fromkeys((op.matrix, s, a) for op, s, a in reads if isinstance(op, Read)))

    @cached_property
    def visits(self) -> list[Visit]:
        """Every step, except reads of tiles that the task has already fetched."""
        visits = list(_visit(self.finish, (ROWS, COLUMNS), 1, ()))
        whole_reads: defaultdict[tuple[int, int], list[Visit]] = defaultdict(list)
        for visit in visits:
            if isinstance(visit.step.op, Read) and visit.within[1:] and visit.share == 1:
                whole_reads[id(visit.within[0]), visit.step.op.matrix].append(visit)

        def is_already_fetched(visit: Visit) -> bool:
            if not isinstance(visit.step.op, Read) or not visit.within:
                return False
            return any(
                len(other.within) > len(visit.within)
                and all(a in (None, b) for a, b in zip(other.axes, visit.axes, strict=True))
                for other in whole_reads.get((id(visit.within[0]), visit.step.op.matrix), ())
            )

        return [visit for visit in visits if not is_already_fetched(visit)]


def operand_axes(access: Access, axes: JobAxes, inner: int | None) -> JobAxes:
    """The job axes of an operand, given those of its gather's result and inner axis."""
    follows = {Axis.ROWS: axes[0], Axis.COLUMNS: axes[1], Axis.INNER: inner, Axis.WHOLE: None}
    return follows[access.rows], follows[access.columns]


def _visit(
    pipeline: Pipeline,
    axes: JobAxes,
    share: float,
    within: tuple[Gathered, ...],
    crop: Shape | None = None,
) -> Iterator[Visit]:
    for step in pipeline.steps:
        own = pipeline.axes_of(step, axes)
        part = crop and (min(crop[0], step.shape[0]), min(crop[1], step.shape[1]))
        part = part[::-1] if part and step.transposed else part
        if isinstance(gathered := step.op, Gathered):
            for access in gathered.op.accesses(gathered.operands):
                yield from _visit(
                    gathered.operands[access.operand],
                    operand_axes(access, own, None if within else INNER),
                    share * access.share,
                    (*within, gathered),
                    _crop_of(access, step, part),
                )
        used = share * math.prod(part) / max(math.prod(step.shape), 1) if part else share
        is_last = bool(within) and step is pipeline.steps[-1]
        yield Visit(step, own, used, within, is_last, part)


def _crop_of(access: Access, step: Step, crop: Shape | None) -> Shape | None:
    """How much of an operand a gather needs for that much of its result."""
    assert isinstance(step.op, Gathered)
    if isinstance(step.op.op, Submatrix):
        return step.stored_shape
    if crop is None:
        return None
    lengths = {Axis.ROWS: crop[0], Axis.COLUMNS: crop[1]}
    rows, columns = step.op.operands[access.operand].shape
    return lengths.get(access.rows, rows), lengths.get(access.columns, columns)
