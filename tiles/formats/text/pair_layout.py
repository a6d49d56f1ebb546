"""Finds the header, the ids and the value of an edge list or triplets from the first lines."""

import re

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.conventions import could_be_names
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.text.cells import Layout
from cumulon.tiles.formats.text.number_style import find_number_style
from cumulon.tiles.formats.text.rows import (
    INDEX_NAME,
    WHITESPACE,
    Row,
    find_delimiter,
    header_or_data_error,
    is_text,
    looks_numeric,
    split_rows,
    usual_width,
    width_error,
)

_ID = r"[ _]?(node)?[ _]?(id)?"
_ROW_NAME = re.compile(rf"(source|src|from|user|customer|row){_ID}", re.IGNORECASE)
_COLUMN_NAME = re.compile(
    rf"(target|dst|dest|destination|to|item|movie|product|col|column){_ID}", re.IGNORECASE
)
_ID_NAME = re.compile(rf"{_ROW_NAME.pattern}|{_COLUMN_NAME.pattern}", re.IGNORECASE)
_VALUE_NAMES = ("weight", "rating", "value")
_NUMBERING_NAME = re.compile(rf"{INDEX_NAME.pattern}|id|idx|index", re.IGNORECASE)
_TIME_NAME = re.compile(r"(.*[ _])?(time|timestamp|date|datetime|ts)", re.IGNORECASE)


def find_pair_layout(
    file: object, sample: str, top: int, options: Options, needs_values: bool, has_tabs: bool
) -> Layout:
    """Its positions are those of the two ids, and of the value if there is one."""
    delimiter = "\t" if has_tabs else find_delimiter(sample, options)
    if delimiter == "\t" and not options.delimiter and _is_evenly_spaced(sample):
        delimiter = WHITESPACE
    rows = [row for row in split_rows(sample, delimiter, top) if any(row.cells)]
    width = usual_width(rows)
    if delimiter == "," and not options.delimiter:
        _refuse_decimal_commas(file, rows)
    if width < 2 + needs_values:
        needed = "a row, a column and a value" if needs_values else "two ids"
        raise BadValueError(
            f"the matrix file {file}, line {rows[-1].line if rows else top}: each line needs "
            f"{needed}. If the cells were misjudged, pass delimiter="
        )
    if options.skip_rows is None:
        table = _without_titles(rows, width)
        has_extra_column = width > 2 + needs_values
        if (
            len(table) < len(rows)
            and has_extra_column
            and (options.columns is None or options.header)
        ):
            _refuse_row_names(file, rows[-len(table) - 1], table, width)
        rows = table
    if len(rows[0].cells) != width and not _is_trailing_delimiter(rows, width):
        raise width_error(rows[0], width)
    data = [row for row in rows[1:] if len(row.cells) == width]
    has_header = options.header
    if has_header is None:
        has_header = options.picks_by_name_from(rows[0].cells) or _is_header(
            file, rows[0], data, delimiter, options
        )
    names = [*rows[0].cells, ""][:width] if has_header else None
    data = [row for row in rows[has_header:] if len(row.cells) == width]
    if options.columns is None:
        positions = _usual_positions(file, names, data, width, needs_values)
    else:
        positions = options.chosen_columns(names, width, file)
    if not 2 + needs_values <= len(positions) <= 3:
        raise BadValueError(
            f"columns must pick two ids and {'a' if needs_values else 'at most one'} value from "
            f"the matrix file {file}, not {len(positions)} columns"
        )
    values = ((row.line, row.cells[n]) for row in data for n in positions[2:])
    style = find_number_style(file, values, delimiter, options)
    first_line = rows[0].last_line + 1 if has_header else rows[0].line
    has_text_ids = any(is_text(row.cells[n]) for row in data for n in positions[:2])
    return Layout(file, delimiter, style, width, positions, first_line, names, has_text_ids)


