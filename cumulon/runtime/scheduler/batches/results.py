"""What a finished batch did, worked out from the history that it went through."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from cumulon.plans.lowering.template import MAX_UNSYNCED_JOBS
from cumulon.plans.physical.layout import Unrolled
from cumulon.runtime.recovery.inventory import Inventory, TileSet
from cumulon.runtime.recovery.retention import Shortcut
from cumulon.runtime.scheduler.batches.batcher import RunningBatch
from cumulon.tiles.caching import cached_property
from cumulon.tiles.store.tile_store import WHOLE


class BatchResults:
    """Make it once the history has followed the batch."""

    def __init__(self, batch: RunningBatch, run: Unrolled) -> None:
        self._batch, self._run = batch, run
        self._plan = next(iter(batch.parts.values())).plan
        history = run.history
        self.made = range(self._plan.cursor.instance_count, history.instance_count)
        self.kept = tuple(filter(history.is_needed, self.made))
        """The nodes have freed the others."""
        self.runs = Counter(job.number for job in map(run.producer, self.made) if job)
        """By job."""

    @property
    def task_count(self) -> int:
        return sum(runs * self._run.layout.splits[job - 1].tasks for job, runs in self.runs.items())

    @property
    def freed_tile_count(self) -> int:
        matrices = (self._run.history.instances[m].matrix for m in set(self.made) - {*self.kept})
        outputs = self._plan.outputs
        return sum(outputs[matrix].writers.size for matrix in matrices if matrix in outputs)

    @cached_property
    def shortcut(self) -> Shortcut:
        instances, first = self._run.history.instances, self.made.start
        reads = {each for m in self.made for each in instances[m].operands.values() if each < first}
        return Shortcut(first, self.runs.total(), tuple(reads))

    @property
    def is_long(self) -> bool:
        """Whether a recovery must not have to go back through it."""
        return self.runs.total() >= MAX_UNSYNCED_JOBS

    def to_sync(self, inventory: Inventory) -> tuple[int, ...]:
        """The results that are to be made durable now."""
        history = self._run.history
        return tuple(
            instance
            for instance in (() if history.is_at_end else self.kept)
            if (job := self._run.producer(instance)) and not inventory.is_durable(instance)
            if self.is_long or history.template.is_always_synced(job)
        )

    def tile_sets(self) -> Iterator[tuple[str, TileSet]]:
        """Where the kept instances are."""
        for instance in self.kept:
            output = self._plan.outputs.get(self._run.history.instances[instance].matrix)
            if output is None:
                yield self._plan.nodes[0], TileSet(instance, (WHOLE,))
                continue
            for layer, writers in zip(output.layers, output.writers, strict=True):
                for node in np.unique(writers).tolist():
                    at = layer, *np.nonzero(writers == node)
                    yield self._plan.nodes[node], TileSet(instance, at)

    def work(self) -> Iterator[tuple[str, int, float, int, float]]:
        """For each node and job: the job's runs that its tasks add up to, the tasks, their time."""
        for node, report in self._batch.reports.items():
            for job, seconds in report.job_seconds.items():
                pieces = [task.piece for task in self._batch.parts[node].tasks[job]]
                output = self._plan.outputs[pieces[0].job.output]
                if output.is_replicated and node != self._plan.nodes[0]:
                    continue
                share = sum(piece.block.size for piece in pieces) / output.writers.size
                yield node, job, share * self.runs[job], len(pieces) * self.runs[job], seconds
