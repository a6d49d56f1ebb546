"""Matrix products: plain, symmetric and masked."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Operator, Sized, entries, fill
from cumulon.plans.operators.gather import (
    Access,
    Axis,
    Contraction,
    Fed,
    Frame,
    Term,
    double_if_real,
)
from cumulon.plans.operators.tilewise import Transpose
from cumulon.tiles.grid import Index
from cumulon.tiles.kernels.masked_sparse import add_masked_sparse_product
from cumulon.tiles.kernels.merge import Merge
from cumulon.tiles.kernels.products import (
    Multiplier,
    NanKeepingMultiplier,
    Total,
    add_masked_product,
)
from cumulon.tiles.sparse import AnyTile

Value = TypeVar("Value")

MAX_EXPONENT = 10_000
"""The limit for a graph that another process has sent."""


def product_density(left: float | None, right: float | None, inner: int) -> float | None:
    """The density of a product, if the entries of its two sides fall independently."""
    if left is None or right is None:
        return None
    return -math.expm1(inner * math.log1p(-left * right)) if left * right < 1 else 1.0


@dataclass(frozen=True)
class Product(Contraction):
    """Computed in the expression's dtype."""

    @property
    def merge(self) -> Merge | None:
        return "add"

    @property
    def fixed_split(self) -> tuple[int, int, int] | None:
        """Groups of rows, columns and inner tiles, if the user has fixed them."""
        return None


@dataclass(frozen=True)
class TwoSided(Product):
    """Each row of the left operand meets each column of the right one."""

    split: tuple[int, int, int] | None = None
    operand_counts = (2,)

    @property
    def fixed_split(self) -> tuple[int, int, int] | None:
        return self.split

    def of(self, left: Expression, right: Expression, origin: str) -> Expression:
        return matmul(left, right, origin, op=self)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        (rows, inner), (height, columns) = (expr.shape for expr in inputs)
        return inner == height and result[0] == (rows, columns) and min(self.split or [1]) > 0

    def density(self, expr: Expression) -> float | None:
        left, right = expr.inputs
        return product_density(left.density, right.density, left.shape[1])

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        left, right = operands
        return 2 * entries(left) * right.shape[1] * fill(right)

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(0, Axis.ROWS, Axis.INNER), Access(1, Axis.INNER, Axis.COLUMNS)]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        for k in frame.inner(part):
            yield [Term(((0, (i, k)), (1, (k, j))), (i, j)) for i, j in wanted]


@dataclass(frozen=True)
class MatMul(TwoSided):
    def signature(self) -> str:
        return f"matmul {self.split}" if self.split else "matmul"

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        sparse = frame.operands[0].sparse, frame.operands[1].sparse
        dtype, inner = self.working_dtype(frame.result.dtype), frame.operands[1].grid.shape[0]
        multiplier = self._multiplier(dtype, sparse, inner=(inner, frame.inner_tiles))
        totals: dict[Index, Total] = {}
        for (_, index), tiles in fed:
            totals[index] = multiplier.add_product(totals.get(index), *tiles)
        return {index: frame.finished(totals.pop(index), working=dtype) for index in list(totals)}

    @property
    def _multiplier(self) -> type[Multiplier]:
        return Multiplier

    def describe(self, operands: Sequence[str]) -> str:
        return f"({operands[0]} @ {operands[1]})"


@dataclass(frozen=True)
class MovedMatMul(MatMul):
    """A product that a rewrite has made, with what it must keep of the expression as written."""

    is_sum: bool = False
    """It stands for a sum of float32 or float16, so it accumulates in float64."""
    keeps_nan: bool = False
    """It stands for (S / d) @ v, where an absent entry over a zero is NaN. So sparse zeros do not
    cancel NaN and infinity."""

    def working_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return double_if_real(dtype) if self.is_sum else dtype

    @property
    def _multiplier(self) -> type[Multiplier]:
        return NanKeepingMultiplier if self.keeps_nan else Multiplier


def matmul_with_flags(*ops: Operator, is_sum: bool = False, keeps_nan: bool = False) -> MatMul:
    """A product with those flags, and with any that `ops` have."""
    for op in ops:
        if isinstance(op, MovedMatMul):
            is_sum, keeps_nan = is_sum or op.is_sum, keeps_nan or op.keeps_nan
    return MovedMatMul(None, is_sum, keeps_nan) if is_sum or keeps_nan else MatMul()


