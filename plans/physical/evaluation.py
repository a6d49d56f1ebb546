"""Runs a job's fused pipeline over one block of output tiles."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from cumulon.plans.ir.leaves import Generated
from cumulon.plans.lowering.jobs import Gathered, Job, Pipeline, Read, Step
from cumulon.plans.operators.gather import Fed, Frame, Term
from cumulon.plans.operators.loops import RandomInLoop
from cumulon.plans.operators.tilewise import TileWise
from cumulon.plans.physical.deferred_steps import Deferred
from cumulon.plans.physical.layout import Block
from cumulon.tiles.errors import CumulonError, from_numpy
from cumulon.tiles.grid import Index, Tiling
from cumulon.tiles.kernels.elementwise import without_infinity
from cumulon.tiles.memory_limit import hold, require_bytes
from cumulon.tiles.sparse import AnyTile, as_dense, compact, is_sparse

Promise = Callable[[], AnyTile]
Request = Callable[[int, int, int], Promise]
"""Starts to get the tile (matrix, row, column); calling the promise waits for it."""
Item = TypeVar("Item")
_Round = deque[tuple[Term, list[Promise]]]


def compute_block(
    job: Job, tiling: Tiling, parts: int, block: Block, request: Request
) -> Iterator[tuple[Index, AnyTile]]:
    """Yield the block's tiles. Their bits do not depend on which others are in the block."""
    task, finish, tiles = _Task(tiling, request, job.iterations), job.finish, block.tiles
    swept = {
        position: task.sweep(step, [finish.locate(step, *at) for at in tiles], block, parts)
        for position, step in finish.sources
        if isinstance(step.op, Gathered)
    }
    started = ((index, task.start(finish, index, swept)) for index in tiles)
    for index, promise in one_ahead(started):
        yield index, promise()


def reads_in_order(job: Job, tiling: Tiling, parts: int, block: Block) -> list[tuple[int, Index]]:
    """The matrix and tile of each request that `compute_block` makes, found by a dry run."""
    reads: list[tuple[int, Index]] = []

    def note(matrix: int, row: int, column: int) -> Promise:
        reads.append((matrix, (row, column)))
        return lambda: None

    task, finish, swept = _Task(tiling, note, job.iterations), job.finish, {}
    for position, step in finish.sources:
        if isinstance(step.op, Gathered):
            wanted = [finish.locate(step, *at) for at in block.tiles]
            for terms in one_ahead(
                task.rounds(step, step.frame(tiling, parts), block.part, wanted)
            ):
                terms.clear()
            swept[position] = dict[Index, AnyTile]()
    deque(one_ahead(task.start(finish, index, swept) for index in block.tiles), maxlen=0)
    return reads


def one_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """Take each item one step early, so that its fetches overlap the work on the one before."""
    waiting: list[Item] = []
    for item in items:
        waiting.append(item)
        if len(waiting) == 2:
            yield waiting.pop(0)
    yield from waiting


class _CachedPromise:
    """A promise that keeps its tile, and releases what the tile was made from."""

    def __init__(self, promise: Promise) -> None:
        self._promise: Promise | None = promise

    def __call__(self) -> AnyTile:
        if self._promise is not None:
            self._tile, self._promise = hold(self._promise(), self), None
        return self._tile


class _Task:
    """A tile is shared for as long as anything waits for it. So one that a round and the next both
    need is fetched or computed once, and any other is freed right after its last use."""

    def __init__(self, tiling: Tiling, request: Request, iterations: tuple[int, ...]) -> None:
        self._tiling, self._request, self._iterations = tiling, request, iterations
        self._pending: WeakValueDictionary[Hashable, _CachedPromise] = WeakValueDictionary()
        self._broadcast: set[Promise] = set()
        self._frames: dict[int, Frame] = {}

    def sweep(
        self, step: Step, wanted: list[Index], block: Block, parts: int
    ) -> dict[Index, AnyTile]:
        """Go along the inner axis once, so that the task reads each tile once."""
        frame = step.frame(self._tiling, parts)
        return _combine(
            step, frame, wanted, one_ahead(self.rounds(step, frame, block.part, wanted))
        )

    def start(
        self, pipeline: Pipeline, index: Index, swept: Mapping[int, dict[Index, AnyTile]] = {}
    ) -> Promise:
        sources: dict[int, Promise] = {}
        for position, step in pipeline.sources:
            at = pipeline.locate(step, *index)
            if position in swept:
                sources[position] = partial(swept[position].pop, at)
                continue
            sources[position] = self._start_source(step, at)
            if step.shape != pipeline.shape:
                # It is thin, and wanted again and again.
                self._broadcast.add(sources[position])
        return partial(_run_steps, pipeline, sources)

    def _start_source(self, step: Step, at: Index) -> Promise:
        op = step.op.drawn(self._iterations) if isinstance(step.op, RandomInLoop) else step.op
        if isinstance(op, Read):
            return self._shared((op.matrix, at), lambda: self._request(op.matrix, *at))
        if isinstance(op, Generated):
            shape = step.stored_shape
            generate = partial(op.generate, shape, step.dtype, self._tiling.grid(shape).region(*at))
            return self._shared((repr(op), shape, step.dtype, at), lambda: generate)
        if id(step) not in self._frames:
            self._frames[id(step)] = step.frame(self._tiling)
        frame = self._frames[id(step)]
        rounds = list(self.rounds(step, frame, 0, [at]))
        return lambda: _combine(step, frame, [at], rounds)[at]

    def rounds(
        self, step: Step, frame: Frame, part: int, wanted: Sequence[Index]
    ) -> Iterator[_Round]:
        assert isinstance(step.op, Gathered)
        operands = step.op.operands

        def start(operand: int, index: Index) -> Promise:
            pipeline = operands[operand]
            return self._shared(("of", id(pipeline), index), lambda: self.start(pipeline, index))

        for terms in step.op.op.rounds(frame, part, wanted):
            yield deque((term, [start(*need) for need in term.needs]) for term in terms)

    def _shared(self, key: Hashable, start: Callable[[], Promise]) -> Promise:
        if (promise := self._pending.get(key)) is None:
            promise = self._pending[key] = _CachedPromise(start())
        return promise


