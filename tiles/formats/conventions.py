"""What cumulon's writers and readers agree on, where a format leaves it open."""

import re
from collections.abc import Sequence

PARQUET_MANIFEST = "_cumulon.json"
"""Holds an output's shape and dtype. Parquet tools pass over names that start with "_"."""

EMPTY_CSV = "# an empty matrix of {} x {}\n"
EMPTY_CSV_PATTERN = re.compile(EMPTY_CSV.format(r"(\d{1,10})", r"(\d{1,10})"))


def as_table(shape: tuple[int, ...]) -> tuple[int, int]:
    """In a file, a vector is a column."""
    rows, columns, *_ = *shape, 1, 1
    return rows, columns


def could_be_names(cells: Sequence[str]) -> bool:
    """Whether a row counts up from 0 or from a year, as the header of a table may."""
    if len(cells) < 2 or not re.fullmatch(r"0|(19|20)\d\d", cells[0]):
        return False
    return all(cell == str(number) for number, cell in enumerate(cells, int(cells[0])))
