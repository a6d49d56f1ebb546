"""What a run did when, in bounded space. It has no clock: times are given, in seconds."""

import math
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

MAX_JOB_LANES = 16
MAX_SPANS, MAX_NODE_COUNTS, MAX_LOSSES = 100, 400, 100
"""The spans are for each lane."""


class Activity(Enum):
    """In the order of a report's lanes."""

    START = auto()
    LOAD = auto()
    CATCH_UP = auto()
    JOB = auto()
    BATCH = auto()
    """One that ends well is shared among its jobs, so a timeline has only those that did not."""
    CONDITION = auto()
    SYNC = auto()
    BACKGROUND_SYNC = auto()
    SURVEY = auto()
    WAIT = auto()
    RECOVERY = auto()
    DELIVER = auto()


class Lane(NamedTuple):
    activity: Activity
    jobs: range = range(0)


@dataclass
class Span:
    start: float
    stop: float
    busy_seconds: float
    """Less than its length if it stands for several short ones."""


class NodeCount(NamedTuple):
    at: float
    primary: int
    transient: int
    reserve: int
    """On-demand nodes that stand in for transient ones, which do not include them."""

    @property
    def total(self) -> int:
        return self.primary + self.transient + self.reserve


@dataclass
class Loss:
    at: float
    hits: int = 1
    """More if it stands for several in a row."""
    nodes: int = 0
    tiles_recomputed: int = 0
    seconds: float = 0
    """Spent on taking stock, waiting for nodes and redoing work."""


class Timeline:
    """Once a list is full, entries that are close in time are merged. Their totals stay exact."""

    def __init__(self, job_count: int) -> None:
        self.spans: defaultdict[Lane, list[Span]] = defaultdict(list)
        self.node_counts: list[NodeCount] = []
        self.losses: list[Loss] = []
        self.seconds = 0.0
        self._job_count, self._jobs_per_lane = job_count, math.ceil(job_count / MAX_JOB_LANES)

    def busy_seconds(self, *activities: Activity) -> float:
        lanes = (spans for lane, spans in self.spans.items() if lane.activity in activities)
        return sum(span.busy_seconds for spans in lanes for span in spans)

    def add_span(
        self, activity: Activity, job: int, start: float, stop: float, share: float = 1
    ) -> None:
        """`share` is the part of that time that the activity took."""
        if stop <= start or not share:
            return
        jobs = range(0)
        if activity is Activity.JOB:
            first = job - (job - 1) % self._jobs_per_lane
            jobs = range(first, min(first + self._jobs_per_lane, self._job_count + 1))
        spans = self.spans[Lane(activity, jobs)]
        spans.append(Span(start, stop, share * (stop - start)))
        if len(spans) > MAX_SPANS:
            width = (stop - spans[0].start) / (MAX_SPANS // 2)
            groups = (list(group) for _, group in groupby(spans, lambda s: s.start // width))
            spans[:] = [
                Span(g[0].start, g[-1].stop, sum(s.busy_seconds for s in g)) for g in groups
            ]

    def add_node_count(self, count: NodeCount) -> None:
        self.node_counts.append(count)
        if len(counts := self.node_counts) > MAX_NODE_COUNTS:
            width, kept = (count.at - counts[0].at) / (MAX_NODE_COUNTS // 8) or 1, list[NodeCount]()
            for _, close in groupby(counts, lambda each: each.at // width):
                group = list(close)
                # A short dip or peak must stay in sight.
                ends = (pick(group, key=lambda each: each.total) for pick in (min, max))
                shown = {group[0], *ends} - {group[-1]}
                kept += [*sorted(shown), group[-1]]
            self.node_counts = kept

    def add_loss(self, at: float) -> None:
        if len(losses := self.losses) >= MAX_LOSSES:
            width = (at - losses[0].at) / (MAX_LOSSES // 2) or 1
            self.losses = [_merged(list(g)) for _, g in groupby(losses, lambda e: e.at // width)]
        self.losses.append(Loss(at))


def _merged(losses: list[Loss]) -> Loss:
    return Loss(
        losses[0].at,
        sum(loss.hits for loss in losses),
        sum(loss.nodes for loss in losses),
        sum(loss.tiles_recomputed for loss in losses),
        sum(loss.seconds for loss in losses),
    )
