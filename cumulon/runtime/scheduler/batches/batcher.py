"""Starts batches, follows the one under way, and halts it if a node drops out."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from cumulon.plans.lowering.jobs import Job
from cumulon.plans.physical.batch_extent import BatchExtent
from cumulon.plans.physical.layout import Layout
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.short_jobs import scale_of
from cumulon.plans.time_model.splitter import Splitter
from cumulon.runtime.protocol import Batch, BatchReport, Command, Failed, Finished, Halt, Outcome
from cumulon.runtime.recovery.counters import Counts
from cumulon.runtime.recovery.inventory import Inventory
from cumulon.runtime.scheduler.batches.extents import find_extent
from cumulon.runtime.scheduler.batches.planning import BatchPlanner
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.tasks.maker import TaskMaker
from cumulon.runtime.scheduler.tasks.task import Task, fixed
from cumulon.tiles.errors import RunError
from cumulon.tiles.grid import Floats

OVERDUE_RATIO = 10
"""A batch that takes so many times its length has a straggler, whose tasks no other node takes."""
MAX_GROWTH = 8
"""Of a batch over the last, where jobs prove quicker than predicted."""
MAX_WINDOWED_BYTES = 2**25
"""Of a batch's result that a window reads, since its node is sent all of it at once."""
HALT_SECONDS = 1.0
"""A halt is sent again after so long, in case it was lost."""


@dataclass
class RunningBatch:
    parts: dict[str, Batch]
    started: float
    job_seconds: Floats
    """As predicted, for one run of each job."""
    length_seconds: float
    """How long a batch is meant to take on this cluster."""
    waiting_for: set[str]
    reports: dict[str, BatchReport] = field(default_factory=dict)
    is_broken: bool = False
    next_halt: float = -math.inf

    @property
    def verdicts(self) -> list[bool]:
        return next(iter(self.reports.values())).verdicts


def _never_batched(layout: Layout) -> set[int]:
    """The results of the jobs for which a batch would send far too much."""
    template = layout.template
    large = {each for each in template.windowed if layout.extent(each)[1] > MAX_WINDOWED_BYTES}
    # Any iteration may be the last, so each would send all parts of its state to what follows.
    states = {each for loop in template.loops if template.parts for each in loop.results.values()}
    return large | {j.output for j in template.jobs if j.runs == 1 and states.intersection(j.reads)}


