"""Tables with two ids and perhaps a value on each line, as edge lists and triplets are."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import pyarrow as pa

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.pairs.ids import is_text as has_text
from cumulon.tiles.formats.pairs.layout import find_pair_layout
from cumulon.tiles.formats.pairs.parser import PairParser, Pairs, RawPairs
from cumulon.tiles.formats.text.blocks import TextBlock, scan
from cumulon.tiles.formats.text.cells import Cells, Layout
from cumulon.tiles.formats.text.number_style import REAL, NumberStyle, as_integers
from cumulon.tiles.formats.text.plain_table import are_ordinary, plain_columns
from cumulon.tiles.formats.text.rows import (
    SAMPLE_CHARS,
    SPREADSHEET_ERROR,
    blank_out,
    empty_row_pattern,
    is_text,
    split_rows,
)
from cumulon.tiles.io.locations import Location

_MAX_BLANK_CHARS = 2**16
"""Beyond so many blank lines and comments at the top of a file, their blocks are not kept."""
_COMMENT = rf"[ \t]*+(?!{SPREADSHEET_ERROR})[#%][^\n]*"
_COMMENT_AFTER_NUMBERS = re.compile(r"^([\d \t.,;eE+-]*\d)[ \t]+#(?: .*)?$", re.MULTILINE)
_TAG = re.compile(r"^[ \t]*+([#%]\w[^\n]*)", re.MULTILINE)
_NETWORKX_DATA = re.compile(r"""(?<=[ \t,;|])\{(?:['"][^\n]*)?\}(?=[ \t]*$)""", re.MULTILINE)
_NETWORKX_WEIGHT = re.compile(
    rf"""\{{(?:[^{{}}]|\{{[^{{}}]*\}})*?['"]weight['"]: (?:np\.\w+\()?({REAL})\)?[,}}]"""
)


def read_pairs(file: Location, options: Options, needs_values: bool) -> Iterator[RawPairs]:
    """The file's blocks, each with the parser that its first lines call for."""
    top = (options.skip_rows or 0) + 1
    blocks, head, text = scan(file, options.encoding), list[TextBlock](), ""
    for block in blocks:
        block_text = blank_out(block.from_line(top).text(), _COMMENT)
        if not (text.strip() or options.delimiter) and re.match(r"\s*\w+::\w+::", block_text):
            options = replace(options, delimiter="::")  # as in MovieLens
        text += _plain(block_text, options.delimiter)
        head.append(block)
        if len(text.lstrip()) > SAMPLE_CHARS:
            break
        if len(text) > _MAX_BLANK_CHARS and not text.strip():
            top, head, text = top + text.count("\n"), [], ""
    if not text.strip():
        return
    sample = text[: text.find("\n", len(text) - len(text.lstrip()) + SAMPLE_CHARS)]
    layout = find_pair_layout(file, sample, top, options, needs_values)
    parser = _TextParser(layout, top, options.delimiter == "::", bool(options.relabel))
    for block in chain(head, blocks):
        yield RawPairs(block.stretch, parser, block)


@dataclass(frozen=True)
class _TextParser(PairParser):
    layout: Layout
    top: int
    """The first line that is not skipped."""
    has_double_colons: bool
    relabel: bool

    def pairs(self, block: TextBlock) -> Pairs:
        return self._plain_pairs(block) or self._checked_pairs(block)

    def describe(self, block: TextBlock, row: int) -> tuple[str, list[str]]:
        cells = self._cells(block)
        return cells.place(row), [cells.ids(at)[row].as_py() for at in self.layout.positions[:2]]

    def _plain_pairs(self, block: TextBlock) -> Pairs | None:
        layout, data = self.layout, block.from_line(self.layout.first_line).data
        has_marks = not data.isascii() or any(mark in data for mark in b'"#%{')
        if has_marks or layout.starts_with_text or layout.style != NumberStyle():
            return None
        # Labels differ by their text, as 7 and 007 do.
        id_type = pa.string() if self.relabel else pa.uint32()
        types = dict(zip(layout.positions, (id_type, id_type, pa.float64()), strict=False))
        data = data.replace(b"::", b"\t") if self.has_double_colons else data
        found = plain_columns(data, layout.delimiter, layout.width, types)
        if found is None or len(found) < len(layout.positions):
            return None
        first, second = map(as_integers, found[:2]) if self.relabel else found[:2]
        values = found[2].to_numpy() if len(found) == 3 else None
        if has_text(first) or has_text(second) or not (values is None or are_ordinary(values)):
            return None
        return Pairs((first, second), values)

    def _checked_pairs(self, block: TextBlock) -> Pairs:
        layout, positions = self.layout, self.layout.positions
        if self.relabel and layout.starts_with_text:
            block = block.from_line(self.top)
            _refuse_tags(layout, block.line, block.text())
        cells = self._cells(block)
        first, second = map(cells.ids, positions[:2])
        if layout.names and is_text(layout.names[positions[0]]):
            cells.refuse_repeated_header(positions)
        ids = (as_integers(first), as_integers(second)) if self.relabel else (first, second)
        if len(positions) == 2:
            return Pairs(ids, None)
        return Pairs(ids, *cells.numbers(positions[2:]))

    def _cells(self, block: TextBlock) -> Cells:
        block = block.from_line(self.layout.first_line)
        text = _plain(blank_out(block.text(), _COMMENT), "::" if self.has_double_colons else None)
        text = blank_out(text, empty_row_pattern(self.layout.delimiter))
        return Cells(self.layout, text, block.line)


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
