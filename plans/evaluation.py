"""Runs a job's fused pipeline over one block of output tiles."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import TypeVar

from cumulon.plans.jobs import Job, Pipeline, Product, ProductResult, Read, Step
from cumulon.plans.layout import Block
from cumulon.plans.leaves import Generated
from cumulon.tiles.errors import from_numpy
from cumulon.tiles.grid import Tile, Tiling, even_cuts
from cumulon.tiles.kernels import Multiplier

Index = tuple[int, int]
Promise = Callable[[], Tile]
Request = Callable[[int, int, int], Promise]
"""Starts to get the tile (matrix, row, column); calling the promise waits for it."""
Item = TypeVar("Item")


def compute_block(
    job: Job, tiling: Tiling, parts: int, block: Block, request: Request
) -> Iterator[tuple[Index, Tile]]:
    """Yield the block's tiles. Their bits do not depend on which others are in the block."""
    task = _Task(tiling, request)
    totals = [task.multiply(product, parts, block) for product in job.products]
    started = ((index, task.start(job.finish, index, totals)) for index in block.tiles)
    for index, promise in one_ahead(started):
        yield index, promise()


def one_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """Draw each item a turn early, so that its fetches overlap the work on the one before."""
    waiting: list[Item] = []
    for item in items:
        waiting.append(item)
        if len(waiting) == 2:
            yield waiting.pop(0)
    yield from waiting


class _Task:
    def __init__(self, tiling: Tiling, request: Request) -> None:
        self._tiling = tiling
        self._request = request
        # A broadcast tile is thin and wanted again and again.
        self._request_once = cache(request)

    def multiply(self, product: Product, parts: int, block: Block) -> dict[Index, Tile]:
        """Sweep the inner dimension once, so that the task reads each tile once."""
        rows = dict.fromkeys(row for row, _ in block.tiles)
        columns = dict.fromkeys(column for _, column in block.tiles)
        cuts = even_cuts(self._tiling.count(product.inner), parts)
        panels = (
            (
                {row: cache(self.start(product.left, (row, inner))) for row in rows},
                {column: cache(self.start(product.right, (inner, column))) for column in columns},
            )
            for inner in range(cuts[block.part], cuts[block.part + 1])
        )
        multiplier = Multiplier(product.dtype)
        totals: dict[Index, Tile] = {}
        for lefts, rights in one_ahead(panels):
            for row, column in block.tiles:
                total = totals.get((row, column))
                totals[row, column] = multiplier.add_product(total, lefts[row](), rights[column]())
        return totals

    def start(
        self, pipeline: Pipeline, index: Index, totals: Sequence[dict[Index, Tile]] = ()
    ) -> Promise:
        reads = {}
        for position, step, matrix in pipeline.reads:
            request = self._request if step.shape == pipeline.shape else self._request_once
            reads[position] = request(matrix, *pipeline.locate(step, *index))
        return partial(self._finish, pipeline, index, reads, totals)

    def _finish(
        self,
        pipeline: Pipeline,
        index: Index,
        reads: dict[int, Promise],
        totals: Sequence[dict[Index, Tile]],
    ) -> Tile:
        values: dict[int, Tile] = {}
        for position, step in enumerate(pipeline.steps):
            match step.op:
                case Read():
                    tile = reads.pop(position)()
                case ProductResult(product):
                    tile = totals[product].pop(index)
                case Generated():
                    region = self._tiling.grid(step.stored_shape).region(
                        *pipeline.locate(step, *index)
                    )
                    tile = step.op.generate(step.stored_shape, step.dtype, region)
                case _:
                    tile = _apply(step.op.apply, step, [values[at] for at in step.operands])
            for operand in set(step.operands):
                if pipeline.last_uses[operand] == position:
                    del values[operand]
            values[position] = tile.T if step.transposed else tile
        return values[len(pipeline.steps) - 1]


def _apply(kernel: Callable[[list[Tile]], Tile], step: Step, operands: list[Tile]) -> Tile:
    try:
        return kernel(operands)
    except (ValueError, TypeError, OverflowError) as error:
        raise from_numpy(error, step.origin) from None
