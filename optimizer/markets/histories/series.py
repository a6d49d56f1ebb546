"""From the rows of any layout to the one series that the user means."""

import re
from collections import defaultdict
from collections.abc import Collection
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.histories.evidence import History, Lifetimes
from cumulon.optimizer.markets.histories.times import Times
from cumulon.tiles.units import SECONDS_PER_HOUR

MAX_LISTED = 100
MIXED_SHARE, MIXED_SHARE_IN_A_ZONE = 0.002, 0.1
"""Of the instants. Where more have two prices, the rows are of several series."""
REPLACED_AFTER_SECONDS = 1e-3


class Unusable(ValueError):
    """Its text goes on from "the history FILE"."""


class Label(NamedTuple):
    instance_type: str = ""
    zone: str = ""
    region: str = ""
    product: str = ""
    others: str = ""

    def __str__(self) -> str:
        return ",".join(filter(None, self)) or "unnamed"


def matching(labels: Collection[Label], series: str | None, only_one: bool = True) -> list[Label]:
    """`series` has any of a label's parts, with commas."""
    words = {word.strip().lower() for word in (series or "").split(",")} - {""}
    shared = {each: len(words & _parts(each)) for each in sorted(labels)}
    matches = [each for each, count in shared.items() if count == len(words)]
    if len(matches) == 1 or (matches and not only_one):
        return matches
    most = max(shared.values(), default=0)
    listed = [each for each, count in shared.items() if count == most]
    names = "; ".join(map(str, listed[:MAX_LISTED])) + "; ..." * (len(listed) > MAX_LISTED)
    found = f"{len(matches):,} series" if matches else "no series"
    raise Unusable(
        f"has {found}{f' matching {series!r}' * bool(series)}; choose one with --series: {names}"
    )


def _parts(label: Label) -> set[str]:
    return {*str(label).lower().split(","), *re.split("[,/]", label.product.lower())}


def _rows_by_label(labels: list[Label]) -> dict[Label, list[int]]:
    """Letter case makes no other series."""
    spellings: dict[str, Label] = {}
    rows = defaultdict(list)
    for row, label in enumerate(labels):
        rows[spellings.setdefault(str(label).lower(), label)].append(row)
    return rows


def make_history(
    labels: list[Label],
    times: Times,
    series: str | None,
    prices: list[float] | None = None,
    counts: list[float] | None = None,
    changes: list[float] | None = None,
) -> History:
    """`changes` are nodes added and removed. Of two records at one instant, the worse counts."""
    rows = _rows_by_label(labels)
    if prices:
        _refuse_mixed(rows, times, prices)
    (label,) = matching(rows, series)
    instants = times.seconds[rows[label]]
    if changes:
        # A node that is replaced at once was still lost.
        is_added = np.array(changes)[rows[label]] > 0
        instants += REPLACED_AFTER_SECONDS * (is_added & np.isin(instants, instants[~is_added]))
    seconds, at = np.unique(instants, return_inverse=True)
    if len(seconds) < 2:
        raise Unusable("has a single record; a model needs two")

    def merged(values: list[float] | None, merge: np.ufunc, start: float) -> list[float] | None:
        if values is None:
            return None
        totals = np.full(len(seconds), start)
        merge.at(totals, at, np.array(values)[rows[label]])
        return list(totals.tolist())

    held = merged(counts, np.minimum, np.inf)
    if steps := merged(changes, np.add, 0.0):
        held = np.cumsum(steps).tolist()
        if min(held or [0]) < 0:
            raise Unusable("removes more nodes than it has added")
    hours = (seconds - seconds[0]) / SECONDS_PER_HOUR
    return History(
        series=str(label),
        hours=hours.tolist(),
        end_hours=float(hours[-1]),
        prices=merged(prices, np.maximum, 0.0),
        counts=held,
        start=datetime.fromtimestamp(seconds[0], UTC) if times.are_dates else None,
        instance_type=label.instance_type,
        zone=label.zone or label.region,
        records=len(at),
    )


def _refuse_mixed(rows: dict[Label, list[int]], times: Times, prices: list[float]) -> None:
    pairs = np.column_stack([times.seconds, prices])
    for label, at in rows.items():
        _, distinct = np.unique(np.unique(pairs[at], axis=0)[:, 0], return_counts=True)
        clashes = int((distinct > 1).sum())
        share = MIXED_SHARE_IN_A_ZONE if label.zone else MIXED_SHARE
        if clashes > max(1, share * len(distinct)):
            whose = f"{label} has" if any(label) else "it has"
            among = f" Its {len(rows)} groups of rows are {'; '.join(map(str, rows))}."
            raise Unusable(
                f"mixes several series without naming them: {whose} different prices at the same "
                f"instant {clashes:,} times. Export it with its zone, type and product, and choose "
                f"one with --series.{among * (1 < len(rows) <= MAX_LISTED)}"
            )


def make_lifetimes(
    labels: list[Label], hours: list[float], reclaimed: list[bool], series: str | None
) -> Lifetimes:
    """Machines are independent, so all that match are pooled."""
    rows = _rows_by_label(labels)
    chosen = matching(rows, series, only_one=False)
    kept = sorted((hours[row], reclaimed[row]) for label in chosen for row in rows[label])
    if len(kept) < 2:
        raise Unusable("has a single record; a model needs two")
    shared = Label(*(parts[0] * (len(set(parts)) == 1) for parts in zip(*chosen, strict=True)))
    name = str(shared) if len(chosen) == 1 else f"{len(chosen)} pooled series"
    lengths, ends = zip(*kept, strict=True)
    return Lifetimes(name, list(lengths), list(ends), shared.instance_type, shared.zone)
