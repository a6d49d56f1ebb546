"""A matrix with some of its rows replaced, as a stack of pieces."""

import dataclasses

import numpy as np

from cumulon.plans.ir.expression import Expression
from cumulon.plans.ir.leaves import Full
from cumulon.plans.operators.selections import Stack, Take, stack
from cumulon.plans.operators.tilewise import cast, transpose, ufunc
from cumulon.tiles.grid import axis_overlaps

MAX_PIECES = 16
"""A write into a stack of more starts a new one. So a loop of writes stores the matrix only now
and then, and no job has very many operands."""


def window_of(whole: Expression, rows: range, columns: range, origin: str) -> Expression:
    return transpose(_rows_of(transpose(_rows_of(whole, rows, origin)), columns, origin))


def with_window(
    whole: Expression, rows: range, columns: range, part: Expression, origin: str
) -> Expression:
    if not (rows and columns):
        return whole
    if not whole.is_sparse and part.shape != whole.shape:
        # One sparse part would make the whole matrix sparse.
        part = densified(part, origin)
    band = transpose(_rows_of(whole, rows, origin))
    return _with_rows(
        whole, rows, transpose(_with_rows(band, columns, transpose(part), origin)), origin
    )


def densified(expr: Expression, origin: str) -> Expression:
    if not expr.is_sparse:
        return expr
    return ufunc("add", [expr, Expression(Full(0), (), (1, 1), expr.dtype, origin)], origin)


def _rows_of(whole: Expression, rows: range, origin: str) -> Expression:
    """Rows within one piece of a stack need no other piece."""
    if len(rows) < whole.shape[0] and _is_run(rows):
        first, *others = _pieces(whole, rows, origin)
        if not others:
            return first
    return Take.of_rows(rows).of(whole, origin)


def _is_run(rows: range) -> bool:
    return bool(rows) and rows == range(rows[0], rows[-1] + 1)


def _pieces(whole: Expression, rows: range, origin: str) -> list[Expression]:
    if not rows:
        return []
    wanted = slice(rows[0], rows[-1] + 1)
    if not isinstance(whole.op, Stack):
        return [_sliced(whole, wanted, origin)]
    overlaps = axis_overlaps(whole.op.offsets, wanted)
    pieces = (_sliced(whole.inputs[at], taken, origin) for at, taken, _ in overlaps)
    return [cast(piece, whole.dtype, origin) for piece in pieces]


def _sliced(expr: Expression, wanted: slice, origin: str) -> Expression:
    if isinstance(expr.op, Full):
        return dataclasses.replace(expr, shape=(wanted.stop - wanted.start, expr.shape[1]))
    if isinstance(expr.op, Take) and isinstance(expr.op.rows, range):
        return Take.of_rows(expr.op.rows[wanted]).of(expr.inputs[0], origin)
    return Take.of_rows(range(expr.shape[0])[wanted]).of(expr, origin)


def _with_rows(whole: Expression, rows: range, part: Expression, origin: str) -> Expression:
    length = whole.shape[0]
    if rows == range(length):
        return part
    if _is_run(rows):
        rests = range(rows[0]), range(rows[-1] + 1, length)
        above, below = (_pieces(whole, rest, origin) for rest in rests)
        if len(above) + len(below) >= MAX_PIECES:
            above, below = ([Take.of_rows(r).of(whole, origin)] if r else [] for r in rests)
        return stack([*above, part, *below], origin)
    order = np.arange(length)
    order[np.arange(rows.start, rows.stop, rows.step)] = np.arange(length, length + len(rows))
    return Take.of_rows(order).of(stack([whole, part], origin), origin)
