"""M / f(W @ H) at the entries of a sparse M, with NumPy's NaN where an absent entry is divided by
zero or NaN. Bounds on the product show that most rows have no such place."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cumulon.plans.ir.expression import Expression
from cumulon.plans.operators.gather import Fed, Frame, Term
from cumulon.plans.operators.products import MaskedProduct
from cumulon.plans.operators.tilewise import AtEntries, TileWise, ZeroSets
from cumulon.tiles.grid import Index, Tile
from cumulon.tiles.kernels.elementwise import STRIP_ELEMENTS
from cumulon.tiles.memory_limit import hold
from cumulon.tiles.sparse import AnyTile, as_dense, from_entries, is_sparse

# Functions of one matrix whose extremes over an interval lie at its ends or at zero.
_BOUNDED = {"add", "subtract", "multiply", "negative", "maximum", "minimum", "clip", "absolute"}
_BOUNDED |= {"square", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "cast"}
_BOUNDED_IF_POSITIVE = {"divide", "power", "reciprocal"}


@dataclass(frozen=True)
class MaskedDivisor(MaskedProduct):
    """A masked product that is also NaN at each absent entry where `steps` make it zero or NaN."""

    steps: tuple[TileWise, ...]

    @property
    def merge(self) -> None:
        return None

    def signature(self) -> str:
        return MaskedProduct().signature()

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        seen: defaultdict[Index, list[list[AnyTile]]] = defaultdict(list)

        def noted() -> Iterator[tuple[Term, list[AnyTile]]]:
            for term, tiles in fed:
                seen[term.target].append(tiles)
                yield term, tiles

        totals = super().combine(frame, wanted, noted())
        for index, terms in seen.items():
            masks, lefts, rights = zip(*terms, strict=True)
            left = np.hstack(list(map(as_dense, lefts)), dtype=frame.result.dtype)
            right = np.vstack(list(map(as_dense, rights)), dtype=frame.result.dtype)
            totals[index] = self._with_nan(totals[index], masks[0], left, right)
        return totals

    def _with_nan(self, total: AnyTile, mask: AnyTile, left: Tile, right: Tile) -> AnyTile:
        rows = self._rows_to_check(left, right)
        columns = self._rows_to_check(right.T, left[rows].T) if len(rows) else rows
        if not len(columns):
            return total
        mask, right = mask.tocsr() if is_sparse(mask) else mask, right[:, columns]
        found = []
        height = max(1, STRIP_ELEMENTS // len(columns))
        for strip in np.split(rows, range(height, len(rows), height)):
            divisors = left[strip] @ right
            for step in self.steps:
                divisors = step.apply([divisors])
            down, across = np.nonzero(~(np.abs(divisors) > 0))
            if len(down):
                places = np.stack([strip[down], columns[across]])
                found.append(hold(places[:, mask[places[0], places[1]] == 0]))
        if not found:
            return total
        down, across = np.hstack(found)
        nan = from_entries(np.full(len(down), np.nan, total.dtype), down, across, total.shape)
        return total + nan

    def _rows_to_check(self, left: Tile, right: Tile) -> Tile:
        """The rows of `left` whose divisors are not surely all positive or all negative."""
        if not right.shape[1]:
            return np.arange(0)
        ends = np.stack([right.min(axis=1), right.max(axis=1)], axis=1)
        bounds = np.maximum(left, 0) @ ends + np.minimum(left, 0) @ ends[:, ::-1]
        low, high = bounds.T
        for step in self.steps:
            values = step.apply([np.stack([low, high, np.clip(0, low, high)])])
            name = step.signature()
            is_bounded = name in _BOUNDED or (low > 0) & (name in _BOUNDED_IF_POSITIVE)
            low, high = np.where(is_bounded, [values.min(axis=0), values.max(axis=0)], np.nan)
        return np.flatnonzero(~((low > 0) | (high < 0)))


@dataclass(frozen=True)
class AtEntriesOrNan(AtEntries):
    """Also passes on each NaN that its last operand has outside the mask."""

    def signature(self) -> str:
        return AtEntries(self.inner, self.sparse).signature()

    def apply(
        self, arrays: Sequence[Tile], sparse: Sequence[bool] = (), spare: Tile | None = None
    ) -> Tile:
        values = super().apply(arrays)
        np.copyto(values, np.nan, where=(arrays[0] == 0) & np.isnan(arrays[-1]))
        return values

    def zero_sets(self, operands: Sequence[Expression]) -> ZeroSets:
        return ((0, len(operands) - 1),)

    def density(self, expr: Expression) -> float | None:
        return expr.inputs[0].density
