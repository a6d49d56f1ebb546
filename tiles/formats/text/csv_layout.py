"""Finds the header, the index and the columns of a CSV file from its first lines."""

import re
from collections.abc import Sequence

import pyarrow as pa

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.conventions import without_formula_guard
from cumulon.tiles.formats.options import Options, without_ids
from cumulon.tiles.formats.text.cells import Layout
from cumulon.tiles.formats.text.head import Head
from cumulon.tiles.formats.text.rows import (
    DELIMITERS,
    INDEX_NAME,
    blank_out,
    find_delimiter,
    guard_quoted,
    is_text,
    split_rows,
    unguarded,
)

COMMENT = r"#+ [^\n]*|#"
"""Not every line that starts with "#": "#N/A" and "####" are cells, and "#1" may be a name."""


def find_csv_layout(file: object, sample: str, options: Options) -> tuple[Layout, list[int]]:
    """Also returns the outer columns that are left out because they have no name and no values.

    `sample` is the text after `skip_rows`.
    """
    top = (options.skip_rows or 0) + 1
    if declared := re.match(r"sep=(.)\n", sample):  # as Excel reads it
        sample, top = sample[declared.end() :], top + 1
    # A block of comments at the top may have lines with no space after the "#".
    body = re.sub(r"\A# .*\n(#.*\n)*", lambda block: "\n" * block[0].count("\n"), sample)
    body = unguarded(blank_out(guard_quoted(body, "".join(DELIMITERS)), COMMENT))
    delimiter = options.delimiter or (declared[1] if declared else find_delimiter(body, options))
    if len(delimiter) > 1:
        raise BadValueError(f"the delimiter of a CSV file is one character, not {delimiter!r}")
    rows = [row for row in split_rows(body, delimiter, top) if any(row.cells)]
    if not rows:
        raise BadValueError(f"the matrix file {file} is empty")
    head = Head(file, rows, delimiter, options, has_ids=False)
    commented_names = _commented_names(head, sample)
    has_text_above = options.skip_rows is None and (commented_names or head.titles)
    if options.header and has_text_above and head.seems_header(None) is False:
        raise BadValueError(
            f"line {head.first.line} of the matrix file {file} is numbers below text. If it is the "
            f"header, also pass skip_rows={head.first.line - 1}; if not, leave out header=True"
        )
    head.read_header(head.has_names(head.first) or None)
    _refuse_if_one_column(head)
    has_header, head.names = bool(head.names), head.names or commented_names
    if head.names:
        head.names = without_formula_guard(pa.array(head.names)).to_pylist()
    names, width, inner = head.names, head.width, head.inner_columns()
    has_index = bool(names and len(inner) > 1 and INDEX_NAME.fullmatch(names[inner[0]]))
    positions: Sequence[int] = inner[has_index:]
    id_column = options.chosen_index(names, width, file)
    if options.columns is not None:
        positions = options.chosen_columns(names, width, file)
    elif names and has_index and id_column != inner[0]:
        _check_index(head, names, inner[0])
    layout = head.layout(without_ids(positions, id_column, file))
    layout = layout._replace(
        id_column=inner[0] if has_index and options.index_col is None else id_column
    )
    if layout.id_column is None:
        layout = layout._replace(id_advice=". If the column has the rows' ids, pass index_col=")
    if not (has_header or head.titles):
        layout = layout._replace(first_line=top)  # Empty rows at the top may be data.
    empty_columns = [n for n in range(width) if n not in inner and options.columns is None]
    return layout, empty_columns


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
