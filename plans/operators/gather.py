"""Operators whose tile draws on many tiles of their operands."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from cumulon.plans.ir.expression import Operator, Sized
from cumulon.tiles.block_builder import BlockBuilder
from cumulon.tiles.blocks import in_row_order
from cumulon.tiles.grid import Grid, Index, Mask, even_cuts, region_shape
from cumulon.tiles.kernels.exact_sums import ExactSum
from cumulon.tiles.kernels.merge import Merge
from cumulon.tiles.kernels.products import Total
from cumulon.tiles.kernels.reductions import ColumnFold
from cumulon.tiles.memory_limit import hold
from cumulon.tiles.sparse import AnyTile


class Axis(Enum):
    """What an axis of an operand follows."""

    ROWS = auto()
    COLUMNS = auto()
    INNER = auto()
    """Iterated over a tile at a time, as the inner axis of a product is."""
    WHOLE = auto()
    """Needed all at once."""


class Access(NamedTuple):
    operand: int
    rows: Axis
    columns: Axis
    share: float = 1
    """The share of the operand that is read this way."""


class Tiled(NamedTuple):
    grid: Grid
    dtype: np.dtype[Any]
    sparse: bool


class Frame(NamedTuple):
    """The grids of a gather's result and operands under one tiling."""

    result: Tiled
    operands: tuple[Tiled, ...]
    inner_tiles: int
    parts: int
    iterations: tuple[int, ...] = ()
    """As its job has them."""

    def inner(self, part: int) -> range:
        cuts = even_cuts(self.inner_tiles, self.parts)
        return range(cuts[part], cuts[part + 1])

    def finished(
        self, total: Total, flipped: bool = False, working: np.dtype[Any] | None = None
    ) -> AnyTile:
        """A sum as a tile, or its transpose. A partial result has the dtype `working`, or else
        stays as wide as it was summed."""
        if isinstance(total, ExactSum):
            if self.parts > 1:
                return hold(total.partial(flipped))
            total = total.total()
        elif (dtype := self.result.dtype if self.parts == 1 else working) is not None:
            total = total.astype(dtype, copy=False)
        if flipped and isinstance(total, np.ndarray) and min(total.shape) > 1:
            return hold(in_row_order(total.T) if total.flags.c_contiguous else total.T.copy())
        return hold(total.T.copy() if flipped else total)

    def builders(
        self, wanted: Sequence[Index], is_covered: bool = False
    ) -> dict[Index, BlockBuilder]:
        grid, dtype, sparse = self.result
        return {
            at: BlockBuilder(region_shape(grid.region(*at)), dtype, sparse, is_covered)
            for at in wanted
        }


class Term(NamedTuple):
    """One contribution to the result."""

    needs: Sequence[tuple[int, Index]]
    """Operands and their tiles."""
    target: Any
    """Whatever `combine` needs to place it."""


_DOUBLE = np.dtype(float)


def double_if_real(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return _DOUBLE if dtype.kind == "f" else dtype


Fed = Iterable[tuple[Term, list[AnyTile]]]


@dataclass(frozen=True)
class Gather(Operator, ABC):
    """An operator whose result tile reads many operand tiles. A tile's bits must not depend on
    which other tiles are computed with it."""

    @property
    def merge(self) -> Merge | None:
        """What joins partial results. Without it, the inner axis cannot be split."""
        return None

    def working_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """What a result of that dtype is accumulated in."""
        return dtype

    @property
    def on_primary(self) -> bool:
        """Whether it is one task, on a primary node."""
        return False

    @property
    def placing_operand(self) -> int | None:
        """The one near whose tiles its tasks should run, if that is not the largest."""
        return None

    @property
    def round_share(self) -> float:
        """How much of an operand's rows one round needs at most, beyond a tile at either end."""
        return 1

    @property
    def column_bytes(self) -> float:
        """What it holds for each column of one tile, beside its operands and its result."""
        return 0

    @property
    def element_operations(self) -> float:
        """Scalar operations for each entry of its first operand, beside moving it."""
        return 0

    def passing(self, operands: Sequence[Sized]) -> Container[int]:
        """The operands that add nothing to its memory, as their rounds lie between larger ones."""
        return ()

    def block_fold(self, operand: np.dtype[Any], result: np.dtype[Any]) -> ColumnFold | None:
        """How its operand's tiles may be reduced to one row each, while their blocks are in the
        cache. `combine` then gets either the tile or that row."""
        return None

    @abstractmethod
    def accesses(self, operands: Sequence[Sized]) -> list[Access]: ...

    @abstractmethod
    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        """The terms of the wanted tiles. A round's tiles are fetched during the round before."""

    @abstractmethod
    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        """New tiles, from each term with the tiles that it needs."""

    @abstractmethod
    def describe(self, operands: Sequence[str]) -> str: ...

    def inner(self, operands: Sequence[Sized]) -> int:
        """The length of the inner axis, or 1."""
        for operand, rows, columns, _ in self.accesses(operands):
            if Axis.INNER in (rows, columns):
                return operands[operand].shape[0 if rows is Axis.INNER else 1]
        return 1

    def lineage(self, frame: Frame, operands: Sequence[Sized], wanted: Mask) -> list[Mask]:
        """The tiles of each operand that the wanted (part, row, column) tiles need."""
        needed = [np.zeros(operand.grid.counts, bool) for operand in frame.operands]
        for part, layer in enumerate(wanted):
            indices = [(row, column) for row, column in np.argwhere(layer).tolist()]
            for terms in self.rounds(frame, part, indices):
                for operand, index in (need for term in terms for need in term.needs):
                    needed[operand][index] = True
        return needed


@dataclass(frozen=True)
class Contraction(Gather, ABC):
    """A gather whose operands' tiles line up with the result's and with the inner axis. So its
    `accesses` say exactly which tiles it needs."""
