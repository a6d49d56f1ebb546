"""Decides what runs when. It takes events and returns commands, with no I/O and no clock.

After any loss it lets the running tasks end (draining), asks the survivors which tiles they hold (a
survey), and runs the partial jobs that lineage then calls for. Resuming a run is the same, with
only the object store's tiles left. A preemption notice starts the draining early, and tiles are
evacuated meanwhile.
"""

import math
from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from functools import partial

from cumulon.plans.lowering.template import MAX_UNSYNCED_JOBS
from cumulon.plans.physical.layout import Layout, Unrolled
from cumulon.plans.physical.lineage import deficient_tiles
from cumulon.plans.physical.run_history import RunHistory
from cumulon.plans.plan import SyncPeriods
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.splitter import Splitter
from cumulon.runtime.durable.object_store import ObjectStore
from cumulon.runtime.durable.outage import Outage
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
from cumulon.runtime.recovery.retention import Retention, Shortcut
from cumulon.runtime.scheduler.batches.batcher import Batcher, RunningBatch
from cumulon.runtime.scheduler.batches.results import BatchResults
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.dispatcher import Attempt, Dispatcher
from cumulon.runtime.scheduler.node_types import NodeTypes
from cumulon.runtime.scheduler.progress import Progress
from cumulon.runtime.scheduler.saving.evacuation import Evacuation
from cumulon.runtime.scheduler.saving.output_writes import OutputWrites
from cumulon.runtime.scheduler.saving.uploads import Uploads
from cumulon.runtime.scheduler.stage_tasks import collections, tasks_of
from cumulon.runtime.scheduler.stages import Stage, StageKind, StageSequence
from cumulon.runtime.scheduler.tasks.maker import TaskMaker
from cumulon.runtime.scheduler.tasks.occupancy import Occupancy
from cumulon.runtime.scheduler.tasks.shuffle import Shuffles
from cumulon.runtime.scheduler.tasks.task import Task
from cumulon.runtime.scheduler.timekeeper import Timekeeper
from cumulon.runtime.scheduler.timeline import Activity
from cumulon.tiles.errors import RunError
from cumulon.tiles.grid import Index
from cumulon.tiles.store.tile_store import WHOLE, Held, TileKey

