"""A sparse matrix in files. If it is small the driver holds it, and otherwise nodes parse it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from cumulon.tiles.caching import cached_property
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats import limits
from cumulon.tiles.formats.entries.parts import Entries, Labels, Part, parse_parts
from cumulon.tiles.formats.entries.repeats import RepeatedEntryError, RepeatRule
from cumulon.tiles.formats.entries.sorting import whole_matrix
from cumulon.tiles.formats.reading.file_layout import FileLayout, Sizes
from cumulon.tiles.formats.watched import WatchedFiles
from cumulon.tiles.grid import Region, Shape
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import ArraySource
from cumulon.tiles.sparse import AnyTile


@dataclass(frozen=True, eq=False)
class EntrySource(WatchedFiles):
    """A tile's entries may be anywhere in the files. So a run has each part parsed once, and the
    nodes then sort the entries into tiles. This object stays on the driver."""

    shape: Shape
    dtype: np.dtype[Any]
    parts: tuple[Part, ...]
    """In the order of the files, in which repeated entries are combined."""
    rule: RepeatRule
    labels: Labels = ()
    declared: Mapping[Location, int] = field(default_factory=dict)
    """The entries of each file, if only its header has said how many there are."""
    repeat_error: Callable[[int, int], Exception] | None = None
    """For the row and the column of an entry that the rule refuses."""
    repeats_warning: Callable[[int], str] | None = None
    """For the number of repeats, if they deserve a warning."""
    on_driver: ClassVar[bool] = False

    @property
    def entries(self) -> int:
        """With the repeated ones."""
        return sum(part.entries for part in self.parts)

    @property
    def density(self) -> float:
        return min(self.entries / max(math.prod(self.shape), 1), 1.0)

    @cached_property
    def watched(self) -> WatchedFiles:
        """All that a node needs to check that it can read them."""
        return WatchedFiles(files=self.files, version=self.version)

    @property
    def stored_bytes(self) -> int:
        return sum(max(file.size_bytes, 0) for file in self.files)

    def file_layout(self, sizes: Sizes) -> FileLayout:
        nbytes, cells = self.stored_bytes, max(math.prod(self.shape), 1)
        request_bytes = max(min(limits.BLOCK_BYTES, nbytes / len(self.files)), 1)
        return FileLayout(self.shape, nbytes / cells, nbytes, self.files[0].is_local, request_bytes)

    def read(self, region: Region) -> AnyTile:
        """It parses all the files, so no run reads tiles in this way."""
        rows, columns = region
        found = []
        for _, entries in parse_parts(self.parts, self.labels):
            inside = (entries.rows >= rows.start) & (entries.rows < rows.stop)
            inside &= (entries.columns >= columns.start) & (entries.columns < columns.stop)
            values = entries.values_or_ones()[inside]
            found.append(Entries(entries.rows[inside], entries.columns[inside], values))
        return self.held(found)[0].read(region)

    def in_memory(self) -> ArraySource:
        """The whole matrix, parsed by this process."""
        listed, found = Counter[Location](), []
        for number, entries in parse_parts(self.parts, self.labels):
            file = self.parts[number].stretch.file
            listed[file] += entries.listed
            # What a file has too many is only counted, so it takes no memory.
            if listed[file] <= self.declared.get(file, math.inf):
                found.append(entries)
        self.check_counts(listed)
        return self.held(found)[0]

    def held(self, found: Iterable[Entries]) -> tuple[ArraySource, int]:
        """The matrix of these entries, and how many of them repeat another."""
        try:
            matrix, repeats = whole_matrix(found, self.shape, self.dtype, self.rule)
        except RepeatedEntryError as error:
            raise self.explained(error) from None
        return ArraySource(matrix), repeats

    def check_counts(self, listed: Counter[Location]) -> None:
        for file, declared in self.declared.items():
            check_count(file, declared, listed[file])

    def explained(self, error: RepeatedEntryError) -> Exception:
        """With the file and the line. Finding those may take a pass over the files."""
        assert self.repeat_error
        return self.repeat_error(error.row, error.column)


def check_count(file: Location, declared: int, listed: int) -> None:
    if listed != declared:
        raise BadValueError(
            f"the matrix file {file} is damaged: it should have {declared:,} entries, and has "
            f"{listed:,}"
        )


class SmallList(list[Any]):
    """Keeps the parsed blocks of a file for as long as it may be one that the driver holds."""

    entries = 0

    @property
    def is_complete(self) -> bool:
        return self.entries <= limits.MAX_HELD_ENTRIES

    def add(self, block: Any, entries: int) -> None:
        self.entries += entries
        if self.is_complete:
            self.append(block)
        else:
            self.clear()


def add_part(parts: list[Part], part: Part) -> None:
    """The blocks of a stretch that cannot be cut, such as a gzipped file, make one part."""
    if parts and parts[-1].stretch == part.stretch:
        parts[-1] = parts[-1]._replace(entries=parts[-1].entries + part.entries)
    elif part.entries:
        parts.append(part)
