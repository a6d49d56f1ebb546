"""Decides what runs where. Events in, commands out; no I/O, no clock and no Dask.

After any loss it lets running tasks end, asks the survivors what they hold, and runs the partial
jobs that lineage then calls for.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from itertools import count

from cumulon.optimizer.splitting import ClusterSize
from cumulon.plans.history import History
from cumulon.plans.layout import Layout, Unrolled
from cumulon.plans.lineage import deficient_tiles
from cumulon.runtime.cluster import ClusterNode
from cumulon.runtime.inventory import Inventory
from cumulon.runtime.ledger import Counts, Ledger
from cumulon.runtime.messages import (
    Collect,
    Command,
    Event,
    Failed,
    Finished,
    Interrupted,
    NodeLost,
    Survey,
)
from cumulon.runtime.progress import Progress
from cumulon.runtime.retention import Retention
from cumulon.runtime.stages import Itinerary, Kind, Stage, Syncs
from cumulon.runtime.tasks import Task, TaskMaker
from cumulon.tiles.errors import RunError
from cumulon.tiles.formats.writing import Sink
from cumulon.tiles.grid import Mask
from cumulon.tiles.store import TileKey

MOVES_PER_SLOT = 3
"""Tasks that only move tiles are short, so the next is sent before the last is done."""
MAX_UNEXPLAINED_INTERRUPTIONS = 3
"""In one stage, with no node lost."""


class _Mode(Enum):
    RUNNING = auto()
    DRAINING = auto()
    SURVEYING = auto()


class Coordinator:
    def __init__(
        self,
        layout: Layout,
        syncs: Syncs,
        nodes: Sequence[ClusterNode],
        regroup: Callable[[ClusterSize], Layout],
        sinks: Mapping[str, Sink] | None = {},
    ) -> None:
        """`regroup` gives the same arithmetic split for other node counts. Outputs go into their
        `sinks`, or else to the driver; with None they stay on the primary store."""
        self.done = False
        self.history = History(layout.template)
        self._regroup, self._sinks = regroup, sinks
        # Primary nodes come first, so a job of few tasks stays where no hit can reach it.
        self._nodes = {n.address: n for n in sorted(nodes, key=lambda n: n.role != "primary")}
        self._require_primary()
        self._ledger = Ledger(Unrolled(layout, self.history))
        self._start_afresh(layout)
        self._progress = Progress(layout, syncs, nodes)

        self._itinerary = Itinerary(self.history, syncs)
        self._groups = iter(self._itinerary)
        self._group: list[Stage] = []
        self._coming: deque[Stage] = deque()
        self._stage: Stage | None = None
        self._repairs: deque[tuple[int, Mask]] = deque()

        self._waiting: defaultdict[str | None, deque[Task]] = defaultdict(deque)
        self._running: dict[int, tuple[str, Task]] = {}
        self._busy: Counter[str] = Counter()
        self._to_drop: defaultdict[str, list[int]] = defaultdict(list)
        self._attempts = count()

        self._mode = _Mode.RUNNING
        self._surveys: dict[str, list[TileKey]] = {}
        self._hit_counted = False
        self._unexplained = 0

    @property
    def counts(self) -> Counts:
        return self._ledger.counts

    @property
    def progress(self) -> float:
        """The share that is done of the tasks that compute or sync in a run without a hit."""
        return 1.0 if self.done else self._progress.share

    def start(self) -> list[Command]:
        return self._advance()

    def handle(self, event: Event) -> list[Command]:
        if isinstance(event, NodeLost):
            if event.node in self._nodes:
                self._lose(event.node)
        elif event.attempt in self._running:
            if isinstance(event, Failed):
                raise event.error
            self._end_task(event)
        return [] if self.done else self._advance()

    def _lose(self, address: str) -> None:
        del self._nodes[address]
        self._running = {key: task for key, task in self._running.items() if task[0] != address}
        self._surveys.pop(address, None)
        # Nodes that go before one recovery is planned are one hit.
        self.counts.hits += not self._hit_counted
        self._hit_counted, self._unexplained = True, 0
        if self._mode is _Mode.RUNNING:
            self._mode = _Mode.DRAINING
        if not self.done:
            self._require_primary()

    def _end_task(self, event: Finished | Interrupted) -> None:
        address, task = self._running.pop(event.attempt)
        self._busy[address] -= 1
        if self._nodes[address].role == "primary":
            self.counts.bytes_to_primary += event.crossed_bytes
        else:
            self.counts.bytes_to_transient += event.crossed_bytes
        if isinstance(event, Interrupted):
            self._unexplained += self._mode is not _Mode.DRAINING
            if self._unexplained > MAX_UNEXPLAINED_INTERRUPTIONS:
                raise RunError(f"tasks keep failing although no node was lost: {event.cause}")
            if self._mode is _Mode.RUNNING:
                self._mode = _Mode.DRAINING
        elif self._mode is _Mode.SURVEYING:
            self._surveys[address] = event.held
        elif event.verdict is not None:
            self._itinerary.verdict = event.verdict
        elif task.writes:
            self.inventory.add(address, task.writes)
            self._ledger.written(task.writes)
            self._progress.count_task()
            # Once all computing is handed out, outputs can start for the driver as they are ready.
            if self.history.is_at_end and not self._waiting[None]:
                self._queue(self._deliveries(only=task.writes[0].matrix))

    def _deliveries(self, only: int | None = None) -> list[Task]:
        """All of them, or those of `only` that go to the driver."""
        tasks = []
        for name, matrix in self.history.template.outputs.items():
            instance = self.history.bound[matrix]
            if self._sinks is None or only not in (None, instance):
                continue
            if name not in self._sinks:
                tasks += self._tasks.collect(instance)
            elif only is None:
                tasks += self._tasks.write(instance, self._sinks[name])
        return tasks

    def _queue(self, tasks: list[Task]) -> None:
        for task in tasks:
            self._waiting[task.node].append(task)

    def _advance(self) -> list[Command]:
        if self._mode is not _Mode.RUNNING:
            if self._running:
                return []
            self._waiting.clear()
            self._mode = _Mode.SURVEYING
            if unheard := [address for address in self._nodes if address not in self._surveys]:
                survey = Task(None, [], lambda _: Survey(verify=self._unexplained > 0))
                return [self._command(address, survey) for address in unheard]
            self._plan_recovery()
        while not (self._running or any(self._waiting.values()) or self.done):
            self._queue(self._next_tasks())
        return self._dispatch()

    def _plan_recovery(self) -> None:
        roles = [node.role for node in self._nodes.values()]
        self._start_afresh(
            self._regroup(ClusterSize(roles.count("primary"), roles.count("transient")))
        )
        for address, keys in self._surveys.items():
            self.inventory.add(address, keys)
        self._ledger.surveyed(self.inventory.existing)
        # A task that was cut short may have finished some of its tiles.
        self._ledger.written(key for keys in self._surveys.values() for key in keys)
        self._coming = deque(stage for stage in self._group if not stage.makes_tiles)
        if self._stage and not self._stage.makes_tiles:
            self._stage = None
        self._repairs = deque(deficient_tiles(self._tasks.run, self.inventory.existing).items())
        self._mode, self._surveys, self._hit_counted = _Mode.RUNNING, {}, False

    def _start_afresh(self, layout: Layout) -> None:
        nodes, run = list(self._nodes.values()), Unrolled(layout, self.history)
        self.inventory = Inventory(run, nodes)
        self._tasks = TaskMaker(run, self.inventory, nodes)
        self._retention = Retention(self.history, self.inventory)

    def _next_tasks(self) -> list[Task]:
        if self._repairs:
            return self._tasks.make(*self._repairs.popleft())
        if self._stage:
            self._end_stage(self._stage)
        if not self._coming:
            self._group = next(self._groups, [])
            self._coming = deque(self._group)
        if not self._coming:
            self.done = True
            return []
        self._stage = self._coming.popleft()
        self._progress.begin(self._stage)
        return self._tasks_of(self._stage)

    def _tasks_of(self, stage: Stage) -> list[Task]:
        maker, matrices = self._tasks, stage.instances
        if stage.makes_tiles:
            return [task for m in matrices for task in maker.make(m, maker.run.all_tiles(m))]
        if stage.kind is Kind.DELIVER:
            return self._deliveries()
        if stage.kind is Kind.JUDGE:
            return maker.judge(matrices[0])
        if stage.kind is Kind.CLOSING_SYNC or self._has_transient_nodes():
            return [task for matrix in matrices for task in maker.sync(matrix)]
        return []

    def _end_stage(self, stage: Stage) -> None:
        touched = [*stage.instances]
        if stage.kind is Kind.JOB:
            self._unexplained = 0
            touched += self.history.instances[touched[0]].operands.values()
        synced = stage.kind is Kind.SYNC and self._has_transient_nodes()
        if synced and stage.job not in self.counts.syncs:
            self.counts.syncs.append(stage.job)
        dropped = self._retention.drop_unneeded(touched)
        self._ledger.dropped(dropped)
        for address in self._nodes:
            self._to_drop[address] += dropped

    def _dispatch(self) -> list[Command]:
        commands = []
        for address, node in self._nodes.items():
            for queue, depth in (
                (self._waiting[address], MOVES_PER_SLOT),
                (self._waiting[None], 1),
            ):
                while queue and self._busy[address] < depth * node.slots:
                    commands.append(self._command(address, queue.popleft()))
        return commands

    def _command(self, address: str, task: Task) -> Command:
        attempt = next(self._attempts)
        self._running[attempt] = address, task
        self._busy[address] += 1
        work = task.work_for(address)
        # Collecting runs nothing on the node, so it cannot carry the word to drop.
        drop = () if isinstance(work, Collect) else tuple(self._to_drop.pop(address, ()))
        return Command(address, attempt, work, drop)

    def _has_transient_nodes(self) -> bool:
        return any(node.role == "transient" for node in self._nodes.values())

    def _require_primary(self) -> None:
        if not any(node.role == "primary" for node in self._nodes.values()):
            raise RunError("every primary node was lost, so the run cannot go on")
