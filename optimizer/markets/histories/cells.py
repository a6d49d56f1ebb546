"""The numbers in a history's cells."""

import math
import re
from collections.abc import Sequence

from cumulon.optimizer.markets.histories.times import NUMBER, Place

_MAYBE_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_SURELY_GROUPED = re.compile(r"[1-9]\d{0,2}([.,\s'])\d{3}(\1\d{3})*(?!\1)[.,]\d+")
_DOLLARS = re.compile(r"^\s*(usd?)?\s*\$?\s*|\s*(\$|usd)\s*$", re.IGNORECASE)


def number(cell: str) -> float:
    """NaN if it is none. No price reaches 1,000, so a comma marks decimals."""
    text = _DOLLARS.sub("", cell.replace("-$", "-"))
    if grouped := _SURELY_GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    return float(text.replace(",", ".")) if NUMBER.fullmatch(text) else math.nan


def read_prices(cells: Sequence[str], place: Place) -> list[float]:
    values = list(map(number, cells))
    for at, value in enumerate(values):
        if not 0 < value < math.inf:
            fault = "negative" if value < 0 else "zero" if value == 0 else "not a number"
            raise ValueError(
                f"{place(at)}: the price {cells[at][:40]!r} is {fault}; it must be positive, in US "
                "dollars an hour, like 0.0189"
            )
    return values


def read_amounts(cells: Sequence[str], place: Place, what: str) -> list[float]:
    commas = [at for at, cell in enumerate(cells) if "," in cell]
    if commas and all(_MAYBE_GROUPED.fullmatch(cells[at]) for at in commas):
        raise ValueError(
            f"{place(commas[0])}: in the {what} {cells[commas[0]]!r}, the comma may mark decimals "
            "or thousands. Save it without thousands, or with a decimal point"
        )
    values = list(map(number, cells))
    for at, value in enumerate(values):
        if not 0 <= value < math.inf:
            fault = "negative" if value < 0 else "not a number"
            raise ValueError(f"{place(at)}: the {what} {cells[at][:40]!r} is {fault}")
    return values


def read_words(cells: Sequence[str], place: Place, meanings: dict[str, float]) -> list[float]:
    words = [re.sub(r"[.,]0+$", "", cell.lower()) for cell in cells]
    for at, word in enumerate(words):
        if word not in meanings:
            raise ValueError(f"{place(at)}: {cells[at][:40]!r} is none of {', '.join(meanings)}")
    return [meanings[word] for word in words]
