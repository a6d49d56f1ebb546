"""What cumulon's writers and readers agree on, where a format leaves it open."""

import re
from collections.abc import Sequence

PARQUET_MANIFEST = "_cumulon.json"
"""Describes an output. Parquet tools pass over names that start with "_"."""
PARQUET_MANIFEST_VERSION = 2
PART_STAMP_KEY = b"cumulon.part"
"""In the footer of each part of a Parquet output."""

ALL_CHUNKS_WRITTEN = "cumulon_all_chunks_written"
"""An attribute of a Zarr output: a missing chunk is lost, and does not stand for zeros."""

EMPTY_CSV = "# an empty matrix of {} x {}\n"
EMPTY_CSV_PATTERN = re.compile(EMPTY_CSV.format(r"(\d{1,10})", r"(\d{1,10})"))


def part_stamp(output_id: str, number: int) -> str:
    return f"{output_id}/{number}"


def as_table(shape: tuple[int, ...]) -> tuple[int, int]:
    """In a file, a vector is a column."""
    rows, columns, *_ = *shape, 1, 1
    return rows, columns


def could_be_names(cells: Sequence[str]) -> bool:
    """Whether a row counts up from 0 or from a year, as the header of a table may."""
    if len(cells) < 2 or not re.fullmatch(r"0|(19|20)\d\d", cells[0]):
        return False
    return all(cell == str(number) for number, cell in enumerate(cells, int(cells[0])))
