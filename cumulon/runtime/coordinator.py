"""Decides what runs where. Events in, commands out; no I/O, no clock and no Dask.

After any loss it lets running tasks end, asks the survivors what they hold, and runs the partial
jobs that lineage then calls for.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from itertools import accumulate, count

from cumulon.optimizer.splitting import ClusterSize
from cumulon.plans.layout import Layout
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
from cumulon.runtime.stages import Kind, Stage, calm_stages
from cumulon.runtime.tasks import Task, TaskMaker, batch_count
from cumulon.tiles.errors import RunError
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
        syncs: Collection[int],
        nodes: Sequence[ClusterNode],
        regroup: Callable[[ClusterSize], Layout],
        collect: bool = True,
    ) -> None:
        """`regroup` gives the same arithmetic split for other node counts."""
        self.done = False
        self._template, self._regroup = layout.template, regroup
        # Primary nodes come first, so a job of few tasks stays where no hit can reach it.
        self._nodes = {n.address: n for n in sorted(nodes, key=lambda n: n.role != "primary")}
        self._require_primary()
        self._ledger = Ledger(layout)
        self._start_afresh(layout)

        self._stages = calm_stages(layout.template, syncs, collect)
        self._tasks_before = [0, *accumulate(map(self._expected_tasks, self._stages))]
        self._at = -1
        self._finished_in_stage = 0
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
        if self.done:
            return 1.0
        before, after = self._tasks_before[self._at : self._at + 2]
        return min(before + self._finished_in_stage, after) / max(self._tasks_before[-1], 1)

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
        elif task.writes:
            self.inventory.add(address, task.writes)
            self._ledger.written(task.writes)
            self._finished_in_stage += 1
            self._collect_early(task.writes[0].matrix)

    def _collect_early(self, matrix: int) -> None:
        """Once all computing is handed out, outputs can start for the driver as they are ready."""
        last = self._stages[-1]
        computing = self._stages[self._at].reached < last.reached or self._waiting[None]
        if last.kind is Kind.COLLECT and matrix in last.matrices and not computing:
            self._queue(self._tasks.collect(matrix))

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
                survey = Task(None, [], lambda _: Survey())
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
        # Syncs and collection are simply done again; the repairs finish a load or a job.
        while self._stages[self._at].kind not in (Kind.LOAD, Kind.JOB):
            self._at -= 1
        reached = self._stages[self._at].reached
        deficient = deficient_tiles(self._tasks.layout, self.inventory.existing, reached)
        self._repairs = deque(deficient.items())
        self._mode, self._surveys, self._hit_counted = _Mode.RUNNING, {}, False

    def _start_afresh(self, layout: Layout) -> None:
        nodes = list(self._nodes.values())
        self.inventory = Inventory(layout, nodes)
        self._tasks = TaskMaker(layout, self.inventory, nodes)
        self._safe: set[int] = set()

    def _next_tasks(self) -> list[Task]:
        if self._repairs:
            return self._tasks.make(*self._repairs.popleft())
        if self._at >= 0:
            self._end_stage(self._stages[self._at])
        if self._at + 1 == len(self._stages):
            self.done = True
            return []
        self._at += 1
        self._finished_in_stage = 0
        kind, _, matrices = self._stages[self._at]
        maker = self._tasks
        if kind in (Kind.LOAD, Kind.JOB):
            return [task for m in matrices for task in maker.make(m, maker.layout.all_tiles(m))]
        if kind is Kind.SYNC and not self._has_transient_nodes():
            return []
        make = maker.collect if kind is Kind.COLLECT else maker.sync
        return [task for matrix in matrices for task in make(matrix)]

    def _end_stage(self, stage: Stage) -> None:
        if stage.kind is Kind.JOB:
            self._unexplained = 0
        synced = stage.kind is Kind.SYNC and self._has_transient_nodes()
        if synced and stage.reached not in self.counts.syncs:
            self.counts.syncs.append(stage.reached)
        self._drop_unneeded(stage)

    def _drop_unneeded(self, stage: Stage) -> None:
        """Keep what later jobs read, and its lineage back to complete primary copies."""
        template = self._template
        touched = [*stage.matrices]
        if stage.kind is Kind.JOB:
            touched += template.jobs[stage.reached - 1].reads
        self._safe.update(m for m in touched if m not in self._safe and self.inventory.is_safe(m))
        behind_unsafe: set[int] = set()
        unneeded = []
        for matrix in reversed(self.inventory.matrices):
            if template.needed_until[matrix] <= stage.reached and matrix not in behind_unsafe:
                unneeded.append(matrix)
            elif matrix not in self._safe and (job := template.producer(matrix)):
                behind_unsafe.update(job.reads)
        self.inventory.drop(unneeded)
        self._ledger.dropped(unneeded)
        for address in self._nodes:
            self._to_drop[address] += unneeded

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

    def _expected_tasks(self, stage: Stage) -> int:
        layout = self._tasks.layout
        if stage.kind is Kind.JOB:
            return layout.splits[stage.reached - 1].tasks
        if stage.kind in (Kind.SYNC, Kind.CLOSING_SYNC):
            slots = sum(node.slots for node in self._nodes.values() if node.role == "primary")
            return sum(batch_count(layout, matrix, 1, slots) for matrix in stage.matrices)
        return 0

    def _has_transient_nodes(self) -> bool:
        return any(node.role == "transient" for node in self._nodes.values())

    def _require_primary(self) -> None:
        if not any(node.role == "primary" for node in self._nodes.values()):
            raise RunError("every primary node was lost, so the run cannot go on")
