"""The columns of a catalogue, and the quantities in its cells."""

import math
import re

from cumulon.optimizer.tables import Table, UnusableFile, normalized, read_table, to_float
from cumulon.tiles.formats.text.rows import Row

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
_MAYBE_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")


def catalog_table(text: str) -> Table:
    spellings = {
        key: [f"(?:{name})(?:in)?(?P<unit>{'|'.join(_UNITS.get(key, ()))})" for name in names]
        for key, names in _SPELLINGS.items()
    }
    if not (table := read_table(text, ",;\t|", spellings, [{"type"}, {"price"}])):
        raise UnusableFile(
            "has no header that names a type and a price in dollars an hour, such as "
            "'type,price,spot price,vCPUs,memory,region'"
        )
    width = max(n for n, name in enumerate(table.header, 1) if name)
    # SkyPilot's Azure catalogue ends its rows with an unquoted "V1,V2".
    ends_in_list = normalized(table.header[width - 1]) == "generation"
    for row in table.rows:
        if row.last_line > row.line and text.count('"') % 2:
            raise ValueError(f"line {row.line:,} has a quote that is left open")
        for at in (at for at in table.positions.values() if at < len(row.cells)):
            row.cells[at] = " ".join(row.cells[at].split())
        is_split = len(row.cells) > len(table.header) and table.cell(row, "price").isdigit()
        if not ends_in_list and (any(row.cells[width:]) or (is_split and table.delimiter == ",")):
            raise ValueError(
                f"line {row.line:,} has more cells than the header; a cell with "
                f"{table.delimiter!r} in it needs quotes"
            )
    return table


class Quantities:
    """Reads the numbers of a catalogue, each with the unit of its cell or else of its column."""

    def __init__(self, table: Table) -> None:
        self.table = table
        prices = " ".join(table["price"] + table["spot price"])
        self._decimal_marks = set(re.findall(r"([.,])\d+(?![\d.,])", prices))

    def read(self, row: Row, key: str) -> float | None:
        """In dollars an hour, bytes or bytes a second. None for no number, 0 or less."""
        cell = self.table.cell(row, key)
        if not re.search(r"\d", cell) or cell == "#DIV/0!":
            return None
        place = f"line {row.line:,} has the {key} {cell[:40]!r}"
        parts = _QUANTITY.fullmatch(cell.lower().lstrip("'"))
        scale = parts and _scale(key, normalized(parts["unit"]) or self.table.units[key])
        if not parts or not scale:
            wanted = "in US dollars an hour" if "price" in key else "with a known unit"
            raise ValueError(f"{place}, which is not a number {wanted}")
        digits = re.sub("[ ']", "", parts["number"])
        # No machine costs $1,000 an hour, so the prices show which mark is the decimal one.
        if "price" not in key and (grouped := _MAYBE_GROUPED.fullmatch(digits)):
            if len(self._decimal_marks) != 1:
                raise ValueError(f"{place}, in which {grouped[1]!r} may mark decimals or thousands")
            if grouped[1] not in self._decimal_marks:
                digits = digits.replace(grouped[1], "")
        if math.isnan(value := to_float(digits) * int(parts["count"] or 1) * scale):
            raise ValueError(f"{place}, which has more than one decimal mark")
        return value if 0 < value < math.inf and not parts["minus"] else None


def _scale(key: str, unit: str) -> float | None:
    units = _UNITS.get(key, {"": 1})
    return next((scale for pattern, scale in units.items() if re.fullmatch(pattern, unit)), None)
