"""What cumulon's writers and readers agree on, where a format leaves it open."""

import re
from collections.abc import Sequence
from typing import Any

PARQUET_EXTENSIONS = ("parquet", "parq", "pq")
PARQUET_MANIFEST = "_cumulon.json"
"""Describes an output. Parquet tools skip names that start with "_"."""
PARQUET_MANIFEST_VERSION = 2
PART_STAMP_KEY = b"cumulon.part"
"""In the footer of each part of a Parquet output."""

ALL_CHUNKS_WRITTEN = "cumulon_all_chunks_written"
"""An attribute of a Zarr output: a missing chunk is lost, and does not stand for zeros."""

EMPTY_CSV = "# an empty matrix of {} x {}\n"
EMPTY_CSV_PATTERN = re.compile(EMPTY_CSV.format(r"(\d{1,10})", r"(\d{1,10})"))
_FORMULA = r"'*\s*(?:=|[-+@].*[(|!])"
"""Text that a spreadsheet would run: a formula, or a sign and then a call or a link."""


def with_formula_guard(texts: Any) -> Any:
    """Of an Arrow array. A spreadsheet shows a cell that starts with an apostrophe as text."""
    import pyarrow.compute as pc

    return pc.replace_substring_regex(texts, f"(?s)^({_FORMULA})", r"'\1")


def without_formula_guard(texts: Any) -> Any:
    import pyarrow.compute as pc

    if not pc.starts_with(texts, "'").true_count:
        return texts
    return pc.replace_substring_regex(texts, f"(?s)^'({_FORMULA})", r"\1")


def part_stamp(output_id: str, number: int) -> str:
    return f"{output_id}/{number}"


def as_table(shape: tuple[int, ...]) -> tuple[int, int]:
    """In a file, a vector is a column."""
    rows, columns, *_ = *shape, 1, 1
    return rows, columns


def could_be_names(cells: Sequence[str], below: Sequence[Sequence[str]] = ()) -> bool:
    """Whether a row of numbers may be a header: 0, 1, 2 as pandas names an array's columns, or
    years, or any rising whole numbers where the two rows `below` have only fractions."""
    if not cells or not all(re.fullmatch(r"0|[1-9][0-9]{0,17}", cell) for cell in cells):
        return False
    numbers = list(map(int, cells))
    if numbers != sorted(set(numbers)):
        return False
    if numbers[-1] == len(numbers) - 1 or 1900 <= numbers[0] <= numbers[-1] < 2100:
        return True
    has_whole = any(re.fullmatch(r"[+-]?\d+", cell) for row in below for cell in row)
    return len(cells) > 1 and len(below) > 1 and not has_whole
