"""One run of a template on a cluster: checked, laid out and driven."""

import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.bounded_evaluation import TileTooLargeError
from cumulon.plans.physical.layout import Layout
from cumulon.plans.physical.store_policy import USUAL_POLICY, StorePolicy
from cumulon.plans.physical.tilings import finer_tiling
from cumulon.plans.plan import Plan
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.plans.time_model.splitter import Splitter
from cumulon.plans.time_model.storage import require_room
from cumulon.runtime.autoscale.autoscaler import Autoscaler
from cumulon.runtime.autoscale.budget_guard import BudgetGuard
from cumulon.runtime.autoscale.replay import Replay
from cumulon.runtime.backends.in_process import InProcessCluster
from cumulon.runtime.cluster import Cluster, Reachable, Rented, SingleUse
from cumulon.runtime.durable.workdir import Workdir
from cumulon.runtime.outputs import Outputs
from cumulon.runtime.persisted import HOMES, Persisted
from cumulon.runtime.preparation import check_drill, choose_layout
from cumulon.runtime.scheduler.checkpoints import Checkpoints
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.runtime.scheduler.event_loop import FaultInjector, drive
from cumulon.runtime.scheduler.job_times import compare
from cumulon.tiles.errors import BadTypeError, BadValueError
from cumulon.tiles.formats.watched import WatchedSource

if TYPE_CHECKING:
    from cumulon.runtime.autoscale.replayer import Replayer

Observer = Callable[[Coordinator], None]


