"""The plan template: a program as stored matrices, the jobs between them, and their loops."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.ir.expression import Sized
from cumulon.plans.ir.leaves import Input
from cumulon.plans.ir.sketches import Sketch
from cumulon.plans.lowering.jobs import Gathered, Job
from cumulon.plans.operators.gather import Contraction
from cumulon.tiles.caching import cached_property
from cumulon.tiles.formats.graph_parts.sources import OrderedGraph
from cumulon.tiles.grid import Floats, Shape
from cumulon.tiles.parts import PartGraph
from cumulon.tiles.sparse import stored_bytes

SMALL_RESULT_BYTES = 64 * 2**10
MAX_UNSYNCED_JOBS = 32
"""A run adds a sync of its own once a recovery could have to repeat this many jobs."""


@dataclass(frozen=True)
class StoredMatrix:
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    density: float | None
    origin: str
    runs: int = 1

    @cached_property
    def nbytes(self) -> int:
        return stored_bytes(self.shape, self.dtype, self.density)


@dataclass(frozen=True)
class LoopBlock:
    """The matrices that carry a loop's state. Its variables and results only name others."""

    variables: tuple[int, ...]
    initial: tuple[int, ...]
    following: tuple[int, ...]
    verdict: int | None
    """The matrix that holds the stop condition."""
    results: dict[int, int]
    """By the slots of `LoopResult`."""
    max_iter: int
    expected_iter: int
    deadline_iter: int
    """The iterations that a deadline allows for."""
    origin: str
    warning: str | None = None
    """The warning's text, if the loop is a `Tally`."""


class LoopStart(NamedTuple):
    loop: LoopBlock


class LoopEnd(NamedTuple):
    loop: LoopBlock
    start: int
    """The position of its `LoopStart`."""


Instruction = Job | LoopStart | LoopEnd


