"""Tables with two ids and perhaps a value on each line, as edge lists and triplets are."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.text.cells import Cells, Layout
from cumulon.tiles.formats.text.number_style import REAL, missing_cells_warning
from cumulon.tiles.formats.text.pair_layout import find_pair_layout
from cumulon.tiles.formats.text.rows import (
    SAMPLE_CHARS,
    SPREADSHEET_ERROR,
    blank_out,
    empty_row_pattern,
    is_text,
    split_rows,
)
from cumulon.tiles.formats.text.streams import TextLimit, open_text
from cumulon.tiles.io.locations import Location

_COMMENT = rf"[ \t]*+(?!{SPREADSHEET_ERROR})[#%][^\n]*"
_COMMENT_AFTER_NUMBERS = re.compile(r"^([\d \t.,;eE+-]*\d)[ \t]+#(?: .*)?$", re.MULTILINE)
_TAG = re.compile(r"^[ \t]*+([#%]\w[^\n]*)", re.MULTILINE)
_NETWORKX_DATA = re.compile(r"""(?<=[ \t,;|])\{(?:['"][^\n]*)?\}(?=[ \t]*$)""", re.MULTILINE)
_NETWORKX_WEIGHT = re.compile(
    rf"""\{{(?:[^{{}}]|\{{[^{{}}]*\}})*?['"]weight['"]: (?:np\.\w+\()?({REAL})\)?[,}}]"""
)


class Pairs:
    """All the lines of some files. The ids are still text, as only all of them tell their type."""

    def __init__(
        self, location: Location, files: list[Location], options: Options, needs_values: bool
    ) -> None:
        self.location, self.options = location, options
        self.warnings: list[str] = []
        self._files, self._needs_values = files, needs_values
        first_ids, second_ids, values, missing_cells = [], [], [np.empty(0)], 0
        weighted = {}
        for cells in self._blocks():
            layout, positions = cells.layout, cells.layout.positions
            first_ids.append(cells.ids(positions[0]))
            second_ids.append(cells.ids(positions[1]))
            if layout.names and is_text(layout.names[positions[0]]):
                cells.refuse_repeated_header(positions)
            weighted[len(positions) == 3] = layout.file
            if len(positions) == 2:
                values.append(np.ones(cells.row_count))
                continue
            numbers, missing = cells.numbers(positions[2:])
            values.append(numbers)
            missing_cells += missing
        if len(weighted) == 2:
            raise BadValueError(
                f"{weighted[True]} has weights and {weighted[False]} has none; "
                "columns=(0, 1) leaves them out"
            )
        if missing_cells:
            self.warnings.append(missing_cells_warning(location, missing_cells))
        self.has_values = True in weighted
        self.values = np.concatenate(values)
        self.ids = [pa.chunked_array(chunks, pa.string()) for chunks in (first_ids, second_ids)]
        for ids in self.ids:
            if (entry := pc.index(ids, "").as_py()) >= 0:
                raise BadValueError(f"{self.place(entry)}: an id is empty")

    def place(self, entry: int) -> str:
        """The file and line of an entry. The files are read again, as their text is not kept."""
        # An edge list has its two columns of ids joined, one after the other.
        entry %= len(self.values)
        for cells in self._blocks():
            if entry < cells.row_count:
                return cells.place(entry)
            entry -= cells.row_count
        raise self.location.changed()

    def _blocks(self) -> Iterator[Cells]:
        limit, options = TextLimit(self.location, self._files), self.options
        for file in self._files:
            with file.reading(), open_text(file, options.encoding, options.skip_rows or 0) as text:
                yield from self._blocks_of(file, limit.blocks(text))

    def _blocks_of(self, file: Location, blocks: Iterator[str]) -> Iterator[Cells]:
        options, layout, line = self.options, None, (self.options.skip_rows or 0) + 1
        for block in blocks:
            text = blank_out(block, _COMMENT)
            if not (layout or options.delimiter) and re.match(r"\s*\w+::\w+::", text):
                options = replace(options, delimiter="::")  # as in MovieLens
            text = _plain(text, options.delimiter)
            if not layout and text.strip():
                sample = text[: text.find("\n", len(text) - len(text.lstrip()) + SAMPLE_CHARS)]
                layout = find_pair_layout(file, sample, line, options, self._needs_values)
                above = layout.first_line - line
                text = "\n" * above + text.split("\n", above)[-1]
            if layout:
                if options.relabel and layout.starts_with_text:
                    _refuse_tags(layout, line, block)
                yield Cells(layout, blank_out(text, empty_row_pattern(layout.delimiter)), line)
            line += block.count("\n")


def _refuse_tags(layout: Layout, first_line: int, text: str) -> None:
    """Among ids that are text, "#python ann" may be a comment or an entry."""
    for tag in _TAG.finditer(text) if "#" in text or "%" in text else ():
        if len(next(split_rows(_plain(tag[1], None), layout.delimiter)).cells) == layout.width:
            line = first_line + text.count("\n", 0, tag.start())
            raise BadValueError(
                f"line {line} of the matrix file {layout.file} may be a comment or an entry: "
                f"{tag[1][:60]!r}. Put such an id in quotes. Put a space after the {tag[1][0]} of "
                "a comment, or skip it with skip_rows="
            )


def _plain(text: str, delimiter: str | None) -> str:
    """Without NetworkX's dicts, comments at the ends of lines, and "::" as the delimiter."""
    if "{" in text:
        text = _NETWORKX_DATA.sub(_weight, text)
    if "#" in text:
        text = _COMMENT_AFTER_NUMBERS.sub(r"\1", text)
    return text.replace("::", "\t") if delimiter == "::" else text


def _weight(attributes: re.Match[str]) -> str:
    """NetworkX writes each edge's attributes as a dict, such as {} or {'weight': 2.5, 'k': 1}."""
    if weight := _NETWORKX_WEIGHT.match(attributes[0]):
        return weight[1]
    return "weight" if re.search(r"""['"]weight['"]: """, attributes[0]) else "1"
