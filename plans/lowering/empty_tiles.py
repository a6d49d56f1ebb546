"""Which tiles of a sparse result are sure to be empty, given the empty tiles that it reads."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from cumulon.plans.lowering.jobs import Gathered, Pipeline, Read, Step
from cumulon.plans.operators.products import Gram, MaskedProduct, MatMul
from cumulon.plans.operators.quotients import MaskedDivisor
from cumulon.plans.operators.tilewise import TileWise
from cumulon.tiles.grid import Mask, Tiling

EmptyOf = Callable[[int], Mask | None]
"""For a matrix of the template: its empty tiles by (row, column), or None if none is known."""


def empty_results(pipeline: Pipeline, tiling: Tiling, empty_of: EmptyOf) -> Mask:
    found: list[Mask] = []
    for step in pipeline.steps:
        counts = tiling.grid(step.stored_shape).counts
        empty = None if step.density is None else _empty_in(step, found, tiling, empty_of)
        empty = np.broadcast_to(False if empty is None else empty, counts)
        found.append(empty.T if step.transposed else empty)
    return found[-1]


def _empty_in(step: Step, earlier: list[Mask], tiling: Tiling, empty_of: EmptyOf) -> Mask | None:
    if isinstance(step.op, Read):
        return empty_of(step.op.matrix)
    if isinstance(step.op, TileWise) and step.op.zeros_may_turn_nan:
        return None
    if not isinstance(step.op, Gathered):
        operands = [earlier[at] for at in step.operands]
        by_set = [reduce(np.logical_and, (operands[at] for at in each)) for each in step.zero_sets]
        return reduce(np.logical_or, by_set) if by_set else None
    op = step.op.op
    if not isinstance(op, MaskedProduct | MatMul | Gram) or isinstance(op, MaskedDivisor):
        return None
    operands = [empty_results(each, tiling, empty_of) for each in step.op.operands]
    if isinstance(op, MaskedProduct):
        return operands[0]
    left, right = operands[0].T if isinstance(op, Gram) else operands[0], operands[-1]
    if not (left.any() or right.any()):
        return None
    empty: Mask = (~left).astype(np.float32) @ (~right).astype(np.float32) == 0
    return empty
