"""Finds the header, the ids and the value of an edge list or triplets from the first lines."""

import re
from collections.abc import Sequence

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.text.cells import Layout
from cumulon.tiles.formats.text.head import Head
from cumulon.tiles.formats.text.rows import (
    INDEX_NAME,
    WHITESPACE,
    find_delimiter,
    split_rows,
    usual_width,
)

_ID = r"[ _]?(node)?[ _]?(id)?"
_ROW_NAME = re.compile(rf"(source|src|from|user|customer|row){_ID}")
_COLUMN_NAME = re.compile(rf"(target|dst|dest|destination|to|item|movie|product|col|column){_ID}")
_VALUE_NAMES = ("weight", "rating", "value")
_NUMBERINGS = ("id", "idx", "index")
_TIME_NAME = re.compile(r"(.*[ _])?(time|timestamp|date|datetime|ts)")


def find_pair_layout(
    file: object, sample: str, top: int, options: Options, needs_values: bool
) -> Layout:
    """Its positions are those of the two ids, and of the value if there is one."""
    delimiter = "\t" if options.delimiter == "::" else find_delimiter(sample, options)
    # Among numbers, as many on each line, tabs and spaces may be mixed and mark no empty cell.
    is_even = len({len(line.split()) for line in sample.split("\n")} - {0}) == 1
    if not options.delimiter and is_even and re.fullmatch(r"[\d\s.eE+-]*", sample):
        delimiter = WHITESPACE
    rows = [row for row in split_rows(sample, delimiter, top) if any(row.cells)]
    # In "ann bob 2,5", the comma may be in a weight, or come after the id "ann bob 2".
    later = (",".join(row.cells) for row in rows[len(rows) // 2 :])
    is_spaced = all(re.fullmatch(r"\S+\s+\S+\s+-?\d+(,\d+)?", line) for line in later)
    is_unclear = is_spaced and delimiter == "," and not options.delimiter
    if is_unclear or usual_width(rows) < 2 + needs_values:
        needed = "a row, a column and a value" if needs_values else "two ids"
        raise BadValueError(
            f"line {rows[-1].line if rows else top} of the matrix file {file} needs {needed}. If "
            "its cells were misjudged, pass the separator, such as delimiter=' ' or delimiter=','"
        )
    head = Head(file, rows, delimiter, options, has_ids=True)
    head.read_header(_are_words_a_header(head))
    if options.columns is None:
        has_row_names = len(head.first.cells) < head.width
        columns = head.names, head.width, head.inner_columns()
        return head.layout(usual_positions(file, *columns, needs_values, has_row_names))
    return head.layout(chosen_positions(file, head.names, head.width, options, needs_values))


def chosen_positions(
    file: object, names: Sequence[str] | None, width: int, options: Options, needs_values: bool
) -> list[int]:
    positions = options.chosen_columns(names, width, file)
    if not 2 + needs_values <= len(positions) <= 3:
        raise BadValueError(
            f"columns must pick two ids and {'a' if needs_values else 'at most one'} value from "
            f"the matrix file {file}, not {len(positions)} columns"
        )
    return positions


def _are_words_a_header(head: Head) -> bool | None:
    """None if the first row shows signs of both a header and data, or of neither."""
    cells = head.first.cells
    names = [cell.lower() for cell in cells if cell]
    has_usual_names = all(_ROW_NAME.fullmatch(n) or _COLUMN_NAME.fullmatch(n) for n in names[:2])
    # Of two rows of names, the first may be a title.
    is_only_one = head.has_names(head.first) and not any(map(head.has_names, head.below[:1]))
    has_names = has_usual_names or is_only_one
    ids = {cell for row in head.below for cell in row.cells[:2] if cell}
    has_ids = not ids.isdisjoint(cells[:2]) and set(names[2:]).isdisjoint(_VALUE_NAMES)
    return None if has_names == has_ids else has_names


def usual_positions(
    file: object,
    header: Sequence[str] | None,
    width: int,
    used: range,
    needs_values: bool,
    has_row_names: bool = False,
) -> list[int]:
    """As the header names them; otherwise in order, after the index that pandas may write."""
    names = [name.lower() for name in header or [""] * width]
    values = [n for n in used if names[n] in _VALUE_NAMES][: width > 2]
    rows = [n for n in used if _ROW_NAME.fullmatch(names[n])]
    columns = [n for n in used if _COLUMN_NAME.fullmatch(names[n])]
    ids = rows + columns if len(rows) == len(columns) == 1 else []
    others = [n for n in range(width) if n not in values + ids]
    has_spare_column = len(ids + others) > 2 + (needs_values and not values)
    is_numbered = header and (INDEX_NAME.fullmatch(header[0]) or names[0] in _NUMBERINGS)
    if has_spare_column and is_numbered:
        if not ids and (names[0] or not names[1] or has_row_names):
            raise BadValueError(
                f"column 0 of the matrix file {file} may be an index or an id. Choose the "
                "ids, and any value, with columns="
            )
        others = others[1:]
    positions = [*(ids + others)[:2], *values, *(ids + others)[2:]][:3]
    if times := [names[n] for n in positions if _TIME_NAME.fullmatch(names[n])]:
        raise BadValueError(
            f"the column {times[0]!r} of the matrix file {file} is in the place of an id or "
            "the value, but seems to be a time. Choose the ids, and any value, with columns="
        )
    return positions if needs_values or positions[-1] in used else positions[:2]
