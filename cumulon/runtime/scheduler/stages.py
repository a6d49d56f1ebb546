"""The stages of a run without a hit. Each ends before the next begins."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from cumulon.plans.lowering.jobs import Job
from cumulon.plans.lowering.template import LoopBlock
from cumulon.plans.physical.batch_extent import BatchExtent
from cumulon.plans.physical.run_history import RunHistory
from cumulon.plans.plan import SyncPeriods
from cumulon.runtime.scheduler.timeline import Activity

FindBatch = Callable[[Mapping[int, int]], BatchExtent | None]
"""Takes `BatchExtent.most_runs`, and gives the batch that can start now."""


class StageKind(Enum):
    LOAD = auto()
    JOB = auto()
    BATCH = auto()
    SYNC = auto()
    UNPLANNED_SYNC = auto()
    FORCED_SYNC = auto()
    READ_CONDITION = auto()
    CLOSING_SYNC = auto()
    DELIVER = auto()


_ACTIVITIES = {
    StageKind.LOAD: Activity.LOAD,
    StageKind.JOB: Activity.JOB,
    StageKind.BATCH: Activity.BATCH,
    StageKind.READ_CONDITION: Activity.CONDITION,
    StageKind.CLOSING_SYNC: Activity.DELIVER,
    StageKind.DELIVER: Activity.DELIVER,
}


class Stage(NamedTuple):
    kind: StageKind
    instances: tuple[int, ...]
    job: int = 0
    extent: BatchExtent | None = None
    """Of a batch, whose instances are known only once it is done."""

    @property
    def makes_tiles(self) -> bool:
        """After a hit, the recovery finishes such a stage. Any other is simply run again."""
        return self.kind in (StageKind.LOAD, StageKind.JOB)

    @property
    def activity(self) -> Activity:
        if self.kind is StageKind.JOB and not self.job:
            # What is left of a batch is to make its results safe.
            return Activity.SYNC
        return _ACTIVITIES.get(self.kind, Activity.SYNC)

    @property
    def is_sync(self) -> bool:
        return self.is_sync_in_mid_run or self.kind is StageKind.CLOSING_SYNC

    @property
    def is_sync_in_mid_run(self) -> bool:
        return self.kind in (StageKind.SYNC, StageKind.UNPLANNED_SYNC, StageKind.FORCED_SYNC)


class StageSequence:
    """Hands out stages in groups. The history advances only between groups."""

    def __init__(self, history: RunHistory, syncs: SyncPeriods, verdicts: list[bool]) -> None:
        """A `READ_CONDITION` stage must add to `verdicts`. Known ones need no stage."""
        self._history, self.syncs, self._verdicts = history, syncs, verdicts
        self._runs: Counter[int] = Counter()
        self._checks = 0
        self._has_begun = self._has_ended = False

    def next_group(self, find_batch: FindBatch | None = None) -> list[Stage]:
        """Empty at the end. A batch leaves the history as it is, until `follow_batch`."""
        history = self._history
        if not self._has_begun:
            self._has_begun = True
            return [Stage(StageKind.LOAD, tuple(range(len(history.template.inputs))))]
        while True:
            is_unknown = self._checks == len(self._verdicts)
            if find_batch and is_unknown and (extent := find_batch(self._runs_until_syncs())):
                return [Stage(StageKind.BATCH, (), extent=extent)]
            if (step := history.advance()) is None:
                return self._closing_stages()
            if not isinstance(step, LoopBlock):
                assert step.job
                return self._stages_of(step.job, (history.instance_count - 1,))
            if step.verdict is not None and is_unknown:
                return [Stage(StageKind.READ_CONDITION, (history.bound[step.verdict],))]
            if loaded := self._decide(step):
                return [Stage(StageKind.LOAD, loaded)]

    def follow_batch(self, extent: BatchExtent, verdicts: Sequence[bool]) -> list[Stage]:
        """Take the history as far as the nodes went. Returns the sync that is then due, if any."""
        self._verdicts += verdicts
        stages: list[Stage] = []
        for step in extent.walk(self._history):
            if isinstance(step, LoopBlock):
                self._decide(step)
            elif step.job:
                stages = self._stages_of(step.job, (self._history.instance_count - 1,))
        return [stage for stage in stages if stage.kind is StageKind.SYNC]

    def _runs_until_syncs(self) -> dict[int, int]:
        return {job: period - self._runs[job] % period for job, period in self.syncs.items()}

    def _decide(self, loop: LoopBlock) -> tuple[int, ...]:
        converged = loop.verdict is not None and self._verdicts[self._checks]
        self._checks += loop.verdict is not None
        return tuple(self._history.decide(converged))

    def _stages_of(self, job: Job, made: tuple[int]) -> list[Stage]:
        stages = [Stage(StageKind.JOB, made, job.number)]
        self._runs[job.number] += 1
        if job.number in self.syncs and self._runs[job.number] % self.syncs[job.number] == 0:
            stages.append(Stage(StageKind.SYNC, made, job.number))
        elif self._history.template.is_always_synced(job):
            stages.append(Stage(StageKind.UNPLANNED_SYNC, made))
        return stages

    def _closing_stages(self) -> list[Stage]:
        if self._has_ended:
            return []
        self._has_ended, history = True, self._history
        outputs = tuple(dict.fromkeys(history.bound[m] for m in history.template.outputs.values()))
        return [Stage(StageKind.CLOSING_SYNC, outputs), Stage(StageKind.DELIVER, outputs)]
