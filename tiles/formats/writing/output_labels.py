"""The ids and names that a table is written with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cumulon.tiles.grid import Tile
from cumulon.tiles.ids import IdColumn, located

MAX_NAMED_COLUMNS = 1_000_000
MAX_SENT_ID_BYTES = 2**26
_ASSUMED_TEXT_BYTES = 32


@dataclass(frozen=True)
class OutputLabels:
    rows: IdColumn | None = None
    names: Sequence[str] | None = None
    """Of the columns. A vector is one column."""
    values: IdColumn | None = None
    """The ids that the matrix's values are positions of."""
    first_row: int = 0
    """The row that `rows` starts at."""

    @property
    def is_empty(self) -> bool:
        return not (self.rows or self.names or self.values)

    @property
    def watched(self) -> list[Any]:
        """The inputs that a writer reads ids from."""
        return [source for ids in (self.rows, self.values) if ids for source in ids.watched]

    @property
    def stay_on_driver(self) -> bool:
        """Each write would need more ids sent to its node than it has values to send back."""
        if self.values and self.values.held_bytes > MAX_SENT_ID_BYTES:
            return True
        # No node has been asked whether it reaches such files.
        return any(ids and ids.reads_files and not ids.watched for ids in (self.rows, self.values))

    def cell_bytes(self, itemsize: int, width: int) -> float:
        """About what a cell takes in a writer's memory, with its share of the row's id."""
        row_bytes = _id_bytes(self.rows) if self.rows else 0
        return (_id_bytes(self.values) if self.values else itemsize) + row_bytes / max(width, 1)

    def row_ids(self, rows: slice) -> Any:
        assert self.rows
        return self.rows.read(rows.start - self.first_row, rows.stop - self.first_row)

    def ids_of(self, positions: Tile) -> Any:
        """An Arrow array, row after row."""
        assert self.values
        ids, places = located(positions, self.values)
        return ids.take(places)

    def portable(self, rows: slice, with_names: bool) -> "OutputLabels":
        return replace(
            self,
            rows=self.rows and self.rows.portable(rows.start, rows.stop),
            names=self.names if with_names else None,
            values=self.values and self.values.portable(0, self.values.length),
            first_row=rows.start,
        )


def as_names(ids: IdColumn) -> tuple[str, ...]:
    """A column without a name gets its number."""
    names = ids.read().cast("large_string").to_pylist()
    return tuple(name or str(number) for number, name in enumerate(names))


def _id_bytes(ids: IdColumn) -> float:
    if ids.is_integer:
        return 8
    return max(_ASSUMED_TEXT_BYTES, ids.held_bytes / max(ids.length, 1))
