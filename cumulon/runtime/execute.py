"""One run of a compiled program on a cluster: checked, laid out and driven to its end."""

import uuid
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Protocol

from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.bounded_evaluation import TileTooLargeError
from cumulon.plans.physical.layout import Layout
from cumulon.plans.physical.tilings import finer_tiling
from cumulon.plans.plan import Plan
from cumulon.plans.time_model.splitter import Splitter
from cumulon.plans.time_model.storage import require_room
from cumulon.runtime.autoscale.autoscaler import Autoscaler
from cumulon.runtime.autoscale.budget_guard import BudgetGuard
from cumulon.runtime.backends.in_process import InProcessCluster
from cumulon.runtime.cluster import Cluster, Reachable, Rented, SingleUseCluster
from cumulon.runtime.durable.manifest import RunIdentity
from cumulon.runtime.durable.node_store import NodeStore
from cumulon.runtime.durable.store import StoreSpec
from cumulon.runtime.durable.workdir import Workdir, emergency_workdir
from cumulon.runtime.options import RunOptions
from cumulon.runtime.outputs import Outputs
from cumulon.runtime.persisted import CLUSTER_OF, Persisted
from cumulon.runtime.preparation import check_drill, choose_layout, store_policy
from cumulon.runtime.scheduler.checkpoints import PeriodicCheckpoints, restore
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.runtime.scheduler.event_loop import FaultInjector, event_loop
from cumulon.runtime.scheduler.job_times import predicted_and_actual
from cumulon.tiles.errors import BadTypeError, BadValueError, warn
from cumulon.tiles.formats.watched import WatchedSource

if TYPE_CHECKING:
    from cumulon.runtime.autoscale.replayer import Replayer


class Observer(Protocol):
    """Looks at a run after each event, and may act on its cluster."""

    def observe(self, coordinator: Coordinator) -> None: ...


