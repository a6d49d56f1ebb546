"""What a file can tell about a spot market."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import numpy as np

from cumulon.tiles.errors import BadValueError, real_number


@dataclass(frozen=True, eq=False)
class History:
    """A series of prices, of available nodes, or of both. A record holds until the next."""

    series: str
    hours: list[float]
    """Of each record, rising from 0."""
    end_hours: float
    prices: list[float] | None = None
    counts: list[float] | None = None
    start: datetime | None = None
    instance_type: str = ""
    zone: str = ""
    records: int = 0
    """In the file, before those of one instant were merged."""

    def __post_init__(self) -> None:
        columns = [each for each in (self.prices, self.counts) if each is not None]
        if not columns or any(len(each) != len(self.hours) for each in columns):
            raise BadValueError("it needs a price or a count for each time")
        steps = np.diff([*self.hours, real_number("end_hours", self.end_hours, 0)])
        if self.hours[:1] != [0] or not (steps[:-1] > 0).all() or steps[-1] < 0:
            raise BadValueError("its times do not rise from 0 to its end")
        if not np.isfinite(columns).all() or np.min(columns) < 0 or 0 in (self.prices or ()):
            raise BadValueError("it has a price that is not positive, or a negative count")

    @property
    def end(self) -> datetime | None:
        return self.start and self.start + timedelta(hours=self.end_hours)

    def until(self, end_hours: float) -> "History":
        """The history as it was known at `end_hours`."""
        known = int(np.searchsorted(self.hours, end_hours, "right"))
        return replace(
            self,
            hours=self.hours[:known],
            end_hours=end_hours,
            prices=self.prices and self.prices[:known],
            counts=self.counts and self.counts[:known],
        )


@dataclass(frozen=True, eq=False)
class Lifetimes:
    """How long single machines ran. One that its owner stopped would have lasted longer."""

    series: str
    hours: list[float]
    reclaimed: list[bool]
    instance_type: str = ""
    zone: str = ""

    def __post_init__(self) -> None:
        if not self.hours or len(self.hours) != len(self.reclaimed):
            raise BadValueError("it needs lifetimes, and for each whether it was cut short")
        if not np.isfinite(self.hours).all() or min(self.hours) < 0 or not max(self.hours):
            raise BadValueError("it has a negative lifetime, or none above 0")


@dataclass(frozen=True)
class Advisory:
    """What a provider says of one machine type."""

    series: str
    saving: float
    """As a share of the on-demand price."""
    monthly_loss: float
    """The share of nodes that are reclaimed in a month."""
    instance_type: str = ""
    zone: str = ""

    def __post_init__(self) -> None:
        real_number("the saving", self.saving, 0, 0.999)
        real_number("the share lost in a month", self.monthly_loss, 0, 0.999)


MarketData = History | Lifetimes | Advisory
