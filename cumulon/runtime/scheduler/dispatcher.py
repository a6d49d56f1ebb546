"""Gives waiting tasks to free slots: near their tiles if it can, and again if one straggles."""

import math
import statistics
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import count
from typing import NamedTuple

from cumulon.plans.resources import ClusterSize
from cumulon.runtime.protocol import (
    ClusterNode,
    Collect,
    Command,
    FreeTiles,
    Load,
    LoadPersisted,
    ReplicationTargets,
)
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.fair_shares import FairShares
from cumulon.runtime.scheduler.node_types import NodeTypes
from cumulon.runtime.scheduler.tasks.task import Task

MOVES_PER_SLOT = 3
"""Tasks that only move tiles are short, so the next is sent before the last is done."""
STRAGGLER_RATIO = 3
"""A straggler takes this many times as long as its job's median task."""
MAX_PENDING_DROPS = 16
LEAST_CUT_SECONDS = 0.05
"""Shorter tasks are mostly overhead, which a cut would double."""


class Attempt(NamedTuple):
    node: ClusterNode
    task: Task
    started: float
    home: str
    """The node that gets what it writes."""


class Dispatcher:
    """Its work for one event does not grow with the number of nodes, except in the last waves
    of a job on nodes of uneven speeds."""

    def __init__(
        self,
        targets_for: Callable[[ClusterNode, bool], ReplicationTargets],
        config: CoordinatorConfig,
        types: NodeTypes,
    ) -> None:
        """`targets_for(node, is_input)` says where a node's copies go."""
        self.nodes: dict[str, ClusterNode] = {}
        self.running: dict[int, Attempt] = {}
        self._targets_for, self._config, self._types = targets_for, config, types
        self._transients: set[str] = set()
        self._busy: dict[str, int] = {}
        self._free: dict[str, ClusterNode] = {}
        self._superseded: dict[int, str] = {}
        """The node of each attempt whose duplicate has finished first."""
        self._duplicates: dict[int, int] = {}
        self._pinned: defaultdict[str, deque[Task]] = defaultdict(deque)
        self._shared: OrderedDict[int, Task] = OrderedDict()
        self._near: defaultdict[str | None, deque[int]] = defaultdict(deque)
        self._to_drop: dict[str, list[int]] = {}
        self._task_seconds: list[float] = []
        self._numbers = count()

    @property
    def is_idle(self) -> bool:
        return not (self.running or self._shared or self._pinned)

    @property
    def size(self) -> ClusterSize:
        return ClusterSize(len(self.nodes) - len(self._transients), len(self._transients))

    @property
    def has_unplaced_tasks(self) -> bool:
        return bool(self._shared)

    def add_node(self, node: ClusterNode) -> None:
        """Add a node, or change the role of a known one."""
        self._transients.discard(node.address)
        if node.role == "transient":
            self._transients.add(node.address)
        self.nodes[node.address] = node
        self._types.add_node(node)
        self._busy.setdefault(node.address, 0)
        self._to_drop.setdefault(node.address, [])
        self._occupy(node.address, 0)

    def remove_node(self, address: str) -> None:
        self._transients.discard(address)
        del self.nodes[address], self._busy[address], self._to_drop[address]
        self._free.pop(address, None)
        self._types.remove_node(address)
        self._superseded = {
            number: node for number, node in self._superseded.items() if node != address
        }
        if self.running:
            self.running = {n: a for n, a in self.running.items() if a.node.address != address}

    def queue(self, tasks: Iterable[Task]) -> None:
        if self.is_idle:
            self._task_seconds, self._duplicates = [], {}
            self._near.clear()
            self._types.end_job()
        for task in tasks:
            if task.node:
                self._pinned[task.node].append(task)
            else:
                self._offer(task)

    def clear_queues(self) -> None:
        self._pinned.clear()
        self._shared.clear()

    def drop(self, instances: list[int]) -> None:
        """Free these instances. Each node is told with its next command."""
        for address, pending in self._to_drop.items() if instances else ():
            overdue = len(pending) >= MAX_PENDING_DROPS and not self._busy[address]
            pending += instances
            if overdue and address not in self._pinned:
                self._pinned[address].append(Task(address, lambda _: FreeTiles()))

    def end(self, number: int, now: float, finished: bool) -> Attempt | None:
        """None for an attempt that no longer counts."""
        if number in self._superseded:
            self._occupy(self._superseded.pop(number), -1)
        if (attempt := self.running.pop(number, None)) is None:
            return None
        self._occupy(attempt.node.address, -1)
        if finished and (task := attempt.task).flops:
            job = 0 if task.node else task.job
            self._types.count_task(attempt.node.address, job, task.flops, now - attempt.started)
        if finished and attempt.task.node is None:
            self._task_seconds.append(now - attempt.started)
            if (duplicate := self._duplicates.get(number)) in self.running:
                self._superseded[duplicate] = self.running.pop(duplicate).node.address
        return attempt

    def dispatch(self, now: float) -> list[Command]:
        commands = []
        for address, queue in list(self._pinned.items()):
            most = MOVES_PER_SLOT * self.nodes[address].slots
            while queue and (self._busy[address] < most or queue[0].is_batch):
                commands.append(self.start(address, queue.popleft(), now))
            if not queue:
                del self._pinned[address]
        if self._shared and self._free:
            free = sorted(
                filter(self._computes, self._free.values()), key=lambda node: node.role != "primary"
            )
            if shares := self._fair_shares(now):
                free.sort(key=lambda node: -self._types[node.address].speed)
            for take in (self._take_near, self._take_any):
                for node in free:
                    while node.address in self._free and self._shared and (task := take(node)):
                        if shares and not (task := self._share_of(task, node, shares)):
                            break
                        commands.append(self.start(node.address, task, now))
        return commands

    def rerun_stragglers(self, now: float) -> list[Command]:
        if self._shared or not self._task_seconds:
            return []
        usual = statistics.median(self._task_seconds)
        latest = now - max(STRAGGLER_RATIO * usual, usual + self._config.timing.straggler_seconds)
        commands = []
        for number, (node, task, started, _) in list(self.running.items()):
            if started < latest and task.node is None and number not in self._duplicates:
                others = (free for free in self._free.values() if free != node)
                elsewhere = next(filter(self._computes, others), None)
                if elsewhere:
                    commands.append(duplicate := self.start(elsewhere.address, task, now))
                    self._duplicates |= {number: duplicate.attempt, duplicate.attempt: number}
        return commands

    def new_attempt(self) -> int:
        return next(self._numbers)

    def start(self, address: str, task: Task, now: float) -> Command:
        node, number, work = self.nodes[address], self.new_attempt(), task.work_for(address)
        targets = self._targets_for(node, isinstance(work, Load | LoadPersisted))
        self.running[number] = Attempt(node, task, now, targets.redirect_to or address)
        self._occupy(address, 1)
        drop: tuple[int, ...] = ()
        # Collecting runs nothing on the node, so it cannot free tiles.
        if self._to_drop[address] and not isinstance(work, Collect):
            drop, self._to_drop[address] = tuple(self._to_drop[address]), []
        config = self._config
        return Command(address, number, work, drop, targets, config.working_bytes, config.is_sparse)

    def _computes(self, node: ClusterNode) -> bool:
        primaries_only_store = self._config.policy.storage_primaries and self._transients
        return node.role == "transient" or not primaries_only_store

    def _offer(self, task: Task) -> None:
        self._shared[number := next(self._numbers)] = task
        self._near[task.near].append(number)

    def _fair_shares(self, now: float) -> FairShares | None:
        """None if any free slot may as well take any task whole."""
        if not (types := self._types).are_uneven:
            return None
        nodes = list(filter(self._computes, self.nodes.values()))
        if len(self._shared) > types.speed_ratio * sum(node.slots for node in nodes):
            return None
        slots = [
            (types[node.address].speed, 0.0)
            for node in nodes
            for _ in range(node.slots - self._busy[node.address])
        ]
        for node, task, started, _ in self.running.values():
            speed, slowdown = types[node.address].speed, types.slowdown(task.job)
            whole, passed = task.flops / speed, (now - started) / (slowdown or math.inf)
            # Nothing is left to a slot that straggles.
            if passed < STRAGGLER_RATIO * whole:
                slots.append((speed, max(whole - passed, 0)))
        return FairShares(slots, sum(task.flops for task in self._shared.values()))

    def _share_of(self, task: Task, node: ClusterNode, shares: FairShares) -> Task | None:
        """What the node is to start of a task that it has taken. The rest goes back."""
        if not task.flops:
            return task
        speed, slowdown = self._types[node.address].speed, self._types.slowdown(task.job)
        if slowdown and slowdown * task.flops / speed < LEAST_CUT_SECONDS:
            task = task._replace(pieces=1)
        if (pieces := shares.take(speed, task)) == task.pieces:
            return task
        own, rest = task.cut(pieces) if pieces and task.cut else (None, task)
        self._offer(rest)
        return own

    def _take_near(self, node: ClusterNode) -> Task | None:
        # The optimizer's cost model assumes that primary nodes take tasks as they come.
        if self._config.as_priced and node.role == "primary":
            return self._shared.popitem(last=False)[1]
        near = self._near[node.address]
        while near:
            if task := self._shared.pop(near.popleft(), None):
                return task
        return None

    def _take_any(self, node: ClusterNode) -> Task:
        return self._shared.popitem()[1]

    def _occupy(self, address: str, slots: int) -> None:
        """Take slots of a node, or give them back if the number is negative."""
        self._busy[address] += slots
        if self._busy[address] < self.nodes[address].slots:
            self._free[address] = self.nodes[address]
        else:
            self._free.pop(address, None)