@dataclass(frozen=True, eq=False)
class Template:
    """Matrices are numbered from 0: the inputs, each job's output in turn, then those of loops."""

    matrices: tuple[StoredMatrix, ...]
    inputs: tuple[Input, ...]
    script: tuple[Instruction, ...]
    """Positions count from 1, so without loops they are the job numbers."""
    outputs: dict[str, int]
    fingerprint: str
    """A hash of the operations, shapes and dtypes as written."""
    densities: tuple[float | None, ...]
    """The inputs' densities. With the fingerprint, they determine the jobs."""
    structure: str
    """A fingerprint of the jobs."""
    rewrites: tuple[str, ...]
    sketches: tuple[Sketch, ...]
    """For the sparse matrices whose entries may crowd into a few tiles."""
    cache_key: bytes | None = None
    """Templates with the same one differ only in their inputs' data."""
    for_small_nodes: "Callable[[], Template] | None" = field(default=None, compare=False)
    """Compiles the same program to slower jobs that need less memory, if there are such."""

    @cached_property
    def jobs(self) -> tuple[Job, ...]:
        return tuple(step for step in self.script if isinstance(step, Job))

    @cached_property
    def job_runs(self) -> Floats:
        return np.array([job.runs for job in self.jobs], float)

    @cached_property
    def job_passes(self) -> Floats:
        """How often each job goes over what it reads. A window takes many runs to do so once."""
        shares = [job.visits[0].share if job.window else 1 for job in self.jobs]
        return self.job_runs * shares

    @cached_property
    def windowed(self) -> set[int]:
        """The matrices that windows read."""
        return {job.reads[0] for job in self.jobs if job.window}

    @cached_property
    def loops(self) -> list[LoopBlock]:
        return [step.loop for step in self.script if isinstance(step, LoopStart)]

    @cached_property
    def parts(self) -> dict[int, PartGraph]:
        """Of the graphs that are read in parts, by their length. Of two, the first counts."""
        sources = (leaf.source for leaf in reversed(self.inputs))
        return {each.shape[0]: each.parts for each in sources if isinstance(each, OrderedGraph)}

    @property
    def flops(self) -> int:
        return sum(job.flops * job.runs for job in self.jobs)

    @cached_property
    def sizes(self) -> dict[Shape, float | None]:
        """The shapes of all that tasks hold whole tiles of, stored or not, each at its densest."""
        sizes: dict[Shape, float | None] = {}
        steps = (v.step for job in self.jobs for v in job.visits if not v.is_in_pieces)
        everything: list[Sized] = [*self.matrices, *steps]
        for sized in everything:
            known, density = sizes.get(sized.shape, 0), sized.density
            sizes[sized.shape] = None if known is None or density is None else max(known, density)
        return sizes

    @cached_property
    def tracked_shapes(self) -> set[Shape]:
        """Those of which the driver has a mask of all tiles: the stored matrices, and the two sides
        of a gather that lists the tiles that it needs."""
        shapes = {matrix.shape for matrix in self.matrices}
        for step in (visit.step for job in self.jobs for visit in job.visits):
            if isinstance(step.op, Gathered) and not isinstance(step.op.op, Contraction):
                shapes |= {step.shape, *(operand.shape for operand in step.op.operands)}
        return shapes

    @cached_property
    def has_sparse(self) -> bool:
        steps = (visit.step for job in self.jobs for visit in job.visits)
        everything: list[Sized] = [*self.matrices, *steps]
        return any(sized.density is not None for sized in everything)

    @cached_property
    def lengths(self) -> list[int]:
        shapes = (visit.step.shape for job in self.jobs for visit in job.visits)
        return sorted({length for shape in (*self.sizes, *shapes) for length in shape})

    @cached_property
    def lifetimes(self) -> list[tuple[int, int]]:
        """For each matrix, the position that makes it and the last that needs it. A loop needs what
        it reads from outside until its end, and an output is needed past the last position."""
        made, last = [0] * len(self.matrices), [0] * len(self.matrices)
        loops_needs: list[set[int]] = []
        for position, step in enumerate(self.script, 1):
            if isinstance(step, Job):
                reads, makes = set(step.reads), [step.output]
            elif isinstance(step, LoopStart):
                reads, makes = set(step.loop.initial), list(step.loop.variables)
            else:
                loop = step.loop
                reads = {matrix for matrix in loops_needs.pop() if made[matrix] < step.start}
                reads |= {*loop.following, *([] if loop.verdict is None else [loop.verdict])}
                makes = list(loop.results.values())
            for matrix in makes:
                made[matrix] = position
            for matrix in (*makes, *reads):
                last[matrix] = position
            if loops_needs:
                loops_needs[-1] |= reads
            if isinstance(step, LoopStart):
                loops_needs.append(set())
        for matrix in self.outputs.values():
            last[matrix] = len(self.script) + 1
        return list(zip(made, last, strict=True))

    @cached_property
    def lifetime_columns(self) -> NDArray[np.intp]:
        """`lifetimes` as two arrays."""
        return np.array(self.lifetimes, np.intp).T

    @cached_property
    def matrix_bytes(self) -> Floats:
        return np.array([matrix.nbytes for matrix in self.matrices], float)

    @cached_property
    def aliases(self) -> dict[int, int]:
        """For a loop's variables and results, the matrix that they name after an iteration."""
        found: dict[int, int] = {}
        for loop in self.loops:
            found |= dict(zip(loop.variables, loop.following, strict=True))
            found |= {
                m: loop.following[s] for s, m in loop.results.items() if s < len(loop.initial)
            }
        return found

    def producer(self, matrix: int) -> Job | None:
        number = matrix - len(self.inputs)
        return self.jobs[number] if 0 <= number < len(self.jobs) else None

    def is_always_synced(self, job: Job) -> bool:
        """A small reduction costs nothing to keep safe, and a pass over its input to lose."""
        small = self.matrices[job.output].nbytes < SMALL_RESULT_BYTES
        return job.on_primary or (small and job.is_reduction)

    def summary(self) -> str:
        """Enough for a person to tell two programs apart."""
        last = list(self.outputs.values())[-1] if self.loops else -1
        shown = [
            (f"{matrix.shape[0]} x " if matrix.shape[0] != 1 else "")
            + f"{matrix.shape[1]} {matrix.dtype.name}"
            for matrix in (*self.matrices[: len(self.inputs)][:3], self.matrices[last])
        ]
        inputs = ", ".join(shown[:-1]) + (", ..." if len(self.inputs) > 3 else "")
        return f"jobs: {len(self.jobs)}; inputs: {inputs or 'none'}; last result: {shown[-1]}"
