"""Applies a user's function to bands of whole rows."""

import math
import pickle
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cumulon.plans.ir.expression import ONE_OR_MORE, Expression, Form, Sized, entries
from cumulon.plans.operators.gather import Fed, Frame
from cumulon.plans.operators.row_passes import RowMap, RowWork
from cumulon.tiles.cores import spans
from cumulon.tiles.errors import BadTypeError, BadValueError, from_numpy
from cumulon.tiles.grid import Index, Shape, Tile
from cumulon.tiles.kernels.bands import BAND_ROWS, Band
from cumulon.tiles.kernels.integers import require_fit
from cumulon.tiles.sparse import AnyTile, as_csr, as_dense, is_sparse

MAX_CALL_ENTRIES = 2**22
"""About the most that one call is given and returns, unless a single row has more."""
COPIES = 4
"""Of those, that a function is assumed to hold at once."""


class RowForm(NamedTuple):
    """What a function is given of an operand, or returns."""

    row_shape: tuple[int, ...]
    """Empty for a vector."""
    dtype: np.dtype[Any]
    density: float | None

    @property
    def columns(self) -> int:
        return math.prod(self.row_shape)

    @property
    def entries(self) -> float:
        return self.columns * (1 if self.density is None else self.density)

    def given(self, rows: AnyTile) -> AnyTile:
        """A copy that the function may change."""
        if self.row_shape and self.density is not None:
            return as_csr(rows).copy()
        return np.array(as_dense(rows), order="C").reshape(rows.shape[0], *self.row_shape)

    def checked(self, result: AnyTile, rows: int, origin: str) -> AnyTile:
        """What the function has returned, with two dimensions."""
        problem, shape = f"{origin}: the function of map_blocks returned", (rows, *self.row_shape)
        if result.shape != shape and not (result.shape == (rows,) and self.columns == 1):
            raise BadValueError(f"{problem} shape {result.shape} for {rows} rows, and not {shape}")
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise BadTypeError(f"{problem} {result.dtype}, and not {self.dtype}. Give dtype=")
        try:
            require_fit(result, self.dtype)
        except OverflowError:
            raise from_numpy(
                OverflowError(f"a number that {self.dtype} cannot hold"), problem
            ) from None
        result = result.reshape(rows, self.columns).astype(self.dtype, copy=False)
        return as_csr(result) if is_sparse(result) else result


class Timing(NamedTuple):
    row_seconds: float
    holds_lock: bool
    """Python's interpreter lock, so that a node's slots take turns."""


@dataclass(frozen=True)
class MapBlocks(RowMap):
    checksum: str
    """Of `pickled`."""
    operands: tuple[RowForm, ...]
    result: RowForm
    pickled: bytes = field(repr=False, compare=False)
    code_hash: str = field(repr=False, compare=False)
    """The same in every process that defines the function alike."""
    label: str = field(repr=False, compare=False)
    origin: str = field(repr=False, compare=False)
    timing: Timing = field(repr=False, compare=False)
    """Only the time model looks at it."""
    name = "map_blocks"
    operand_counts = ONE_OR_MORE

    @property
    def tall(self) -> int:  # type: ignore[override]
        return len(self.operands)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return [(operands[0][0], form.columns) for form in (*self.operands, self.result)]

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        given = [*(expr.form for expr in inputs), result]
        rows = inputs[0].shape[0]
        return given == [((rows, f.columns), f.dtype) for f in (*self.operands, self.result)]

    def recipe(self) -> str:
        return f"{self.name} {self.code_hash}"

    def density(self, expr: Expression) -> float | None:
        if self.result.density is None:
            return None
        # A plan may assume other densities for the operands than they had in the trial.
        return min(sum(map(entries, expr.inputs)) / max(math.prod(expr.shape), 1), 1)

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return sum(map(entries, operands))

    def row_work(self, operands: Sequence[Sized]) -> RowWork:
        # For profiles without kernel costs: a pass over an element takes about a nanosecond here.
        return RowWork(0, 1e9 * self.timing.row_seconds)

    def workspace_bytes(self, operands: Sequence[Sized], result: Sized) -> float:
        return 8 * COPIES * self._row_entries * min(self._call_rows, result.shape[0])

    def apply(self, bands: Sequence[Band], small: Sequence[Tile]) -> AnyTile:
        pairs = zip(self.operands, bands, strict=True)
        result = call(
            self.pickled, [form.given(band.values()) for form, band in pairs], self.origin
        )
        return self.result.checked(result, len(bands[0]), self.origin)

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        grid, builders = frame.result.grid, frame.builders(wanted, is_covered=True)
        for i, bands, _ in self._calls(frame, fed):
            for rows in spans(len(bands[0]), self._call_rows):
                result = self.apply([band.part(rows) for band in bands], ())
                top = bands[0].start + rows.start - grid.rows[i]
                for at in filter(builders.__contains__, ((i, j) for j in range(grid.counts[1]))):
                    piece = result[:, grid.region(*at)[1]]
                    builders[at].put(slice(top, top + piece.shape[0]), slice(0, None), piece)
        return {at: builder.finished() for at, builder in builders.items()}

    def describe(self, operands: Sequence[str]) -> str:
        return super().describe([self.label, *operands])

    @property
    def _row_entries(self) -> float:
        return sum(form.entries for form in (*self.operands, self.result))

    @property
    def _call_rows(self) -> int:
        return min(max(int(MAX_CALL_ENTRIES / max(self._row_entries, 1)), 1), BAND_ROWS)


def call(pickled: bytes, arguments: Sequence[AnyTile], origin: str) -> AnyTile:
    """The function's result as an array. Whatever goes wrong names the user's line."""
    try:
        result = _unpickled(pickled)(*arguments)
        return result if hasattr(result, "tocsr") else np.asarray(result)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if frame.filename == frames[0].filename]
        place = f" on line {own[-1].lineno}, in {own[-1].name}" if own else ""
        raise from_numpy(error, f"{origin}: the function of map_blocks failed{place}") from error


@lru_cache(8)
def _unpickled(pickled: bytes) -> Callable[..., Any]:
    """The bytes come from the user's own process, or through a queue that allows code."""
    function: Callable[..., Any] = pickle.loads(pickled)
    return function
