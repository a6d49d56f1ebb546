"""Loops over the entries of a sparse tile, for its product with a vector over a semiring."""

from functools import cache, partial
from typing import Any

import numpy as np

from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels.graphs.compiling import Function, HotLoop, Jit


@cache
def edge_loop(reduce: str, combine: str, dtype: np.dtype[Any], form: str) -> HotLoop:
    """It takes the total, the vector, which of its elements are active, and the tile's arrays."""
    return HotLoop(partial(_loop, reduce, combine, dtype.type, form))


def _loop(reduce: str, combine: str, kind: Any, form: str, jit: Jit) -> Function:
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

    loops: dict[str, Function] = {"csr": by_rows, "csc": by_columns, "coo": by_entries}
    return jit(loops[form])
