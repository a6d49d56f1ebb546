"""Decides what runs when. It takes events and returns commands, with no I/O and no clock.

After any loss it lets the running tasks end (draining), asks the survivors which tiles they hold (a
survey), and runs the partial jobs that lineage then calls for. Resuming a run is the same, with
only the durable tiles left. A preemption notice starts the draining early, and tiles are evacuated
meanwhile.
"""

from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from functools import partial

from cumulon.plans.lowering.jobs import Job
from cumulon.plans.lowering.template import MAX_UNSYNCED_JOBS
from cumulon.plans.physical.layout import Layout, Unrolled
from cumulon.plans.physical.lineage import deficient_tiles
from cumulon.plans.physical.run_history import RunHistory
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.splitter import Splitter
from cumulon.runtime.protocol import (
    ClusterNode,
    Command,
    Event,
    Failed,
    Finished,
    Interrupted,
    ListTiles,
    NodeJoined,
    NodeLost,
    NodeNoticed,
    NodeStalled,
    Outcome,
    ReplicationTargets,
    Tick,
    remove_node_command,
)
from cumulon.runtime.recovery.counters import Counts, RunCounters
from cumulon.runtime.recovery.inventory import Inventory, TileSet
from cumulon.runtime.recovery.loss_cost import seconds_to_make
from cumulon.runtime.recovery.recovery_jobs import RecoveryJobs
from cumulon.runtime.recovery.retention import Retention
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.dispatcher import Attempt, Dispatcher
from cumulon.runtime.scheduler.evacuation import Evacuation
from cumulon.runtime.scheduler.job_times import Stopwatch
from cumulon.runtime.scheduler.progress import Progress
from cumulon.runtime.scheduler.stage_tasks import deliveries, tasks_of
from cumulon.runtime.scheduler.stages import Stage, StageKind, StageSequence
from cumulon.runtime.scheduler.tasks import Task, TaskMaker
from cumulon.tiles.errors import RunError
from cumulon.tiles.grid import Index
from cumulon.tiles.store.tile_store import WHOLE, Held, TileKey

MAX_UNEXPLAINED_INTERRUPTIONS = 3
"""The most interrupted tasks in one job while no node is lost."""


class _Mode(Enum):
    RUNNING = auto()
    DRAINING = auto()
    SURVEYING = auto()


