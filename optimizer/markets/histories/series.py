"""Picks the series that the user means from a table's rows, and makes a history of it."""

import re
from collections import defaultdict
from collections.abc import Collection
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.histories.evidence import History, Lifetimes, MarketData
from cumulon.optimizer.markets.histories.times import UNIT_SECONDS, read_times
from cumulon.optimizer.markets.histories.values import (
    CHANGES,
    is_number,
    read_amounts,
    read_prices,
    read_words,
)
from cumulon.optimizer.tables import Table, UnusableFile
from cumulon.tiles.grid import Floats
from cumulon.tiles.units import SECONDS_PER_HOUR

MAX_LISTED = 100
MIXED_SHARE, MIXED_SHARE_IN_A_ZONE = 0.002, 0.1
"""Of the instants. Where more have two prices, the rows are of several series."""
REPLACED_AFTER_SECONDS = 1e-3
_YES_OR_NO = {"1": 1.0, "0": 0.0, "true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


class Label(NamedTuple):
    """What tells one series from the others in its file."""

    instance_type: str = ""
    zone: str = ""
    region: str = ""
    product: str = ""
    others: str = ""

    def __str__(self) -> str:
        return ",".join(filter(None, self)) or "unnamed"


def matching(labels: Collection[Label], series: str | None, only_one: bool = True) -> list[Label]:
    """The labels that have all the parts which `series` lists, with commas between them."""
    words = {word.strip().lower() for word in (series or "").split(",")} - {""}
    shared = {each: len(words & _parts(each)) for each in sorted(labels)}
    matches = [each for each, count in shared.items() if count == len(words)]
    if len(matches) == 1 or (matches and not only_one):
        return matches
    most = max(shared.values(), default=0)
    listed = [each for each, count in shared.items() if count == most]
    names = "; ".join(map(str, listed[:MAX_LISTED])) + ("; ..." if listed[MAX_LISTED:] else "")
    found = f"{len(matches):,} series" if matches else "no series"
    wanted = f" matching {series!r}" if series else ""
    raise UnusableFile(f"has {found}{wanted}; choose one with --series: {names}")


def _parts(label: Label) -> set[str]:
    return {*str(label).lower().split(","), *re.split("[,/]", label.product.lower())}


def evidence_of(table: Table, series: str | None) -> MarketData:
    return (_lifetimes if "reclaimed" in table.positions else _history)(table, series)


def _rows_by_series(table: Table) -> dict[Label, list[int]]:
    """Any other text that every row has, and that repeats, tells series apart too. Letter case
    does not."""
    others = []
    if "change" not in table.positions:
        for at, cells in enumerate(zip(*(row.cells for row in table.rows), strict=False)):
            repeats = at not in table.positions.values() and 1 < len({*cells}) <= len(cells) / 2
            if repeats and all(cell and not is_number(cell) for cell in cells):
                others.append(cells)
    spellings: dict[str, Label] = {}
    rows = defaultdict(list)
    for row, parts in enumerate(
        zip(*(table[key] for key in Label._fields[:4]), *others, strict=True)
    ):
        label = Label._make([*parts[:4], ",".join(parts[4:])])
        rows[spellings.setdefault(str(label).lower(), label)].append(row)
    return rows


def _history(table: Table, series: str | None) -> History:
    """Of two records at one instant, the worse counts."""
    all_seconds, are_dates = read_times(table)
    prices = read_prices(table) if "price" in table.positions else None
    counts = read_amounts(table, "count", "count") if "count" in table.positions else None
    changes = None if prices or counts else read_words(table, "change", CHANGES)
    rows = _rows_by_series(table)
    if prices:
        _refuse_mixed(rows, all_seconds, prices)
    (label,) = matching(rows, series)
    instants = all_seconds[rows[label]]
    if changes:
        # A node that is replaced at once was still lost.
        is_added = np.array(changes)[rows[label]] > 0
        instants += REPLACED_AFTER_SECONDS * (is_added & np.isin(instants, instants[~is_added]))
    seconds, at = np.unique(instants, return_inverse=True)
    if len(seconds) < 2:
        raise UnusableFile("has a single record; a model needs two")

    def merged(values: list[float] | None, merge: np.ufunc, start: float) -> list[float] | None:
        if values is None:
            return None
        totals = np.full(len(seconds), start)
        merge.at(totals, at, np.array(values)[rows[label]])
        return list(totals.tolist())

    nodes = merged(counts, np.minimum, np.inf)
    if steps := merged(changes, np.add, 0.0):
        nodes = np.cumsum(steps).tolist()
        if min(nodes or [0]) < 0:
            raise UnusableFile("removes more nodes than it has added")
    hours = (seconds - seconds[0]) / SECONDS_PER_HOUR
    return History(
        series=str(label),
        hours=hours.tolist(),
        end_hours=float(hours[-1]),
        prices=merged(prices, np.maximum, 0.0),
        counts=nodes,
        start=datetime.fromtimestamp(seconds[0], UTC) if are_dates else None,
        instance_type=label.instance_type,
        zone=label.zone or label.region,
        records=len(at),
    )


def _refuse_mixed(rows: dict[Label, list[int]], seconds: Floats, prices: list[float]) -> None:
    pairs = np.column_stack([seconds, prices])
    for label, at in rows.items():
        _, distinct = np.unique(np.unique(pairs[at], axis=0)[:, 0], return_counts=True)
        clashes = int((distinct > 1).sum())
        share = MIXED_SHARE_IN_A_ZONE if label.zone else MIXED_SHARE
        if clashes > max(1, share * len(distinct)):
            whose = f"{label} has" if any(label) else "it has"
            groups = f" Its {len(rows)} groups of rows are {'; '.join(map(str, rows))}."
            raise UnusableFile(
                f"mixes several series without naming them: {whose} different prices at the same "
                f"instant {clashes:,} times. Export it with its zone, type and product, and choose "
                f"one with --series.{groups if 1 < len(rows) <= MAX_LISTED else ''}"
            )


def _lifetimes(table: Table, series: str | None) -> Lifetimes:
    """Machines are independent, so all that match are pooled."""
    if not (unit := table.units["time"]):
        raise UnusableFile("must name the unit of its lifetimes: seconds, minutes or hours")
    lengths = read_amounts(table, "time", "lifetime")
    hours = [length * UNIT_SECONDS[unit] / SECONDS_PER_HOUR for length in lengths]
    reclaimed = list(map(bool, read_words(table, "reclaimed", _YES_OR_NO)))
    rows = _rows_by_series(table)
    chosen = matching(rows, series, only_one=False)
    kept = sorted((hours[row], reclaimed[row]) for label in chosen for row in rows[label])
    if len(kept) < 2:
        raise UnusableFile("has a single record; a model needs two")
    shared = Label(*(same[0] if len({*same}) == 1 else "" for same in zip(*chosen, strict=True)))
    name = str(shared) if len(chosen) == 1 else f"{len(chosen)} pooled series"
    kept_hours, ends = zip(*kept, strict=True)
    return Lifetimes(name, list(kept_hours), list(ends), shared.instance_type, shared.zone)
