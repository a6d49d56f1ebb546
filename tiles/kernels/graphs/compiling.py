"""Loops that Numba compiles once they have had enough work to repay it.

Compiling takes a process about a second. Until then a loop is interpreted, with the same bits.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cumulon.tiles.grid import Tile

MAX_INTERPRETED_STEPS = 2**19

Function = Callable[..., Any]
Jit = Callable[[Function], Function]


class HotLoop:
    """It changes its first array, and reads the others. Threads may share it."""

    def __init__(self, build: Callable[[Jit], Function]) -> None:
        self._build, self._interpreted = build, build(lambda function: function)
        self._compiled: Function | None = None
        self._steps = 0

    def __call__(self, changed: Tile, *arrays: Tile) -> None:
        self._steps += max(map(len, arrays))
        if self._steps <= MAX_INTERPRETED_STEPS:
            self._interpreted(changed, *arrays)
            return
        if self._compiled is None:
            import numba

            self._compiled = self._build(numba.njit(nogil=True))
        self._compiled(changed, *map(_read_only, arrays))


def _read_only(array: Tile) -> Tile:
    """Numba would compile again for each mix of flags."""
    view = np.require(array, requirements=("C", "A")).view()
    view.flags.writeable = False
    return view