def _refuse_decimal_commas(file: object, rows: list[Row]) -> None:
    """In "ann bob 2,5", the comma may be in a weight, or come after the id "ann bob 2"."""
    later = rows[len(rows) // 2 :]
    if later and all(re.fullmatch(r"\S+\s+\S+\s+-?\d+(,\d+)?", ",".join(r.cells)) for r in later):
        raise BadValueError(
            f"line {later[0].line} of the matrix file {file} may have spaces or commas between "
            "its cells. Pass delimiter=' ' or delimiter=','"
        )


def _is_evenly_spaced(sample: str) -> bool:
    """Only numbers, as many on each line: tabs and spaces may be mixed, and mark no empty cell."""
    counts = {len(line.split()) for line in sample.split("\n")} - {0}
    return len(counts) == 1 and bool(re.fullmatch(r"[\d\s.eE+-]*", sample))


def _is_trailing_delimiter(rows: list[Row], width: int) -> bool:
    return len(rows[0].cells) == width - 1 and not any(row.cells[-1] for row in rows[1:])


def _without_titles(rows: list[Row], width: int) -> list[Row]:
    """A title starts with text, and has one cell or, among numeric ids, another width."""
    has_numeric_ids = looks_numeric(rows[-1].cells[0])
    for number, row in enumerate(rows[:-1]):
        is_one_cell = not any(row.cells[1:])
        has_other_width = has_numeric_ids and len(row.cells) != width
        is_above_header = has_numeric_ids and is_text(rows[number + 1].cells[0])
        is_id = any(row.cells[0] in other.cells[:2] for other in rows[number + 1 :])
        is_title = is_text(row.cells[0]) and (is_one_cell or has_other_width) and not is_id
        if not is_title or (not is_above_header and _is_trailing_delimiter(rows[number:], width)):
            return rows[number:]
    return rows[-1:]


def _refuse_row_names(file: object, title: Row, table: list[Row], width: int) -> None:
    """R writes a name before each row, and a header that has no cell above those names."""
    firsts = [row.cells[0] for row in table]
    is_one_short = len(title.cells) == width - 1 and all(title.cells)
    touches = title.last_line + 1 == table[0].line
    if is_one_short and touches and looks_numeric(firsts[0]) and len(set(firsts)) == len(firsts):
        raise BadValueError(
            f"line {title.line} of the matrix file {file} may be a title, or a header that leaves "
            f"out the names of the rows, as R writes it. Pass skip_rows={title.last_line}, and "
            "columns=slice(1, None) too if column 0 is not an id"
        )


def _is_header(
    file: object, first: Row, below: list[Row], delimiter: str, options: Options
) -> bool:
    """Stops where the row may be either, since a wrong guess gains or loses an entry unnoticed."""
    columns = list(zip(*(row.cells for row in below), strict=True))
    names = list(filter(None, first.cells))
    if could_be_names(names) and names[0] == "0" and below:
        # pandas names an array's columns 0, 1, 2, puts commas between them, and none at the corner.
        if not first.cells[0]:
            return True
        if delimiter == ",":
            raise header_or_data_error(file, first)
    is_text_over_numbers = [
        is_text(cell) and 2 * sum(map(looks_numeric, column)) > len(column)
        for cell, column in zip(first.cells, columns, strict=False)
    ]
    has_bad_value = any(is_text_over_numbers[2:])
    recurs = any(cell in column for cell in names[:2] for column in columns[:2])
    if any(map(looks_numeric, names)):
        if not (has_bad_value or (any(is_text_over_numbers) and not options.relabel)):
            return False
    elif has_bad_value:
        if not recurs or any(name.lower() in _VALUE_NAMES for name in names):
            return True
    elif recurs != (any(is_text_over_numbers) or all(map(_ID_NAME.fullmatch, names[:2]))):
        return not recurs
    raise header_or_data_error(file, first)


def _usual_positions(
    file: object, names: list[str] | None, data: list[Row], width: int, needs_values: bool
) -> list[int]:
    """As the header names them; otherwise in order, after the index that pandas may write."""
    has_header, names = names is not None, names or [""] * width
    values = [n for n in range(width) if names[n].lower() in _VALUE_NAMES][: width > 2]
    free = [n for n in range(width) if n not in values]
    rows = [n for n in free if _ROW_NAME.fullmatch(names[n])]
    columns = [n for n in free if _COLUMN_NAME.fullmatch(names[n])]
    are_ids_named = len(rows) == len(columns) == 1
    has_extra_column = len(free) > 2 + (needs_values and not values)
    if has_header and has_extra_column and _NUMBERING_NAME.fullmatch(names[0]):
        if not are_ids_named and (names[0] or not names[1]):
            raise BadValueError(
                f"column 0 of the matrix file {file} may be an index or an id. Choose the ids, "
                "and any value, with columns="
            )
        free = free[1:]
    ids = rows + columns if are_ids_named else free[:2]
    rest = [n for n in free if n not in ids]
    if not needs_values and rest and not any([names[rest[0]], *(r.cells[rest[0]] for r in data)]):
        rest = []
    positions = [*ids, *values, *rest][:3]
    if times := [names[n] for n in positions if _TIME_NAME.fullmatch(names[n])]:
        raise BadValueError(
            f"the column {times[0]!r} of the matrix file {file} is in the place of an id or the "
            "value, but seems to be a time. Choose the ids, and any value, with columns="
        )
    return positions
