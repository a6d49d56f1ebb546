"""Runs a job's fused pipeline over one block of output tiles."""

import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise, starmap
from typing import Any, TypeVar

from cumulon.plans.ir.leaves import Generated
from cumulon.plans.lowering.jobs import Gathered, Job, Pipeline, Read, Step
from cumulon.plans.operators.gather import Fed, Frame, Term, Tiled
from cumulon.plans.operators.iterations import GeneratedInLoop
from cumulon.plans.operators.sparsify import Sparsify
from cumulon.plans.physical.blocked_evaluation import BlockedSteps, runs_in_blocks
from cumulon.plans.physical.layout import Block
from cumulon.plans.physical.pieces import from_pieces, piece_of, place_of_piece, tiling_of_pieces
from cumulon.plans.physical.step_evaluation import NUMPY_ERRORS, Instruction, Instructions, execute
from cumulon.tiles.errors import CumulonError, from_numpy
from cumulon.tiles.grid import Index, Shape, Tiling
from cumulon.tiles.kernels.reductions import ColumnFold
from cumulon.tiles.memory_limit import hold
from cumulon.tiles.sparse import AnyTile, as_dense, without_stored_zeros

Promise = Callable[[], AnyTile]
Request = Callable[[int, int, int], Promise]
"""Starts to get the tile (matrix, row, column); calling the promise waits for it."""
Item = TypeVar("Item")
_Round = deque[tuple[Term, list[Promise]]]


def compute_block(
    job: Job, tiling: Tiling, parts: int, block: Block, request: Request
) -> Iterator[tuple[Index, AnyTile]]:
    """Yield the block's tiles. Their bits do not depend on which others are in the block."""
    task, finish, tiles = _Task(tiling, request, job.iterations), _prepared(job), block.tiles
    swept = {}
    for source in finish.gathers:
        # Go along the inner axis once, so that the task reads each tile once.
        frame, wanted = source.frame(tiling, parts, job.iterations), [*map(source.locate, tiles)]
        rounds = one_ahead(task.rounds(source, frame, block.part, wanted))
        swept[source.position] = source.combine(frame, wanted, rounds)
    promise = task.start(finish, tiles[0], swept)
    for index, following in pairwise(tiles):
        current, promise = promise, task.start(finish, following, swept)
        yield index, current()
    yield tiles[-1], promise()


def reads_in_order(job: Job, tiling: Tiling, parts: int, block: Block) -> list[tuple[int, Index]]:
    """The matrix and tile of each request that `compute_block` makes, found by a dry run."""
    reads: list[tuple[int, Index]] = []

    def note(matrix: int, row: int, column: int) -> Promise:
        reads.append((matrix, (row, column)))
        return lambda: None

    task, finish, swept = _Task(tiling, note, job.iterations), _prepared(job), {}
    for source in finish.gathers:
        frame = source.frame(tiling, parts, job.iterations)
        wanted = [source.locate(at) for at in block.tiles]
        for terms in one_ahead(task.rounds(source, frame, block.part, wanted)):
            terms.clear()
        swept[source.position] = dict[Index, AnyTile]()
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


class _Prepared:
    """What a pipeline's tiles have in common, in any task. Threads may share it."""

    def __init__(
        self, pipeline: Pipeline, fold: ColumnFold | None = None, is_stored: bool = False
    ) -> None:
        self.sources = [_Source(pipeline, *each) for each in pipeline.sources]
        self.gathers = [source for source in self.sources if source.operands]
        self.shapes: dict[int, Shape] = {}
        """Of the stored matrices that it reads."""
        for source in self.sources:
            if source.matrix is not None:
                self.shapes[source.matrix] = source.step.stored_shape
            for operand in source.operands:
                self.shapes |= operand.shapes
        first, last = self.sources[0], len(pipeline.steps) - 1
        is_read = not last and first.matrix is not None and pipeline.density is None
        self.only_read = first if is_read else None
        """If all that it does is to read a dense tile."""
        self.run: Callable[[list[Any]], AnyTile]
        """Takes a copy of `blank` with a promise at the position of each source."""
        if runs_in_blocks(pipeline):
            blocked = BlockedSteps(pipeline, fold, is_stored)
            self.blank, self.run = blocked.blank, blocked.run
        else:
            whole = Instructions(pipeline, range(len(pipeline.steps)), has_destination=False)
            self.blank, self.run = whole.blank, partial(_run_whole, whole.items, last)


