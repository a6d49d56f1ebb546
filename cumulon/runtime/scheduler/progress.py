"""Progress: the share that is done of the compute and sync tasks that a run without a hit has."""

import math
from collections.abc import Sequence

from cumulon.plans.physical.layout import Layout
from cumulon.plans.plan import SyncPeriods
from cumulon.runtime.protocol import ClusterNode
from cumulon.runtime.scheduler.stages import Stage, StageKind
from cumulon.runtime.scheduler.tasks.placement import batch_count


class Progress:
    def __init__(self, layout: Layout, syncs: SyncPeriods, nodes: Sequence[ClusterNode]) -> None:
        self._layout, template = layout, layout.template
        self._primary_slots = sum(node.slots for node in nodes if node.role == "primary") or 1
        self._total = self._copies(*set(template.outputs.values()))
        for job, split in zip(template.jobs, layout.splits, strict=True):
            self._total += split.tasks * job.runs
            if job.number in syncs:
                self._total += self._copies(job.output) * (job.runs // syncs[job.number])
        self._begun: list[Stage] = []
        self._done = self._stage_end = 0.0

    @property
    def share(self) -> float:
        """A loop may take more iterations than expected."""
        return min(self._done / max(self._total, 1), 1)

    def begin(self, stage: Stage) -> None:
        if stage in self._begun:
            return
        self._begun = [*self._begun[-1:], stage]
        self._done, template = self._stage_end, self._layout.template
        if stage.kind is StageKind.JOB:
            self._stage_end += self._layout.splits[stage.job - 1].tasks
        elif stage.kind is StageKind.SYNC:
            self._stage_end += self._copies(template.jobs[stage.job - 1].output)
        elif stage.kind is StageKind.CLOSING_SYNC:
            self._stage_end += self._copies(*set(template.outputs.values()))

    def count_task(self, share: float) -> None:
        self._done = min(self._done + share, self._stage_end)

    def count_batch(self, tasks: int) -> None:
        self._done = self._stage_end = self._stage_end + tasks

    def jobs_until(self, share: float) -> float:
        """At least so many can run before it is reached."""
        if (tasks := share * self._total - self._stage_end) <= 0:
            return math.inf
        return tasks / max(split.tasks for split in self._layout.splits)

    def _copies(self, *matrices: int) -> int:
        layout, slots = self._layout, self._primary_slots
        return sum(min(batch_count(layout, m, 1, slots), layout.extent(m)[0]) for m in matrices)
