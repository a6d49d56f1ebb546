"""Tries a function on some rows, to learn what it returns and how long it takes."""

import math
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from cumulon.plans.ir.expression import Expression
from cumulon.plans.ir.leaves import Input
from cumulon.plans.operators.tilewise import Transpose, untransposed
from cumulon.plans.operators.user_function import RowForm, Timing, call
from cumulon.tiles.errors import CumulonError
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.kernels.blas_threads import one_blas_thread
from cumulon.tiles.sources import ArraySource
from cumulon.tiles.sparse import AnyTile, as_csr, as_dense, from_entries, is_sparse

FIRST_ROWS, GROWTH = 8, 8
MAX_ROWS, MAX_ENTRIES = 4096, 2**20
ROUNDING = 0.01
"""Results that differ by less, as a share of the largest, may only be rounded otherwise."""
LONG_SECONDS = 0.02
"""A call that takes so long shows both its speed and whether it holds the interpreter lock."""
LATE_SECONDS = 0.003
"""A thread that wants that lock from running Python code waits for 5 ms."""


class Trial:
    def __init__(
        self, pickled: bytes, operands: Sequence[Expression], forms: Sequence[RowForm], origin: str
    ) -> None:
        """Each operand has the rows along its first axis."""
        self._pickled, self._forms, self._origin = pickled, forms, origin
        self._length = operands[0].shape[0]
        most = int(MAX_ENTRIES / max(sum(form.entries for form in forms), 1))
        self._rows = max(min(self._length or FIRST_ROWS, MAX_ROWS, most), 1)
        real = [_first_rows(expr, self._rows) if self._length else None for expr in operands]
        self.is_made_up = any(rows is None for rows in real)
        self._samples = [
            _made_up(form, self._rows) if rows is None else rows
            for form, rows in zip(forms, real, strict=True)
        ]
        self.first_rows = min(FIRST_ROWS, self._rows)

    def result(self, rows: int, start: int = 0) -> AnyTile:
        pairs = zip(self._forms, self._samples, strict=True)
        arguments = [form.given(sample[start:rows]) for form, sample in pairs]
        # The nodes do not pass on warnings either.
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return call(self._pickled, arguments, self._origin)

    def mixes_rows(self, first: AnyTile) -> bool:
        """Whether the later of the first rows give another result when they come alone."""
        if not (half := self.first_rows // 2):
            return False
        try:
            alone = self.result(self.first_rows, half)
        except CumulonError:
            return False
        pair = [(as_csr(each) if is_sparse(each) else each) for each in (first, alone)]
        if pair[0][half:].shape != alone.shape or math.prod(alone.shape) > MAX_ENTRIES:
            return False
        expected, found = as_dense(pair[0][half:]).astype(float), as_dense(alone).astype(float)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        return not np.allclose(found, expected, 0, ROUNDING * max(scale, 1e-3), equal_nan=True)

    def timing(self, form: RowForm) -> Timing:
        """On ever more rows, so that neither a slow function nor a call's overhead takes over."""

        def timed() -> float:
            started = time.perf_counter()
            form.checked(self.result(rows), rows, self._origin)
            return time.perf_counter() - started

        rows = self.first_rows
        with one_blas_thread():
            while (seconds := timed()) < LONG_SECONDS and rows < self._rows:
                rows = min(GROWTH * rows, self._rows)
            repeats = [seconds]
            with _watching_lock() as locked_seconds:
                while sum(repeats) < min(3 * LONG_SECONDS, seconds * self._length / rows):
                    repeats.append(timed())
        return Timing(min(repeats) / rows, locked_seconds() > sum(repeats[1:]) / 2)


@contextmanager
def _watching_lock() -> Iterator[Callable[[], float]]:
    """Gives the time for which another thread was kept from running."""
    waits, is_over = list[float](), threading.Event()

    def watch(last: float) -> None:
        while not is_over.is_set():
            is_over.wait(LATE_SECONDS / 6)
            waits.append(-last + (last := time.perf_counter()))

    (thread := threading.Thread(target=watch, args=[time.perf_counter()])).start()
    try:
        yield lambda: sum(wait for wait in waits if wait > LATE_SECONDS)
    finally:
        is_over.set()
        thread.join()


def _first_rows(expr: Expression, count: int) -> AnyTile | None:
    """None unless they can be had without a run."""
    op, region = untransposed(expr).op, (slice(0, count), slice(0, expr.shape[1]))
    if not (isinstance(op, Input) and isinstance(op.source, ArraySource | WatchedSource)):
        return None
    is_flipped = isinstance(expr.op, Transpose)
    rows = op.source.read(region[::-1]).T if is_flipped else op.source.read(region)
    return as_csr(rows) if expr.is_sparse else rows


def _made_up(form: RowForm, rows: int) -> AnyTile:
    """Values that suit most functions: real numbers between 0 and 1, and otherwise 0 or 1."""
    rng, shape = np.random.default_rng(0), (rows, form.columns)
    if form.density is None or not form.row_shape:
        values = rng.uniform(0.1, 0.9, shape)
        return (values if form.dtype.kind == "f" else values.round()).astype(form.dtype)
    per_row = min(max(round(form.entries), 1), form.columns)
    step = form.columns // max(per_row, 1)
    across = (np.arange(per_row) * step + rng.integers(max(step, 1), size=(rows, per_row))).ravel()
    values = rng.uniform(0.1, 0.9, len(across)) if form.dtype.kind == "f" else np.ones(len(across))
    down = np.arange(rows).repeat(per_row)
    return as_csr(from_entries(values.astype(form.dtype), down, across, shape))
