"""Histories in text tables. The header tells what each column holds; without one, its cells do."""

import re
from collections.abc import Sequence

from cumulon.optimizer.markets.histories.times import UNIT_SECONDS
from cumulon.optimizer.markets.histories.values import CHANGES, is_number, may_be_grouped, number
from cumulon.optimizer.tables import Table, UnusableFile, head_of, read_table
from cumulon.tiles.formats.text.rows import SPREADSHEET_ERROR, Row, split_rows, usual_width
from cumulon.tiles.units import format_count

_DELIMITERS = "\t;|, "
_OTHER_CURRENCY = r"(?i)[€£¥₹]|\b(eur|gbp|jpy|cny|inr|cad|aud|chf|cents?)\b"
_TIME_KEYS, _VALUE_KEYS = ("time", "lifetime", "clock"), {"price", "count", "change", "reclaimed"}
_DATE = "timestamp|datetime|date|day|epoch|unixtime|ts"
_UNIT = f"(?P<unit>{'|'.join(UNIT_SECONDS)})"
_SPELLINGS = {
    "time": [rf"({_DATE})(utc)?|({_DATE})?{_UNIT}"],
    "clock": [rf"time(utc|ofday|{_UNIT})?"],
    "lifetime": [rf"(lifetime|uptime|duration){_UNIT}"],
    "price": [r"(spot|hourly)?price(usd)?((per)?(h|hr|hour))?(usd)?|spot|usd"],
    "count": [r"(running|node|instance)?count|nodes|instances|running|available|capacity"],
    "change": [r"event|action"],
    "reclaimed": [r"(was)?(preempted|reclaimed|interrupted|evicted)"],
    "instance_type": [r"(instance|machine|vm)(type|size)?|type|sku"],
    "zone": [r"(availability)?zone|az"],
    "region": [r"region|location"],
    "currency": [r"currency(code)?"],
    "product": [r"product(description)?|os|platform|operatingsystem"],
}
_CELL_PATTERNS = {
    "clock": r"\d\d?:\d\d(:[\d.]+)? ?([ap]m)? ?(z|utc|[+-]\d\d:?\d\d)?",
    "time": r".*(\d[./-]\d+[./-]\d|\d:\d\d|\d[ -][a-z]{3,9}[ -]\d|[a-z]{3} \d\d?, \d{4}).*",
    "change": "|".join(CHANGES),
    "zone": r"[a-z]+(-[a-z]+)+-?\d-?[a-z]",
    "instance_type": r"[a-z][\w-]*\.\w+",
}


def history_table(text: str) -> Table:
    """It has the column "time". The column "clock", if there is one, adds the time of day."""
    if not text.strip(',;|\t\n" '):
        raise UnusableFile("is empty")
    table = read_table(text, _DELIMITERS, _SPELLINGS, [{*_TIME_KEYS}, _VALUE_KEYS], _data_rows)
    if table:
        key = next(key for key in _TIME_KEYS if key in table.positions)
        table.positions["time"], table.units["time"] = table.positions.pop(key), table.units[key]
        width = len(table.header)
    else:
        table, width = _without_header(text)
    if not table.rows:
        raise UnusableFile("has no records")
    for row in table.rows:
        if any(row.cells[width:]) or len(row.cells) <= max(table.positions.values()):
            cells = format_count(len(row.cells), "cell")
            raise ValueError(f"line {row.line:,} has {cells} where the others have {width}")
    table.require_dollars()
    return table


def _data_rows(text: str, delimiter: str) -> list[Row]:
    return [row for row in split_rows(text, delimiter) if any(row.cells) and not _is_comment(row)]


def _is_comment(row: Row) -> bool:
    """A record whose first cell a spreadsheet has damaged, as with "#REF!", is no comment."""
    if re.fullmatch(f"{SPREADSHEET_ERROR}|#####+", row.cells[0]):
        return not any(map(_is_value, row.cells[1:]))
    return row.cells[0].startswith("#")


def _without_header(text: str) -> tuple[Table, int]:
    """The table, and its width."""
    head = head_of(text)
    for delimiter in _DELIMITERS:
        width = usual_width(rows := _data_rows(head, delimiter))
        if positions := _guess_columns([row.cells for row in rows if len(row.cells) == width]):
            break
    else:
        raise UnusableFile(
            "has no columns that hold a time and a price in US dollars, or a time and a count of "
            "nodes. Give it a header such as 'timestamp,price' or 'timestamp,count'"
        )
    rows = _data_rows(text, delimiter)
    first = next((n for n, row in enumerate(rows) if _is_record(row.cells, width, positions)), 0)
    if currency := re.search(_OTHER_CURRENCY, " ".join(c for r in rows[:first] for c in r.cells)):
        raise UnusableFile(f"is in {currency[0]}, not in US dollars")
    units = {"time": "milliseconds"} if "change" in positions else {}
    if "price" in positions:
        _refuse_possible_counts(rows[first:], positions["price"])
    return Table(rows[first:], positions, units=units, delimiter=delimiter), width


def _refuse_possible_counts(rows: Sequence[Row], column: int) -> None:
    """1.200 may be a count with its thousands marked, unless another cell can only be a price."""
    cells = (cell for row in rows for cell in row.cells[column : column + 1])
    marked = [cell for cell in cells if is_number(cell) and not cell.isdigit()]
    if marked and all(map(may_be_grouped, marked)):
        raise UnusableFile(
            f"has no header, and {marked[0]!r} may be a price or a count of nodes. Give it a "
            "header such as 'timestamp,price' or 'timestamp,count', and write counts without "
            "marking their thousands"
        )


def _guess_columns(rows: Sequence[Sequence[str]]) -> dict[str, int]:
    """Whole numbers are counts of nodes, and others are prices. Empty if it is no history."""
    columns: dict[str, int] = {}
    numeric = []
    for at, cells in enumerate(zip(*rows, strict=True)):
        if 2 * sum(map(is_number, cells)) > len(cells):
            numeric.append(at)
            continue
        for key, pattern in _CELL_PATTERNS.items():
            if 2 * sum(bool(re.fullmatch(pattern, c.lower())) for c in cells) > len(cells):
                columns.setdefault(key, at)
                break
    if numeric and "time" not in columns:
        if "clock" in columns:
            columns["time"] = columns.pop("clock")
        elif len(numeric) > 1 or "change" in columns:
            columns["time"] = max(numeric, key=lambda at: max(number(row[at]) for row in rows))
            numeric.remove(columns["time"])
        elif len(rows[0]) == 2:
            columns["time"] = 1 - numeric[0]
    if len(numeric) == 1 and "change" not in columns:
        is_whole = all(re.fullmatch(r"-?\d*", row[numeric[0]]) for row in rows)
        columns["count" if is_whole else "price"] = numeric[0]
    return columns if "time" in columns and _VALUE_KEYS & columns.keys() else {}


def _is_record(cells: list[str], width: int, positions: dict[str, int]) -> bool:
    """False for a title, and true for a record with one damaged cell."""
    if len(cells) < width or any(cells[width:]):
        return cells[0][:4].isdigit() and len(cells[0]) > 8
    values = (cells[positions[key]] for key in positions.keys() & _VALUE_KEYS)
    return any(map(_is_value, values)) or cells[positions["time"]][:1].isdigit()


def _is_value(cell: str) -> bool:
    return cell.lower() in CHANGES or is_number(cell)
