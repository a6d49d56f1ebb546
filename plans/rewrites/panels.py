"""Writes a large Cholesky factorisation or triangular solve as steps on its panels of columns.

Both look left: a panel takes all its updates from the finished ones at once. So each tile is
written a fixed number of times, which suits a matrix that is on disk.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from cumulon.plans.ir.expression import Expression, Operator, transform
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.plans.operators.factorizations import Cholesky
from cumulon.plans.operators.panels.elimination import Residual, Substitute
from cumulon.plans.operators.panels.mosaics import Mosaic, mosaic, submatrix
from cumulon.plans.operators.selections import Diagonal
from cumulon.plans.operators.tilewise import untransposed
from cumulon.plans.rewrites.common import Rewritten
from cumulon.tiles.grid import Index

MAX_PANELS = 32
"""Each takes up to three jobs. One node factors the diagonal blocks, which with so many panels are
a thousandth of the work."""


def cut_into_panels(roots: Sequence[Expression], thresholds: Thresholds) -> Rewritten:
    notes = []

    def cut(_: Expression, expr: Expression) -> Expression:
        if isinstance(expr.op, Diagonal):
            return _from_diagonal_blocks(expr)
        if not isinstance(expr.op, Cholesky | Substitute):
            return expr
        if expr.shape[1] <= thresholds.max_unpanelled_side or not expr.shape[0]:
            return expr
        panels = _Panels(expr, thresholds.panel_width)
        what = "factorised" if isinstance(expr.op, Cholesky) else "solved"
        notes.append(f"{expr.origin}: {what} in {len(panels.spans)} panels, on all nodes")
        return mosaic(panels.factor() if isinstance(expr.op, Cholesky) else panels.solve(), expr)

    return Rewritten(transform(roots, cut), notes)


class _Panels:
    def __init__(self, whole: Expression, usual_width: int) -> None:
        self._whole, side = whole, whole.shape[1]
        self._width = -(-side // min(-(-side // usual_width), MAX_PANELS))
        # The narrow one comes first, so that what lies below any panel is cut into whole ones.
        edges = [0, *reversed(range(side, 0, -self._width))]
        self.spans = [slice(*ends) for ends in pairwise(edges)]

    def factor(self) -> dict[Index, Expression]:
        (matrix,), side = self._whole.inputs, self._whole.shape[0]
        pieces: dict[Index, Expression] = {}
        for done, own in enumerate(self.spans):
            rest = slice(own.start, side)
            factors: list[Expression] = []
            for earlier in self.spans[:done]:
                below = pieces[earlier.stop, earlier.start]
                for rows in (rest, own):
                    factors.append(self._rows(below, rows.start - earlier.stop, _length(rows)))
            panel = self._less(self._part(matrix, rest, own), factors, is_symmetric=True)
            corner = self._step(Cholesky(), self._rows(panel, 0, _length(own)))
            pieces[own.start, own.start] = corner
            if own.stop < side:
                below = self._rows(panel, _length(own), side - own.stop)
                pieces[own.stop, own.start] = self._step(Substitute(lower=True), corner, below)
        return pieces

    def solve(self) -> dict[Index, Expression]:
        op, (triangle, right) = self._whole.op, self._whole.inputs
        assert isinstance(op, Substitute)
        order = self.spans[:: 1 if op.lower else -1]
        pieces: dict[Index, Expression] = {}
        for done, own in enumerate(order):
            factors: list[Expression] = []
            for earlier in order[:done]:
                factors += pieces[0, earlier.start], self._part(triangle, own, earlier)
            rows = self._less(self._part(right, slice(0, right.shape[0]), own), factors)
            pieces[0, own.start] = self._step(op, self._part(triangle, own, own), rows)
        return pieces

    def _part(self, expr: Expression, rows: slice, columns: slice) -> Expression:
        return submatrix(expr, (rows, columns), self._width)

    def _rows(self, expr: Expression, start: int, count: int) -> Expression:
        return self._part(expr, slice(start, start + count), slice(0, expr.shape[1]))

    def _less(
        self, base: Expression, factors: list[Expression], is_symmetric: bool = False
    ) -> Expression:
        if not factors:
            return base
        return Expression(Residual(is_symmetric), (base, *factors), *base.form, self._whole.origin)

    def _step(self, op: Operator, *operands: Expression) -> Expression:
        return Expression(op, operands, operands[-1].shape, np.dtype(float), self._whole.origin)


def _from_diagonal_blocks(diagonal: Expression) -> Expression:
    """A factor's diagonal needs none of the panels below it."""
    factor = untransposed(diagonal.inputs[0])
    if not (isinstance(factor.op, Mosaic) and isinstance(factor.inputs[0].op, Cholesky)):
        return diagonal
    pieces = zip(factor.op.corners, factor.inputs, strict=True)
    return diagonal.with_inputs([mosaic({at: p for at, p in pieces if at[0] == at[1]}, factor)])


def _length(span: slice) -> int:
    return int(span.stop - span.start)
