"""Chooses how to carry out each sort, by the ranks of it that are used. No result changes."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cumulon.plans.ir.expression import Expression, all_expressions, transform
from cumulon.plans.ir.leaves import Full
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.plans.operators.indexed.checks import Position
from cumulon.plans.operators.indexed.picks import PickAlong, PickRows
from cumulon.plans.operators.ordering.ranks import select_ranks
from cumulon.plans.operators.ordering.sorts import Sorted, sort_in_bands
from cumulon.plans.operators.ordering.top import MAX_SHARED_RANKS, TopK
from cumulon.plans.operators.selections import Take, stack
from cumulon.plans.operators.tilewise import Transpose, Ufunc, cast, transpose
from cumulon.plans.rewrites.common import Rewritten
from cumulon.tiles.grid import Tile

Rows = range | Tile

SMALLEST_TILE_EDGE = 256
FEW_VALUES, FEW_POSITIONS, TOP_RATIO = 16, 128, 8
"""A top-k is chosen for so many ranks, and for one in so many. Values alone are quick to sort."""
MAX_SELECTED_RANKS = 32
_NEGATIVE = Ufunc("negative", (None,))


class _Use(NamedTuple):
    gives_positions: bool
    ranks: Rows


def lower_sorts(roots: Sequence[Expression], thresholds: Thresholds) -> Rewritten:
    if not any(isinstance(expr.op, Sorted) for expr in all_expressions(roots)):
        return Rewritten(list(roots))
    roots = transform(roots, lambda _, expr: _simplified(expr, thresholds))
    uses: defaultdict[Expression, list[_Use]] = defaultdict(list)
    used_whole: set[Expression] = set()
    readers = [(expr.op, expr.inputs) for expr in all_expressions(roots)]
    for op, operands in [*readers, (None, tuple(roots))]:
        for sort in operands:
            if isinstance(sort.op, Sorted):
                ranks = op.rows if isinstance(op, Take) else range(sort.shape[0])
                uses[_of_values(sort)].append(_Use(sort.op.gives_positions, ranks))
                if not isinstance(op, Take):
                    used_whole.add(sort)
    notes: list[str] = []
    operands_of: dict[Expression, Expression] = {}

    def lower(old: Expression, expr: Expression) -> Expression:
        ranks: Rows
        if isinstance(old.op, Sorted):
            operands_of[old], sort, ranks = expr.inputs[0], old, range(old.shape[0])
            if old not in used_whole:
                return expr
        elif isinstance(old.op, Take) and isinstance(old.inputs[0].op, Sorted):
            sort, ranks = old.inputs[0], old.op.rows
        else:
            return expr
        found, note = _ranks(sort, operands_of[sort], ranks, uses[_of_values(sort)], thresholds)
        notes.extend([f"{sort.origin}: {note}"] if note else [])
        return found

    return Rewritten(transform(roots, lower), notes)


def _of_values(sort: Expression) -> Expression:
    assert isinstance(sort.op, Sorted)
    return Sorted(False, sort.op.descending).of(sort.inputs[0], sort.origin)


def _simplified(expr: Expression, thresholds: Thresholds) -> Expression:
    """Brings each choice of ranks next to its sort."""
    if isinstance(expr.op, Take):
        return _picked(expr.inputs[0], expr.op.rows, expr.origin) or expr
    if isinstance(expr.op, PickAlong) or (isinstance(expr.op, PickRows) and expr.shape[1] == 1):
        source, positions = expr.inputs
        is_sorted = source.op == Sorted(gives_positions=False)
        if is_sorted and _is_long(source, thresholds) and expr.shape[0] <= MAX_SELECTED_RANKS:
            return select_ranks(source.inputs[0], positions, expr.origin)
        return _sorted_values(source, positions) or expr
    return expr


def _sorted_values(source: Expression, positions: Expression) -> Expression | None:
    """take_along_axis(D, argsort(D)[ranks]) is sort(D)[ranks], which needs no second look at D."""
    is_flipped, origin = False, positions.origin
    while isinstance(positions.op, Transpose) or positions.op == Position(source.shape[0]):
        is_flipped ^= isinstance(positions.op, Transpose)
        (positions,) = positions.inputs
    sort = positions.inputs[0] if isinstance(positions.op, Take) else positions
    if is_flipped or not (isinstance(sort.op, Sorted) and sort.op.gives_positions):
        return None
    values = _of_values(sort) if positions is sort else positions.with_inputs([_of_values(sort)])
    values = dataclasses.replace(values, dtype=sort.inputs[0].dtype)
    if source == _negated(sort.inputs[0]):
        return _NEGATIVE.of([values], origin)
    return values if source == sort.inputs[0] else None


def _negated(expr: Expression) -> Expression | None:
    if isinstance(expr.op, Transpose):
        return (inner := _negated(expr.inputs[0])) and transpose(inner)
    return expr.inputs[0] if expr.op == _NEGATIVE else None


def _band_rows(sort: Expression, thresholds: Thresholds) -> int:
    return max(thresholds.sorted_band_elements // min(sort.shape[1], SMALLEST_TILE_EDGE), 1)


def _is_long(sort: Expression, thresholds: Thresholds) -> bool:
    """Whether it would take several stages."""
    return sort.shape[0] > 2 * _band_rows(sort, thresholds)


def _picked(expr: Expression, rows: Rows, origin: str) -> Expression | None:
    """Those rows of `expr`, if it is some ranks and some columns of a sort."""
    if isinstance(expr.op, Sorted):
        return Take.of_rows(rows).of(expr, origin)
    if isinstance(expr.op, Take) and isinstance(expr.inputs[0].op, Sorted):
        return Take.of_rows(_within(expr.op.rows, rows)).of(expr.inputs[0], origin)
    if isinstance(expr.op, Transpose) and isinstance(take := expr.inputs[0].op, Take):
        (below,) = expr.inputs[0].inputs
        if isinstance(below.op, Transpose) and (ranks := _picked(below.inputs[0], rows, origin)):
            return transpose(take.of(transpose(ranks), origin))
    return None


def _within(outer: Rows, inner: Rows) -> Rows:
    if not isinstance(outer, range):
        return outer[np.asarray(inner, np.intp)]
    if isinstance(inner, range):
        return outer[inner.start :: inner.step][: len(inner)] or range(0)
    return np.asarray(outer.start + outer.step * inner)


def _ends(ranks: Rows) -> tuple[int, int]:
    ends = np.array([*ranks[:1], *ranks[-1:]]) if isinstance(ranks, range) else ranks
    return (int(ends.min()), int(ends.max())) if len(ends) else (0, 0)


def _ranks(
    sort: Expression, operand: Expression, ranks: Rows, uses: list[_Use], thresholds: Thresholds
) -> tuple[Expression, str | None]:
    """Those rows of a sort, by the one way that serves all uses of its values and positions."""
    op, (length, columns), origin = sort.op, sort.shape, sort.origin
    assert isinstance(op, Sorted)

    def unpacked(pairs: Expression, first: int = 0) -> Expression:
        rows = _within(range(op.gives_positions - 2 * first, 2 * length, 2), ranks)
        return cast(Take.of_rows(rows).of(pairs, origin), sort.dtype, origin)

    def top_length(some: Rows) -> int:
        """Negative if it is counted from the end."""
        low, high = _ends(some)
        return high + 1 if high < length - low else low - length

    band_rows = _band_rows(sort, thresholds)
    tops, own = [top_length(use.ranks) for use in uses], top_length(ranks)
    longest, has_positions = max(map(abs, tops)), any(use.gives_positions for use in uses)
    few = FEW_POSITIONS if has_positions else FEW_VALUES
    has_top = longest <= min(max(few, length // TOP_RATIO), length - 1, band_rows)
    are_few = sum(len(use.ranks) for use in uses) <= MAX_SELECTED_RANKS
    can_select = _is_long(sort, thresholds) and are_few and not (has_positions or op.descending)
    if has_top and not (can_select and longest > MAX_SHARED_RANKS):
        count = max(abs(top) for top in tops if top * own > 0)
        pairs = TopK("topk", count, op.descending, from_end=own < 0).of(operand, origin)
        end = "last" if own < 0 else "first"
        return unpacked(pairs, (own < 0) * (length - count)), f"kept the {end} {count:,} of a sort"
    if can_select and len(ranks):
        wanted = sorted({int(rank) for use in uses for rank in use.ranks})
        rows = [Expression(Full(n), (), (1, columns), np.dtype(np.uint64), origin) for n in wanted]
        selected = select_ranks(operand, stack(rows, origin), origin)
        note = "found a few ranks by counting digits, without sorting"
        return Take.of_rows(np.searchsorted(wanted, ranks)).of(selected, origin), note
    whole = sort_in_bands(operand, band_rows, op.descending, has_positions, origin)
    return unpacked(whole) if has_positions else Take.of_rows(ranks).of(whole, origin), None
