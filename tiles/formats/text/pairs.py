"""Tables with two ids and perhaps a value on each line, as edge lists and triplets are."""

import re
from collections.abc import Iterator
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.text.cells import REAL, SPREADSHEET_ERROR, BadCell, as_ids, is_text
from cumulon.tiles.formats.text.pair_layout import PairLayout, find_pair_layout
from cumulon.tiles.formats.text.splitting import (
    SAMPLE_CHARS,
    blank_out,
    empty_row_pattern,
    line_of_row,
    rows_of,
    split_cells,
    take_columns,
)
from cumulon.tiles.formats.text.streams import TextLimit, open_text, skip_lines
from cumulon.tiles.io.locations import Location
from cumulon.tiles.units import format_count

_COMMENT = rf"[ \t]*+(?!{SPREADSHEET_ERROR})[#%][^\n]*"
_COMMENT_AFTER_NUMBERS = re.compile(r"^([\d \t.,;eE+-]*\d)[ \t]+#(?: .*)?$", re.MULTILINE)
_TAG = re.compile(r"^[ \t]*+([#%]\w[^\n]*)", re.MULTILINE)
_NETWORKX_DATA = re.compile(r"""(?<=[ \t,;|])\{(?:['"][^\n]*)?\}(?=[ \t]*$)""", re.MULTILINE)
_NETWORKX_WEIGHT = re.compile(rf"""['"]weight['"]: (?:np\.\w+\()?({REAL})\)?[,}}]""")


class Pairs:
    """All the lines of some files. The ids are still text, as only all of them tell their type."""

    def __init__(
        self, location: Location, files: list[Location], options: Options, needs_values: bool
    ) -> None:
        self.location, self.options = location, options
        self.warnings: list[str] = []
        self._files, self._needs_values = files, needs_values
        self._ids: tuple[list[Any], list[Any]] = ([], [])
        self._values = [np.empty(0)]
        self._missing_values = 0
        weighted: dict[bool, Location] = {}
        for file, layout, first_line, text in self._blocks():
            with file.reading():
                self._add(file, layout, first_line, text)
            weighted[len(layout.positions) == 3] = file
        if len(weighted) == 2:
            raise BadValueError(
                f"{weighted[True]} has weights and {weighted[False]} has none; "
                "columns=(0, 1) leaves them out"
            )
        if self._missing_values:
            cells = format_count(self._missing_values, "empty cell")
            self.warnings.append(f"the matrix file {location} has {cells}, read as NaN")
        self.has_values = True in weighted
        self.values: NDArray[np.float64] = np.concatenate(self._values)
        self.ids = [pa.chunked_array(chunks, pa.string()) for chunks in self._ids]
        for ids in self.ids:
            if (entry := pc.index(ids, "").as_py()) >= 0:
                raise BadValueError(f"{self.place(entry)}: an id is empty")

    def place(self, entry: int) -> str:
        """Reads the files again, so that the text need not be kept."""
        for (file, layout, first_line, text), ids in zip(
            self._blocks(), self._ids[0], strict=False
        ):
            if entry < len(ids):
                line = line_of_row(text, layout.delimiter, first_line, entry)
                return f"the matrix file {file}, line {line}"
            entry -= len(ids)
        raise self.location.changed()

    def _add(self, file: Location, layout: PairLayout, first_line: int, text: str) -> None:
        cells = split_cells(text, layout.delimiter, layout.width, first_line)
        columns = [take_columns(cells, layout.width, [position]) for position in layout.positions]
        for chunks, column in zip(self._ids, columns, strict=False):
            chunks.append(as_ids(column))
        if (entry := _repeated_header(layout, columns)) >= 0:
            line = line_of_row(text, layout.delimiter, first_line, entry)
            raise BadValueError(f"the matrix file {file}, line {line}: the header is repeated")
        if len(columns) == 2:
            self._values.append(np.ones(len(columns[0])))
            return
        try:
            values, missing = layout.style.parse(columns[2])
            layout.style.check_exact(columns[2], values)
        except BadCell as bad:
            line = line_of_row(text, layout.delimiter, first_line, bad.index)
            advice = layout.style.advice(bad.text) or "Choose the ids and the value with columns="
            raise BadValueError(
                f"the matrix file {file}, line {line}, column {layout.positions[2]}: "
                f"{bad.problem}. {advice}"
            ) from None
        self._values.append(values)
        self._missing_values += missing

    def _blocks(self) -> Iterator[tuple[Location, PairLayout, int, str]]:
        """Blocks of the entries' lines, each with its file and the number of its first line."""
        limit = TextLimit(self.location, self._files)
        for file in self._files:
            with file.reading(), open_text(file, self.options.encoding) as stream:
                skip_lines(stream, self.options.skip_rows or 0)
                line = (self.options.skip_rows or 0) + 1
                blocks = limit.blocks(stream)
                written = head = ""
                while not head.strip() and (more := next(blocks, "")):
                    written += more
                    head += blank_out(more, _COMMENT)[0]
                if not head.strip():
                    continue
                # MovieLens has "::" between cells.
                has_colons = self.options.delimiter == "::" or (
                    not self.options.delimiter and re.match(r"\s*\w+::\w+::", head) is not None
                )
                head = _plain(head, has_colons)
                sample = head[: head.find("\n", len(head) - len(head.lstrip()) + SAMPLE_CHARS)]
                layout = find_pair_layout(
                    file, sample, line, self.options, self._needs_values, has_colons
                )
                above = layout.first_line - line
                for number, block in enumerate(chain([written], blocks)):
                    if self.options.relabel and layout.has_text_ids:
                        _refuse_tags(file, layout, line, block)
                    if number:
                        text = _plain(blank_out(block, _COMMENT)[0], has_colons)
                    else:
                        text = "\n" * above + head.split("\n", above)[-1]
                    text, _ = blank_out(text, empty_row_pattern(layout.delimiter))
                    yield file, layout, line, text
                    line += text.count("\n")


