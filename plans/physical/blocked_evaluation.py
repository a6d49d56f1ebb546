"""Runs the steps of a dense pipeline block by block, so that a large tile passes through main
memory once, and not once for each step."""

import math
from typing import Any

import numpy as np

from cumulon.plans.lowering.jobs import Gathered, Pipeline, Read
from cumulon.plans.physical.step_evaluation import Instructions, execute
from cumulon.tiles import blocks
from cumulon.tiles.blocks import block_regions, block_shape, is_column_major
from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.kernels.reductions import ColumnFold, reduce_columns

MAX_MADE_SOURCES = 2
"""All sources are held at once, and the time model allows a task three tiles besides its reads."""
MAX_REPEATED_ROW = 1024
"""A shorter row that is broadcast is first repeated to fill a block, for NumPy's plain loop."""


def runs_in_blocks(pipeline: Pipeline) -> bool:
    """If its tiles are large enough."""
    steps, shape = pipeline.steps, pipeline.shape
    if len(steps) == 1 or math.prod(shape) <= blocks.BLOCK_ELEMENTS:
        return False
    made = sum(s.shape == shape and not isinstance(s.op, Read) for _, s in pipeline.sources)
    # A fault that is put off in a broadcast step cannot be cut into blocks.
    thin = [steps[at] for at in pipeline.discardable if steps[at].shape != shape]
    may_defer = any(step.operands and step.dtype.kind in "iu" for step in thin)
    return made <= MAX_MADE_SOURCES and not may_defer and all(s.density is None for s in steps)


class BlockedSteps:
    """The sources and the steps that are broadcast come first. The others run on each block.

    With `fold`, a large tile is never made: the result is its reduced columns. `is_stored` asks for
    a result in C order.
    """

    def __init__(self, pipeline: Pipeline, fold: ColumnFold | None, is_stored: bool) -> None:
        steps, self._fold, self._is_stored = pipeline.steps, fold, is_stored
        each = [at for at, s in enumerate(steps) if s.operands and s.shape == pipeline.shape]
        once = sorted(set(range(len(steps))) - set(each))
        instructions = Instructions(pipeline, [*once, *each], has_destination=not fold)
        self.blank, self._destination = instructions.blank, instructions.destination
        self._once, self._each = instructions.items[: len(once)], instructions.items[len(once) :]
        self._inputs = sorted({used for at in each for used in steps[at].operands} - set(each))
        self._last, self._dtype = len(steps) - 1, steps[-1].dtype
        self._private = [
            at
            for at in self._inputs
            if isinstance(steps[at].op, Gathered)
            and (steps[at].shape, steps[at].dtype) == (pipeline.shape, self._dtype)
        ]

    def run(self, values: list[Any]) -> Tile:
        """Empties `values`, so that the sources' tiles are freed."""
        execute(self._once, values)
        tile = self._from_inputs(values)
        values.clear()
        return tile

    def _from_inputs(self, values: list[Any]) -> Tile:
        rows = columns = 1
        for at in self._inputs:
            height, width = values[at].shape
            rows, columns = max(rows, height), max(columns, width)
        if rows * columns <= blocks.BLOCK_ELEMENTS:
            execute(self._each, values)
            tile: Tile = values[self._last]
            return tile
        whole = (values[at] for at in self._inputs if values[at].shape == (rows, columns))
        orders = {is_column_major(tile) for tile in whole}
        if self._is_stored:
            orders.add(False)
        if orders != {True}:
            return self._by_block(values, (rows, columns), len(orders) > 1, False)
        for at in self._inputs:
            values[at] = values[at].T
        return self._by_block(values, (columns, rows), False, True)

    def _by_block(self, values: list[Any], shape: Shape, crosswise: bool, flipped: bool) -> Tile:
        """`flipped` says that `values` hold the transposes, so that the blocks are in C order."""
        block, fold = block_shape(shape, crosswise), self._fold
        whole, across, down, repeated = [], [], [], []
        for at in self._inputs:
            tile = values[at]
            if tile.shape == shape:
                whole.append((at, tile))
            elif tile.size == 1:
                continue
            elif tile.shape[1] == 1:
                down.append((at, tile))
            elif block[1] == shape[1] <= MAX_REPEATED_ROW and shape[0] > 2 * block[0]:
                repeated.append((at, tile.repeat(block[0], axis=0)))
            else:
                across.append((at, tile))
        if fold:
            result = np.empty(shape[not flipped], fold.dtype)
        else:
            spares = [values[at] for at in self._private if values[at].flags.c_contiguous]
            result = spares[0] if spares else np.empty(shape, self._dtype)
        for region in block_regions(shape, block):
            (rows, columns), own = region, values.copy()
            for at, tile in whole:
                own[at] = tile[region]
            for at, tile in down:
                own[at] = tile[rows]
            for at, tile in across:
                own[at] = tile[:, columns]
            for at, tile in repeated:
                own[at] = tile[: rows.stop - rows.start]
            out = own[self._destination] = None if fold else result[region]
            execute(self._each, own)
            made = own[self._last]
            if fold:
                along, kept = region[::-1] if flipped else region
                part = reduce_columns(fold.ufunc, made.T if flipped else made, fold.dtype)
                result[kept] = fold.ufunc(result[kept], part) if along.start else part
            elif made is not out:
                result[region] = made
        return result[None] if fold else result.T if flipped else result
