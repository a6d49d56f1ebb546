"""Notes how long a run's tasks and batches took, for its statistics and for planning again."""

from collections import defaultdict

from cumulon.plans.physical.layout import Unrolled
from cumulon.runtime.protocol import ClusterNode, Finished
from cumulon.runtime.recovery.counters import RunCounters
from cumulon.runtime.recovery.inventory import Inventory
from cumulon.runtime.scheduler.batches.results import BatchResults
from cumulon.runtime.scheduler.dispatcher import Dispatcher
from cumulon.runtime.scheduler.job_times import Stopwatch
from cumulon.runtime.scheduler.node_types import NodeTypes
from cumulon.runtime.scheduler.task_times import Setting, TaskTimes
from cumulon.runtime.scheduler.tasks.task import Task


class Timekeeper:
    def __init__(self, dispatcher: Dispatcher, types: NodeTypes, counters: RunCounters) -> None:
        self.stopwatch, self.task_times = Stopwatch(), TaskTimes()
        self._dispatcher, self._types, self._counters = dispatcher, types, counters

    def count_task(
        self, run: Unrolled, inventory: Inventory, node: ClusterNode, task: Task, event: Finished
    ) -> None:
        job = run.producer(task.writes[0].instance)
        if job and job.flops and event.busy_seconds and len(task.writes) == 1:
            setting = self._setting(run, inventory, node)
            seconds = event.busy_seconds, event.waited_seconds
            self.task_times.add(setting, job.number, task.flops / job.flops, *seconds)

    def count_batch(
        self, run: Unrolled, inventory: Inventory, results: BatchResults, now: float
    ) -> None:
        longest = defaultdict[int, float](float)
        for address, job, share, tasks, seconds in results.work():
            node = self._dispatcher.nodes[address]
            flops = share * run.layout.template.jobs[job - 1].flops
            self._counters.count_task(node.role, flops, 0)
            self._types.count_task(address, 0, flops, seconds)
            self.stopwatch.count_task(flops / tasks, seconds / tasks)
            if flops:
                setting = self._setting(run, inventory, node)
                self.task_times.add(setting, job, share, seconds, 0, tasks)
            longest[job] = max(longest[job], seconds)
        self.stopwatch.count_batch(now, results.runs, longest)

    def _setting(self, run: Unrolled, inventory: Inventory, node: ClusterNode) -> Setting:
        nodes, streamed = len(self._dispatcher.nodes), frozenset(inventory.streamed)
        return Setting(run.layout, nodes, streamed, node.role, self._types[node.address].machine)
