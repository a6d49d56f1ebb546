"""Models of future spot prices."""

from pathlib import Path

from cumulon.optimizer.markets.cyclic import CyclicMarket
from cumulon.optimizer.markets.fitted import FittedMarket
from cumulon.optimizer.markets.history import read_history
from cumulon.optimizer.markets.paths import Market
from cumulon.optimizer.markets.random_walk import EC2_2014
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.files import PathLike, as_path

PRESETS: dict[str, Market] = {"ec2-2014": EC2_2014}


def find_market(
    market: Market | PathLike, series: str | None = None, cycle: str | None = None
) -> Market:
    """Take a model, the name of a preset or the path of a price history."""
    if not isinstance(market, Market):
        path = as_path(market, "market")
        if str(path).lower() not in PRESETS:
            if not path.exists() and path == Path(path.stem):
                raise BadValueError(
                    f"unknown market {str(path)!r}: name a preset ({', '.join(PRESETS)}) "
                    "or a price history file"
                )
            history = read_history(path, series)
            return FittedMarket(history) if cycle is None else CyclicMarket(history, cycle)
        market = PRESETS[str(path).lower()]
    if series is not None or cycle is not None:
        raise BadValueError("a series or a cycle can only be chosen from a price history file")
    return market
