"""What the optimizer asks of a market."""

import math
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.grid import Floats

Indices = NDArray[np.intp]

NO_BID = math.inf


class PricePaths(NamedTuple):
    """Simulated prices in dollars an hour, by (interval between two edges, trace).

    The mean is what is paid and the peak is what hits, so no spike hides in a long interval.
    """

    edges_hours: Floats
    mean: Floats
    peak: Floats
    capacity: Floats | None = None
    """The least share of the nodes asked for that is to be had. By default, all."""


@runtime_checkable
class Market(Protocol):
    """It may also have any field of `Traits`."""

    @property
    def description(self) -> str:
        """Where the model comes from; reports repeat it."""

    @property
    def start_price(self) -> float: ...

    def sample(self, edges_hours: Floats, count: int, rng: np.random.Generator) -> PricePaths:
        """Draw `count` independent futures. `edges_hours` rises from 0, which is now."""


class Traits(NamedTuple):
    has_bidding: bool = True
    boot_hours: float = 0.0
    """From asking for a node in mid-run until it can work. It is paid for."""
    spell_hours: float = math.inf
    """The usual time between losses, which a simulation's steps must be well below."""
    instance_type: str = ""
    zone: str = ""
    billing: str = "fractional"

    @classmethod
    def of(cls, market: Market) -> "Traits":
        return cls()._replace(**{n: getattr(market, n) for n in cls._fields if hasattr(market, n)})


def market_cautions(market: Market, run_hours: float) -> list[str]:
    return list(getattr(market, "cautions", lambda _: [])(run_hours))


class Overlay:
    """A market that is another in all that it does not define itself."""

    def __init__(self, market: Market) -> None:
        self.market = market
        self.description, self.start_price = market.description, market.start_price
        vars(self).update(Traits.of(market)._asdict())

    def cautions(self, run_hours: float) -> list[str]:
        return market_cautions(self.market, run_hours)
