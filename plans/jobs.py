"""A job: what every one of its tasks computes, whatever the tiling and the split."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cumulon.plans.leaves import Generated
from cumulon.plans.operators import TileWise
from cumulon.tiles.grid import Shape


@dataclass(frozen=True)
class Read:
    """A tile of a stored matrix."""

    matrix: int


@dataclass(frozen=True)
class ProductResult:
    """A tile of one of the job's own products."""

    product: int


@dataclass(frozen=True)
class Step:
    op: Read | ProductResult | Generated | TileWise
    operands: tuple[int, ...]
    """Earlier steps."""
    shape: Shape
    """As the pipeline sees it: after `transposed`, before broadcasting."""
    dtype: np.dtype[Any]
    transposed: bool
    origin: str

    @property
    def stored_shape(self) -> Shape:
        return (self.shape[1], self.shape[0]) if self.transposed else self.shape


@dataclass(frozen=True)
class Pipeline:
    """Steps that turn matching tiles into one tile, the last step's, storing nothing between."""

    steps: tuple[Step, ...]

    @property
    def shape(self) -> Shape:
        return self.steps[-1].shape

    @cached_property
    def reads(self) -> list[tuple[int, Step, int]]:
        """The position, the step and the matrix of each `Read`."""
        return [
            (position, step, step.op.matrix)
            for position, step in enumerate(self.steps)
            if isinstance(step.op, Read)
        ]

    @cached_property
    def last_uses(self) -> dict[int, int]:
        return {used: at for at, step in enumerate(self.steps) for used in step.operands}

    def spans(self, step: Step) -> tuple[bool, bool]:
        """For rows and columns: False where `step` is broadcast."""
        return step.shape[0] == self.shape[0], step.shape[1] == self.shape[1]

    def locate(self, step: Step, row: int, column: int) -> tuple[int, int]:
        """Which tile of a leaf's own grid goes into the pipeline's tile (row, column)."""
        spans_rows, spans_columns = self.spans(step)
        row, column = row * spans_rows, column * spans_columns
        return (column, row) if step.transposed else (row, column)


@dataclass(frozen=True)
class Product:
    left: Pipeline
    right: Pipeline
    dtype: np.dtype[Any]
    origin: str

    @property
    def inner(self) -> int:
        return self.left.shape[1]


class Spans(NamedTuple):
    """Which of a job's axes a step varies along. Tasks that differ on another one repeat it."""

    rows: bool
    columns: bool
    inner: bool


@dataclass(frozen=True)
class Job:
    number: int
    """From 1."""
    output: int
    products: tuple[Product, ...]
    finish: Pipeline

    @property
    def shape(self) -> Shape:
        return self.finish.shape

    @property
    def is_bare_product(self) -> bool:
        """Only then can tasks leave partial sums, for nothing has to be done with the total."""
        return len(self.products) == 1 and len(self.finish.steps) == 1

    @property
    def product_flops(self) -> int:
        return sum(2 * self.shape[0] * product.inner * self.shape[1] for product in self.products)

    @property
    def flops(self) -> int:
        return self.product_flops + sum(
            step.shape[0] * step.shape[1]
            for step, _ in self.steps()
            if isinstance(step.op, TileWise)
        )

    @cached_property
    def reads(self) -> tuple[int, ...]:
        """The stored matrices that the job reads."""
        ops = (step.op for step, _ in self.steps())
        return tuple(dict.fromkeys(op.matrix for op in ops if isinstance(op, Read)))

    def steps(self) -> Iterator[tuple[Step, Spans]]:
        for product in self.products:
            for step in product.left.steps:
                rows, inner = product.left.spans(step)
                yield step, Spans(rows, False, inner)
            for step in product.right.steps:
                inner, columns = product.right.spans(step)
                yield step, Spans(False, columns, inner)
        for step in self.finish.steps:
            yield step, Spans(*self.finish.spans(step), False)
