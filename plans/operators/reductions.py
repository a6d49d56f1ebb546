"""Operators that reduce each column to one value. Rows are reduced through a transpose."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Sized, entries
from cumulon.plans.operators.gather import (
    Access,
    Axis,
    Contraction,
    Fed,
    Frame,
    Term,
    double_if_real,
)
from cumulon.tiles.grid import Index, Tile
from cumulon.tiles.kernels.products import Total
from cumulon.tiles.kernels.reductions import ColumnFold, fold_columns, locate_extremes

REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "nanmin": np.fmin,
    "nanmax": np.fmax,
    "any": np.logical_or,
    "all": np.logical_and,
    "argmin": np.minimum,
    "argmax": np.maximum,
}


@dataclass(frozen=True)
class Reduction(Contraction):
    name: str

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        is_known = self.name in REDUCTIONS and self == _reduction(self.name)
        return is_known and result[0] == (1, inputs[0].shape[1])

    def signature(self) -> str:
        return self.name

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return entries(operands[0])

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(0, Axis.INNER, Axis.COLUMNS)]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        for k in frame.inner(part):
            yield [Term(((0, (k, j)),), (k, j)) for _, j in wanted]

    def describe(self, operands: Sequence[str]) -> str:
        return f"{self.name}({operands[0]})"


@dataclass(frozen=True)
class Fold(Reduction):
    @property
    def merge(self) -> str:
        return REDUCTIONS[self.name].__name__

    def working_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return double_if_real(dtype) if self.name == "sum" else dtype

    def block_fold(self, operand: np.dtype[Any], result: np.dtype[Any]) -> ColumnFold | None:
        # The sum of a tile of narrow integers fits int64. Other sums of integers need checks.
        is_safe = result == np.int64 and operand.kind != "f" and operand.itemsize <= 4
        if self.name == "sum" and result.kind in "iu" and not is_safe:
            return None
        return ColumnFold(REDUCTIONS[self.name], self.working_dtype(result))

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, Tile]:
        ufunc, dtype = REDUCTIONS[self.name], self.working_dtype(frame.result.dtype)
        totals: dict[Index, Total] = {}
        for (_, (_, j)), (tile,) in fed:
            totals[0, j] = fold_columns(ufunc, totals.get((0, j)), tile, dtype)
        return {index: frame.finished(total) for index, total in totals.items()}


@dataclass(frozen=True)
class Locate(Reduction):
    """The first row of each column's extreme."""

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, Tile]:
        ufunc = REDUCTIONS[self.name]
        leaders: dict[int, tuple[Tile, Tile]] = {}
        for (_, (k, j)), (tile,) in fed:
            best, rows = locate_extremes(ufunc, tile)
            rows = rows.astype(np.intp) + frame.operands[0].grid.rows[k]
            if j in leaders:
                earlier, earlier_rows = leaders[j]
                best = ufunc(earlier, best)
                rows = np.where((earlier == best) | (earlier != earlier), earlier_rows, rows)
            leaders[j] = best, rows
        return {(0, j): rows[None] for j, (_, rows) in leaders.items()}


def _reduction(name: str) -> Reduction:
    return Locate(name) if name.startswith("arg") else Fold(name)


def reduce(name: str, expr: Expression, dtype: np.dtype[Any], origin: str) -> Expression:
    return Expression(_reduction(name), (expr,), (1, expr.shape[1]), dtype, origin)


def is_sum(expr: Expression) -> bool:
    return isinstance(expr.op, Fold) and expr.op.name == "sum"