class Execution:
    def __init__(
        self,
        template: Template,
        cluster: Cluster | None,
        options: RunOptions,
        identity: RunIdentity | None = None,
        workdir: Workdir | None = None,
    ) -> None:
        """Choose the layout, and refuse what cannot run.

        With an `identity`, a run on rented nodes saves its work before it reaches its limit.
        """
        plan, tile = options.plan, options.tile
        self._options, self._identity, self._workdir = options, identity, workdir
        self._policy = policy = store_policy(options.io_policy, options.storage_primaries, plan)
        self.name = uuid.uuid4().hex
        self.cluster = cluster = _cluster_for(template, cluster)
        machine, size = cluster.machine, cluster.size
        check_drill(options.hit_at, size.transient, options.replay)
        self.layout = choose_layout(template, machine, size, plan, tile, policy).layout
        self._for_speed = plan is None and tile is None and not options.is_drill
        self._splitter = Splitter(template, machine, self._for_speed, policy=policy)
        if options.is_drill and plan is None:
            # The same arithmetic, but a drill shows nothing if all work stays on a primary node.
            self.layout = self._splitter.regroup(self.layout, size).layout
        self._free_bytes = require_room(self.layout, cluster.primary_store_bytes, size.primary)
        self._require_unchanged_files()
        profiles = plan.profiles if plan and plan.profiles else [machine]
        self._profiles = [each.with_slots(min(each.slots, machine.slots)) for each in profiles]
        self._syncs = plan.sync_periods if plan else {}
        self._hit_at = options.hit_at
        self._earlier_hits = self._restarts = 0
        self._replay_stats: dict[str, Any] = {}

    def run(self, outputs: Outputs | None, on_progress: Callable[[float], None]) -> Coordinator:
        """Returns the finished coordinator. Without `outputs`, the output stays on the nodes."""
        cluster, observers = self.cluster, list[Observer]()
        if self._workdir:
            self._workdir.begin(self._as_plan())
        with ExitStack() as stack:
            if replayer := self._replayer():
                stack.callback(replayer.close)
                observers.append(replayer)
            if isinstance(cluster, Rented):
                autoscaler = Autoscaler(cluster, self.layout, self._options.plan, self._policy)
                stack.callback(autoscaler.close)
                observers.append(autoscaler)
            if isinstance(cluster, SingleUseCluster):
                stack.callback(cluster.end_run)
            coordinator = None
            while coordinator is None:
                try:
                    coordinator = self._attempt(outputs, observers, on_progress)
                except TileTooLargeError as error:
                    self._use_smaller_tiles(error.matrix, outputs)
        coordinator.counts.hits += self._earlier_hits
        coordinator.counts.restarts = self._restarts
        if replayer:
            self._replay_stats = {"replay": replayer.summary()}
        warn(*_warnings_of(coordinator))
        return coordinator

    def stats(self, coordinator: Coordinator) -> dict[str, Any]:
        """Counts, and predicted beside actual times."""
        primary, transient = self._profiles[0], self._profiles[-1]
        splitter = Splitter(self.layout.template, primary, self._for_speed, transient, self._policy)
        times = predicted_and_actual(
            coordinator.stopwatch, splitter, self.layout, self.cluster.size, self._syncs
        )
        stats = asdict(coordinator.counts) | times | self._replay_stats
        stats["warnings"] = _warnings_of(coordinator)
        if isinstance(self.cluster, Rented):
            stats["bill"] = self.cluster.bill()
        return stats

    def _attempt(
        self,
        outputs: Outputs | None,
        observers: list[Observer],
        on_progress: Callable[[float], None],
    ) -> Coordinator:
        """Run the present layout, to its end or to a tile that does not fit in memory."""
        cluster, workdir, kept = self.cluster, self._workdir, None
        observers = [*observers, *self._budget_guard()]
        spec = StoreSpec(self._profiles[0].ingress_bytes_per_second)
        store = NodeStore(workdir.store if workdir else None, spec=spec)
        with ExitStack() as stack:
            session = cluster.open_session(self.name)
            stack.callback(session.close)
            stack.callback(lambda: cluster.release(self.name, kept))
            config = self._config(outputs, store)
            if workdir and isinstance(cluster, Reachable) and not _nodes_reach(workdir, cluster):
                restore(cluster, self.name, workdir.store)
                observers.append(PeriodicCheckpoints(cluster, self.name, workdir, config.timing))
                config = replace(config, shared_store=None)
            coordinator = Coordinator(self.layout, session.nodes, self._splitter, config)
            injector = None
            if self._hit_at is not None:
                injector = FaultInjector(cluster, session, self._hit_at)
                check_drill(self._hit_at, len(injector.victims))
            try:
                for _ in event_loop(coordinator, session, store, outputs, injector):
                    on_progress(coordinator.progress)
                    for observer in observers:
                        observer.observe(coordinator)
            except TileTooLargeError:
                if has_fired := bool(injector and injector.has_fired):
                    self._hit_at = None
                self._earlier_hits += max(coordinator.counts.hits, has_fired)
                raise
            self._require_unchanged_files()
            if not outputs:
                (matrix,) = self.layout.template.outputs.values()
                kept = coordinator.history.bound[matrix]
        return coordinator

    def _use_smaller_tiles(self, matrix: int, outputs: Outputs | None) -> None:
        """Prepare to start again as a new run, since stored tiles are never cut again."""
        template, task_bytes = self.layout.template, self.cluster.machine.task_memory_bytes
        tiling = finer_tiling(template, self.layout.tiling, matrix, task_bytes)
        finer = Layout(template, tiling, self.layout.splits)
        self.layout = self._splitter.regroup(finer, self.cluster.size).layout
        self.name = uuid.uuid4().hex
        self._restarts += 1
        if outputs:
            outputs.start_again(self.layout)
        if self._workdir:
            self._workdir.start_again(self._as_plan())

    def _as_plan(self) -> Plan:
        plan = Plan.of(self.layout, self.cluster.machine.name, self.cluster.size, None, self._syncs)
        return replace(
            plan, io_policy=self._policy.io, storage_primaries=self._policy.storage_primaries
        )

    def _config(self, outputs: Outputs | None, store: NodeStore) -> CoordinatorConfig:
        earlier_tiles = store.shared.tile_keys() if store.shared else ()
        return CoordinatorConfig(
            syncs=self._syncs,
            sinks=outputs.on_nodes if outputs else None,
            as_priced=self._options.plan is not None,
            policy=self._policy,
            store_spec=store.spec,
            shared_store=store.shared,
            # Caches and second copies take the other half.
            recovery_bytes=self._free_bytes / 2,
            task_bytes=self.cluster.machine.task_memory_bytes,
            verdicts=store.read_journal(),
            resume_after=max((key.matrix for key in earlier_tiles), default=None),
            timing=self._options.timing,
        )

    def _budget_guard(self) -> list[Observer]:
        cluster, identity = self.cluster, self._identity
        if not (identity and isinstance(cluster, Rented) and isinstance(cluster, Reachable)):
            return []
        if self._workdir:
            return [BudgetGuard(cluster, self.name, nullcontext(self._workdir))]
        workdir = emergency_workdir(self.name, identity, self._as_plan())
        return [BudgetGuard(cluster, self.name, workdir)]

    def _replayer(self) -> "Replayer | None":
        if (replay := self._options.replay) is None:
            return None
        from cumulon.runtime.autoscale.replayer import Replayer
        from cumulon.runtime.backends.dask.local_cluster import LocalCluster  # Loads Dask.

        if not isinstance(self.cluster, LocalCluster):
            raise BadTypeError("a replay needs a cm.LocalCluster")
        return Replayer(replay, self.cluster, self.layout, self._options.plan, self._policy)

    def _require_unchanged_files(self) -> None:
        for leaf in self.layout.template.inputs:
            if isinstance(leaf.source, WatchedSource):
                leaf.source.require_unchanged()


def _nodes_reach(workdir: Workdir, cluster: Reachable) -> bool:
    return not workdir.storage.is_remote and cluster.primaries_see(workdir.storage.folder)


def _warnings_of(coordinator: Coordinator) -> list[str]:
    history, stopped = coordinator.history, "the loop did not converge; it stopped at max_iter"
    return sorted(history.warnings | {f"{origin}: {stopped}" for origin in history.unconverged})


def _cluster_for(template: Template, cluster: Cluster | None) -> Cluster:
    """The one given; otherwise that of a persisted input, or threads of this process."""
    if cluster is not None and not isinstance(cluster, Cluster):
        raise BadTypeError(f"expected a cluster such as cm.LocalCluster(), not {cluster!r}")
    for leaf, matrix in zip(template.inputs, template.matrices, strict=False):
        if isinstance(leaf.source, Persisted):
            if leaf.source not in CLUSTER_OF:
                raise BadValueError(f"the matrix persisted at {matrix.origin} was unpersisted")
            cluster = cluster or CLUSTER_OF[leaf.source]
            if cluster is not CLUSTER_OF[leaf.source]:
                raise BadValueError(
                    f"the matrix persisted at {matrix.origin} is on another cluster"
                )
    return cluster or InProcessCluster()