def _repeated_header(layout: PairLayout, columns: list[Any]) -> int:
    """The entry that equals the header, as in files that were joined; or -1."""
    if not layout.names or not is_text(layout.names[layout.positions[0]]):
        return -1
    names = [layout.names[position] for position in layout.positions]
    return int(pc.index(reduce(pc.and_, map(pc.equal, map(as_ids, columns), names)), True).as_py())


def _refuse_tags(file: Location, layout: PairLayout, first_line: int, text: str) -> None:
    """Among ids that are text, "#python ann" may be a comment or an entry."""
    for tag in _TAG.finditer(text) if "#" in text or "%" in text else ():
        if len(next(rows_of(_plain(tag[1], False), layout.delimiter)).cells) == layout.width:
            line = first_line + text.count("\n", 0, tag.start())
            raise BadValueError(
                f"line {line} of the matrix file {file} may be a comment or an entry: "
                f"{tag[1][:60]!r}. Put such an id in quotes. Put a space after the {tag[1][0]} of "
                "a comment, or pass over it with skip_rows="
            )


def _plain(text: str, has_colons: bool) -> str:
    if "{" in text:
        text = _NETWORKX_DATA.sub(_weight, text)
    if "#" in text:
        text = _COMMENT_AFTER_NUMBERS.sub(r"\1", text)
    return text.replace("::", "\t") if has_colons else text


def _weight(attributes: re.Match[str]) -> str:
    """NetworkX writes each edge's attributes as a dict, such as {} or {'weight': 2.5, 'k': 1}."""
    text = attributes[0]
    if not (keys := len(re.findall(r"""['"]weight['"]: """, text))):
        return "1"
    weight = _NETWORKX_WEIGHT.search(text)
    before = text[: weight.start()] if weight else ""
    if weight and keys == 1 and before.count("{") - before.count("}") == 1:
        return weight[1]
    # One cell that is no number, so that the error names its line.
    return re.sub(r'[\s,;|"]', "_", text)
