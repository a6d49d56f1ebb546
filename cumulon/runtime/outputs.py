"""Where a run's outputs end up: arrays, or files that are committed together."""

import mmap
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from cumulon.plans.ir.expression import Expression, fill
from cumulon.plans.lowering.template import StoredMatrix, Template
from cumulon.plans.physical.layout import Layout
from cumulon.plans.physical.run_history import RunHistory
from cumulon.runtime import host
from cumulon.runtime.protocol import Delivered
from cumulon.tiles.block_builder import BlockBuilder
from cumulon.tiles.errors import TooLargeError
from cumulon.tiles.formats.writing import Sink, make_sink
from cumulon.tiles.formats.writing.output_labels import OutputLabels
from cumulon.tiles.grid import Tile
from cumulon.tiles.outputs.output_folder import OutputFolder
from cumulon.tiles.sparse import INDEX_BYTES, AnyTile, as_dense
from cumulon.tiles.units import format_bytes, format_shape

RETURNABLE_SHARE = 0.5
"""The share of this computer's memory that returned arrays may take."""


class Output(NamedTuple):
    """An output as its user gets it."""

    shape: tuple[int, ...]
    sparse: bool
    file: str | None = None
    """Its name in the output folder, if it is saved."""
    labels: OutputLabels | None = None

    @classmethod
    def of(cls, expression: Expression, shape: tuple[int, ...]) -> "Output":
        """A vector is always dense."""
        return cls(shape, expression.is_sparse and len(shape) == 2)


class Outputs:
    def __init__(
        self, layout: Layout, wanted: Mapping[str, Output], sinks: dict[str, Sink]
    ) -> None:
        self.on_nodes = {name: sink for name, sink in sinks.items() if not sink.on_driver}
        """The outputs that nodes write. All others come to the driver."""
        self._layout, self.sinks = layout, sinks
        self._dense: dict[str, Tile] = {}
        self._strips: dict[str, dict[tuple[int, int], AnyTile]] = {}
        for name, output in wanted.items():
            if name in self.on_nodes:
                continue
            if output.sparse:
                self._strips[name] = {}
            else:
                # The empty tiles of a sparse matrix are not delivered.
                stored = _stored(layout.template, name)
                new = np.empty if stored.density is None else np.zeros
                self._dense[name] = new(output.shape, stored.dtype)
        # Page faults are slow, so take them while the nodes compute and not at the end.
        self._prefault = threading.Thread(
            target=_touch_pages, args=self._dense.values(), daemon=True
        )
        self._prefault.start()

    def put(self, history: RunHistory, part: Delivered) -> None:
        self._prefault.join()
        for name, matrix in self._layout.template.outputs.items():
            if history.bound.get(matrix) != part.key.matrix:
                continue
            grid = self._layout.grid(matrix)
            rows, columns = grid.region(part.key.row, part.key.column)
            top = rows.start + part.first_row
            if name in self._dense:
                whole = self._dense[name].reshape(grid.shape)
                # A float32 result may come as float64. It overflows as quietly as on a node.
                with np.errstate(over="ignore"):
                    whole[top : top + part.rows.shape[0], columns] = as_dense(part.rows)
            elif name in self._strips:
                # After a hit a strip may come twice.
                self._strips[name][top, columns.start] = part.rows

    def start_again(self, layout: Layout) -> None:
        self._layout = layout
        for strips in self._strips.values():
            strips.clear()

    def finish(self) -> dict[str, Any]:
        """Write the driver's files, and return the unsaved outputs. A 0-d one is a scalar."""
        arrays: dict[str, Any] = dict(self._dense)
        for name, strips in self._strips.items():
            stored = _stored(self._layout.template, name)
            canvas = BlockBuilder(stored.shape, stored.dtype, sparse=True)
            while strips:
                (top, left), strip = strips.popitem()
                canvas.put(slice(top, None), slice(left, None), strip)
            # Users get CSR, whose memory grows with the rows. A file has no need of that.
            arrays[name] = canvas.finished() if name in self.sinks else canvas.finished().tocsr()
        for name, sink in self.sinks.items():
            if sink.on_driver:
                sink.write_whole(arrays.pop(name))
        return {name: array if array.ndim else array[()] for name, array in arrays.items()}


def _touch_pages(*arrays: Tile) -> None:
    for array in arrays:
        array.reshape(-1)[:: mmap.PAGESIZE // array.itemsize] = 0


def _stored(template: Template, name: str) -> StoredMatrix:
    return template.matrices[template.outputs[name]]


def _entries(stored: StoredMatrix, output: Output) -> float:
    return stored.shape[0] * stored.shape[1] * (fill(stored) if output.sparse else 1)


def require_returnable(template: Template, wanted: Mapping[str, Output]) -> None:
    total_bytes, most_bytes = 0.0, RETURNABLE_SHARE * host.memory_bytes()
    for name, output in wanted.items():
        stored = _stored(template, name)
        entry_bytes = stored.dtype.itemsize + (INDEX_BYTES if output.sparse else 0)
        total_bytes += _entries(stored, output) * entry_bytes
        if total_bytes > most_bytes:
            raise TooLargeError(
                f"{stored.origin}: returning this {format_shape(output.shape)} result needs "
                f"{format_bytes(total_bytes)}, and this computer can spare "
                f"{format_bytes(most_bytes)}. Save it with cm.run(..., out=FOLDER) or --out"
            )


@contextmanager
def open_outputs(
    layout: Layout, wanted: Mapping[str, Output], folder: OutputFolder | None, task_bytes: float
) -> Iterator[Outputs]:
    """The drafts are removed at the end, so commit them inside the block."""
    if folder is None:
        yield Outputs(layout, wanted, {})
        return
    sinks = {}
    for name, output in wanted.items():
        stored, file = _stored(layout.template, name), str(output.file)
        facts = output.shape, stored.dtype, output.sparse, _entries(stored, output)
        path, draft = folder.shown(file), folder.draft_of(file)
        sinks[name] = make_sink(path, draft, *facts, task_bytes, output.labels)
    with folder.drafting(list(sinks.values())) as started:
        yield Outputs(layout, wanted, dict(zip(sinks, started, strict=True)))
