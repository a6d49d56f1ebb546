"""Histories in text tables: prices, counts of nodes, nodes added and removed, or lifetimes."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from cumulon.optimizer.markets.histories.cells import number, read_amounts, read_prices, read_words
from cumulon.optimizer.markets.histories.columns import CHANGES, by_cells, by_header, unit_seconds
from cumulon.optimizer.markets.histories.evidence import Evidence
from cumulon.optimizer.markets.histories.series import Label, Unusable, make_history, make_lifetimes
from cumulon.optimizer.markets.histories.times import read_times
from cumulon.tiles.formats.text.cells import SPREADSHEET_ERROR
from cumulon.tiles.formats.text.splitting import WHITESPACE, Row, rows_of, usual_width
from cumulon.tiles.io.files import read_text
from cumulon.tiles.units import SECONDS_PER_HOUR

MAX_TABLE_BYTES = 64 * 2**20
OTHER_CURRENCY = r"(?i)[€£¥₹]|\b(eur|gbp|jpy|cny|inr|cad|aud|chf|cents?)\b"
_VALUES = "price", "count", "change"
_HEAD_LINES = 200
_YES_OR_NO = {"1": 1.0, "0": 0.0, "true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


def read_table(path: Path, series: str | None) -> Evidence:
    table = _Table(read_text(path, "history", MAX_TABLE_BYTES))
    columns, place = table.columns, table.place
    if others := {name.upper() for name in table["currency"]} - {"", "$", "USD"}:
        raise Unusable(f"is in {min(others)[:40]}, not in US dollars")
    if "reclaimed" in columns:
        if not table.unit_seconds:
            raise Unusable("must head its lifetimes with their unit: seconds, minutes or hours")
        lengths = read_amounts(table["time"], place, "lifetime")
        hours = [length * table.unit_seconds / SECONDS_PER_HOUR for length in lengths]
        ends = read_words(table["reclaimed"], place, _YES_OR_NO)
        return make_lifetimes(table.labels(), hours, list(map(bool, ends)), series)
    stamps = table["time"]
    if "clock" in columns:
        stamps = list(map(" ".join, zip(stamps, table["clock"], strict=True)))
    times = read_times(stamps, place, table.unit_seconds)
    return make_history(
        table.labels(),
        times,
        series,
        prices=read_prices(table["price"], place) if "price" in columns else None,
        counts=read_amounts(table["count"], place, "count") if "count" in columns else None,
        changes=table.changes(),
    )


class _Table:
    def __init__(self, text: str) -> None:
        head = "\n".join([line for line in text.split("\n") if line.strip()][:_HEAD_LINES])
        if not head.strip(',;|\t\n" '):
            raise Unusable("is empty")
        delimiter, header, width, self.columns = _find_layout(head)
        self.unit_seconds = unit_seconds(header[self.columns["time"]]) if header else None
        if not header and "change" in self.columns:
            self.unit_seconds = 1e-3
        rows = _filled(text, delimiter)
        if header:
            rows = rows[[row.cells for row in rows].index(header) :]
        else:
            first = next((at for at, row in enumerate(rows) if self._is_record(row, width)), 0)
            if currency := re.search(
                OTHER_CURRENCY, " ".join(c for r in rows[:first] for c in r.cells)
            ):
                raise Unusable(f"is in {currency[0]}, not in US dollars")
            rows = rows[first:]
        self._rows = [row for row in rows if row.cells != header]
        if not self._rows:
            raise Unusable("has no records")
        for row in self._rows:
            if any(row.cells[width:]) or len(row.cells) <= max(self.columns.values()):
                raise ValueError(
                    f"line {row.line:,} has {len(row.cells)} cells where the others have {width}"
                )

    def __getitem__(self, key: str) -> list[str]:
        at = self.columns.get(key)
        return ["" if at is None else row.cells[at] for row in self._rows]

    def place(self, row: int) -> str:
        return f"line {self._rows[row].line:,}"

    def changes(self) -> list[float] | None:
        is_events = "change" in self.columns and not {"price", "count"} & self.columns.keys()
        return read_words(self["change"], self.place, CHANGES) if is_events else None

    def labels(self) -> list[Label]:
        """Any other text that every row has, and that repeats, tells series apart too."""
        others: list[Sequence[str]] = []
        every = enumerate(zip(*(row.cells for row in self._rows), strict=False))
        for at, cells in every if "change" not in self.columns else ():
            is_name = all(cell and math.isnan(number(cell)) for cell in cells)
            if at not in self.columns.values() and is_name and 1 < len({*cells}) <= len(cells) / 2:
                others.append(cells)
        rest = map(",".join, zip(*others or [self["others"]], strict=True))
        return list(map(Label, *(self[key] for key in Label._fields[:-1]), rest))

    def _is_record(self, row: Row, width: int) -> bool:
        """Titles are not; a first record with one damaged cell is."""
        if len(row.cells) < width or any(row.cells[width:]):
            return row.cells[0][:4].isdigit() and len(row.cells[0]) > 8
        values = (row.cells[self.columns[key]] for key in self.columns.keys() & _VALUES)
        has_value = any(cell.lower() in CHANGES or not math.isnan(number(cell)) for cell in values)
        return has_value or row.cells[self.columns["time"]][:1].isdigit()


def _filled(text: str, delimiter: str) -> list[Row]:
    rows = rows_of(text, delimiter)
    return [row for row in rows if any(row.cells) and not _is_comment(row)]


def _is_comment(row: Row) -> bool:
    """Not a record whose first cell a spreadsheet has damaged, as with "#REF!" or "#####"."""
    if not row.cells[0].startswith("#"):
        return False
    has_number = any(not math.isnan(number(cell)) for cell in row.cells[1:])
    return not (has_number and re.fullmatch(f"{SPREADSHEET_ERROR}|#####+", row.cells[0]))


def _find_layout(head: str) -> tuple[str, list[str], int, dict[str, int]]:
    """The delimiter, the header if there is one, the number of cells, and the columns."""
    samples = {mark: _filled(head, mark) for mark in ("\t", ";", "|", ",", WHITESPACE)}
    for delimiter, rows in samples.items():
        width = usual_width(rows)
        for row in rows:
            is_as_wide = len(row.cells) >= width or delimiter != WHITESPACE
            if is_as_wide and (columns := by_header(row.cells)):
                return delimiter, row.cells, len(row.cells), columns
    for delimiter, rows in samples.items():
        width = usual_width(rows)
        if rows and (columns := by_cells([r.cells for r in rows if len(r.cells) == width])):
            return delimiter, [], width, columns
    raise Unusable(
        "has no columns that hold a time and a price in US dollars, or a time and a count of "
        "nodes. Give it a header such as 'timestamp,price' or 'timestamp,count'"
    )
