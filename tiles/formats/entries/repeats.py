"""Sorts entries by their keys, and combines those that repeat a position in the file's order."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.exact import check_sums
from cumulon.tiles.grid import Tile
from cumulon.tiles.sparse import from_entries


class RepeatRule(NamedTuple):
    file: str
    """As messages name it."""
    keeps_last: bool = False
    """Otherwise repeated entries add up."""
    refused_rows: tuple[range, ...] = ()
    """In these, a repeat is an error."""


class RepeatedEntryError(BadValueError):
    """Only `EntrySource.explained` can say where it is in the files."""

    def __init__(self, row: int, column: int, matrix: int = 0) -> None:
        super().__init__(row, column, matrix)
        self.row, self.column = row, column
        self.matrix = matrix
        """Which of a run's inputs it is in."""


class Run(NamedTuple):
    """Entries whose positions are keys."""

    keys: Tile
    values: Tile | None
    """None if all are 1."""

    def values_or_ones(self) -> Tile:
        return np.ones(len(self.keys)) if self.values is None else self.values


def joined(runs: list[Run]) -> Run:
    keys = np.concatenate([run.keys for run in runs])
    if all(run.values is None for run in runs):
        return Run(keys, None)
    return Run(keys, np.concatenate([run.values_or_ones() for run in runs]))


def combined(run: Run, rule: RepeatRule, positions: Callable[[Tile], tuple[Tile, Tile]]) -> Run:
    """Sorted, with each key once. `positions` gives the rows and the columns of keys.

    A sum goes from the first entry to the last, so combining some of the first entries
    beforehand changes no bit.
    """
    keys, values = run
    if (keys[1:] > keys[:-1]).all():
        return run
    # A stable sort takes several times as long, so only the repeats are put back in order.
    order = None if values is None and not rule.refused_rows else keys.argsort()
    keys = np.sort(keys) if order is None else keys[order]
    is_first = np.append(True, keys[1:] != keys[:-1])
    repeats = np.flatnonzero(~is_first)
    slots = repeats - np.arange(1, len(repeats) + 1)
    if order is not None and repeats.size:
        shared = np.flatnonzero(~(is_first & np.append(is_first[1:], True)))
        order[shared] = order[shared][np.lexsort((order[shared], keys[shared]))]
        _refuse(rule, *positions(keys[repeats]), order[repeats])
    if order is None or values is None:
        counts = None if rule.keeps_last else np.diff(np.flatnonzero(is_first), append=len(keys))
        return Run(keys[is_first], None if counts is None else counts.astype(float))
    if rule.keeps_last:
        return Run(keys[is_first], values[order[np.append(is_first[1:], True)]])
    sums, later = values[order[is_first]], values[order[repeats]]
    if sums.dtype.kind != "f" and repeats.size:
        places = np.append(firsts := np.unique(slots), slots)
        terms = from_entries(np.append(sums[firsts], later), 0 * places, places, (1, len(sums)))
        check_sums(f"the matrix file {rule.file}", terms)
    with np.errstate(all="ignore"):
        np.add.at(sums, slots, later)
    return Run(keys[is_first], sums)


def _refuse(rule: RepeatRule, rows: Tile, columns: Tile, places: Tile) -> None:
    for refused in rule.refused_rows:
        if (inside := np.flatnonzero((rows >= refused.start) & (rows < refused.stop))).size:
            first = inside[places[inside].argmin()]
            raise RepeatedEntryError(int(rows[first]), int(columns[first]))
