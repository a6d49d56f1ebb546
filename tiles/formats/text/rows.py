"""Splits text into rows with Python's CSV reader, which accepts rows of any width.

It serves the first lines of a matrix file, error messages, and small tables such as price lists.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cumulon.tiles.formats.options import Options
from cumulon.tiles.units import format_count

WHITESPACE = " "
"""As a delimiter, any run of spaces and tabs."""
DELIMITERS = (";", "\t", "|", ",", WHITESPACE)
SAMPLE_CHARS = 2**15

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "\\N")
SPREADSHEET_ERROR = r"#N/A|#[A-Z][A-Z/0]+[!?]"
INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?")
"""pandas writes no name above an index, and makes one up when it reads that file."""

_GUARDED_BREAK = "\n\0"
_EDGES = ' \t"\N{NO-BREAK SPACE}'
_ANY_NUMBER = re.compile(
    r"[+\N{MINUS SIGN}-]?(?:(?:\d{1,3}(?:[.,' \xa0\u202f]\d{3})+|\d+)(?:[.,]\d+|\.)?|[.,]\d+)"
    r"(?:e[+-]?\d+)?|[+-]?(?:nan|inf|infinity)|true|false",
    re.IGNORECASE | re.ASCII,
)


class Row(NamedTuple):
    line: int
    last_line: int
    """Later than `line` if a quoted cell has a line break."""
    cells: list[str]


def split_rows(text: str, delimiter: str, first_line: int = 1) -> Iterator[Row]:
    """Every row but blank lines."""
    lines = io.StringIO(single_spaced(text, delimiter))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = first_line
    try:
        for cells in reader:
            if cells:
                yield Row(line, first_line + reader.line_num - 1, [cell.strip() for cell in cells])
            line = first_line + reader.line_num
    except csv.Error:
        raise open_quote_error(line) from None


def single_spaced(text: str, delimiter: str) -> str:
    """With whitespace as the delimiter, exactly one space between cells and none around them."""
    if delimiter != WHITESPACE:
        return text
    text = re.sub("  +", " ", text.replace("\t", " "))
    return text.replace("\n ", "\n").replace(" \n", "\n").strip(" ")


def looks_numeric(cell: str) -> bool:
    """Whether a cell is a number, with any decimal or thousands mark."""
    return bool(_ANY_NUMBER.fullmatch(cell))


def is_text(cell: str) -> bool:
    return cell not in MISSING and not looks_numeric(cell)


def find_delimiter(sample: str, options: Options) -> str:
    """The one that splits the later lines, which are past any title, into the most numbers."""
    if options.delimiter:
        return options.delimiter
    lines = [line[:2000] for line in sample.split("\n") if re.search(r"\w", line)]
    later = "\n".join(lines[len(lines) // 2 :][:50])
    scores: dict[str, int] = {}
    for delimiter in DELIMITERS:
        is_taken = delimiter in (options.decimal, options.thousands) and '"' not in later
        if is_taken or (scores and delimiter == WHITESPACE):
            continue
        rows = [row.cells for row in split_rows(later, delimiter)]
        if rows and 2 * sum(len(cells) > 1 for cells in rows) >= len(rows):
            scores[delimiter] = sum(looks_numeric(cell) for cells in rows for cell in cells)
    one_column = "\t" if "," in (options.decimal, options.thousands) else ","
    return max(scores, key=scores.__getitem__, default=one_column)


def usual_width(rows: Sequence[Row]) -> int:
    """The commonest number of cells. Rows that hold a number count first."""
    every = Counter(len(row.cells) for row in rows)
    numeric = Counter(len(row.cells) for row in rows if any(map(looks_numeric, row.cells)))
    return max(every, key=lambda width: (numeric[width], every[width], width), default=0)


def blank_out(text: str, pattern: str, replacement: str = "") -> str:
    """Replace the lines that match. The other lines keep their numbers."""
    ended = text if text.endswith("\n") or not text else f"{text}\n"
    # A pattern that starts with a literal is searched for much faster than one with "^".
    return re.sub(rf"\n(?:{pattern})(?=\n)", lambda _: f"\n{replacement}", f"\n{ended}")[1:]


def guard_quoted(text: str, delimiters: str, keeps_edges: bool = False) -> str:
    """Keeps the lines inside a quoted cell from looking blank or like comments, until `unguarded`.

    With `keeps_edges`, a quoted cell gets an inner pair of quotes if it is empty, or has spaces or
    quotes at its ends.
    """
    if '"' not in text or not _may_need_guards(text, keeps_edges):
        return text

    def guarded(cell: re.Match[str]) -> str:
        inside = cell[1].replace("\n", _GUARDED_BREAK)
        quotes = '"""' if keeps_edges and (not inside or inside != inside.strip(_EDGES)) else '"'
        return f"{quotes}{inside}{quotes}"

    return re.sub(rf'"(?<![^\n{re.escape(delimiters)}]")((?:[^"]++|"")*+)"', guarded, text)


def _may_need_guards(text: str, keeps_edges: bool) -> bool:
    """Few files do, and this is much quicker than a look at each quoted cell."""
    content = np.frombuffer(f"{text}\n".encode(), np.uint8)
    quotes, breaks = (np.flatnonzero(content == ord(mark)) for mark in '"\n')
    if (quotes.searchsorted(breaks) % 2).any():
        return True
    edges = content[np.concatenate([quotes[::2] + 1, quotes[1::2] - 1])]
    return keeps_edges and bool(np.isin(edges, list(_EDGES.encode())).any())


def unguarded(text: str) -> str:
    return text.replace(_GUARDED_BREAK, "\n") if "\0" in text else text


def empty_row_pattern(delimiter: str) -> str:
    return rf'(?:[ \t{re.escape(delimiter)}]|"")++'


def open_quote_error(line: int) -> ValueError:
    return ValueError(f"line {line:,} has a cell that does not end; is a quote left open?")


def width_error(row: Row, width: int) -> ValueError:
    more = ", ..." if len(row.cells) > 1 else ""
    return ValueError(
        f"line {row.line:,} has {format_count(len(row.cells), 'cell')} where other rows have "
        f"{width:,}: {row.cells[0][:40]!r}{more}. If the table was misjudged, pass delimiter= or "
        "skip_rows="
    )