class Execution:
    def __init__(
        self,
        template: Template,
        cluster: Cluster | None,
        plan: Plan | None,
        tile: int | None,
        hit_at: float | None = None,
        policy: StorePolicy = USUAL_POLICY,
        replay: Replay | None = None,
    ) -> None:
        is_drill, self._hit_at, self._policy = hit_at is not None or bool(replay), hit_at, policy
        self.name = uuid.uuid4().hex
        self.cluster = cluster = _cluster_for(template, cluster)
        check_drill(hit_at, cluster.size.transient, replay)
        self.layout = choose_layout(
            template, cluster.machine, cluster.size, plan, tile, policy
        ).layout
        self._profiles = _profiles(cluster.machine, plan)
        self._syncs = plan.sync_periods if plan else {}
        self._splitter: Splitter | None = None
        self._for_speed = plan is None and tile is None and not is_drill
        if is_drill and plan is None:
            # The same arithmetic, but a drill shows nothing if all work stays on a primary node.
            self.layout = self._regroup(cluster.size)
        self._free_bytes = require_room(
            self.layout, cluster.primary_store_bytes, cluster.size.primary
        )
        self._require_unchanged_files()
        self._replay, self._plan = replay, plan
        self._replayed: dict[str, Any] = {}
        self._earlier_hits = 0

    def as_plan(self) -> Plan:
        plan = Plan.of(self.layout, self.cluster.machine.name, self.cluster.size, None, self._syncs)
        return replace(
            plan, io_policy=self._policy.io, storage_primaries=self._policy.storage_primaries
        )

    def carry_out(
        self,
        outputs: Outputs | None,
        on_progress: Callable[[float], None],
        workdir: Workdir | None = None,
        workdir_for_a_stop: Callable[[], Workdir] | None = None,
    ) -> Coordinator:
        """Without `outputs`, the program's one output stays on the cluster."""
        cluster = self.cluster
        observers: list[Observer] = [lambda run: on_progress(run.progress)]
        with ExitStack() as stack:
            if replayer := self._replayer():
                stack.callback(replayer.close)
                observers.append(replayer.observe)
            if isinstance(cluster, Rented):
                steward = Autoscaler(cluster, self.layout, self._plan, self._policy)
                stack.callback(steward.close)
                observers.append(steward.observe)
            if isinstance(cluster, SingleUse):
                stack.callback(cluster.end_run)
            for restarts in count():
                try:
                    coordinator = self._attempt(outputs, observers, workdir, workdir_for_a_stop)
                except TileTooLargeError as error:
                    self._cut_finer(error.matrix, outputs, workdir)
                else:
                    coordinator.counts.hits += self._earlier_hits
                    coordinator.counts.restarts = restarts
                    break
        self._replayed = {"replay": replayer.summary()} if replayer else {}
        return coordinator

    def _attempt(
        self,
        outputs: Outputs | None,
        observers: list[Observer],
        workdir: Workdir | None,
        workdir_for_a_stop: Callable[[], Workdir] | None,
    ) -> Coordinator:
        cluster, kept, observers = self.cluster, None, list(observers)
        if isinstance(cluster, Rented) and isinstance(cluster, Reachable) and workdir_for_a_stop:
            checkpoints = Checkpoints(cluster, self.name)
            observers.append(BudgetGuard(cluster, checkpoints, workdir_for_a_stop).observe)
        with ExitStack() as stack:
            session = cluster.open_session(self.name)
            stack.callback(session.close)
            stack.callback(lambda: cluster.release(self.name, kept))
            orders = self._orders(outputs, workdir)
            if workdir and isinstance(cluster, Reachable) and not _is_in_reach(workdir, cluster):
                (checkpoints := Checkpoints(cluster, self.name)).restore(workdir)
                observers.append(partial(checkpoints.save_if_due, workdir))
                orders = replace(orders, tile_folder=None)
            coordinator = Coordinator(self.layout, session.nodes, self._regroup, orders)
            history = coordinator.history
            drill = None if self._hit_at is None else FaultInjector(cluster, session, self._hit_at)
            on_output = partial(outputs.put, history) if outputs else lambda _: None
            try:
                drive(coordinator, session, on_output, observers, drill, workdir)
            except TileTooLargeError:
                if drill and drill.has_struck:
                    self._hit_at = None
                self._earlier_hits += max(coordinator.counts.hits, bool(drill and drill.has_struck))
                raise
            self._require_unchanged_files()
            if not outputs:
                (kept,) = (history.bound[matrix] for matrix in history.template.outputs.values())
        return coordinator

    def _cut_finer(self, matrix: int, outputs: Outputs | None, workdir: Workdir | None) -> None:
        """Prepare to start again, as a new run, since stored tiles are never cut again."""
        layout, task_bytes = self.layout, self.cluster.machine.task_memory_bytes
        tiling = finer_tiling(layout.template, layout.tiling, matrix, task_bytes)
        self.layout = Layout(layout.template, tiling, layout.splits)
        self.layout, self.name = self._regroup(self.cluster.size), uuid.uuid4().hex
        if outputs:
            outputs.start_again(self.layout)
        if workdir:
            workdir.start_again(self.as_plan())

    def times(self, coordinator: Coordinator) -> dict[str, Any]:
        """Predicted beside actual, and in a replay the history's."""
        primary, transient = self._profiles[0], self._profiles[-1]
        splitter = Splitter(self.layout.template, primary, self._for_speed, transient, self._policy)
        stopwatch, size = coordinator.stopwatch, self.cluster.size
        return compare(stopwatch, splitter, self.layout, size, self._syncs) | self._replayed

    def _orders(self, outputs: Outputs | None, workdir: Workdir | None) -> CoordinatorConfig:
        return CoordinatorConfig(
            syncs=self._syncs,
            sinks=outputs.on_nodes if outputs else None,
            as_priced=self._plan is not None,
            policy=self._policy,
            tile_folder=workdir.tiles if workdir else None,
            # Caches and second copies take the other half.
            spare_bytes=self._free_bytes / 2,
            task_bytes=self.cluster.machine.task_memory_bytes,
            verdicts=workdir.verdicts if workdir else (),
            resume_after=workdir.last_instance if workdir else None,
            ingress_bytes_per_second=self._profiles[0].ingress_bytes_per_second,
        )

    def _replayer(self) -> "Replayer | None":
        if self._replay is None:
            return None
        from cumulon.runtime.autoscale.replayer import Replayer
        from cumulon.runtime.backends.dask.local_cluster import LocalCluster  # Loads Dask.

        if not isinstance(self.cluster, LocalCluster):
            raise BadTypeError("a replay needs a cm.LocalCluster")
        return Replayer(self._replay, self.cluster, self.layout, self._plan, self._policy)

    def _regroup(self, size: ClusterSize) -> Layout:
        if self._splitter is None:
            template, machine = self.layout.template, self.cluster.machine
            self._splitter = Splitter(template, machine, self._for_speed, policy=self._policy)
        return self._splitter.regroup(self.layout, size).layout

    def _require_unchanged_files(self) -> None:
        for leaf in self.layout.template.inputs:
            if isinstance(leaf.source, WatchedSource):
                leaf.source.require_unchanged()


def _is_in_reach(workdir: Workdir, cluster: Reachable) -> bool:
    return not workdir.is_remote and cluster.primaries_see(workdir.folder)


def _profiles(machine: Machine, plan: Plan | None) -> list[Machine]:
    """The plan's, with no more cores than the nodes have; without one, the cluster's own."""
    profiles = plan.profiles if plan and plan.profiles else [machine]
    return [each.with_slots(min(each.slots, machine.slots)) for each in profiles]


def _cluster_for(template: Template, cluster: Cluster | None) -> Cluster:
    """The one given; otherwise that of a persisted input, or an embedded one."""
    if cluster is not None and not isinstance(cluster, Cluster):
        raise BadTypeError(f"expected a cluster such as cm.LocalCluster(), not {cluster!r}")
    for leaf, matrix in zip(template.inputs, template.matrices, strict=False):
        if isinstance(leaf.source, Persisted):
            if leaf.source not in HOMES:
                raise BadValueError(f"the matrix persisted at {matrix.origin} was unpersisted")
            cluster = cluster or HOMES[leaf.source]
            if cluster is not HOMES[leaf.source]:
                raise BadValueError(
                    f"the matrix persisted at {matrix.origin} is on another cluster"
                )
    return cluster or InProcessCluster()
