"""Several small arrays in one matrix, since a job has one output."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from cumulon.tiles.grid import Tile


class Packing:
    """Stacks numbers, vectors and matrices by name. Each starts a new row."""

    def __init__(self, **shapes: tuple[int, ...]) -> None:
        self.places: dict[str, tuple[int | slice, int | slice]] = {}
        """Each field's index, for an array or a lazy matrix."""
        row = 0
        for name, shape in shapes.items():
            height = shape[0] if shape[1:] else 1
            rows = slice(row, row + height) if shape[1:] else row
            self.places[name] = rows, slice(0, shape[-1]) if shape else 0
            row += height
        self.shape = row, max(shape[-1] if shape else 1 for shape in shapes.values())

    def unpack(self, packed: Tile) -> Any:
        """The fields as attributes. Vectors and matrices are views."""
        return SimpleNamespace(**{name: packed[at] for name, at in self.places.items()})

    def fields(self, packed: Any) -> Callable[[str], Any]:
        """Picks fields of a lazy matrix, without the cost of building those that are not used."""
        return lambda name: packed[self.places[name]]

    def pack(self, **fields: Any) -> Tile:
        """A field that is not given is zero."""
        packed = np.zeros(self.shape)
        self.add(packed, **fields)
        return packed

    def add(self, packed: Tile, **fields: Any) -> None:
        for name, value in fields.items():
            packed[self.places[name]] += value
