"""What every output format has in common."""

import math
import uuid
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from cumulon.tiles.errors import BadValueError, RunError
from cumulon.tiles.formats.writing.draft import Draft, Parts
from cumulon.tiles.formats.writing.output_labels import OutputLabels
from cumulon.tiles.grid import Region, Shape, Tile, region_shape
from cumulon.tiles.io.files import writing
from cumulon.tiles.sources import as_matrix


@dataclass(frozen=True)
class Sink:
    """Writes one output. All its state is in its `draft`, so each node may have a copy."""

    path: str
    """For messages."""
    draft: Draft
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sparse: bool
    region_cells: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Tells this output's parts from those of any other."""
    labels: OutputLabels = field(default_factory=OutputLabels)
    is_table: ClassVar[bool] = False
    """Whether the format holds text, and so ids and names beside the values."""
    on_driver: ClassVar[bool] = False
    """True if the driver calls `write_whole`; otherwise nodes call `write` for each region."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def parts(self) -> Parts:
        """What `start` and all the writes together put in the draft."""
        raise NotImplementedError

    @property
    def regions(self) -> list[Region]:
        """Disjoint regions that cover the `as_matrix` shape. An empty matrix has none."""
        return [self._region(number) for number in range(self._region_count)]

    def write(self, number: int, block: Tile) -> None:
        """Write `regions[number]`. It is safe to repeat, and to call late or from any process."""
        if not 0 <= number < self._region_count:
            raise RunError(f"the output {self.path} has no region {number}")
        if block.shape != (needed := region_shape(self._region(number))):
            raise RunError(f"region {number} of {self.path} is {needed}, not {block.shape}")
        with writing(self.path):
            self._write_region(number, np.ascontiguousarray(self._numbers(block), self.dtype))

    def write_whole(self, array: Any) -> None:
        """Write an ndarray or a CSR array, of this sink's shape or its `as_matrix` shape."""
        if array.shape not in (self.shape, as_matrix(self.shape)):
            raise RunError(f"the output {self.path} is {self.shape}, not {array.shape}")
        with writing(self.path):
            self._write_array(self._numbers(array).astype(self.dtype, copy=False))

    def for_region(self, number: int) -> "Sink":
        """A copy to send to a node, with only the ids that this region needs."""
        if self.labels.is_empty:
            return self
        labels = self.labels.portable(self._table_rows(number), self._needs_names(number))
        return replace(self, labels=labels)

    @property
    def load_options(self) -> dict[str, Any]:
        """With these, `cm.load` reads the values back and has nothing to guess."""
        return {}

    def disk_bytes(self, entries: float) -> float:
        """About what the draft takes at its largest. This default is for a compressed format, in
        which numbers hardly shrink and runs of zeros almost vanish."""
        return (entries * (1 + self.sparse) + self.size / 1000) * self.dtype.itemsize

    def check_limits(self, entries: float) -> None:
        """Refuse a matrix that the format cannot take."""

    def start(self) -> None:
        """Write what belongs to no region."""

    def _needs_names(self, number: int) -> bool:
        return False

    def _numbers(self, block: Any) -> Any:
        """Positions that stand for ids become those, unless the format writes ids by itself."""
        if self.is_table or not self.labels.values:
            return block
        if (ids := self.labels.ids_of(block)).null_count:
            raise BadValueError(f"cannot write {self.path}: an id is missing. Write parquet or csv")
        return ids.to_numpy().reshape(block.shape)

    def _write_region(self, number: int, block: Tile) -> None:
        raise NotImplementedError

    def _write_array(self, array: Any) -> None:
        raise RunError(f"the output {self.path} is written by regions")

    @property
    def _region_shape(self) -> Shape:
        return self._bands(self.region_cells)

    def _bands(self, cells: int) -> Shape:
        """Bands of whole rows, or pieces of a vector."""
        if len(self.shape) < 2:
            return 1, cells
        return max(cells // self.shape[1], 1), self.shape[1]

    @property
    def _region_count(self) -> int:
        if self.on_driver or not self.size:
            return 0
        (rows, columns), (height, width) = as_matrix(self.shape), self._region_shape
        return -(-rows // height) * -(-columns // width)

    def _region(self, number: int) -> Region:
        (rows, columns), (height, width) = as_matrix(self.shape), self._region_shape
        down, across = divmod(number, -(-columns // width))
        return (
            slice(down * height, min((down + 1) * height, rows)),
            slice(across * width, min((across + 1) * width, columns)),
        )

    def _table_rows(self, number: int) -> slice:
        return self._region(number)[len(self.shape) < 2]

    def _as_table(self, block: Tile) -> Tile:
        """In a table, a vector is a column."""
        return block if len(self.shape) == 2 else block.reshape(-1, 1)


def consecutive_regions(width: int, cells: int, min_cells: int) -> Shape:
    """The shape of regions that follow each other in a file of rows: bands, or pieces of a row.

    They have about `cells`, but all except the last have at least `min_cells`.
    """
    if width <= (longest := max(cells, 2 * min_cells)):
        return max(cells // width, -(-min_cells // width), 1), width
    pieces = -(-width // longest)
    return 1, -(-width // pieces)
