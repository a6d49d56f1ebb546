"""The table reader that price histories and catalogues share. Columns are found by their names."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.text.rows import WHITESPACE, Row, split_rows, usual_width
from cumulon.tiles.io.files import reading

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED_WITH_DECIMALS = re.compile(r"[1-9]\d{0,2}([.,\s'])\d{3}(\1\d{3})*(?!\1)[.,]\d+")
_HEAD_LINES = 200

Spellings = Mapping[str, Sequence[str]]
"""For each key, patterns for its column's `normalized` name, the best first. A pattern may have
the group `unit`."""


class UnusableFile(ValueError):
    """Its message follows "the history FILE" or "the catalogue FILE"."""


@contextmanager
def reading_table(path: Path, what: str) -> Iterator[None]:
    """As `reading`, and it also names the file in the message of an `UnusableFile`."""
    with reading(path, what):
        try:
            yield
        except UnusableFile as cause:
            raise BadValueError(f"the {what} {path} {cause}") from None


@dataclass
class Table:
    rows: list[Row]
    positions: dict[str, int]
    """Of the known columns, by key."""
    header: list[str] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)
    """As the header gives them."""
    delimiter: str = ""
    row_noun: str = "line"

    def cell(self, row: Row, key: str) -> str:
        """Empty if the table has no such column, or the row ends before it."""
        at = self.positions.get(key, len(row.cells))
        return row.cells[at] if at < len(row.cells) else ""

    def __getitem__(self, key: str) -> list[str]:
        return [self.cell(row, key) for row in self.rows]

    def error(self, index: int, problem: str) -> ValueError:
        return ValueError(f"{self.row_noun} {self.rows[index].line:,}: {problem}")

    def require_dollars(self) -> None:
        if others := {name.upper() for name in self["currency"]} - {"", "$", "USD"}:
            raise UnusableFile(f"is in {min(others)[:40]}, not in US dollars")


def head_of(text: str) -> str:
    return "\n".join([line for line in text.split("\n") if line.strip()][:_HEAD_LINES])


def read_table(
    text: str,
    delimiters: Iterable[str],
    spellings: Spellings,
    required: Sequence[set[str]],
    split: Callable[[str, str], Iterable[Row]] = split_rows,
) -> Table | None:
    """The rows below the first one that names a key of each set in `required`, if any does."""
    head = head_of(text)
    for delimiter in delimiters:
        first_rows = list(split(head, delimiter))
        # Split at spaces, a title may seem to name the columns.
        least_width = usual_width(first_rows) if delimiter == WHITESPACE else 0
        for header in (row.cells for row in first_rows if len(row.cells) >= least_width):
            found = _find_columns(header, spellings)
            if all(keys & found.keys() for keys in required):
                rows = list(split(text, delimiter))
                below = rows[[row.cells for row in rows].index(header) :]
                data = [row for row in below if any(row.cells) and row.cells != header]
                return _table_of(data, header, found, delimiter)
    return None


def _find_columns(header: list[str], spellings: Spellings) -> dict[str, dict[int, re.Match[str]]]:
    """For each key, the names that have its best spelling, by position."""
    names, found = list(map(normalized, header)), {}
    for key, patterns in spellings.items():
        for pattern in reversed(patterns):
            if matches := {
                n: m for n, name in enumerate(names) if (m := re.fullmatch(pattern, name))
            }:
                found[key] = matches
    return found


def _table_of(
    rows: list[Row], header: list[str], found: dict[str, dict[int, re.Match[str]]], delimiter: str
) -> Table:
    positions, units = {}, {}
    for key, matches in found.items():
        first, *others = matches
        if others:
            raise UnusableFile(
                f"has two columns for the {key.replace('_', ' ')}: {header[first]!r} and "
                f"{header[others[-1]]!r}. Remove one"
            )
        positions[key], units[key] = first, matches[first].groupdict().get("unit") or ""
    return Table(rows, positions, header, units, delimiter)


def normalized(name: str) -> str:
    """In lower case, without spaces and punctuation. Other currencies' signs stay, so that they
    never pass for dollars."""
    return re.sub(r"[\x00-/:-@\[-`{-\x7f\s]", "", name.lower())


def to_float(text: str) -> float:
    """NaN if it is no number. A single comma marks decimals, since no price reaches 1,000."""
    if grouped := _GROUPED_WITH_DECIMALS.fullmatch(text):
        text = text.replace(grouped[1], "")
    return float(text.replace(",", ".")) if NUMBER.fullmatch(text) else math.nan
