"""Checks of values, which a lazy matrix has only during the run."""

from collections.abc import Sequence
from dataclasses import dataclass

from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.ufuncs import isfinite
from cumulon.plans.graph import Node, Sized
from cumulon.plans.operators.factorizations import Banded
from cumulon.tiles.grid import Tile


@dataclass(frozen=True)
class Guard(Banded):
    complaint: str
    name = "guard"
    uses_blas = False

    def apply(self, *arrays: Tile) -> Tile:
        value, condition = arrays
        if not condition.all():
            raise ValueError(self.complaint)
        return value

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 0


def guarded(value: Matrix, condition: Matrix, complaint: str) -> Matrix:
    """`value`, but the run fails unless all of `condition` holds. One node takes both whole."""
    operands = value.node, condition.node
    node = Node(Guard(complaint), operands, value.node.shape, value.dtype, user_line())
    return Matrix(node, value.shape)


def finite(summary: Matrix, name: str) -> Matrix:
    """`summary` is small, and any NaN or infinity in the input `name` would reach it."""
    return guarded(summary, isfinite(summary), f"{name} holds NaN or infinity")
