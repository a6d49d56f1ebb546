"""The columns of a catalogue, and the quantities in its cells."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cumulon.optimizer.headers import squeezed
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.io.files import read_text

MAX_CATALOG_BYTES = 16 * 2**20
_HEAD_CHARS = 2**15

# Headers are compared in lower case, without spaces and punctuation. The first spelling wins.
_PRICE = r"(price|cost|rate)"
_SPELLINGS = {
    "type": (
        r"apiname|(instance|machine|vm)(type|code|size)(name)?",
        r"type|(instance|machine|vm)(name)?|sku",
        r"name|size",
    ),
    "price": (rf"(linux)?ondemand(linux)?(hourly)?{_PRICE}?", rf"(hourly)?{_PRICE}|hourly|usd"),
    # Of the lowest and the highest price among zones, the highest keeps estimates safe.
    "spot price": tuple(
        rf"(linux)?(spot|preemptible){which}(hourly)?{_PRICE}?"
        for which in ("max(imum)?", "", "(average|avg)", "min(imum)?")
    ),
    "vCPUs": (r"vcpus?(count)?", r"cpus?(count)?|(v|cpu)?cores"),
    "memory": (r"(instance)?(memory|mem|ram)(size)?",),
    "network": (r"network(performance|bandwidth)?",),
    "disk": (r"(instance|local)(storage|disk|ssd)|disk",),
    "GPUs": (r"gpus?(count)?|acceleratorcount",),
    "FPGAs": (r"fpgas?",),
    "region": (r"region(code)?", r"regionname|location", r"(availability)?zone|az"),
    "currency": (r"currency(code)?",),
}
_DOLLARS = {r"(usd?)?((per)?(h|hr|hour)|hourly)?(usd)?": 1.0}
_UNITS: dict[str, dict[str, float]] = {
    "price": _DOLLARS,
    "spot price": _DOLLARS,
    "vCPUs": {r"(v?cpus?|cores?)?(fora\w+burst)?": 1},
    "memory": {"(gi?b?)?": 2**30, "mi?b": 2**20, "ti?b": 2**40},  # A GB of memory is a GiB.
    "network": {"(gigabits?|gbps|gbits?)?": 1e9 / 8, "megabits?|mbps|mbits?": 1e6 / 8},
    "disk": {r"(gb\w*|(nvme)?ssd|hdd)?": 1e9, r"tb\w*": 1e12, r"gib\w*": 2**30, r"tib\w*": 2**40},
    "GPUs": {"(gpus?)?": 1},
}
_QUANTITY = re.compile(
    r"(?:up to|usd?)? ?(?P<minus>[-\N{MINUS SIGN}])?\$? ?(?:(?P<count>\d{1,3}) ?[x*] ?(?=\d))?"
    r"(?P<number>-?[.,]?\d(?:[.,]?\d|[ ']\d{3})*(?:e[+-]?\d+)?)(?P<unit>(?![.,]?\d).*)"
)
_MAYBE_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class Record(NamedTuple):
    line: int
    cells: dict[str, str]


class Table:
    """Raises plain ValueError for a bad row, for `reading` to restate with the file's name."""

    def __init__(self, path: Path) -> None:
        text = read_text(path, "catalogue", MAX_CATALOG_BYTES)
        self._header_units: dict[str, str] = {}
        self.records = list(self._read(path, text))
        prices = (row.cells.get(key, "") for row in self.records for key in ("price", "spot price"))
        self._decimal_marks = set(re.findall(r"([.,])\d+(?![\d.,])", " ".join(prices)))

    def _read(self, path: Path, text: str) -> Iterator[Record]:
        from cumulon.tiles.formats.text.splitting import rows_of  # Loads PyArrow.

        heads = ((mark, row) for mark in ",;\t|" for row in rows_of(text[:_HEAD_CHARS], mark))
        for delimiter, header in heads:  # noqa: B007
            if {"type", "price"} <= (columns := _find_columns(header.cells)).keys():
                break
        else:
            raise BadValueError(
                f"the catalogue {path} has no header that names a type and a price in dollars an "
                "hour, such as 'type,price,spot price,vCPUs,memory,region'"
            )
        for key, (first, *others) in columns.items():
            if others:
                raise ValueError(f"line {header.line:,} names more than one column for the {key}")
            self._header_units[key] = first[1]
        width = max(n for n, name in enumerate(header.cells, 1) if name)
        # SkyPilot's Azure catalogue ends its rows with an unquoted "V1,V2".
        ends_in_list = squeezed(header.cells[width - 1]) == "generation"
        for row in rows_of(text, delimiter):
            if row.line <= header.line or not any(row.cells) or row.cells == header.cells:
                continue
            if row.last_line > row.line and text.count('"') % 2:
                raise ValueError(f"line {row.line:,} has a quote that is left open")
            padded = row.cells + [""] * width
            cells = {key: " ".join(padded[found[0][0]].split()) for key, found in columns.items()}
            is_split = len(row.cells) > len(header.cells) and cells["price"].isdigit()
            if not ends_in_list and (any(row.cells[width:]) or (is_split and delimiter == ",")):
                raise ValueError(
                    f"line {row.line:,} has more cells than the header; a cell with "
                    f"{delimiter!r} in it needs quotes"
                )
            yield Record(row.line, cells)

    def quantity(self, record: Record, key: str) -> float | None:
        """In dollars an hour, bytes or bytes a second. None for no number, 0 or less."""
        cell = record.cells.get(key, "")
        if not re.search(r"\d", cell) or cell == "#DIV/0!":
            return None
        place = f"line {record.line:,} has the {key} {cell[:40]!r}"
        parts = _QUANTITY.fullmatch(cell.lower().lstrip("'"))
        scale = parts and _scale(key, squeezed(parts["unit"]) or self._header_units[key])
        if not parts or not scale:
            wanted = "in US dollars an hour" if "price" in key else "with a known unit"
            raise ValueError(f"{place}, which is not a number {wanted}")
        digits = re.sub("[ ']", "", parts["number"])
        marks = re.findall("[.,]", digits)
        # No machine costs $1,000 an hour, so prices are never in doubt, and they settle the rest.
        if "price" not in key and _MAYBE_GROUPED.fullmatch(digits):
            if len(self._decimal_marks) != 1:
                raise ValueError(f"{place}, in which {marks[0]!r} may mark decimals or thousands")
            digits = digits if marks[0] in self._decimal_marks else digits.replace(marks[0], "")
        elif re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*(?!\1)[.,]\d+", digits):
            digits = digits.replace(marks[0], "")
        elif len(marks) > 1:
            raise ValueError(f"{place}, which has more than one decimal mark")
        value = float(digits.replace(",", ".")) * int(parts["count"] or 1) * scale
        return value if 0 < value < math.inf and not parts["minus"] else None


def _scale(key: str, unit: str) -> float | None:
    units = _UNITS.get(key, {"": 1})
    return next((scale for pattern, scale in units.items() if re.fullmatch(pattern, unit)), None)


def _find_columns(header: list[str]) -> dict[str, list[tuple[int, str]]]:
    """The position and the unit of each header that has a key's best spelling."""
    names = list(map(squeezed, header))
    columns: dict[str, list[tuple[int, str]]] = {}
    for key, spellings in _SPELLINGS.items():
        units = "|".join(_UNITS.get(key, ()))
        for spelling in spellings:
            pattern = re.compile(rf"(?:{spelling})(?:in)?(?P<unit>{units})")
            matches = enumerate(map(pattern.fullmatch, names))
            if found := [(position, match["unit"]) for position, match in matches if match]:
                columns.setdefault(key, found)
    return columns
