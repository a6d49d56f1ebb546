"""Which regions of the output files are written. After a hit, only the others are."""

from collections.abc import Mapping

import numpy as np

from cumulon.plans.physical.layout import Layout
from cumulon.runtime.recovery.inventory import Inventory, TileSet
from cumulon.runtime.scheduler.tasks.maker import TaskMaker
from cumulon.runtime.scheduler.tasks.task import Task
from cumulon.tiles.formats.writing import Sink
from cumulon.tiles.grid import Mask, overlapping
from cumulon.tiles.store.tile_store import WHOLE, TileKey


class OutputWrites:
    def __init__(self, layout: Layout, sinks: Mapping[str, Sink], streamed: int | None) -> None:
        """`streamed` is the matrix that is written as it is computed, if there is one."""
        self._outputs, self._sinks = layout.template.outputs, sinks
        self._regions = {name: sink.regions for name, sink in sinks.items()}
        self._written: set[tuple[str, int]] = set()
        self._stream: _Stream | None = None
        for name, regions in self._regions.items():
            if (matrix := self._outputs[name]) == streamed:
                grid = layout.grid(matrix)
                boxes = [list(map(overlapping, grid, region)) for region in regions]
                self._stream = _Stream(name, grid.counts, boxes)

    def remaining(self, maker: TaskMaker) -> list[Task]:
        wanted = ((n, at) for n, regions in self._regions.items() for at in range(len(regions)))
        return [self._task(maker, *each) for each in wanted if each not in self._written]

    def delivered(self, matrix: int) -> Mask | None:
        """By (row, column): the tiles of a streamed output that no write needs any more."""
        if (stream := self._stream) and self._outputs[stream.name] == matrix:
            done: Mask = stream.writes_left == 0
            return done
        return None

    def after_tiles(self, maker: TaskMaker, inventory: Inventory, made: TileSet) -> list[Task]:
        """The writes that these new tiles make possible."""
        matrix = maker.run.history.instances[made.instance].matrix
        if not ((stream := self._stream) and self._outputs[stream.name] == matrix):
            return []
        ready = stream.take_ready(made, inventory.whole(made.instance))
        return [self._task(maker, stream.name, number) for number in ready]

    def after_write(self, maker: TaskMaker, name: str, number: int) -> list[TileKey]:
        """Returns the tiles that can be freed."""
        self._written.add((name, number))
        if not ((stream := self._stream) and stream.name == name):
            return []
        instance = maker.run.history.bound[self._outputs[name]]
        return [TileKey(instance, WHOLE, *at) for at in stream.finish(number)]

    def forget_queued(self) -> None:
        if stream := self._stream:
            stream.is_taken[:] = [
                (stream.name, n) in self._written for n in range(len(stream.boxes))
            ]

    def _task(self, maker: TaskMaker, name: str, number: int) -> Task:
        instance = maker.run.history.bound[self._outputs[name]]
        task = maker.write(instance, self._sinks[name], number, self._regions[name][number])
        return task._replace(region=(name, number))


class _Stream:
    def __init__(self, name: str, counts: tuple[int, int], boxes: list[list[range]]) -> None:
        """`boxes` has the rows and columns of tiles that each region needs."""
        self.name = name
        self.boxes = [tuple(slice(span.start, span.stop) for span in box) for box in boxes]
        self._tops, self._bottoms = np.array([(box[0].start, box[0].stop) for box in boxes]).T
        self.is_taken = np.zeros(len(boxes), bool)
        self.writes_left = np.zeros(counts, np.int32)
        for box in self.boxes:
            self.writes_left[box] += 1

    def take_ready(self, made: TileSet, whole: Mask) -> list[int]:
        rows = np.arange(len(whole))[made.at[1] if len(made.at) > 1 else slice(None)]
        near = ~self.is_taken & (self._tops <= rows.max()) & (self._bottoms > rows.min())
        ready = [number for number in near.nonzero()[0].tolist() if whole[self.boxes[number]].all()]
        self.is_taken[ready] = True
        return ready

    def finish(self, number: int) -> list[list[int]]:
        rows, columns = box = self.boxes[number]
        self.writes_left[box] -= 1
        done = np.argwhere(self.writes_left[box] == 0) + np.array([rows.start, columns.start])
        found: list[list[int]] = done.tolist()
        return found