def _run_whole(instructions: Sequence[Instruction], last: int, values: list[Any]) -> AnyTile:
    execute(instructions, values)
    return values.pop(last)


def _prepared(job: Job) -> _Prepared:
    memo = job.finish.memo
    if (prepared := memo.get(_Prepared)) is None:
        prepared = memo[_Prepared] = _Prepared(job.finish, is_stored=True)
    return prepared


class _Source:
    """A step without operands: a read, a generated matrix or a gather."""

    def __init__(self, pipeline: Pipeline, position: int, step: Step) -> None:
        self.position, self.step, self._spans = position, step, pipeline.spans(step)
        self.is_broadcast = step.shape != pipeline.shape
        self.matrix = step.op.matrix if isinstance(step.op, Read) else None
        self.operands: list[_Prepared] = []
        self.touched = step.op.touched if isinstance(step.op, Gathered) else None
        if isinstance(step.op, Gathered):
            self.gather, operands = step.op.op, step.op.operands
            fold = self.gather.block_fold(operands[0].steps[-1].dtype, step.dtype)
            self.operands = [_Prepared(operand, fold) for operand in operands]
        self._latest: tuple[Tiling, Frame] | None = None

    def locate(self, index: Index) -> Index:
        """Which tile of its own grid goes into that tile of the pipeline."""
        row, column = index[0] * self._spans[0], index[1] * self._spans[1]
        return (column, row) if self.step.transposed else (row, column)

    def frame(self, tiling: Tiling, parts: int = 1, iterations: tuple[int, ...] = ()) -> Frame:
        latest = self._latest
        if not (latest and latest[0] is tiling and latest[1].parts == parts):
            latest = self._latest = tiling, self.step.frame(tiling, parts)
        return latest[1]._replace(iterations=iterations) if iterations else latest[1]

    def combine(
        self, frame: Frame, wanted: Sequence[Index], rounds: Iterable[_Round]
    ) -> dict[Index, AnyTile]:
        fed = _feed(rounds)
        if not self.gather.keeps_stored_zeros and any(each.sparse for each in frame.operands):
            fed = starmap(_without_stored_zeros, fed)
        try:
            tiles = self.gather.combine(frame, wanted, fed)
        except CumulonError:
            raise
        except NUMPY_ERRORS as error:
            raise from_numpy(error, self.step.origin) from None
        for tile in tiles.values():
            hold(tile)
        return tiles


def _feed(rounds: Iterable[_Round]) -> Fed:
    for terms in rounds:
        while terms:
            term, promises = terms.popleft()
            yield term, [promise() for promise in promises]


def _without_stored_zeros(term: Term, tiles: list[AnyTile]) -> tuple[Term, list[AnyTile]]:
    return term, list(map(without_stored_zeros, tiles))


class _SharedTile:
    """Keeps the tile of a promise, and releases what the tile was made from."""

    __slots__ = ("__weakref__", "_promise", "_tile")

    def __init__(self, promise: Promise) -> None:
        self._promise: Promise | None = promise

    def get(self) -> AnyTile:
        if self._promise is not None:
            self._tile, self._promise = hold(self._promise(), self), None
        return self._tile

    def get_dense(self) -> AnyTile:
        return as_dense(self.get())

    def get_dense_transposed(self) -> AnyTile:
        return as_dense(self.get()).T