@dataclass(frozen=True)
class Gram(Product):
    """X.T @ X. A tile below the diagonal is the transpose of one above it."""

    written: MatMul = MatMul()

    def working_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return self.written.working_dtype(dtype)

    def density(self, expr: Expression) -> float | None:
        (operand,) = expr.inputs
        return product_density(operand.density, operand.density, operand.shape[0])

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        (operand,) = operands
        return entries(operand) * (operand.shape[1] + 1) * fill(operand)

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(0, Axis.INNER, Axis.ROWS, 0.5), Access(0, Axis.INNER, Axis.COLUMNS, 0.5)]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        upper = dict.fromkeys((min(index), max(index)) for index in wanted)
        for k in frame.inner(part):
            yield [Term(((0, (k, i)), (0, (k, j))), (i, j)) for i, j in upper]

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        (grid, _, sparse), dtype = frame.operands[0], self.working_dtype(frame.result.dtype)
        multiplier = Multiplier(dtype, (sparse, sparse), True, (grid.shape[0], frame.inner_tiles))
        totals: dict[Index, Total] = {}
        for (_, index), (left, right) in fed:
            totals[index] = multiplier.add_product(totals.get(index), left.T, right)
        return {
            (i, j): frame.finished(totals[min(i, j), max(i, j)], i > j, dtype) for i, j in wanted
        }

    def describe(self, operands: Sequence[str]) -> str:
        (name,) = operands
        return f"({name[:-2] if name.endswith('.T') else name + '.T'} @ {name})"


@dataclass(frozen=True)
class MaskedProduct(Product):
    """The product of two dense matrices at a sparse mask's entries. The mask is operand 0."""

    def density(self, expr: Expression) -> float | None:
        return expr.inputs[0].density

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 2 * entries(operands[0]) * operands[1].shape[1]

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [
            Access(0, Axis.ROWS, Axis.COLUMNS),
            Access(1, Axis.ROWS, Axis.INNER),
            Access(2, Axis.INNER, Axis.COLUMNS),
        ]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        for k in frame.inner(part):
            yield [Term(((0, (i, j)), (1, (i, k)), (2, (k, j))), (i, j)) for i, j in wanted]

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        totals: dict[Index, Total] = {}
        for (_, index), tiles in fed:
            totals[index] = add_masked_product(totals.get(index), tiles, frame.result.dtype)
        return {
            at: frame.finished(total, working=frame.result.dtype) for at, total in totals.items()
        }

    def describe(self, operands: Sequence[str]) -> str:
        return f"({operands[1]} @ {operands[2]} at {operands[0]})"


@dataclass(frozen=True)
class MaskedSparseProduct(MaskedProduct):
    """Of two sparse matrices. Each entry of the mask goes through the shorter of its two lines."""

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        mask, left, right = operands
        # Densities may be symbols, which have no order. This lies between the lesser and twice it.
        shorter = 2 * fill(left) * fill(right) / ((fill(left) + fill(right)) or 1)
        return 2 * entries(mask) * left.shape[1] * shorter

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        totals: dict[Index, Total] = {}
        for (_, at), tiles in fed:
            totals[at] = add_masked_sparse_product(totals.get(at), tiles, frame.result.dtype)
        return {
            at: frame.finished(totals.pop(at), working=frame.result.dtype) for at in list(totals)
        }


@dataclass(frozen=True)
class Power(Operator):
    """A square matrix to a power of 2 or more. Never run: ordering turns it into products."""

    exponent: int

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        rows, columns = inputs[0].shape
        return rows == columns and result == inputs[0].form and 2 <= self.exponent <= MAX_EXPONENT

    def signature(self) -> str:
        return f"matrix_power {self.exponent}"

    def density(self, expr: Expression) -> float | None:
        times = partial(product_density, inner=expr.shape[0])
        return power_by_squaring(expr.inputs[0].density, self.exponent, times)


def power_by_squaring(base: Value, exponent: int, times: Callable[[Value, Value], Value]) -> Value:
    power = base
    for bit in bin(exponent)[3:]:
        power = times(power, power)
        if bit == "1":
            power = times(power, base)
    return power


def matmul(
    left: Expression,
    right: Expression,
    origin: str,
    dtype: np.dtype[Any] | None = None,
    op: TwoSided = MatMul(),
) -> Expression:
    if dtype is None:
        dtype = np.result_type(left.dtype, right.dtype)
    return Expression(op, (left, right), (left.shape[0], right.shape[1]), dtype, origin)


def is_divisible(expr: Expression) -> bool:
    """Whether it is a product, in any semiring, of which rewrites may compute only a part."""
    return isinstance(expr.op, TwoSided) and expr.op.split is None


def is_free_product(expr: Expression) -> bool:
    """Whether rewrites may take this product apart: the user has not fixed its split."""
    return isinstance(expr.op, MatMul) and expr.op.split is None


def is_symmetric_product(expr: Expression) -> bool:
    return is_free_product(expr) and any(
        isinstance(one.op, Transpose) and one.inputs[0] == other
        for one, other in (expr.inputs, expr.inputs[::-1])
    )
