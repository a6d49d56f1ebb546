"""Operators without operands: stored inputs, and matrices that any task can generate."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, ClassVar

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Operator, all_expressions
from cumulon.tiles.grid import Region, Shape, Tile, region_shape
from cumulon.tiles.kernels.random import (
    STREAMS,
    can_draw,
    integer_tile,
    permutation_part,
    random_tile,
)
from cumulon.tiles.sources import InputSource
from cumulon.tiles.sparse import AnyTile

Scalar = bool | int | float


@dataclass(frozen=True)
class Leaf(Operator):
    operand_counts = (0,)

    def signature(self) -> str:
        return "source"


@dataclass(frozen=True)
class Loading:
    """The call of `cm.load` that made an input, so that another process can make it again."""

    path: str
    format: str | None
    options: dict[str, Any]
    has_credentials: bool = False
    """If so, `path` and `options` leave them out."""


@dataclass(frozen=True)
class Input(Leaf):
    """Data that starts on the primary store. Without a source it is a placeholder."""

    name: str | None
    source: InputSource | None = field(repr=False, compare=False)
    assumed_density: float | None = None
    """A sparse placeholder's density, or the one that a plan assumed for the source."""
    loading: Loading | None = field(default=None, repr=False, compare=False)
    made_from: tuple[str, ...] = field(default=(), repr=False, compare=False)
    """The paths that were loaded to make a persisted or kept matrix."""
    # No two inputs are equal: a graph's structure must not depend on paths or contents.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def shown_name(self) -> str | None:
        """Its own, or else that of the first file that it was computed from."""
        if self.name or not self.made_from:
            return self.name
        more = ", ..." if self.made_from[1:] else ""
        return f"from({PurePath(self.made_from[0]).name}{more})"

    def recipe(self) -> str:
        return "input"

    def density(self, expr: Expression) -> float | None:
        if self.assumed_density is None and self.source:
            return self.source.density
        return self.assumed_density


def loaded_paths(roots: Sequence[Expression]) -> list[str]:
    """The files behind these expressions, with absolute paths and without credentials."""
    inputs = (each.op for each in all_expressions(roots) if isinstance(each.op, Input))
    by_input = ([leaf.loading.path] if leaf.loading else leaf.made_from for leaf in inputs)
    return list(dict.fromkeys(path for paths in by_input for path in paths))


@dataclass(frozen=True)
class Generated(Leaf, ABC):
    """A matrix that is never stored: each task makes the tiles that it needs."""

    passes: ClassVar[float] = 1
    """The cost of an element, in element-wise additions."""

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        return True

    @abstractmethod
    def generate(self, shape: Shape, dtype: np.dtype[Any], region: Region) -> Tile: ...

    @abstractmethod
    def describe(self) -> str: ...


@dataclass(frozen=True)
class Full(Generated):
    value: Scalar

    def generate(self, shape: Shape, dtype: np.dtype[Any], region: Region) -> Tile:
        return np.full(region_shape(region), self.value, dtype)

    def describe(self) -> str:
        return f"full({self.value})"


@dataclass(frozen=True)
class Eye(Generated):
    diagonal: int = 0
    sparse: bool = False

    def density(self, expr: Expression) -> float | None:
        return 1 / max(*expr.shape, 1) if self.sparse else None

    def generate(self, shape: Shape, dtype: np.dtype[Any], region: Region) -> AnyTile:
        (rows, columns), offset = (
            region_shape(region),
            self.diagonal + region[0].start - region[1].start,
        )
        if not self.sparse:
            return np.eye(rows, columns, offset, dtype)
        from scipy.sparse import csr_array

        at = np.arange(max(0, -offset), min(rows, columns - offset))
        return csr_array((np.ones(len(at), dtype), (at, at + offset)), (rows, columns))

    def describe(self) -> str:
        return "eye"


@dataclass(frozen=True)
class Arange(Generated):
    start: int | float
    step: int | float

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        (rows, _), _ = result
        return rows == 1

    def generate(self, shape: Shape, dtype: np.dtype[Any], region: Region) -> Tile:
        positions = np.arange(region[1].start, region[1].stop)[None].astype(dtype)
        start, step = (np.array(value).astype(dtype) for value in (self.start, self.step))
        tile: Tile = positions * step + start
        return tile

    def describe(self) -> str:
        return "arange"


@dataclass(frozen=True)
class Random(Generated):
    """`offset + scale * x` for a standard uniform or normal x; or `scale` equally likely integers
    from `offset` on; or a permutation."""

    distribution: str
    seed: int
    offset: int | float
    scale: int | float
    passes: ClassVar[float] = 15

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        (rows, _), dtype = result
        if self.seed < 0 or self.distribution not in STREAMS:
            return False
        if self.distribution == "integers":
            low, count = self.offset, self.scale
            return isinstance(low, int) and isinstance(count, int) and can_draw(low, count, dtype)
        if self.distribution == "permutation":
            return rows == 1 and dtype == np.int64
        return dtype == np.float64

    def generate(self, shape: Shape, dtype: np.dtype[Any], region: Region) -> Tile:
        if self.distribution == "permutation":
            return permutation_part(self.seed, shape[1], region[1])[None]
        if self.distribution == "integers":
            tile = integer_tile(self.seed, int(self.scale), shape, region)
            # Both the sum and the cast wrap, to the true value.
            return (tile + np.uint64(self.offset % 2**64)).astype(dtype)
        tile = random_tile(self.distribution, self.seed, shape, region)
        tile *= self.scale
        tile += self.offset
        return tile

    def describe(self) -> str:
        return self.distribution