class _Task:
    """A tile is shared for as long as anything waits for it. So one that a round and the next both
    need is fetched or computed once, and any other is freed right after its last use."""

    def __init__(self, tiling: Tiling, request: Request, iterations: tuple[int, ...]) -> None:
        self._tiling, self._request, self._iterations = tiling, request, iterations
        self._pending: dict[Hashable, weakref.ref[_SharedTile]] = {}
        self._broadcast: set[Promise] = set()

    def start(
        self, pipeline: _Prepared, index: Index, swept: Mapping[int, dict[Index, AnyTile]] = {}
    ) -> Promise:
        values = pipeline.blank.copy()
        for source in pipeline.sources:
            at, position = source.locate(index), source.position
            if position in swept:
                values[position] = partial(swept[position].pop, at)
                continue
            values[position] = self._start_source(source, at)
            if source.is_broadcast:
                # It is thin, and wanted again and again.
                self._broadcast.add(values[position])
        return partial(pipeline.run, values)

    def rounds(
        self, source: _Source, frame: Frame, part: int, wanted: Sequence[Index]
    ) -> Iterator[_Round]:
        start, operands = self._start_operand, source.operands
        if isinstance(source.gather, Sparsify) and not frame.operands[0].sparse:
            start = partial(self._start_in_pieces, frame.result)
        rounds = source.gather.rounds(frame, part, wanted)
        for terms in source.touched.rounds(frame, rounds) if source.touched else rounds:
            started: _Round = deque()
            for term in terms:
                started.append((term, [start(operands[side], at) for side, at in term.needs]))
            yield started

    def _start_operand(self, pipeline: _Prepared, index: Index) -> Promise:
        if not (read := pipeline.only_read):
            return self._shared((pipeline, index), self.start, pipeline, index).get
        if read.step.transposed:
            key = read.matrix, index[1], index[0]
            return self._shared(key, self._request, *key).get_dense_transposed
        key = read.matrix, *index
        return self._shared(key, self._request, *key).get_dense

    def _start_in_pieces(self, whole: Tiled, pipeline: _Prepared, index: Index) -> Promise:
        finer = tiling_of_pieces(self._tiling, whole.grid.shape)
        if finer == self._tiling:
            return self._start_operand(pipeline, index)

        def request(matrix: int, row: int, column: int) -> Promise:
            shape = pipeline.shapes[matrix]
            piece = finer.grid(shape).region(row, column)
            at, region = place_of_piece(self._tiling.grid(shape), piece)
            tile = self._shared((matrix, *at), self._request, matrix, *at)
            return partial(piece_of, tile.get, region)

        task = _Task(finer, request, self._iterations)
        overlaps = finer.grid(whole.grid.shape).overlaps(whole.grid.region(*index))
        pieces = deque((overlap, task.start(pipeline, overlap.tile)) for overlap in overlaps)
        return partial(from_pieces, whole, index, pieces)

    def _start_source(self, source: _Source, at: Index) -> Promise:
        if source.matrix is not None:
            key = source.matrix, *at
            return self._shared(key, self._request, *key).get
        if source.operands:
            frame = source.frame(self._tiling)
            rounds = list(self.rounds(source, frame, 0, [at]))
            return lambda: source.combine(frame, [at], rounds)[at]
        step = source.step
        if isinstance(op := step.op, GeneratedInLoop):
            op = op.in_iteration(self._iterations)
        assert isinstance(op, Generated)
        shape = step.stored_shape
        generate = partial(op.generate, shape, step.dtype, self._tiling.grid(shape).region(*at))
        return self._shared((repr(op), shape, step.dtype, at), lambda: generate).get

    def _shared(self, key: Hashable, start: Callable[..., Promise], *arguments: Any) -> _SharedTile:
        known = self._pending.get(key)
        if known is None or (shared := known()) is None:
            shared = _SharedTile(start(*arguments))
            self._pending[key] = weakref.ref(shared)
        return shared
