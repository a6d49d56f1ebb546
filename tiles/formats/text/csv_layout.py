"""Finds the table in a CSV file from its first lines: its header, index and columns."""

import re
from collections.abc import Sequence

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.text.cells import Layout
from cumulon.tiles.formats.text.csv_header import FirstRows
from cumulon.tiles.formats.text.number_style import find_number_style
from cumulon.tiles.formats.text.rows import (
    INDEX_NAME,
    Row,
    blank_out,
    find_delimiter,
    is_text,
    split_rows,
    usual_width,
)

COMMENT = r"#+ [^\n]*|#"
"""Not every line that starts with "#": "#N/A" and "####" are cells, and "#1" may be a name."""


def find_csv_layout(
    file: object, sample: str, options: Options
) -> tuple[Layout, int | None, list[int]]:
    """Also returns the column of row labels, and the outer columns that are left out because they
    have no name and no values. `sample` is the text after `skip_rows`."""
    top = (options.skip_rows or 0) + 1
    if declared := re.match(r"sep=(.)\n", sample):  # as Excel reads it
        sample, top = sample[declared.end() :], top + 1
    # A block of comments at the top may have lines with no space after the "#".
    body = re.sub(r"\A# .*\n(#.*\n)*", lambda block: "\n" * block[0].count("\n"), sample)
    body = blank_out(body, COMMENT)
    delimiter = options.delimiter or (declared[1] if declared else find_delimiter(body, options))
    if len(delimiter) > 1:
        raise BadValueError(f"the delimiter of a CSV file is one character, not {delimiter!r}")
    rows = [row for row in split_rows(body, delimiter, top) if any(row.cells)]
    if not rows:
        raise BadValueError(f"the matrix file {file} is empty")
    width = usual_width(rows)
    commented_names = _commented_names(sample, delimiter, width, options)
    first, is_header = FirstRows(file, rows, width).first_row(options, bool(commented_names))
    first_line = first.last_line + 1 if is_header else top if first is rows[0] else first.line
    data = [row for row in rows if row.line >= first_line and len(row.cells) == width]
    _refuse_if_one_column(file, rows, data, delimiter, options)
    names = first.cells if is_header else commented_names
    names = names and _aligned(names, width, data)
    filled = [n for n in range(width) if (names and names[n]) or any(r.cells[n] for r in data)]
    inner = range(filled[0], filled[-1] + 1) if filled else range(width)
    has_index = bool(names and len(inner) > 1 and INDEX_NAME.fullmatch(names[inner[0]]))
    if options.columns is None:
        positions: Sequence[int] = inner[has_index:]
        if names and has_index:
            _check_index(file, names, data, inner[0], len(first.cells) < width)
    else:
        positions = options.chosen_columns(names, width, file)
    cells = ((row.line, row.cells[n]) for row in data for n in positions)
    style = find_number_style(file, cells, delimiter, options)
    has_names = any(is_text(row.cells[0]) for row in data)
    layout = Layout(file, delimiter, style, width, positions, first_line, names, has_names)
    empty_columns = [n for n in range(width) if n not in inner and options.columns is None]
    return layout, inner[0] if has_index else None, empty_columns


def _refuse_if_one_column(
    file: object, rows: list[Row], data: list[Row], delimiter: str, options: Options
) -> None:
    """ "x", "1,5", "2,5" is two columns under a title, or one column with decimal commas."""
    if delimiter != "," or options.delimiter or options.decimal or not data:
        return
    are_pairs = all(re.fullmatch(r"[+-]?\d+,\d+", ",".join(row.cells)) for row in data)
    above = [row for row in rows if row.line < data[0].line]
    is_titled = bool(above) and len(above[-1].cells) == 1
    has_padding = not above and any(re.match(r"0\d", row.cells[-1]) for row in data)
    if are_pairs and (is_titled or has_padding or str(file).endswith(".tsv")):
        raise BadValueError(
            f"line {data[0].line} of the matrix file {file} is {','.join(data[0].cells)!r}, "
            "which may be one number or two. Pass decimal=',' or delimiter=','"
        )


def _commented_names(sample: str, delimiter: str, width: int, options: Options) -> list[str] | None:
    """numpy.savetxt writes its header as a comment."""
    comments = re.match(r"(?:#[^\n]*\n)*#([^\n]*)\n", sample)
    row = next(split_rows(comments[1], delimiter), None) if comments else None
    if row is None or options.header is False or len(row.cells) != width:
        return None
    return row.cells if all(row.cells) else None


def _aligned(names: list[str], width: int, data: list[Row]) -> list[str]:
    """A header one cell short lacks a last delimiter or, as R writes it, the index's name."""
    if len(names) >= width:
        return names[:width]
    return ["", *names] if any(row.cells[-1] for row in data) else [*names, ""]


def _check_index(
    file: object, names: list[str], data: list[Row], position: int, is_short: bool
) -> None:
    """A first column with no name is left out only if it is like an index, and the only one."""
    cells = [row.cells[position] for row in data]
    if INDEX_NAME.fullmatch(names[position + 1]):
        position += 1
    elif any(map(is_text, cells)):
        return
    elif is_short:
        # The header may also be a title, or lack another name. R counts its rows from 1.
        if cells == [str(number + 1) for number in range(len(cells))]:
            return
    elif all(re.fullmatch(r"[+-]?\d+", c) for c in cells) and len(set(cells)) == len(cells):
        return
    raise BadValueError(
        f"column {position} of the matrix file {file} has no name, and may be an index or data. "
        f"Pass columns=slice({position + 1}, None) to leave it out, or "
        f"columns=slice({position}, None) to keep it"
    )