MAX_UNEXPLAINED_INTERRUPTIONS = 3
"""The most interrupted tasks in one job while no node is lost."""
REFILL_LAYOUTS = 2
"""After a wait for nodes, the recovery and the next job are cut for the whole cluster. Otherwise
the first node to join would get a job as one task, and the others would wait for it."""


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
        self.verdicts = list(config.earlier.verdicts if config.earlier else ())
        self._final_tiles: dict[str, Held] = {}
        """What the primary nodes hold at the end, if the output stays there."""
        self._layout, self._splitter, self._config = layout, splitter, config
        self.node_types = NodeTypes(splitter.machine, config.machine_of)
        self._dispatcher = Dispatcher(self._replication_targets, config, self.node_types)
        for node in nodes:
            self._dispatcher.add_node(node)
        run = Unrolled(layout, self.history)
        self._uploads = Uploads(run, self._dispatcher, config, self.verdicts)
        self._evacuation = Evacuation(self._dispatcher, self._uploads, config)
        self._writes = OutputWrites(layout, config.sinks or {}, config.streamed_output)
        self.shuffles = Shuffles(layout, config, self._dispatcher.drop)
        self._occupancy = Occupancy(layout, self.shuffles, config.streamed_output)
        self._counters = RunCounters(run)
        self._times = Timekeeper(self._dispatcher, self.node_types, self._counters)
        self.stopwatch, self.task_times = self._times.stopwatch, self._times.task_times
        self._progress = Progress(layout, config.syncs, nodes)
        self._batcher = Batcher(splitter, config, self.counts)
        self._shortcuts: dict[int, Shortcut] = {}
        self._synced_after_batch: tuple[int, ...] = ()
        self._reset_inventory(layout)

        self._stages = StageSequence(self.history, config.syncs, self.verdicts)
        self._group: list[Stage] = []
        self._coming: deque[Stage] = deque()
        self._stage: Stage | None = None
        self._recovery_jobs = RecoveryJobs(self.history, {})
        self._restores: list[Task] = []

        can_start = self._tasks.nodes.primaries and self._has_enough_nodes
        self._mode = _Mode.RUNNING if can_start else _Mode.DRAINING
        self._surveys: dict[str, Held] = {}
        self._last_surveys: dict[str, Held] = {}
        self._is_resuming = self._uploads.stored.newest is not None
        self._hit_counted = self._has_grown = self._is_recovering = False
        self._interruptions, self._outage = 0, Outage(config.timing.store_outage_seconds)
        self._no_nodes_since: float | None = None
        self._refill_layouts = 0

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

    @property
    def size(self) -> ClusterSize:
        return self._dispatcher.size

    @property
    def activity(self) -> tuple[Activity, int]:
        """What the run waits for, and the job under way or else 0."""
        if self._mode is not _Mode.RUNNING and not self._batcher.running:
            return Activity.SURVEY if self._has_enough_nodes else Activity.WAIT, 0
        stage = self._stage
        job = stage.job if stage and stage.kind is StageKind.JOB else 0
        if self._is_recovering:
            return Activity.RECOVERY, job
        return stage.activity if stage else Activity.SYNC, job

    @property
    def is_uploading(self) -> bool:
        return self._uploads.is_running

    @property
    def stored_tile_counts(self) -> dict[int, int]:
        """In the object store, by instance."""
        return self._uploads.stored.tile_counts

    @property
    def is_checkpointing(self) -> bool:
        return self._uploads.checkpoints.is_pending

    def checkpoint_soon(self, store: ObjectStore) -> None:
        """Save all that the rest of the run needs, from the next event on."""
        self._uploads.store = self._uploads.store or store
        self._uploads.checkpoints.demand()

    def set_syncs(self, syncs: SyncPeriods) -> None:
        """For the jobs that have not yet begun."""
        self._stages.syncs = syncs

    def final_holders(self, instance: int) -> dict[Index, tuple[str, ...]]:
        """The nodes that hold each filled tile of an output that stays on the cluster."""
        holders: dict[Index, tuple[str, ...]] = dict.fromkeys(self.inventory.filled(instance), ())
        for node, held in self._final_tiles.items():
            for layer, row, column in held[instance].tolist() if instance in held else ():
                if layer == WHOLE and (row, column) in holders:
                    is_first = self.inventory.holder(TileKey(instance, WHOLE, row, column)) == node
                    known = holders[row, column]
                    holders[row, column] = (node, *known) if is_first else (*known, node)
        return holders

    def start(self, now: float = 0) -> list[Command]:
        if (newest := self._uploads.stored.newest) is not None or self._mode is _Mode.DRAINING:
            self._skip_to(newest or 0)
        return self._advance(now)

    def handle(self, event: Event, now: float = 0) -> list[Command]:
        commands = []
        match event:
            case Finished() | Interrupted() | Failed() if event.attempt in self._uploads:
                self._uploads.end(event, now)
                if isinstance(event, Interrupted):
                    self._interrupted(event)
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
                loss_seconds = self._loss_seconds(address) + self._batcher.seconds_at_stake(now)
                is_cheap_to_lose = loss_seconds < break_even_seconds
                return [remove_node_command(address)] if is_cheap_to_lose else []
            case Tick() if self._batcher.give_up_if_overdue(now):
                self._drain()
            case Tick() if self._mode is _Mode.RUNNING:
                commands = self._dispatcher.rerun_stragglers(now)
                self.counts.tasks_rerun += len(commands)
        return [] if self.done else commands + self._batcher.halts(now) + self._advance(now)

    @property
    def _has_enough_nodes(self) -> bool:
        """With a bucket, the nodes that are there must hold all results between them."""
        least = self._config.room.least_nodes if self._config.policy.uses_bucket else 1
        return len(self._dispatcher.nodes) >= least

    def _skip_to(self, instance: int) -> None:
        """Go through stages without running them. The recovery makes what is still needed."""
        while group := self._stages.next_group():
            self._group = group
            for stage in self._group:
                self._progress.begin(stage)
            if len(self.history.instances) > instance or not self._group[0].makes_tiles:
                break
        self._mode = _Mode.DRAINING

    def _on_node_lost(self, address: str) -> None:
        is_spare = self.needs_only_primaries and address not in self._tasks.nodes.primaries
        self._dispatcher.remove_node(address)
        self._batcher.lose(address)
        self._evacuation.lose(address)
        self._uploads.lose(address)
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
        rates = slots * self.stopwatch.slot_flops_per_second, self._config.store_bytes_per_second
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
            self._tasks.nodes.add_node(node)
            if node.role == "primary" and not self._config.policy.uses_bucket:
                # A survey finds the tiles that can now have a second copy.
                self._mode = _Mode.DRAINING

    def _end_task(self, attempt: Attempt, event: Outcome, now: float) -> None:
        if attempt.task.is_batch and (batch := self._batcher.end_part(attempt.node.address, event)):
            self._follow_batch(batch, now)
        if isinstance(event, Failed):
            self._failed(event, now)
            return
        node, task, counts = attempt.node, attempt.task, self.counts
        flops = task.flops if isinstance(event, Finished) else 0
        self.stopwatch.count_task(flops, now - attempt.started)
        if self._evacuation and isinstance(event, Finished):
            counts.tiles_saved += self._evacuation.finished(event.attempt)
        self._counters.count_task(node.role, flops, event.crossed_bytes)
        if task.on_finished and isinstance(event, Finished):
            task.on_finished(node.address, event)
        if isinstance(event, Interrupted):
            self._interrupted(event)
        elif event.spares and node.address not in self._tasks.nodes.primaries:
            # A spare copy may go at any time. Its readers then find the tile on a primary node.
            for instance, tiles in event.spares.items():
                self.inventory.add(node.address, TileSet(instance, tuple(tiles.T)))
        elif event.pack:
            self._uploads.stored.add(event.pack)
        elif self._mode is _Mode.SURVEYING:
            self._surveys[node.address] = event.held
        elif event.held:
            self._final_tiles[node.address] = event.held
        elif event.verdict is not None:
            self.verdicts.append(event.verdict)
            self._group = []
        elif task.region:
            self._outage.end()
            written = self._writes.after_write(self._tasks, *task.region)
            self._dispatcher.queue(self._tasks.free(written))
        elif task.writes:
            self._outage.end()
            counts.bytes_to_primary += event.sent_bytes
            for tile_set in task.writes:
                self.inventory.add(attempt.home, tile_set)
                self._counters.written(tile_set, is_new=not task.is_restore)
                self._dispatcher.queue(
                    self._writes.after_tiles(self._tasks, self.inventory, tile_set)
                )
            if task.is_restore:
                return
            self._progress.count_task(task.share)
            self._times.count_task(self.unrolled, self.inventory, node, task, event)
            # Once all computing is handed out, outputs can start for the driver as they are ready.
            is_ending = self._mode is _Mode.RUNNING and self.history.is_at_end
            if is_ending and not self._dispatcher.has_unplaced_tasks:
                last = task.writes[-1].instance
                self._dispatcher.queue(collections(self._tasks, self._config, only=last))

    def _follow_batch(self, batch: RunningBatch, now: float) -> None:
        """Catch up with the nodes. From here on, the batch is like one job with several results."""
        assert self._stage and self._stage.extent
        syncs, run = self._stages.follow_batch(self._stage.extent, batch.verdicts), self.unrolled
        results = BatchResults(batch, run)
        for address, tile_set in results.tile_sets():
            self.inventory.add(address, tile_set)
            self._counters.written(tile_set)
        self._shortcuts |= dict.fromkeys(results.kept, results.shortcut)
        self._counters.count_batch(set(results.made) - {*results.kept}, results.freed_tile_count)
        self._progress.count_batch(results.task_count)
        self._times.count_batch(run, self.inventory, results, now)
        self._batcher.learn(batch, results.runs, now)
        unsafe = self._synced_after_batch = results.to_sync(self.inventory)
        self.counts.forced_syncs += results.is_long and bool(unsafe)
        syncs = [stage for stage in syncs if stage.instances[0] in results.kept]
        syncs += [Stage(StageKind.UNPLANNED_SYNC, unsafe)] if unsafe else []
        self._stage = Stage(StageKind.JOB, results.kept)
        self._group, self._coming = [self._stage, *syncs], deque(syncs)

    def _failed(self, event: Failed, now: float) -> None:
        if event.attempt in self._evacuation:
            # What cannot be saved is computed again.
            return
        if not event.is_outage:
            raise event.error
        self._outage.failed(event.error, now)
        self._drain()

    def _interrupted(self, event: Interrupted) -> None:
        if event.lost_pack:
            self._uploads.stored.forget(event.lost_pack)
        elif event.unreadable_input is not None and self._config.inputs:
            self._config.inputs.stop_streaming(event.unreadable_input)
        elif self._mode is not _Mode.DRAINING:
            self._interruptions += 1
        if self._interruptions > MAX_UNEXPLAINED_INTERRUPTIONS:
            raise RunError(f"tasks keep failing to get their tiles: {event.cause}")
        self._drain()

    def _advance(self, now: float) -> list[Command]:
        dispatcher = self._dispatcher
        if self._mode is not _Mode.RUNNING:
            dispatcher.clear_queues()
            self._uploads.clear_queues()
            if self._evacuation and self._mode is _Mode.DRAINING:
                return self._evacuation.commands(self.unrolled, self.inventory, now)
            if dispatcher.running or self._uploads.is_running or now < self._outage.retry_at:
                return []
            if not self._has_enough_nodes:
                return self._wait_for_nodes(now)
            self._mode = _Mode.SURVEYING
            if surveys := self._survey(now):
                return surveys
            self._plan_recovery()
            if self._evacuation:
                self._drain()
                return self._advance(now)
        while dispatcher.is_idle and not self.done and not self._waits_for_uploads(now):
            dispatcher.queue(self._next_tasks(now))
        self._checkpoint_if_due(now)
        return dispatcher.dispatch(now) + self._uploads.commands()

    def _waits_for_uploads(self, now: float) -> bool:
        if self._restores:
            return False
        self._uploads.queue_syncs(self.unrolled, self.inventory, self._recovery_jobs, now)
        kind = self._stage and self._stage.kind
        if kind is StageKind.DELIVER:
            # Nothing may write to the work directory once it is cleared.
            self._uploads.clear_queues()
            return self._uploads.is_running
        return kind is StageKind.FORCED_SYNC and self._uploads.has_unfinished_syncs

    def _checkpoint_if_due(self, now: float) -> None:
        # The outputs are about to be saved anyway, unless the run is being stopped.
        is_closing = self._group and self._group[-1].kind is StageKind.DELIVER
        if not self.done and (self.is_checkpointing or not is_closing):
            self._uploads.checkpoint_if_due(self.unrolled, self.inventory, now)

    def _wait_for_nodes(self, now: float) -> list[Command]:
        if self._no_nodes_since is None:
            self._no_nodes_since, self._refill_layouts = now, REFILL_LAYOUTS
        if now - self._no_nodes_since >= (join_seconds := self._config.timing.join_seconds):
            if self._dispatcher.nodes:
                raise RunError(
                    f"the nodes that are left cannot hold the run's tiles, and no more joined "
                    f"within {join_seconds:g} s"
                )
            raise RunError(f"every node was lost, and none joined within {join_seconds:g} s")
        return []

    def _survey(self, now: float) -> list[Command]:
        nodes, uses_bucket = self._dispatcher.nodes, self._config.policy.uses_bucket
        if not (uses_bucket or any(node.role == "primary" for node in nodes.values())):
            # Better a primary store that may vanish than no run at all.
            self._dispatcher.add_node(next(iter(nodes.values()))._replace(role="primary"))
        survey = ListTiles(
            self._interruptions > 0, self._batcher.count, len(self.history.instances)
        )
        return [
            self._dispatcher.start(address, Task(address, lambda _: survey), now)
            for address in nodes
            if address not in self._surveys
        ]

    def _plan_recovery(self) -> None:
        self.shuffles.take_pieces(self._surveys)
        self._reset_inventory(self._regrouped())
        tile_sets = [
            (address, TileSet(instance, tuple(tiles.T)))
            for address, held in self._surveys.items()
            for instance, tiles in held.items()
        ]
        for address, tile_set in tile_sets:
            self.inventory.add(address, tile_set)
        # An input that no longer fits the nodes is streamed, and must give up its room.
        for instance in (unloaded := list(filter(self.inventory.knows, self.inventory.streamed))):
            self.inventory.drop(instance)
        self._dispatcher.drop(unloaded)
        self._counters.surveyed(self.inventory.available)
        # A task that was cut short may have finished some of its tiles.
        for _, tile_set in tile_sets:
            self._counters.written(tile_set, is_new=not self._is_resuming)
        # A halted batch is planned again, for the nodes that are left.
        self._group = [stage for stage in self._group if stage.kind is not StageKind.BATCH]
        self._coming = deque(stage for stage in self._group if not stage.makes_tiles)
        if self._stage and not self._stage.makes_tiles:
            self._stage = None
        deficient = deficient_tiles(self.unrolled, self.inventory.available)
        self._recovery_jobs, self._restores = RecoveryJobs(self.history, deficient), []
        for instance, wanted in self.inventory.to_restore().items():
            assert self._uploads.store
            self._restores += self._tasks.loads.restore(instance, wanted, self._uploads.store)
        self._writes.forget_queued()
        self._mode, self._last_surveys, self._surveys = _Mode.RUNNING, self._surveys, {}
        self._hit_counted = self._is_resuming = False
        self._is_recovering = True

    def _reset_inventory(self, layout: Layout) -> None:
        nodes, run = self._dispatcher.nodes.values(), Unrolled(layout, self.history)
        uses_bucket = self._config.policy.uses_bucket
        keepers = sum(uses_bucket or node.role == "primary" for node in nodes)
        streamed = self._config.inputs.streamed(keepers) if self._config.inputs else set()
        self.inventory = Inventory(
            run,
            nodes,
            self._uploads.stored,
            streamed,
            self._writes.delivered,
            uses_bucket,
            self._occupancy.empty,
        )
        self._tasks = TaskMaker(run, self.inventory, nodes, self._config, self._occupancy)
        self._retention = Retention(self.history, self.inventory, self._shortcuts)

    def _regrouped(self) -> Layout:
        nodes, self._refill_layouts = self._dispatcher.nodes.values(), self._refill_layouts - 1
        if self._refill_layouts >= 0 and sum(n.slots for n in nodes) < self._config.full_slots:
            return self._layout
        self._has_grown = False
        return self._splitter.regroup(self._layout, self._dispatcher.size).layout

    def _next_tasks(self, now: float) -> list[Task]:
        if surveys := self._last_surveys:
            self._last_surveys = {}
            return self._tasks.second_copies(surveys)
        if loads := self.shuffles.next_tasks() or self._tasks.regroup_parts():
            return loads
        if restores := self._restores:
            self._restores = []
            return restores
        if self._recovery_jobs:
            instance, wanted, unneeded = self._recovery_jobs.take()
            for each in (unneeded := list(filter(self.inventory.knows, unneeded))):
                self.inventory.drop(each)
            self._free(unneeded)
            return self._tasks.make(instance, wanted)
        self._is_recovering = False
        if self._stage:
            self._end_stage(self._stage)
            self._stage = None
            if not self._dispatcher.is_idle:
                return []
        if not self._coming:
            self._checkpoint_if_due(now)
            self._group = self._after_growth() or self._forced_sync() or self._next_group(now)
            self._coming = deque(self._group)
        if not self._coming:
            self.done = True
            return []
        self._stage = self._coming.popleft()
        self._progress.begin(self._stage)
        job = self._stage.job if self._stage.kind is StageKind.JOB else 0
        self.stopwatch.switch(now, job, self._stage.is_sync)
        self._final_tiles = {}
        if extent := self._stage.extent:
            round_alike = len({node.arithmetic for node in self._dispatcher.nodes.values()}) == 1
            cluster = self._dispatcher.size, round_alike
            return self._batcher.start(extent, self._tasks, self.inventory, *cluster, now)
        if self._stage.is_sync_in_mid_run and self._config.policy.uses_bucket:
            self._uploads.sync(self._stage.instances)
        return tasks_of(self._stage, self._tasks, self._writes, self._config)

    def _next_group(self, now: float) -> list[Stage]:
        most_jobs = math.inf
        if (hit_at := self._config.hit_at) is not None and self.history.template.jobs:
            # The last jobs before a drill's hit run one by one, so that it has results to take.
            most_jobs = self._progress.jobs_until(hit_at) - MAX_UNSYNCED_JOBS
        cluster = self._dispatcher.size, self.node_types.are_alike
        find = partial(self._batcher.find, self._tasks, self.inventory, *cluster, most_jobs, now)
        return self._stages.next_group(find)

    def _after_growth(self) -> list[Stage]:
        if not self._has_grown:
            return []
        self._tasks.run = Unrolled(self._regrouped(), self.history)
        placement, nodes = self._config.inputs, len(self._dispatcher.nodes)
        if not (placement and self._config.policy.uses_bucket) or self.history.is_at_end:
            return []
        inputs = placement.to_load_again(self.unrolled, self.inventory, nodes)
        self.inventory.streamed.difference_update(inputs)
        return [Stage(StageKind.LOAD, inputs)] if inputs else []

    def _forced_sync(self) -> list[Stage]:
        """A sync that bounds what is kept for a recovery, and so how long one can take."""
        kept, run = self._retention.kept_for_recovery(), self._tasks.run
        kept_bytes = sum(run.stored(m).nbytes * len(run.written_layers(m)) for m in kept)
        jobs = self._retention.jobs_at_risk(self._synced_after_batch)
        is_within = jobs < MAX_UNSYNCED_JOBS and kept_bytes <= self._config.recovery_bytes
        if is_within or not jobs or self.history.is_at_end:
            return []
        self.counts.forced_syncs += 1
        return [Stage(StageKind.FORCED_SYNC, self._retention.needed_at_risk())]

    def _end_stage(self, stage: Stage) -> None:
        touched = dict.fromkeys([*stage.instances, *self._uploads.take_newly_stored()])
        if stage.kind is StageKind.JOB:
            self._interruptions = 0
            for instance in stage.instances:
                touched |= dict.fromkeys(self.history.instances[instance].operands.values())
        copies = self._tasks.nodes.has_transient_nodes or self._config.policy.uses_bucket
        if stage.kind is StageKind.SYNC and copies and stage.job not in self.counts.syncs:
            self.counts.syncs.append(stage.job)
        self._free(self._retention.drop_unneeded(touched))

    def _free(self, dropped: list[int]) -> None:
        self._counters.dropped(dropped)
        self._dispatcher.drop(self._uploads.may_free(dropped))

    def _replication_targets(self, node: ClusterNode, is_input: bool) -> ReplicationTargets:
        """An input needs no second copy, since it can be loaded again, unless it is persisted."""
        if node.role != "primary":
            is_redirected = self._mode is _Mode.RUNNING and not self._config.policy.writes_home
            return ReplicationTargets(
                redirect_to=self._tasks.nodes.next_primary() if is_redirected else None
            )
        if is_input and self._config.sinks is not None:
            return ReplicationTargets()
        return ReplicationTargets(self._tasks.nodes.mirrors.get(node.address))
