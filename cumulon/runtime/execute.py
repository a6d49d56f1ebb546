"""One run of a compiled program on a cluster: checked, laid out and driven to its end."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Protocol

from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.bounded_evaluation import TileTooLargeError
from cumulon.plans.physical.layout import Layout
from cumulon.plans.physical.tilings import finer_tiling
from cumulon.plans.plan import Plan
from cumulon.plans.time_model.splitter import Splitter
from cumulon.runtime.autoscale.autoscaler import Autoscaler
from cumulon.runtime.autoscale.bucket_meter import BucketMeter
from cumulon.runtime.autoscale.budget_guard import BudgetGuard, how_to_resume
from cumulon.runtime.backends.in_process import InProcessCluster
from cumulon.runtime.cluster import Cluster, Rented, SchedulerLost, SelfCleaning, SingleUseCluster
from cumulon.runtime.configuration import coordinator_config
from cumulon.runtime.durable.manifest import RunIdentity
from cumulon.runtime.durable.object_store import ObjectStore
from cumulon.runtime.durable.workdir import Workdir, emergency_workdir, temporary_store
from cumulon.runtime.monitor import Monitor, Rental
from cumulon.runtime.options import RunOptions
from cumulon.runtime.outputs import Outputs
from cumulon.runtime.persisted import CLUSTER_OF, Persisted
from cumulon.runtime.preparation import (
    check_drill,
    checked_room,
    choose_layout,
    store_policy,
)
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.runtime.scheduler.event_loop import FaultInjector, Totals, event_loop
from cumulon.runtime.scheduler.job_times import predicted_and_actual, seconds_per_run
from cumulon.tiles.errors import BadTypeError, BadValueError, RunError, warn
from cumulon.tiles.formats.entries.repeats import RepeatedEntryError
from cumulon.tiles.formats.entries.source import EntrySource
from cumulon.tiles.formats.watched import WatchedFiles

if TYPE_CHECKING:
    from cumulon.runtime.autoscale.replayer import Replayer


class Observer(Protocol):
    """Looks at a run after each event, and may act on its cluster."""

    def observe(self, coordinator: Coordinator) -> None: ...


class Execution:
    monitor: Monitor
    """Set by `run`."""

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
        self.name = uuid.uuid4().hex
        self.cluster = cluster = _cluster_for(template, cluster)
        machine, size = cluster.machine, cluster.size
        self._policy = policy = store_policy(options, size)
        check_drill(options.hit_at, size.transient, options.replay)
        self.layout = choose_layout(template, machine, size, plan, tile, policy).layout
        template = self.layout.template
        self._for_speed = plan is None and tile is None and not options.is_drill
        self._splitter = Splitter(template, machine, self._for_speed, policy=policy)
        if options.is_drill and plan is None:
            # The same arithmetic, but a drill shows nothing if all work stays on a primary node.
            self.layout = self._splitter.regroup(self.layout, size).layout
        store_bytes = cluster.store_bytes if policy.uses_bucket else cluster.primary_store_bytes
        self._room = checked_room(self.layout, options, size, machine, store_bytes)
        self.totals = Totals()
        self._require_unchanged_files()
        if policy.uses_bucket and isinstance(cluster, Rented):
            is_priced = bool(plan and plan.node_pools and plan.policy.uses_bucket)
            cluster.check_store(workdir.shown if workdir else None, is_priced)
        profiles = plan.profiles if plan and plan.profiles else [machine]
        self._profiles = [each.with_slots(min(each.slots, machine.slots)) for each in profiles]
        self._syncs = plan.sync_periods if plan else {}
        self._hit_at = options.hit_at
        self._earlier_hits = self._restarts = 0
        self._scaling_stats: dict[str, Any] = {}
        self.replay_items: dict[str, float] | None = None
        """What a replay's nodes would have cost."""
        self.emergency_workdir: Workdir | None = None
        """The one that a run on rented nodes made, if it was given none and needed one."""

    def run(self, outputs: Outputs | None, on_progress: Callable[[float], None]) -> Coordinator:
        """Returns the finished coordinator. Without `outputs`, the output stays on the nodes."""
        cluster, observers = self.cluster, list[Observer]()
        plan, timing = self._options.plan, self._options.autoscale_timing
        if self._workdir:
            self._workdir.begin(self._as_plan())
        with ExitStack() as stack:
            if replayer := self._replayer():
                stack.callback(replayer.close)
                observers.append(replayer)
            rental: Rental | None = replayer
            if isinstance(cluster, Rented):
                autoscaler = Autoscaler(cluster, self.layout, plan, self._policy, timing)
                stack.callback(autoscaler.close)
                observers.append(autoscaler)
                rental = autoscaler
                self._scaling_stats["replans"] = autoscaler.replanner.records
            if isinstance(cluster, SingleUseCluster):
                stack.callback(cluster.end_run)
            self.monitor = Monitor(
                len(self.layout.template.jobs),
                lambda: seconds_per_run(self._profiled_splitter(), self.layout, cluster.size),
                rental,
                is_resumed=bool(self._workdir and self._workdir.earlier),
            )
            coordinator = None
            while coordinator is None:
                try:
                    coordinator = self._attempt(outputs, observers, on_progress)
                except TileTooLargeError as error:
                    self._use_smaller_tiles(error.matrix, outputs)
                except RepeatedEntryError as error:
                    source = self.layout.template.inputs[error.matrix].source
                    assert isinstance(source, EntrySource)
                    raise source.explained(error) from None
        coordinator.counts.hits += self._earlier_hits
        coordinator.counts.restarts = self._restarts
        if replayer:
            self._scaling_stats["replay"] = replayer.summary()
            self.replay_items = replayer.final_items
        warn(*_warnings_of(coordinator))
        return coordinator

    def stats(self, coordinator: Coordinator) -> dict[str, Any]:
        """Counts, and predicted beside actual times."""
        splitter = self._profiled_splitter()
        times = predicted_and_actual(
            coordinator.stopwatch, splitter, self.layout, self.cluster.size, self._syncs
        )
        stats = asdict(coordinator.counts) | times | self._scaling_stats
        stats["node_types"] = coordinator.node_types.stats()
        stats["mixed_arithmetic"] = len(coordinator.node_types.arithmetics) > 1
        stats["warnings"] = _warnings_of(coordinator)
        if isinstance(self.cluster, Rented):
            stats["bill"] = self.cluster.bill()
        return stats

    def _profiled_splitter(self) -> Splitter:
        primary, transient = self._profiles[0], self._profiles[-1]
        return Splitter(self.layout.template, primary, self._for_speed, transient, self._policy)

    def _attempt(
        self,
        outputs: Outputs | None,
        observers: list[Observer],
        on_progress: Callable[[float], None],
    ) -> Coordinator:
        """Run the present layout, to its end or to a tile that does not fit in memory."""
        cluster, kept = self.cluster, None
        with ExitStack() as stack:
            # These are left last, once no node writes to them.
            store = self._object_store(stack)
            observers = [*observers, *self._budget_guard(stack.enter_context(ExitStack()))]
            if isinstance(cluster, Rented):
                check_seconds = self._options.autoscale_timing.check_seconds
                observers.append(meter := BucketMeter(cluster, self.totals, store, check_seconds))
                stack.callback(meter.close)
            session = cluster.open_session(self.name)
            stack.callback(session.close)
            stack.callback(lambda: cluster.release(self.name, kept))
            is_resumed = self._workdir and self._workdir.earlier
            config = replace(
                coordinator_config(
                    self.layout, cluster, self._options, self._room, self._profiles[0]
                ),
                sinks=outputs.on_nodes if outputs else None,
                object_store=store,
                hit_at=self._hit_at,
                earlier=store.leftovers() if store and is_resumed else None,
            )
            coordinator = Coordinator(self.layout, session.nodes, self._splitter, config)
            injector = None
            if self._hit_at is not None:
                injector = FaultInjector(cluster, session, self._hit_at)
                check_drill(self._hit_at, len(injector.victims))
            try:
                for _ in event_loop(coordinator, session, outputs, injector, self.totals):
                    self.monitor.observe(coordinator, session.now())
                    on_progress(coordinator.progress)
                    if self._workdir:
                        self._workdir.require_not_taken_over()
                    for observer in observers:
                        observer.observe(coordinator)
            except TileTooLargeError:
                if has_fired := bool(injector and injector.has_fired):
                    self._hit_at = None
                self._earlier_hits += max(coordinator.counts.hits, has_fired)
                raise
            except SchedulerLost as error:
                if self._workdir is None:
                    raise
                raise RunError(
                    f"{error}. To keep its saved work, {how_to_resume(self._workdir)}"
                ) from None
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
        cluster, policy = self.cluster, self._policy
        facts = cluster.machine.name, cluster.size, None, self._syncs
        plan = Plan.of(self.layout, *facts, store=policy.store)
        return replace(plan, io_policy=policy.io, storage_primaries=policy.storage_primaries)

    def _object_store(self, stack: ExitStack) -> ObjectStore | None:
        if self._workdir:
            return self._workdir.store
        if not self._policy.uses_bucket:
            return None
        if self._identity and isinstance(self.cluster, Rented):
            # Paid work must outlive a stop at the limit.
            self._workdir = stack.enter_context(self._emergency_workdir(self._identity))
            stack.callback(setattr, self, "_workdir", None)
            return self._workdir.store
        parent = self.cluster.scratch_folder if isinstance(self.cluster, SelfCleaning) else None
        return stack.enter_context(temporary_store(parent))

    @contextmanager
    def _emergency_workdir(self, identity: RunIdentity) -> Iterator[Workdir]:
        with emergency_workdir(self.name, identity, self._as_plan()) as self.emergency_workdir:
            yield self.emergency_workdir

    def _budget_guard(self, stack: ExitStack) -> list[Observer]:
        cluster, identity = self.cluster, self._identity
        if not (identity and isinstance(cluster, Rented)):
            return []
        check_seconds = self._options.autoscale_timing.check_seconds
        if self._workdir:
            # Only then has the cluster checked that its nodes reach it.
            is_direct = self._policy.uses_bucket and self._workdir.store.folder.is_s3
            speed = self._profiles[-1].bucket_speed.node_bytes_per_second if is_direct else 0
            return [BudgetGuard(cluster, nullcontext(self._workdir), stack, check_seconds, speed)]
        return [BudgetGuard(cluster, self._emergency_workdir(identity), stack, check_seconds)]

    def _replayer(self) -> "Replayer | None":
        if (replay := self._options.replay) is None:
            return None
        from cumulon.runtime.autoscale.replayer import Replayer
        from cumulon.runtime.backends.dask.local_cluster import LocalCluster  # Loads Dask.

        if not isinstance(self.cluster, LocalCluster):
            raise BadTypeError("a replay needs a cm.LocalCluster")
        plan, check_seconds = (
            self._options.plan,
            self._options.autoscale_timing.replay_check_seconds,
        )
        return Replayer(replay, self.cluster, self.layout, plan, self._policy, check_seconds)

    def _require_unchanged_files(self) -> None:
        for leaf in self.layout.template.inputs:
            if isinstance(leaf.source, WatchedFiles):
                leaf.source.require_unchanged()


def _warnings_of(coordinator: Coordinator) -> list[str]:
    history, stopped = coordinator.history, "the loop did not converge; it stopped at max_iter"
    found = sorted(history.warnings | {f"{origin}: {stopped}" for origin in history.unconverged})
    found += (warning for each in coordinator.shuffles.values() for warning in each.warnings)
    if len(arithmetics := coordinator.node_types.arithmetics) > 1:
        found.append(
            "the nodes do not all round alike, so another run may differ from this one in its "
            f"last bits. Some have {'; others '.join(arithmetics)}"
        )
    return found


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
