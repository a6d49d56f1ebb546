"""Where a run's output tiles end up: arrays, or .npy files that appear whole or not at all."""

import mmap
import shutil
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap

from cumulon.plans.layout import Layout
from cumulon.runtime.messages import Delivered
from cumulon.tiles.errors import BadValueError, FileError
from cumulon.tiles.files import replacing
from cumulon.tiles.grid import Tile
from cumulon.tiles.units import format_bytes


class Outputs:
    def __init__(self, layout: Layout, arrays: dict[str, Tile]) -> None:
        self.arrays = arrays
        self._layout = layout
        self._views: defaultdict[int, list[Tile]] = defaultdict(list)
        for name, matrix in layout.template.outputs.items():
            self._views[matrix].append(arrays[name].reshape(layout.template.matrices[matrix].shape))
        # Fresh pages are slow to get: claim them while the nodes compute, not when all wait.
        in_memory = [array for array in arrays.values() if not isinstance(array, np.memmap)]
        self._claiming = threading.Thread(target=_touch_pages, args=in_memory, daemon=True)
        self._claiming.start()

    def put(self, part: Delivered) -> None:
        self._claiming.join()
        matrix, _, row, column = part.key
        for view in self._views[matrix]:
            tile = view[self._layout.grid(matrix).region(row, column)]
            tile[part.first_row : part.first_row + len(part.rows)] = part.rows


def _touch_pages(*arrays: Tile) -> None:
    for array in arrays:
        array.reshape(-1)[:: mmap.PAGESIZE // array.itemsize] = 0


def output_paths(folder: Path, names: Mapping[str, object]) -> dict[str, Path]:
    if len({name.casefold() for name in names}) < len(names):
        raise BadValueError("output names that differ only in case cannot be saved side by side")
    return {name: folder / f"{name}.npy" for name in names}


@contextmanager
def open_outputs(
    layout: Layout, shapes: Mapping[str, tuple[int, ...]], paths: Mapping[str, Path]
) -> Iterator[Outputs]:
    """Arrays for all outputs; over draft files, for those that have a path."""
    template = layout.template
    arrays: dict[str, Tile] = {}
    needed_bytes = 0
    with ExitStack() as drafts:
        for name, number in template.outputs.items():
            matrix = template.matrices[number]
            if name not in paths:
                arrays[name] = np.empty(shapes[name], matrix.dtype)
                continue
            draft = drafts.enter_context(replacing(paths[name]))
            # A mapped file that outgrows its disk would kill the process.
            needed_bytes += matrix.nbytes
            if needed_bytes > (free_bytes := shutil.disk_usage(draft.parent).free):
                raise FileError(
                    f"the outputs need {format_bytes(needed_bytes)} or more, and {draft.parent} "
                    f"has {format_bytes(free_bytes)} free"
                )
            arrays[name] = open_memmap(draft, "w+", matrix.dtype, shapes[name])
        yield Outputs(layout, arrays)
        for array in arrays.values():
            if isinstance(array, np.memmap):
                array.flush()
