"""A run's cost and time beside its forecast."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cumulon.plans.plan import Forecast
from cumulon.reports.runs.record import RunRecord
from cumulon.reports.wording import BILL_ITEMS
from cumulon.tiles.units import SECONDS_PER_HOUR, dollar_places, format_dollars, format_duration

UNKNOWN = "\N{EN DASH}"


class Account(NamedTuple):
    items: dict[str, float] | None
    """None if there is no bill."""
    seconds: float
    forecast: Forecast | None
    is_comparable: bool
    """Whether the forecast is for this very work, on these very nodes."""

    @classmethod
    def of(cls, record: RunRecord, stats: dict[str, Any], is_finished: bool) -> "Account":
        items, seconds, forecast = None, stats["seconds"], record.forecast
        is_as_planned = record.is_as_planned
        if bill := stats.get("bill"):
            items, is_as_planned = bill["items"], bill["predicted_cost"] is not None
            seconds = seconds if record.had_earlier_run else SECONDS_PER_HOUR * bill["hours"]
        elif record.venue == "replay":
            items, replay = record.replay_items, stats.get("replay")
            seconds = SECONDS_PER_HOUR * replay["hours"] if replay else record.timeline.seconds
        is_whole = is_finished and not (stats["resumed"] or record.had_earlier_run)
        is_comparable = bool(items and forecast and is_as_planned and is_whole)
        return cls(items, seconds, forecast, is_comparable)

    @property
    def cost(self) -> float:
        return sum((self.items or {}).values())

    def dollars(self, amount: float) -> str:
        """All of one report have the same decimal places."""
        return format_dollars(amount, self.cost or (self.forecast and self.forecast.cost) or 0)

    def table(self) -> list[list[str]]:
        """The header first. It has a column only for what there is."""
        items, forecast = self.items or {}, self.forecast
        expected = forecast.bill if forecast else {}
        rows = [
            [name.capitalize(), *self._cells(expected.get(key), items.get(key))]
            for key, name in BILL_ITEMS.items()
            if expected.get(key) or items.get(key)
        ]
        rows.append(["Total", *self._cells(forecast.cost if forecast else 0, self.cost)])
        seconds = SECONDS_PER_HOUR * forecast.hours if forecast else 0
        times = format_duration(seconds), format_duration(self.seconds)
        rows.append(["Time", *times, _signed(self.seconds - seconds, format_duration)])
        shown = True, bool(forecast), bool(items), self.is_comparable
        return [
            [cell for cell, is_shown in zip(row, shown, strict=True) if is_shown]
            for row in [["Item", "Forecast", "Bill", "Difference"], *rows]
        ]

    def _cells(self, expected: float | None, billed: float | None) -> list[str]:
        return [
            UNKNOWN if expected is None else self.dollars(expected),
            UNKNOWN if billed is None else self.dollars(billed),
            "" if expected is None or billed is None else self._difference(expected, billed),
        ]

    def _difference(self, expected: float, billed: float) -> str:
        """Of the amounts as they are shown."""
        places = dollar_places(self.cost)
        return _signed(round(billed, places) - round(expected, places), self.dollars)


def _signed(amount: float, format: Callable[[float], str]) -> str:
    text = format(abs(amount))
    if not amount or text.startswith("<"):
        return text
    return ("+" if amount > 0 else "\N{MINUS SIGN}") + text
