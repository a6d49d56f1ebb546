"""Reads the prices, counts and keywords in a history's columns."""

import math
import re
from functools import lru_cache

from cumulon.optimizer.tables import Table, to_float

CHANGES = {"add": 1.0, "remove": -1.0}
_MAYBE_GROUPED = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
_DOLLARS = re.compile(r"^\s*(usd?)?\s*\$?\s*|\s*(\$|usd)\s*$", re.IGNORECASE)


@lru_cache(1024)  # Prices and counts repeat.
def number(cell: str) -> float:
    """As `to_float`, but the cell may have a dollar sign."""
    return to_float(_DOLLARS.sub("", cell.replace("-$", "-")))


def is_number(cell: str) -> bool:
    return not math.isnan(number(cell))


def read_prices(table: Table) -> list[float]:
    values = list(map(number, cells := table["price"]))
    for at, value in enumerate(values):
        if not 0 < value < math.inf:
            fault = "negative" if value < 0 else "zero" if value == 0 else "not a number"
            advice = "it must be positive, in US dollars an hour, like 0.0189"
            raise table.error(at, f"the price {cells[at][:40]!r} is {fault}; {advice}")
    return values


def read_amounts(table: Table, key: str, what: str) -> list[float]:
    values = list(map(number, cells := table[key]))
    refuse_thousands(table, key, what)
    for at, value in enumerate(values):
        if not 0 <= value < math.inf:
            fault = "negative" if value < 0 else "not a number"
            raise table.error(at, f"the {what} {cells[at][:40]!r} is {fault}")
    return values


def refuse_thousands(table: Table, key: str, what: str) -> None:
    """1,200 can be read in two ways. So can 1.200, in a table that may have decimal commas.
    Prices settle it, since none reaches 1,000."""
    cells, prices = table[key], "".join(table["price"])
    has_commas = table.delimiter == ";" or "," in prices + "".join(filter(is_number, table["time"]))
    for mark in ",." if has_commas else ",":
        marked = [at for at, cell in enumerate(cells) if mark in cell]
        if marked and mark not in prices and all(may_be_grouped(cells[at]) for at in marked):
            raise table.error(
                marked[0],
                f"in the {what} {cells[marked[0]]!r}, {mark!r} may mark decimals or thousands. "
                "Save it without thousands, or with other than three decimals",
            )


def may_be_grouped(cell: str) -> bool:
    """Whether it could be a whole number with its thousands marked, as 1.200 could."""
    return bool(_MAYBE_GROUPED.fullmatch(cell))


def read_words(table: Table, key: str, meanings: dict[str, float]) -> list[float]:
    words = [re.sub(r"[.,]0+$", "", cell.lower()) for cell in table[key]]
    for at, word in enumerate(words):
        if word not in meanings:
            raise table.error(at, f"{table[key][at][:40]!r} is none of {', '.join(meanings)}")
    return [meanings[word] for word in words]
