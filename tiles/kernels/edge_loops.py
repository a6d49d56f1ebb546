"""Loops over the entries of a sparse tile, for its product with a vector over a semiring.

Numba compiles them, which takes a process about a second. So a loop is interpreted until it has
had enough work to repay that. Both ways give the same bits.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from cumulon.tiles.grid import Tile

MAX_INTERPRETED_STEPS = 2**19

_Function = Callable[..., Any]


class EdgeLoop:
    """For one semiring, dtype and format of tile. Threads may share it."""

    def __init__(self, reduce: str, combine: str, dtype: np.dtype[Any], form: str) -> None:
        self._recipe = reduce, combine, dtype.type, form
        self._interpreted = _loop(*self._recipe, lambda function: function)
        self._compiled: _Function | None = None
        self._steps = 0

    def __call__(self, total: Tile, vector: Tile, is_active: Tile, *arrays: Tile) -> None:
        """Join the terms into `total`. `arrays` are those that `arrays_of` gives for the tile."""
        self._steps += len(arrays[0]) + len(arrays[-1])
        if self._steps <= MAX_INTERPRETED_STEPS:
            self._interpreted(total, vector, is_active, *arrays)
            return
        if self._compiled is None:
            import numba

            self._compiled = _loop(*self._recipe, numba.njit(nogil=True))
        self._compiled(total, *map(_read_only, (vector, is_active, *arrays)))


edge_loop = cache(EdgeLoop)


def _read_only(array: Tile) -> Tile:
    """Numba would compile again for each mix of flags."""
    view = np.require(array, requirements=("C", "A")).view()
    view.flags.writeable = False
    return view


def _loop(
    reduce: str, combine: str, kind: Any, form: str, jit: Callable[[_Function], _Function]
) -> _Function:
    """Positions are made unsigned, which spares a test for negative ones."""
    term = jit(
        {
            "add": lambda element, weight: kind(element + kind(weight)),
            "multiply": lambda element, weight: kind(element * kind(weight)),
            "logical_and": lambda element, weight: element & (weight != 0),
            "first": lambda element, weight: element,
            "second": lambda element, weight: kind(weight),
        }[combine]
    )
    join = jit(
        {
            "minimum": lambda old, new: new if (new < old) | (new != new) else old,
            "maximum": lambda old, new: new if (new > old) | (new != new) else old,
        }[reduce]
    )
    # Then an inactive element's term is the identity, and a test would only cost time.
    is_absorbed = combine in ("first", "logical_and")

    def by_rows(
        total: Tile, vector: Tile, is_active: Tile, weights: Tile, columns: Tile, starts: Tile
    ) -> None:
        for i in range(len(vector)):
            if is_active[i]:
                element = vector[i]
                for at in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
                    j = np.uint64(columns[at])
                    total[j] = join(total[j], term(element, weights[at]))

    def by_columns(
        total: Tile, vector: Tile, is_active: Tile, weights: Tile, rows: Tile, starts: Tile
    ) -> None:
        for j in range(len(total)):
            best = total[j]
            for at in range(np.uint64(starts[j]), np.uint64(starts[j + 1])):
                i = np.uint64(rows[at])
                if is_absorbed or is_active[i]:
                    best = join(best, term(vector[i], weights[at]))
            total[j] = best

    def by_entries(
        total: Tile, vector: Tile, is_active: Tile, weights: Tile, columns: Tile, rows: Tile
    ) -> None:
        for at in range(len(weights)):
            i, j = np.uint64(rows[at]), np.uint64(columns[at])
            if is_active[i]:
                total[j] = join(total[j], term(vector[i], weights[at]))

    loops: dict[str, _Function] = {"csr": by_rows, "csc": by_columns, "coo": by_entries}
    return jit(loops[form])
