"""A check of values, which a lazy matrix has only during the run."""

from dataclasses import dataclass

from cumulon.plans.operators.factorizations import Banded
from cumulon.tiles.grid import Tile


@dataclass(frozen=True)
class Guard(Banded):
    """Its first operand, unless some of its second is false."""

    complaint: str
    name = "guard"
    operand_counts = (2,)

    def apply(self, *arrays: Tile) -> Tile:
        value, condition = arrays
        if not condition.all():
            raise ValueError(self.complaint)
        return value