def _combine(
    step: Step, frame: Frame, wanted: Sequence[Index], rounds: Iterable[_Round]
) -> dict[Index, AnyTile]:
    assert isinstance(step.op, Gathered)
    tiles = _with_error_origin(step, step.op.op.combine, frame, wanted, _feed(rounds))
    return {index: hold(tile) for index, tile in tiles.items()}


def _feed(rounds: Iterable[_Round]) -> Fed:
    for terms in rounds:
        while terms:
            term, promises = terms.popleft()
            yield term, [promise() for promise in promises]


def _run_steps(pipeline: Pipeline, sources: dict[int, Promise]) -> AnyTile:
    steps = pipeline.steps
    values: dict[int, AnyTile] = {}
    for position, step in enumerate(steps):
        if isinstance(step.op, TileWise):
            tile = _with_error_origin(step, _apply_or_defer, pipeline, position, values)
            for operand in set(step.operands):
                if pipeline.last_uses[operand] == position:
                    del values[operand]
        else:
            tile = sources.pop(position)()
        if isinstance(tile, Deferred):
            values[position] = tile
            continue
        if step.on_infinity:
            tile = _with_error_origin(step, without_infinity, tile, step.on_infinity)
        if step.density is None:
            tile = as_dense(tile)
        elif not isinstance(step.op, Read):
            tile = compact(tile)
        values[position] = tile.T if step.transposed else tile
    return values[len(steps) - 1]


def _apply_or_defer(pipeline: Pipeline, position: int, values: dict[int, AnyTile]) -> AnyTile:
    """Gives a `Deferred` if the step has a fault that a `where` may still discard."""
    step = pipeline.steps[position]
    tiles = [values[at] for at in step.operands]
    sparse = [pipeline.steps[at].density is not None for at in step.operands]
    if not any(isinstance(tile, Deferred) for tile in tiles):
        try:
            return _apply(pipeline, position, tiles, sparse)
        except OverflowError:
            if position not in pipeline.discardable:
                raise
    if position not in pipeline.discardable:
        return Deferred(step, tiles, sparse).compute()
    # Later steps may write over the operands.
    kept = [tile if isinstance(tile, Deferred) else hold(tile.copy()) for tile in tiles]
    return Deferred(step, kept, sparse)


def _apply(pipeline: Pipeline, position: int, tiles: list[AnyTile], sparse: list[bool]) -> AnyTile:
    steps, step = pipeline.steps, pipeline.steps[position]
    assert isinstance(step.op, TileWise)
    if step.density is not None:
        return step.op.apply_sparse(tiles, sparse, step.zero_sets)
    # Write over a result of this pipeline that nothing needs any more, to avoid a temporary.
    spares = (
        tile
        for at, tile in zip(step.operands, tiles, strict=True)
        if isinstance(steps[at].op, TileWise | Gathered)
        and pipeline.last_uses[at] == position
        and (steps[at].shape, steps[at].dtype, steps[at].density) == (step.shape, step.dtype, None)
    )
    dense_bytes = (math.prod(t.shape) * t.dtype.itemsize for t in tiles if is_sparse(t))
    require_bytes(sum(dense_bytes))
    return step.op.apply([as_dense(tile) for tile in tiles], sparse, next(spares, None))


def _with_error_origin(step: Step, kernel: Callable[..., Item], *arguments: object) -> Item:
    try:
        return kernel(*arguments)
    except CumulonError:
        raise
    except (ValueError, TypeError, OverflowError) as error:
        raise from_numpy(error, step.origin) from None
