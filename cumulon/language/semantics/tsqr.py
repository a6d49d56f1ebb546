"""The QR of a tall matrix, as a tree: each band of rows gives an R, and the stacked Rs are
factorised again, until one band is left."""

from typing import Any

import numpy as np

from cumulon.plans.ir.expression import Expression
from cumulon.plans.operators.factorizations import BandQ, BandR

BAND_ELEMENTS = 2**19
MIN_BAND_RATIO = 3
"""The least ratio of a band's rows to its columns, and so of one level's height to the next's."""


class Tsqr:
    def __init__(self, side_by_side: list[Expression], dtype: np.dtype[Any], origin: str) -> None:
        self._dtype, self._origin = dtype, origin
        self._levels: list[tuple[Expression, int]] = []
        columns = sum(expr.shape[1] for expr in side_by_side)
        band_rows = max(MIN_BAND_RATIO * columns, BAND_ELEMENTS // max(columns, 1))
        operands, bands = tuple(side_by_side), 0
        while bands != 1:
            rows = operands[0].shape[0]
            bands = max(rows // band_rows, 1)
            self._levels.append((operands[0], bands))
            shape = bands * min(rows, columns), columns
            operands = (Expression(BandR(bands=bands), operands, shape, dtype, origin),)
        self.r = operands[0]

    def q(self, times: Expression | None = None) -> Expression:
        """Q, or Q @ times without forming Q. Only for the QR of a single matrix."""
        for matrix, bands in reversed(self._levels):
            operands = (matrix, times) if times else (matrix,)
            shape = matrix.shape[0], operands[-1].shape[1]
            times = Expression(BandQ(bands=bands), operands, shape, self._dtype, self._origin)
        assert times
        return times
