"""What the optimizer asks of a market."""

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class PricePaths(NamedTuple):
    """Simulated prices in dollars an hour, by (interval between two edges, trace).

    The mean is what is paid and the peak is what hits, so no spike hides in a long interval.
    """

    edges_hours: Floats
    mean: Floats
    peak: Floats


@runtime_checkable
class Market(Protocol):
    @property
    def description(self) -> str:
        """Where the model comes from; reports repeat it."""

    @property
    def start_price(self) -> float: ...

    def sample(self, edges_hours: Floats, count: int, rng: np.random.Generator) -> PricePaths:
        """Draw `count` independent futures. `edges_hours` rises from 0, which is now."""
