"""Runs the steps of a pipeline on one tile of each of its sources.

All that depends only on the steps is settled once, in a list of instructions. They work on a list
of values: one for each step, then a slot for the destination, an empty one, and the constants.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from cumulon.plans.lowering.jobs import Gathered, Pipeline, Read, Step
from cumulon.plans.operators.tilewise import TileWise
from cumulon.plans.physical.deferred_steps import Deferred
from cumulon.tiles.errors import CumulonError, from_numpy
from cumulon.tiles.kernels.elementwise import without_infinity
from cumulon.tiles.memory_limit import hold, require_bytes
from cumulon.tiles.sparse import (
    AnyTile,
    as_dense,
    compact,
    compact_with_zeros,
    has_stored_zeros,
    is_sparse,
    transposed,
    without_stored_zeros,
)

NUMPY_ERRORS = ValueError, TypeError, OverflowError, IndexError


class Instruction(NamedTuple):
    position: int
    function: Callable[..., AnyTile]
    arguments: Callable[[list[Any]], Sequence[Any]]
    out: int
    """The slot of the array that it may write its result into."""
    freed: tuple[int, ...]
    """The slots that no later instruction reads."""
    origin: str | None
    """None for a source, whose errors are not its step's."""


class Instructions:
    """For the steps of a pipeline, in the given order. Threads may share it."""

    def __init__(self, pipeline: Pipeline, order: Sequence[int], has_destination: bool) -> None:
        steps = pipeline.steps
        self.destination, empty = len(steps), len(steps) + 1
        """With `has_destination`, the last step writes into the array in this slot, if it can."""
        self.blank: list[Any] = [None] * (len(steps) + 2)
        """Copy it, and put a promise of each source's tile at that source's position."""
        may_defer: set[int] = set()
        self.items: list[Instruction] = []
        last_uses = {used: at for at in order for used in steps[at].operands}
        for at in order:
            step = steps[at]
            if not isinstance(step.op, TileWise):
                take = partial(_take_source, step)
                self.items.append(Instruction(at, take, _getter([at]), empty, (), None))
                continue
            freed = tuple(used for used in dict.fromkeys(step.operands) if last_uses[used] == at)
            out = next((used for used in freed if _can_overwrite(steps[used], step)), empty)
            operands, slots = [steps[used] for used in step.operands], step.operands
            is_plain = not step.on_infinity and may_defer.isdisjoint(slots)
            is_plain = is_plain and all(each.density is None for each in (step, *operands))
            function: Callable[..., AnyTile]
            if is_plain and (call := step.op.plain_call([o.dtype for o in operands], step.dtype)):
                function, slots = call.function, self._with_constants(call.constants, slots)
                if has_destination and at == len(steps) - 1:
                    out = self.destination
            else:
                sparse = [operand.density is not None for operand in operands]
                function = partial(_checked_step, step, sparse, at in pipeline.discardable)
                if at in pipeline.discardable:
                    may_defer.add(at)
            self.items.append(Instruction(at, function, _getter(slots), out, freed, step.origin))

    def _with_constants(self, constants: Sequence[Any], slots: Sequence[int]) -> tuple[int, ...]:
        remaining, found = iter(slots), []
        for constant in constants:
            if constant is None:
                found.append(next(remaining))
            else:
                found.append(len(self.blank))
                self.blank.append(constant)
        return tuple(found)


def execute(instructions: Sequence[Instruction], values: list[Any]) -> None:
    for position, function, arguments, out, freed, origin in instructions:
        try:
            values[position] = function(*arguments(values), out=values[out])
        except NUMPY_ERRORS as error:
            if origin is None or isinstance(error, CumulonError):
                raise
            raise from_numpy(error, origin) from None
        for slot in freed:
            values[slot] = None


def _getter(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


def _can_overwrite(operand: Step, step: Step) -> bool:
    """Only the pipeline's own results are private to it."""
    is_alike = (operand.shape, operand.dtype, operand.density) == (step.shape, step.dtype, None)
    return is_alike and isinstance(operand.op, TileWise | Gathered)


def _take_source(step: Step, promise: Callable[[], AnyTile], out: None) -> AnyTile:
    return _finished(
        step, promise(), isinstance(step.op, Gathered) and step.op.op.keeps_stored_zeros
    )


def _finished(step: Step, tile: AnyTile, keeps_zeros: bool = False) -> AnyTile:
    if step.on_infinity:
        try:
            tile = without_infinity(tile, step.on_infinity)
        except ValueError as error:
            raise from_numpy(error, step.origin) from None
    if step.density is None:
        tile = as_dense(tile)
    elif not isinstance(step.op, Read):
        tile = compact_with_zeros(tile) if keeps_zeros else compact(tile)
    return transposed(tile) if step.transposed else tile


def _checked_step(
    step: Step, sparse: list[bool], is_discardable: bool, *tiles: AnyTile, out: AnyTile
) -> AnyTile:
    """Gives a `Deferred` if the step has a fault that a `where` may still discard."""
    assert isinstance(step.op, TileWise)
    if any(sparse) and any(not isinstance(t, Deferred) and has_stored_zeros(t) for t in tiles):
        if step.op.keeps_stored_zeros and step.density is not None and not is_discardable:
            return _finished(step, step.op.apply_to_stored(tiles[0]), keeps_zeros=True)
        tiles = tuple(t if isinstance(t, Deferred) else without_stored_zeros(t) for t in tiles)
    if not any(isinstance(tile, Deferred) for tile in tiles):
        try:
            return _finished(step, _apply(step, tiles, sparse, out))
        except OverflowError:
            if not is_discardable:
                raise
    if not is_discardable:
        return _finished(step, Deferred(step, tiles, sparse).compute())
    # Later steps may write over the operands.
    kept = [tile if isinstance(tile, Deferred) else hold(tile.copy()) for tile in tiles]
    return Deferred(step, kept, sparse)


def _apply(step: Step, tiles: Sequence[AnyTile], sparse: list[bool], spare: AnyTile) -> AnyTile:
    assert isinstance(step.op, TileWise)
    if step.density is not None:
        return step.op.apply_sparse(tiles, sparse, step.zero_sets)
    if any(sparse):
        require_bytes(sum(math.prod(t.shape) * t.dtype.itemsize for t in tiles if is_sparse(t)))
        tiles = [as_dense(tile) for tile in tiles]
    return step.op.apply(tiles, sparse, spare)
