"""Finds the header, the index and the columns of a CSV file from its first lines."""

import re
from collections.abc import Sequence

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.conventions import could_be_names
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.text.cells import Layout
from cumulon.tiles.formats.text.head import Head, are_names, is_name
from cumulon.tiles.formats.text.rows import (
    INDEX_NAME,
    blank_out,
    find_delimiter,
    is_text,
    looks_numeric,
    split_rows,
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
    head = Head(file, rows, delimiter, options, has_ids=False)
    seems_header, commented_names = _seems_header(head), _commented_names(head, sample)
    has_text_above = options.skip_rows is None and (commented_names or head.titles)
    if options.header and has_text_above and seems_header is False:
        raise BadValueError(
            f"line {head.first.line} of the matrix file {file} is numbers below text. If it is the "
            f"header, also pass skip_rows={head.first.line - 1}; if not, leave out header=True"
        )
    head.read_header(seems_header)
    _refuse_if_one_column(head)
    names, width = head.names or commented_names, head.width
    filled = [n for n in range(width) if (names and names[n]) or any(r.cells[n] for r in head.data)]
    inner = range(filled[0], filled[-1] + 1) if filled else range(width)
    has_index = bool(names and len(inner) > 1 and INDEX_NAME.fullmatch(names[inner[0]]))
    positions: Sequence[int] = inner[has_index:]
    if options.columns is not None:
        positions = options.chosen_columns(names, width, file)
    elif names and has_index:
        _check_index(head, names, inner[0])
    layout = head.layout(positions)._replace(names=names)
    if not (head.names or head.titles):
        layout = layout._replace(first_line=top)  # Empty rows at the top may be data.
    empty_columns = [n for n in range(width) if n not in inner and options.columns is None]
    return layout, inner[0] if has_index else None, empty_columns


def _seems_header(head: Head) -> bool | None:
    """None if the first row may be a header or data."""
    corner, *others = head.first.cells
    values, column = head.values(head.first), [row.cells[0] for row in head.below]
    if not corner and others and all(others) and all(column) and column:
        # pandas leaves the corner above its index empty, whatever the columns are named.
        is_index = 0 in head.text_columns or column == list(map(str, range(len(column))))
        return is_index or could_be_names(others) or not any(map(looks_numeric, others)) or None
    if is_name(corner) and corner in values and len(others) > 1 and could_be_names(others):
        return True
    if any(map(is_text, values)) or not any(values):
        is_alone = head.width == 1 and not column
        return (are_names(values) and not any(map(looks_numeric, values)) and not is_alone) or None
    numbers = [list(filter(None, head.values(row))) for row in (head.first, *head.below[:2])]
    return None if column and could_be_names(numbers[0], numbers[1:]) else False


def _refuse_if_one_column(head: Head) -> None:
    """Below one name, "1,5" may have a decimal comma, and "1 0.5" may start with R's row name."""
    options, lines = head.options, [head.delimiter.join(row.cells) for row in head.data]
    if head.width != 2 or not lines:
        return
    above = head.first if head.names else head.titles[-1] if head.titles else None
    has_hint = len(above.cells) == 1 if above else any(re.search(r",0\d", line) for line in lines)
    are_numbers = all(re.fullmatch(r"[+-]?\d+,\d+", line) for line in lines)
    are_numbered = all(line.startswith(f"{n} ") for n, line in enumerate(lines, 1))
    problem = f"line {head.data[0].line} of the matrix file {head.file} may have one value or two"
    is_settled = options.delimiter or options.decimal
    if are_numbers and not is_settled and (has_hint or str(head.file).endswith(".tsv")):
        raise BadValueError(f"{problem}: {lines[0]!r}. Pass decimal=',' or delimiter=','")
    if are_numbered and has_hint and options.columns is None:
        raise BadValueError(f"{problem}: {lines[0]!r}. Pass columns=1 or columns=(0, 1)")


def _commented_names(head: Head, sample: str) -> list[str] | None:
    """numpy.savetxt writes its header as a comment."""
    comments = re.match(r"(?:#[^\n]*\n)*#([^\n]*)\n", sample)
    row = next(split_rows(comments[1], head.delimiter), None) if comments else None
    if row is None or head.options.header is False or len(row.cells) != head.width:
        return None
    return row.cells if all(row.cells) else None


def _check_index(head: Head, names: list[str], position: int) -> None:
    """A first column with no name is left out only if it is like an index, and the only one."""
    cells = [row.cells[position] for row in head.data]
    is_index = all(re.fullmatch(r"[+-]?\d+", cell) for cell in cells)
    if len(head.first.cells) < head.width:
        # The header may also be a title, or lack another name. R counts its rows from 1.
        is_index = cells == [str(number + 1) for number in range(len(cells))]
    if INDEX_NAME.fullmatch(names[position + 1]):
        position += 1
    elif is_index or any(map(is_text, cells)):
        return
    raise BadValueError(
        f"column {position} of the matrix file {head.file} has no name, and may be an index or "
        f"data. Pass columns=slice({position + 1}, None) to leave it out, or "
        f"columns=slice({position}, None) to keep it"
    )
