"""Operators with operands: each one's shape and dtype rule, kernel and description."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cumulon.plans.graph import Node, Operator
from cumulon.plans.leaves import Scalar
from cumulon.tiles.grid import Tile

_SYMBOLS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "floor_divide": "//",
    "remainder": "%",
    "power": "**",
}


@dataclass(frozen=True)
class TileWise(Operator, ABC):
    """An operator whose tile needs only the matching tile of each operand, after broadcasting."""

    @abstractmethod
    def apply(self, tiles: Sequence[Tile]) -> Tile: ...

    @abstractmethod
    def describe(self, operands: Sequence[str]) -> str: ...

    def of(self, operands: Sequence[Node], origin: str) -> Node:
        rows, columns = np.broadcast_shapes(*(node.shape for node in operands))
        # The kernel, run on no data, gives NumPy's own dtype and NumPy's own complaints.
        with np.errstate(all="ignore"):
            dtype = self.apply([np.empty((0, 0), node.dtype) for node in operands]).dtype
        return Node(self, tuple(operands), (rows, columns), dtype, origin)


@dataclass(frozen=True)
class Ufunc(TileWise):
    """A NumPy ufunc. `constants` has a number, or None for an operand, for each argument."""

    name: str
    constants: tuple[Scalar | np.generic | None, ...]

    def signature(self) -> str:
        return self.name

    def apply(self, tiles: Sequence[Tile]) -> Tile:
        result: Tile = getattr(np, self.name)(*self._arguments(tiles))
        return result

    def describe(self, operands: Sequence[str]) -> str:
        arguments = [str(argument) for argument in self._arguments(operands)]
        if self.name in _SYMBOLS:
            return f"({arguments[0]} {_SYMBOLS[self.name]} {arguments[1]})"
        return f"{self.name}({', '.join(arguments)})"

    def _arguments(self, operands: Sequence[Any]) -> list[Any]:
        remaining = iter(operands)
        return [next(remaining) if constant is None else constant for constant in self.constants]


@dataclass(frozen=True)
class Cast(TileWise):
    dtype_name: str

    def apply(self, tiles: Sequence[Tile]) -> Tile:
        return tiles[0].astype(self.dtype_name)

    def describe(self, operands: Sequence[str]) -> str:
        return f"{self.dtype_name}({operands[0]})"


@dataclass(frozen=True)
class Transpose(Operator):
    """Never run: lowering folds it into the reads below it."""


@dataclass(frozen=True)
class MatMul(Operator):
    """A matrix product, computed in the node's dtype."""


@dataclass(frozen=True)
class Power(Operator):
    """A square matrix to a power of 2 or more. Never run: ordering turns it into products."""

    exponent: int

    def signature(self) -> str:
        return f"matrix_power {self.exponent}"


def transpose(node: Node) -> Node:
    if isinstance(node.op, Transpose):
        return node.inputs[0]
    return Node(Transpose(), (node,), (node.shape[1], node.shape[0]), node.dtype, node.origin)


def matmul(left: Node, right: Node, origin: str, dtype: np.dtype[Any] | None = None) -> Node:
    if dtype is None:
        dtype = np.result_type(left.dtype, right.dtype)
    return Node(MatMul(), (left, right), (left.shape[0], right.shape[1]), dtype, origin)
