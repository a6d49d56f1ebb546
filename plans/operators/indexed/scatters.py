"""An operator that puts values at positions that another matrix holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Sized, entries
from cumulon.plans.operators.gather import Access, Axis, Contraction, Fed, Frame, Term
from cumulon.plans.operators.indexed.checks import POSITION
from cumulon.plans.operators.indexed.places import POSITION_OPERATIONS, Blocks, Places
from cumulon.tiles.grid import Index, Shape, Tile
from cumulon.tiles.kernels.reductions import identity_of, join_at
from cumulon.tiles.memory_limit import hold, require_bytes
from cumulon.tiles.sparse import AnyTile, as_dense, from_entries, is_sparse

LAST = "last"
MAX_CACHED_PLACES = 2**16
_START_AT_ZERO = ("add", LAST)
_POSITIONS, _VALUES = range(2)


@dataclass(frozen=True)
class Scatter(Contraction):
    """Its operands are a column of positions, and a row of values for each. A position outside
    the result is skipped. What no position names is the ufunc's identity, or else zero."""

    name: str
    """The ufunc that joins the values of one position, or `LAST`."""
    is_flat: bool
    """Whether a position names an element, counted row after row, and not a row."""
    sparse: bool = False
    operand_counts = (2,)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        (positions, values), ((_, columns), dtype) = inputs, result
        names = _START_AT_ZERO + (() if self.sparse else ("multiply", "minimum", "maximum"))
        count = positions.shape[0]
        forms = ((count, 1), POSITION), ((count, 1 if self.is_flat else columns), dtype)
        return self.name in names and (positions.form, values.form) == forms

    def signature(self) -> str:
        return f"scatter_{self.name}"

    def density(self, expr: Expression) -> float | None:
        size = max(expr.shape[0] * expr.shape[1], 1)
        return min(entries(expr.inputs[_VALUES]) / size, 1) if self.sparse else None

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return entries(operands[_VALUES])

    def scalar_operations(self, operands: Sequence[Sized], result: Sized) -> float:
        # Few places need no sorting, and stay in the cache.
        each = POSITION_OPERATIONS if entries(result) > MAX_CACHED_PLACES else 5
        return each * entries(operands[_POSITIONS]) + 6 * entries(operands[_VALUES])

    @property
    def merge(self) -> str | None:
        return None if self.name == LAST else self.name

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        columns = Axis.WHOLE if self.is_flat else Axis.COLUMNS
        return [Access(_POSITIONS, Axis.INNER, Axis.WHOLE), Access(_VALUES, Axis.INNER, columns)]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        columns = [0] if self.is_flat else sorted({j for _, j in wanted})
        for k in frame.inner(part) if wanted else ():
            yield [Term(((_POSITIONS, (k, 0)), (_VALUES, (k, j))), j) for j in columns]

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        grid, dtype, sparse = frame.result
        kind = _SparseTotal if sparse else _DenseTotal
        blocks = Blocks(grid, wanted)
        totals = {at: kind(self.name, blocks.shape(at), dtype) for at in blocks.tiles}
        places = Places(blocks.grid, list(totals))
        for (_, j), (column, values) in fed:
            positions = as_dense(column)[:, 0]
            if self.is_flat:
                values = as_dense(values)[:, 0]
                for at, which, rows, columns in places.of_elements(positions):
                    if at in totals:
                        totals[at].join(rows * totals[at].shape[1] + columns, values[which])
                continue
            # Only a sum may skip the absent entries.
            values = (
                values.tocsr() if is_sparse(values) and self.name == "add" else as_dense(values)
            )
            for i, which, rows in places.of_rows(positions):
                if (i, j) in totals:
                    totals[i, j].join(
                        *_elements(
                            rows, values[which] if is_sparse(values) else values.take(which, 0)
                        )
                    )
        return dict(cut for at in blocks.tiles for cut in blocks.cut(at, totals.pop(at).finished()))

    def describe(self, operands: Sequence[str]) -> str:
        return f"{self.signature()}({', '.join(operands)})"


def _elements(rows: Tile, values: AnyTile) -> tuple[Tile, Tile]:
    """The flat positions and the values of whole rows."""
    width = values.shape[1]
    if is_sparse(values):
        found = values.tocoo()
        return rows[found.row] * width + found.col, found.data
    flat = rows if width == 1 else rows[:, None] * width + np.arange(width)
    return flat.reshape(-1), values.reshape(-1)


class _DenseTotal:
    def __init__(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> None:
        self._name, self.shape = name, shape
        self._values = hold(np.full(shape, identity_of(name, dtype), dtype))

    def join(self, flat: Tile, values: Tile) -> None:
        if self._name == LAST:
            self._values.reshape(-1)[flat] = values
        else:
            join_at(getattr(np, self._name), self._values.reshape(-1), flat, values)

    def finished(self) -> AnyTile:
        return self._values


class _SparseTotal:
    def __init__(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> None:
        self._name, self.shape = name, shape
        self._pieces = [(np.empty(0, POSITION), np.empty(0, dtype))]

    def join(self, flat: Tile, values: Tile) -> None:
        self._pieces.append((hold(flat), hold(values)))

    def finished(self) -> AnyTile:
        require_bytes(3 * sum(array.nbytes for piece in self._pieces for array in piece))
        flat, values = map(np.concat, zip(*self._pieces, strict=True))
        distinct, numbers = np.unique(flat, return_inverse=True)
        total = _DenseTotal(self._name, (1, len(distinct)), values.dtype)
        total.join(numbers, values)
        return from_entries(total.finished()[0], *np.divmod(distinct, self.shape[1]), self.shape)
