"""Edge lists and triplets. Their shape follows from their ids, so `cm.load` makes a pass over them.

That pass checks every line, and keeps only the distinct ids and where the file can be cut.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow.compute as pc

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.conventions import PARQUET_EXTENSIONS
from cumulon.tiles.formats.entries.parts import Labels, Part, map_in_threads
from cumulon.tiles.formats.entries.repeats import RepeatRule
from cumulon.tiles.formats.entries.source import EntrySource, SmallList, add_part
from cumulon.tiles.formats.limits import MAX_ENTRIES
from cumulon.tiles.formats.opened import OpenedMatrix, check_sparse_shape
from cumulon.tiles.formats.options import Options, listed
from cumulon.tiles.formats.pairs import ids as all_ids
from cumulon.tiles.formats.pairs.in_text import read_pairs
from cumulon.tiles.formats.pairs.parser import PairParser, Pairs, RawPairs
from cumulon.tiles.formats.text.number_style import missing_cells_warning
from cumulon.tiles.grid import Mask, Shape
from cumulon.tiles.ids import ArrowIds
from cumulon.tiles.io.locations import Location
from cumulon.tiles.units import format_count


def open_edges(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    """Entry (i, j) of the square matrix is the edge from i to j."""
    survey = _Survey(location, files, options, needs_values=False)
    vertices, labels = survey.axis((0, 1))
    counts_once = not (options.duplicates or survey.has_values)
    opened = survey.opened((vertices, vertices), [] if labels is None else [labels], counts_once)
    if labels is None and (gaps := vertices - all_ids.count_integers(survey.distinct)):
        warning = (
            f"the ids in the matrix file {location} have gaps: {gaps:,} of the {vertices:,} from 0 "
            f"to {vertices - 1:,} have no edge. relabel=True closes the gaps"
        )
        return OpenedMatrix(opened.source, warnings=(*opened.warnings, warning))
    return opened


def open_triplets(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    survey = _Survey(location, files, options, needs_values=True)
    (height, row_labels), (width, column_labels) = survey.axis((0,)), survey.axis((1,))
    return survey.opened((height, width), [row_labels, column_labels] if options.relabel else [])


class _Survey:
    def __init__(
        self, location: Location, files: list[Location], options: Options, needs_values: bool
    ) -> None:
        self._location, self._options = location, options
        self._is_parquet = files[0].extension in PARQUET_EXTENSIONS
        self.distinct = [all_ids.DistinctIds(), all_ids.DistinctIds()]
        self._parts, self._kept, self._lengths = list[Part](), SmallList(), [0, 0]
        self._faults: dict[tuple[str, int], str] = {}
        """The first of each kind in each column. A malformed line further down comes before it."""
        weighted, missing_cells = {}, 0
        for raw, pairs in map_in_threads(RawPairs.parsed, self._read(files, needs_values)):
            add_part(self._parts, Part(raw.stretch, raw.parser, len(pairs.ids[0])))
            self._kept.add(pairs, len(pairs.ids[0]))
            weighted[pairs.values is not None] = raw.stretch.file
            missing_cells += pairs.missing_cells
            for column, ids in enumerate(pairs.ids):
                self._take_ids(raw, column, ids)
        if len(weighted) == 2:
            raise BadValueError(
                f"{weighted[True]} has weights and {weighted[False]} has none; "
                "columns=(0, 1) leaves them out"
            )
        self._raise_first("empty", (0, 1))
        self.has_values = True in weighted
        self._warnings = [missing_cells_warning(location, missing_cells)] if missing_cells else []

    def axis(self, columns: Sequence[int]) -> tuple[int, Any]:
        """Its length and its labels, if it has the ids of these columns."""
        if not self._options.relabel:
            self._raise_first("position", columns)
            length = max(self._lengths[column] for column in columns)
            check_sparse_shape(self._location, (length,), ". To close the gaps, pass relabel=True")
            return length, None
        labels = all_ids.sorted_labels([self.distinct[at] for at in columns], self._is_parquet)
        if all_ids.is_text(labels):
            self._check_text_labels(labels, columns)
        return len(labels), labels

    def opened(self, shape: Shape, labels: Labels, counts_once: bool = False) -> OpenedMatrix:
        duplicates = "last" if counts_once else self._options.duplicates
        refused_rows = () if duplicates else (range(shape[0]),)
        source = EntrySource(
            shape,
            np.dtype(float),
            tuple(self._parts),
            RepeatRule(str(self._location), duplicates == "last", refused_rows),
            labels,
            repeat_error=partial(_repeat_error, self._parts, labels),
            repeats_warning=partial(_repeats_warning, self._location) if counts_once else None,
        )
        arrays: list[Any] = list(map(ArrowIds, labels)) or [None]
        if not self._kept.is_complete:
            return OpenedMatrix(source, arrays[0], arrays[-1], tuple(self._warnings))
        held, repeats = source.held(pairs.as_entries(labels) for pairs in self._kept)
        if repeats and source.repeats_warning:
            self._warnings.append(source.repeats_warning(repeats))
        return OpenedMatrix(held, arrays[0], arrays[-1], tuple(self._warnings))

    def _read(self, files: list[Location], needs_values: bool) -> Iterator[RawPairs]:
        if self._is_parquet:
            from cumulon.tiles.formats.pairs.in_parquet import read_files

            yield from read_files(self._location, files, self._options, needs_values)
            return
        for file in files:
            with file.reading():
                yield from read_pairs(file, self._options, needs_values)

    def _take_ids(self, raw: RawPairs, column: int, ids: Any) -> None:
        if all_ids.is_text(ids) and (row := pc.index(ids, "").as_py()) >= 0:
            self._note("empty", raw, row, column, lambda _: "an id is empty")
        if self._options.relabel:
            if all_ids.is_text(ids):
                self.distinct[column].add_texts(ids)
            else:
                self.distinct[column].add_integers(ids.to_numpy())
            return
        positions, row = all_ids.as_positions(ids)
        if row is not None:
            self._note("position", raw, row, column, _not_a_position)
        elif len(positions):
            self._lengths[column] = max(self._lengths[column], int(positions.max()) + 1)
            if self._lengths[column] <= MAX_ENTRIES:
                self.distinct[column].add_integers(positions)

    def _note(
        self, kind: str, raw: RawPairs, row: int, column: int, problem: Callable[[str], str]
    ) -> None:
        if (kind, column) not in self._faults:
            place, written = raw.describe(row)
            self._faults[kind, column] = f"{place}: {problem(written[column])}"

    def _raise_first(self, kind: str, columns: Sequence[int]) -> None:
        for column in columns:
            if fault := self._faults.get((kind, column)):
                raise BadValueError(fault)

    def _check_text_labels(self, labels: Any, columns: Sequence[int]) -> None:
        marks = all_ids.missing_marks(labels)

        def is_mark(column: int, pairs: Pairs) -> Mask:
            return np.asarray(pc.is_in(pairs.ids[column].cast(marks.type), marks))

        for column in columns if len(marks) else ():
            for place, written in _rows_where(self._parts, partial(is_mark, column)):
                raise BadValueError(
                    f"{place}: an id is missing: it is {written[column]!r}, and the others are "
                    "numbers"
                )
        if alike := all_ids.lookalikes(labels):
            self._warnings.append(
                f"the matrix file {self._location} has ids that look alike, such as "
                f"{listed(alike)}; they are kept apart"
            )


def _rows_where(
    parts: Sequence[Part], test: Callable[[Pairs], Mask]
) -> Iterator[tuple[str, list[str]]]:
    """The place and the ids of each. The files are read again, as their text is not kept."""
    blocks = (
        RawPairs(stretch, parser, block)
        for stretch, parser, _ in parts
        if isinstance(parser, PairParser)
        for block in stretch.read()
    )
    for raw, pairs in map_in_threads(RawPairs.parsed, blocks):
        yield from map(raw.describe, np.flatnonzero(test(pairs)).tolist())


def _not_a_position(written: str) -> str:
    return (
        f"the id {written[:60]!r} is not a position, which is a whole number from 0. To number "
        "such ids, pass relabel=True"
    )


def _repeat_error(parts: Sequence[Part], labels: Labels, row: int, column: int) -> Exception:
    def is_there(pairs: Pairs) -> Mask:
        entries = pairs.as_entries(labels)
        found: Mask = (entries.rows == row) & (entries.columns == column)
        return found

    rows = _rows_where(parts, is_there)
    next(rows)
    place, written = next(rows)
    return BadValueError(
        f"{place}: the pair ({', '.join(written)}) is repeated. "
        "Pass duplicates='sum' or duplicates='last'"
    )


def _repeats_warning(location: Location, repeats: int) -> str:
    return (
        f"the matrix file {location} has {format_count(repeats, 'repeated edge')}, counted once; "
        "duplicates='sum' adds them up"
    )