class Coordinator:
    def __init__(
        self,
        layout: Layout,
        nodes: Sequence[ClusterNode],
        splitter: Splitter,
        config: CoordinatorConfig,
    ) -> None:
        """`splitter` shares out the same arithmetic again when the number of nodes changes."""
        self.done = False
        self.history = RunHistory(layout.template)
        self.verdicts = list(config.verdicts)
        self.stopwatch = Stopwatch()
        self._final_tiles: dict[str, Held] = {}
        """What the primary nodes hold at the end, if the output stays there."""
        self._layout, self._splitter, self._config = layout, splitter, config
        self._dispatcher = Dispatcher(self._replication_targets, config)
        for node in nodes:
            self._dispatcher.add_node(node)
        self._evacuation = Evacuation(self._dispatcher, config.store_spec.bytes_per_second)
        self._counters = RunCounters(Unrolled(layout, self.history))
        self._progress = Progress(layout, config.syncs, nodes)
        self._reset_inventory(layout)

        stages = StageSequence(self.history, config.syncs, self.verdicts, self._is_tiny)
        self._groups = iter(stages)
        self._group: list[Stage] = []
        self._coming: deque[Stage] = deque()
        self._stage: Stage | None = None
        self._recovery_jobs = RecoveryJobs(self.history, {})

        self._mode = _Mode.RUNNING if self._tasks.primaries else _Mode.DRAINING
        self._surveys: dict[str, Held] = {}
        self._last_surveys: dict[str, Held] = {}
        self._is_resuming = config.resume_after is not None
        self._hit_counted = self._has_grown = False
        self._interruptions = 0
        self._no_nodes_since: float | None = None

    @property
    def counts(self) -> Counts:
        return self._counters.counts

    @property
    def unrolled(self) -> Unrolled:
        return self._tasks.run

    @property
    def needs_only_primaries(self) -> bool:
        """Whether the outputs are all durable, and only their delivery is left."""
        is_delivering = self._stage is not None and self._stage.kind is StageKind.DELIVER
        return is_delivering and self._config.as_priced and self._mode is _Mode.RUNNING

    @property
    def progress(self) -> float:
        return 1.0 if self.done else self._progress.share

    def final_holders(self, instance: int) -> dict[Index, tuple[str, ...]]:
        """The nodes that hold each tile of an output that stays on the cluster."""
        holders: dict[Index, tuple[str, ...]] = {}
        for node, held in self._final_tiles.items():
            for layer, row, column in held[instance].tolist() if instance in held else ():
                if layer == WHOLE:
                    is_first = self.inventory.holder(TileKey(instance, WHOLE, row, column)) == node
                    known = holders.get((row, column), ())
                    holders[row, column] = (node, *known) if is_first else (*known, node)
        return holders

    def start(self, now: float = 0) -> list[Command]:
        if self._config.resume_after is not None:
            self._skip_to(self._config.resume_after)
        return self._advance(now)

    def handle(self, event: Event, now: float = 0) -> list[Command]:
        match event:
            case Finished() | Interrupted() | Failed():
                if attempt := self._dispatcher.end(event.attempt, now, isinstance(event, Finished)):
                    self._end_task(attempt, event, now)
            case NodeLost(address) if address in self._dispatcher.nodes:
                self._on_node_lost(address)
            case NodeJoined(node) if node.address not in self._dispatcher.nodes:
                self._add_node(node)
            case NodeNoticed(address, seconds) if address in self._dispatcher.nodes:
                self.counts.notices += 1
                self._evacuation.notice(address, now + seconds)
                self._drain()
            case NodeStalled(address, break_even_seconds) if address in self._dispatcher.nodes:
                is_cheap_to_lose = self._loss_seconds(address) < break_even_seconds
                return [remove_node_command(address)] if is_cheap_to_lose else []
            case Tick() if self._mode is _Mode.RUNNING:
                reruns = self._dispatcher.rerun_stragglers(now)
                self.counts.tasks_rerun += len(reruns)
                return reruns
        return [] if self.done else self._advance(now)

    def _skip_to(self, instance: int) -> None:
        """Go through the stages of the earlier run, without running them."""
        for group in self._groups:
            self._group = group
            for stage in self._group:
                self._progress.begin(stage)
            if len(self.history.instances) > instance or not self._group[0].makes_tiles:
                break
        self._mode = _Mode.DRAINING

    def _on_node_lost(self, address: str) -> None:
        is_spare = self.needs_only_primaries and address not in self._tasks.primaries
        self._dispatcher.remove_node(address)
        self._evacuation.lose(address)
        self._surveys.pop(address, None)
        # Nodes that go before one recovery is planned are one hit.
        if not self._hit_counted:
            self.counts.hits += 1
        self._hit_counted, self._interruptions = True, 0
        if not is_spare:
            self._drain()

    def _drain(self) -> None:
        if self._mode is _Mode.RUNNING:
            self._mode = _Mode.DRAINING

    def _loss_seconds(self, address: str) -> float:
        """The time for the other nodes to end their tasks and redo what only this one holds."""
        nodes = self._dispatcher.nodes
        slots = max(sum(node.slots for node in nodes.values()) - nodes[address].slots, 1)
        rates = (
            slots * self.stopwatch.slot_flops_per_second,
            self._config.store_spec.bytes_per_second,
        )
        without, with_it = (
            seconds_to_make(self.unrolled, self.inventory, living, *rates)
            for living in (nodes.keys() - {address}, nodes)
        )
        return self.stopwatch.last_task_seconds + without - with_it

    def _add_node(self, node: ClusterNode) -> None:
        self._dispatcher.add_node(node)
        self._no_nodes_since, self._has_grown = None, True
        if self._mode is _Mode.RUNNING:
            self.inventory.add_node(node)
            self._tasks.add_node(node)
            if node.role == "primary":
                # A survey finds the tiles that can now have a second copy.
                self._mode = _Mode.DRAINING

    def _end_task(self, attempt: Attempt, event: Outcome, now: float) -> None:
        if isinstance(event, Failed):
            raise event.error
        node, task, counts = attempt.node, attempt.task, self.counts
        flops = task.flops if isinstance(event, Finished) else 0
        self.stopwatch.count_task(flops, now - attempt.started)
        if self._evacuation and isinstance(event, Finished):
            counts.tiles_saved += self._evacuation.finished(event.attempt)
        self._counters.count_task(node.role, flops, event.crossed_bytes)
        if isinstance(event, Interrupted):
            self._interrupted(event.cause)
        elif self._mode is _Mode.SURVEYING:
            self._surveys[node.address] = event.held
        elif event.held:
            self._final_tiles[node.address] = event.held
        elif event.verdict is not None:
            self.verdicts.append(event.verdict)
            self._group = []
        elif task.writes:
            counts.bytes_to_primary += event.sent_bytes
            for tile_set in task.writes:
                self.inventory.add(attempt.home, tile_set)
                self._counters.written(tile_set)
            self._progress.count_task()
            # Once all computing is handed out, outputs can start for the driver as they are ready.
            is_ending = self._mode is _Mode.RUNNING and self.history.is_at_end
            if is_ending and not self._dispatcher.has_unplaced_tasks:
                last = task.writes[-1].instance
                self._dispatcher.queue(deliveries(self._tasks, self._config, only=last))

    def _interrupted(self, cause: str) -> None:
        if self._mode is not _Mode.DRAINING:
            self._interruptions += 1
        if self._interruptions > MAX_UNEXPLAINED_INTERRUPTIONS:
            raise RunError(f"tasks keep failing to get their tiles: {cause}")
        self._drain()

    def _advance(self, now: float) -> list[Command]:
        dispatcher = self._dispatcher
        if self._mode is not _Mode.RUNNING:
            dispatcher.clear_queues()
            if self._evacuation and self._mode is _Mode.DRAINING:
                return self._evacuation.commands(self.unrolled, self.inventory, now)
            if dispatcher.running:
                return []
            if not dispatcher.nodes:
                return self._wait_for_a_node(now)
            self._mode = _Mode.SURVEYING
            if surveys := self._survey(now):
                return surveys
            self._plan_recovery()
            if self._evacuation:
                self._drain()
                return self._advance(now)
        while dispatcher.is_idle and not self.done:
            dispatcher.queue(self._next_tasks(now))
        return dispatcher.dispatch(now)

    def _wait_for_a_node(self, now: float) -> list[Command]:
        if self._no_nodes_since is None:
            self._no_nodes_since = now
        if now - self._no_nodes_since >= (join_seconds := self._config.timing.join_seconds):
            raise RunError(f"every node was lost, and none joined within {join_seconds:g} s")
        return []

    def _survey(self, now: float) -> list[Command]:
        nodes = self._dispatcher.nodes
        if not any(node.role == "primary" for node in nodes.values()):
            # Better a primary store that may vanish than no run at all.
            self._dispatcher.add_node(next(iter(nodes.values()))._replace(role="primary"))
        primaries = [address for address, node in nodes.items() if node.role == "primary"]
        shares = {address: (at, len(primaries)) for at, address in enumerate(primaries)}
        return [
            self._dispatcher.start(address, Task(address, partial(self._survey_of, shares)), now)
            for address in nodes
            if address not in self._surveys
        ]

    def _survey_of(self, shares: dict[str, tuple[int, int]], address: str) -> ListTiles:
        # What a lost primary node wrote to the shared store is as good as a second copy.
        adopt = shares.get(address) if self._config.shared_store else None
        return ListTiles(verify=self._interruptions > 0, adopt=adopt)

    def _plan_recovery(self) -> None:
        self._reset_inventory(self._regrouped())
        tile_sets = [
            (address, TileSet(instance, tuple(tiles.T)))
            for address, held in self._surveys.items()
            for instance, tiles in held.items()
            if instance < len(self.history.instances)
        ]
        for address, tile_set in tile_sets:
            self.inventory.add(address, tile_set)
        self._counters.surveyed(self.inventory.existing)
        # A task that was cut short may have finished some of its tiles.
        for _, tile_set in tile_sets:
            self._counters.written(tile_set, is_new=not self._is_resuming)
        self._coming = deque(stage for stage in self._group if not stage.makes_tiles)
        if self._stage and not self._stage.makes_tiles:
            self._stage = None
        self._recovery_jobs = RecoveryJobs(
            self.history, deficient_tiles(self._tasks.run, self.inventory.existing)
        )
        self._mode, self._last_surveys, self._surveys = _Mode.RUNNING, self._surveys, {}
        self._hit_counted = self._is_resuming = False

    def _reset_inventory(self, layout: Layout) -> None:
        nodes, run = self._dispatcher.nodes.values(), Unrolled(layout, self.history)
        self.inventory = Inventory(run, nodes)
        self._tasks = TaskMaker(
            run,
            self.inventory,
            nodes,
            self._config.as_priced,
            self._config.policy,
            self._config.task_bytes,
        )
        self._retention = Retention(self.history, self.inventory)

    def _regrouped(self) -> Layout:
        roles = [node.role for node in self._dispatcher.nodes.values()]
        self._has_grown = False
        size = ClusterSize(roles.count("primary"), roles.count("transient"))
        return self._splitter.regroup(self._layout, size).layout

    def _next_tasks(self, now: float) -> list[Task]:
        if surveys := self._last_surveys:
            self._last_surveys = {}
            return self._tasks.second_copies(surveys)
        if self._recovery_jobs:
            instance, wanted, unneeded = self._recovery_jobs.take()
            for each in (unneeded := list(filter(self.inventory.knows, unneeded))):
                self.inventory.drop(each)
            self._free(unneeded)
            return self._tasks.make(instance, wanted)
        if self._stage:
            self._end_stage(self._stage)
            self._stage = None
            if not self._dispatcher.is_idle:
                return []
        if not self._coming:
            if self._has_grown:
                self._tasks.run = Unrolled(self._regrouped(), self.history)
            self._group = self._forced_sync() or next(self._groups, [])
            self._coming = deque(self._group)
        if not self._coming:
            self.done = True
            return []
        self._stage = self._coming.popleft()
        self._progress.begin(self._stage)
        jobs = (
            self._tasks.run.producer(m)
            for m in self._stage.instances
            if self._stage.kind is StageKind.JOB
        )
        self.stopwatch.switch(now, [job.number for job in jobs if job], self._stage.is_sync)
        self._final_tiles = {}
        return tasks_of(self._stage, self._tasks, self._config)

    def _forced_sync(self) -> list[Stage]:
        """A sync that bounds what is kept for a recovery, and so how long one can take."""
        kept, run = self._retention.kept_for_recovery(), self._tasks.run
        kept_bytes = sum(run.stored(m).nbytes * len(run.written_layers(m)) for m in kept)
        is_within = len(kept) < MAX_UNSYNCED_JOBS and kept_bytes <= self._config.recovery_bytes
        if is_within or self.history.is_at_end:
            return []
        self.counts.forced_syncs += 1
        return [Stage(StageKind.UNPLANNED_SYNC, self._retention.needed_at_risk())]

    def _end_stage(self, stage: Stage) -> None:
        touched = dict.fromkeys(stage.instances)
        if stage.kind is StageKind.JOB:
            self._interruptions = 0
            for instance in stage.instances:
                touched |= dict.fromkeys(self.history.instances[instance].operands.values())
        synced = stage.kind is StageKind.SYNC and self._tasks.has_transient_nodes
        if synced and stage.job not in self.counts.syncs:
            self.counts.syncs.append(stage.job)
        self._free(self._retention.drop_unneeded(touched))

    def _free(self, dropped: list[int]) -> None:
        self._counters.dropped(dropped)
        self._dispatcher.drop(dropped)

    def _is_tiny(self, job: Job) -> bool:
        return self._tasks.run.layout.is_tiny(job)

    def _replication_targets(self, node: ClusterNode, is_input: bool) -> ReplicationTargets:
        """An input needs no second copy, since it can be loaded again, unless it is persisted."""
        if node.role != "primary":
            is_redirected = self._mode is _Mode.RUNNING and not self._config.policy.writes_home
            return ReplicationTargets(
                redirect_to=self._tasks.next_primary() if is_redirected else None
            )
        if is_input and self._config.sinks is not None:
            return ReplicationTargets()
        return ReplicationTargets(self._tasks.mirrors.get(node.address), self._config.shared_store)
