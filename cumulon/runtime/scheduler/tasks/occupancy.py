"""How a run's sparse matrices fill their tiles."""

import math

from cumulon.plans.lowering.empty_tiles import empty_results
from cumulon.plans.physical.layout import Layout
from cumulon.runtime.persisted import Persisted
from cumulon.runtime.scheduler.tasks.shuffle import Shuffles
from cumulon.tiles.formats.graph_parts.sources import OrderedGraph
from cumulon.tiles.grid import Mask, Tile
from cumulon.tiles.sources import ArraySource


class Occupancy:
    """Here a `matrix` is one of the template's, so what it knows holds in every iteration."""

    def __init__(self, layout: Layout, shuffles: Shuffles, streamed_output: int | None) -> None:
        self._layout, self.shuffles, self._streamed_output = layout, shuffles, streamed_output
        self._entries: dict[int, Tile] = {}
        self._empty: dict[int, Mask] = {}
        self._counted_files: int | None = None

    def entries(self, matrix: int) -> Tile | None:
        """By (row, column), for a sparse input whose entries have been counted."""
        if matrix in self.shuffles:
            return self.shuffles[matrix].entries_by_tile
        inputs = self._layout.template.inputs
        source = inputs[matrix].source if matrix < len(inputs) else None
        if isinstance(source, OrderedGraph):
            return source.parts.entries_at(self._layout.grid(matrix).rows)
        if isinstance(source, ArraySource) and source.density is not None and source.array.ndim > 1:
            if matrix not in self._entries:
                self._entries[matrix] = source.entries_by_tile(self._layout.grid(matrix))
            return self._entries[matrix]
        return None

    def empty(self, matrix: int) -> Mask | None:
        """By (row, column): the tiles that are never loaded, computed, stored or sent."""
        counted = sum(each.entries_by_tile is not None for each in self.shuffles.values())
        if counted != self._counted_files:
            self._empty, self._counted_files = self._find_empty(), counted
        return self._empty.get(matrix)

    def _find_empty(self) -> dict[int, Mask]:
        layout, template, found = self._layout, self._layout.template, dict[int, Mask]()
        for matrix, leaf in enumerate(template.inputs):
            if not self._may_have_empty_tiles(matrix):
                continue
            if isinstance(leaf.source, Persisted):
                empty = leaf.source.empty_tiles(layout.grid(matrix))
            elif (entries := self.entries(matrix)) is not None:
                empty = entries == 0
            else:
                continue
            if empty.any():
                found[matrix] = empty
        for job in template.jobs if found else ():
            if self._may_have_empty_tiles(job.output) and layout.split(job).inner == 1:
                empty = empty_results(job.finish, layout.tiling, found.get)
                if empty.any():
                    found[job.output] = empty
        return found

    def _may_have_empty_tiles(self, matrix: int) -> bool:
        """A vector's tiles are mostly dense. The writes of a streamed output wait for its tiles."""
        stored, tiles = self._layout.template.matrices[matrix], self._layout.grid(matrix).counts
        is_sparse = stored.density is not None and min(stored.shape) > 1
        return is_sparse and math.prod(tiles) > 1 and matrix != self._streamed_output