class Batcher:
    def __init__(self, splitter: Splitter, config: CoordinatorConfig, counts: Counts) -> None:
        self._counts = counts
        self.count = 0
        self.running: RunningBatch | None = None
        self._config, self._measure = config, lru_cache(1)(splitter.measure)
        self._unbatched = lru_cache(1)(_never_batched)
        self._slowdown = 1.0
        """The last batch's time over its prediction."""
        self._shares_from = -math.inf
        """Until then, only jobs of one task are batched."""

    def find(
        self,
        maker: TaskMaker,
        inventory: Inventory,
        size: ClusterSize,
        may_share: bool,
        most_jobs: float,
        now: float,
        most_runs: Mapping[int, int],
    ) -> BatchExtent | None:
        layout, history = maker.run.layout, maker.run.history
        if history.is_at_end or len(layout.template.script) < 2:
            return None
        timed = self._measure(layout, size, frozenset(inventory.streamed))
        may_share = may_share and now >= self._shares_from
        streamed = {m for m, each in history.bound.items() if each in inventory.streamed}
        # Through a loop's state, a job could read a streamed input under another name.
        for loop in layout.template.loops if streamed else ():
            if not streamed.isdisjoint([*loop.initial, *loop.following]):
                streamed |= {*loop.variables, *loop.results.values()}

        unbatched = self._unbatched(layout)

        def is_allowed(job: Job) -> bool:
            if job.output == self._config.streamed_output or job.output in unbatched:
                return False
            if not (job.window or streamed.isdisjoint(job.reads)):
                return False
            if maker.occupancy.empty(job.output) is not None:
                # A batch would compute and send its empty tiles too.
                return False
            return layout.is_tiny(job) or (may_share and bool(timed.are_short[job.number - 1]))

        limits = (
            timed.job_seconds,
            self._length_seconds(size) / self._slowdown,
            most_jobs,
            most_runs,
        )
        return find_extent(layout.template, history.position, is_allowed, *limits)

    def start(
        self,
        extent: BatchExtent,
        maker: TaskMaker,
        inventory: Inventory,
        size: ClusterSize,
        round_alike: bool,
        now: float,
    ) -> list[Task]:
        self.count += 1
        timed = self._measure(maker.run.layout, size, frozenset(inventory.streamed))
        planner = BatchPlanner(maker, inventory, extent, timed.are_short, round_alike)
        parts = planner.batches(self.count)
        self.running = RunningBatch(
            parts, now, timed.job_seconds, self._length_seconds(size), set(parts)
        )
        return [Task(node, fixed(part), is_batch=True) for node, part in parts.items()]

    def end_part(self, node: str, outcome: Outcome) -> RunningBatch | None:
        """Returns the batch once every node has finished its part."""
        batch = self.running
        assert batch
        batch.waiting_for.remove(node)
        if not isinstance(outcome, Failed) and outcome.batch:
            batch.reports[node] = outcome.batch
        batch.is_broken |= not isinstance(outcome, Finished)
        if not batch.is_broken and batch.reports[node].verdicts != batch.verdicts:
            raise RunError("the nodes disagree on when a loop ends, so they do not round alike")
        self._end_if_all_answered(batch)
        return None if batch.waiting_for or batch.is_broken else batch

    def learn(self, batch: RunningBatch, runs: Counter[int], now: float) -> None:
        """`runs` counts the jobs of the batch, which has just ended."""
        seconds = now - batch.started
        predicted = sum(count * batch.job_seconds[job - 1] for job, count in runs.items())
        # A batch that was meant to be brief is mostly overhead.
        if predicted and max(predicted * self._slowdown, seconds) > batch.length_seconds / 4:
            self._slowdown = max(seconds / predicted, self._slowdown / MAX_GROWTH)

    def seconds_at_stake(self, now: float) -> float:
        """What the loss of a node would undo. It is bounded, or a stall would add to it, and a
        frozen node would seem ever more worth waiting for."""
        return min(now - batch.started, batch.length_seconds) if (batch := self.running) else 0

    def lose(self, node: str) -> None:
        if (batch := self.running) and node in batch.parts:
            batch.is_broken = True
            batch.waiting_for.discard(node)
            self._end_if_all_answered(batch)

    def give_up_if_overdue(self, now: float) -> bool:
        if not (batch := self.running) or len(batch.parts) == 1 or batch.is_broken:
            return False
        if (seconds := now - batch.started) > OVERDUE_RATIO * batch.length_seconds:
            batch.is_broken, self._shares_from = True, now + OVERDUE_RATIO * seconds
            self._slowdown *= OVERDUE_RATIO
        return batch.is_broken

    def halts(self, now: float) -> list[Command]:
        if not ((batch := self.running) and batch.is_broken and now >= batch.next_halt):
            return []
        batch.next_halt = now + HALT_SECONDS
        return [Command(node, -1, Halt(self.count)) for node in sorted(batch.waiting_for)]

    def _length_seconds(self, size: ClusterSize) -> float:
        return self._config.timing.batch_seconds * scale_of(size)

    def _end_if_all_answered(self, batch: RunningBatch) -> None:
        if batch.waiting_for:
            return
        self.running = None
        # A lost node takes the count of its own work with it.
        for report in batch.reports.values() if batch.is_broken else ():
            self._counts.tiles_recomputed += report.tiles
            self._counts.flops_recomputed += report.flops
