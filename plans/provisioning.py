"""What a plan knows of its market, so that its run can decide about nodes as the optimizer did."""

from dataclasses import dataclass

import numpy as np

from cumulon.tiles.errors import BadValueError, real_number, whole_number


@dataclass(frozen=True)
class Cycle:
    """The hazards' factors for each equal part of a day or a week, from a run's start."""

    hours: float
    up_factors: tuple[float, ...]
    down_factors: tuple[float, ...]

    def __post_init__(self) -> None:
        factors = *self.up_factors, *self.down_factors
        is_whole = len(self.up_factors) == len(self.down_factors) > 0
        if not (is_whole and real_number("a cycle's hours", self.hours) > 0 and min(factors) >= 0):
            raise BadValueError("a cycle needs a length, and two factors for each of its parts")

    def factors_at(self, hours: float) -> tuple[float, float]:
        """Down, then up."""
        part = int(hours / self.hours * len(self.up_factors)) % len(self.up_factors)
        return self.down_factors[part], self.up_factors[part]


@dataclass(frozen=True)
class AvailabilityHazards:
    """The rates at which periods with spot capacity (up) and without it (down) end, by age."""

    ages_hours: tuple[float, ...]
    """Rising from 0. Each hazard holds from its age to the next, and the last for ever."""
    up_hazards: tuple[float, ...]
    down_hazards: tuple[float, ...]
    move_hazards: tuple[float, ...] = ()
    """Of losing the nodes' pool while another has capacity. All are per hour."""
    cycle: Cycle | None = None

    def __post_init__(self) -> None:
        ages, hazards = self.ages_hours, (*self.up_hazards, *self.down_hazards, *self.move_hazards)
        is_whole = len(ages) == len(self.up_hazards) == len(self.down_hazards) > 1
        is_whole &= len(self.move_hazards) in (0, len(ages))
        if not (is_whole and ages[0] == 0 and (np.diff(ages) > 0).all() and min(hazards) >= 0):
            raise BadValueError("spells need ages that rise from 0, with two hazards for each")


@dataclass(frozen=True)
class SpotPool:
    """The spot nodes of one type in one zone, which a provider gives and takes together."""

    zone: str
    machine: str


@dataclass(frozen=True)
class ZoneOutlook:
    """What is expected of the spot nodes of one zone, from all its pools."""

    name: str
    spells: AvailabilityHazards
    spot_price: float
    traffic_price: float = 0.0
    """What a node's traffic with primary nodes in another zone adds. Both are dollars an hour."""
    is_fallback: bool = False
    """A run without nodes waits for the other zones. It asks this one to leave its reserve."""

    def __post_init__(self) -> None:
        real_number("spot_price", self.spot_price, 0)
        real_number("traffic_price", self.traffic_price, 0)


@dataclass(frozen=True)
class Provisioning:
    spells: AvailabilityHazards
    spot_price: float
    """The expected mean, in dollars for one node and one hour."""
    boot_hours: float
    reserve: int = 0
    """The on-demand nodes to add when the deadline is at risk."""
    time_limit_hours: float | None = None
    """Without primary nodes or a deadline: the time by which the run aims to end."""
    zones: tuple[ZoneOutlook, ...] = ()
    """Those that a run may use, the best first. Empty if the market has only one."""
    take_price: float | None = None
    """A run with neither spot nodes nor the reserve waits for the price to fall so far."""

    def __post_init__(self) -> None:
        real_number("spot_price", self.spot_price, 0)
        real_number("boot_hours", self.boot_hours, 0)
        whole_number("reserve", self.reserve, 0)
        real_number("time_limit_hours", self.time_limit_hours or 0, 0)
        if self.take_price is not None:
            real_number("take_price", self.take_price, 0)
