"""The plan template: a program as stored matrices and the jobs between them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cumulon.plans.jobs import Job
from cumulon.plans.leaves import Input
from cumulon.tiles.grid import Shape


@dataclass(frozen=True)
class StoredMatrix:
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    origin: str

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Template:
    """Matrices are numbered from 0: first the inputs, then each job's output in turn."""

    matrices: tuple[StoredMatrix, ...]
    inputs: tuple[Input, ...]
    jobs: tuple[Job, ...]
    outputs: dict[str, int]
    fingerprint: str
    """Of the operations, shapes and dtypes as written."""
    rewrites: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def flops(self) -> int:
        return sum(job.flops for job in self.jobs)

    @cached_property
    def shapes(self) -> set[Shape]:
        """Of everything that is cut into tiles, stored or not."""
        steps = (step for job in self.jobs for step, _ in job.steps())
        return {matrix.shape for matrix in self.matrices} | {step.shape for step in steps}

    @property
    def lengths(self) -> list[int]:
        return sorted({length for shape in self.shapes for length in shape})

    @cached_property
    def needed_until(self) -> list[int]:
        """For each matrix, the last job that reads it; for an output, one past the last job."""
        last = [0] * len(self.matrices)
        for job in self.jobs:
            for matrix in job.reads:
                last[matrix] = job.number
        for matrix in self.outputs.values():
            last[matrix] = len(self.jobs) + 1
        return last

    def producer(self, matrix: int) -> Job | None:
        return self.jobs[matrix - len(self.inputs)] if matrix >= len(self.inputs) else None

    def summary(self) -> str:
        """Enough for a person to tell two programs apart."""
        shown = [
            f"{matrix.shape[0]} x {matrix.shape[1]} {matrix.dtype.name}"
            for matrix in (*self.matrices[: len(self.inputs)][:3], *self.matrices[-1:])
        ]
        inputs = ", ".join(shown[:-1]) + (", ..." if len(self.inputs) > 3 else "")
        return f"jobs: {len(self.jobs)}; inputs: {inputs or 'none'}; last result: {shown[-1]}"
