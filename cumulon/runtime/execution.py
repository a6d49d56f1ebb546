"""One run of a template on a cluster: checked, laid out and driven."""

import uuid
from collections.abc import Callable
from functools import partial

from cumulon.optimizer.splitting import ClusterSize, Splitter
from cumulon.optimizer.storage import require_room
from cumulon.plans.layout import Layout
from cumulon.plans.plan import Plan
from cumulon.plans.template import Template
from cumulon.runtime.cluster import Cluster
from cumulon.runtime.coordinator import Coordinator, Orders
from cumulon.runtime.driver import Drill, drive
from cumulon.runtime.embedded import EmbeddedCluster
from cumulon.runtime.outputs import Outputs
from cumulon.runtime.persisted import HOMES, Persisted
from cumulon.runtime.preparation import choose_layout
from cumulon.runtime.workdir import Workdir
from cumulon.tiles.errors import BadTypeError, BadValueError
from cumulon.tiles.formats.watched import WatchedSource


class Execution:
    def __init__(
        self,
        template: Template,
        cluster: Cluster | None,
        plan: Plan | None,
        tile: int | None,
        is_drill: bool = False,
    ) -> None:
        self.name = uuid.uuid4().hex
        self.cluster = cluster = _cluster_for(template, cluster)
        self.layout = choose_layout(template, cluster.machine, cluster.size, plan, tile).layout
        self._syncs = {job: plan.sync_every.get(job, 1) for job in plan.syncs} if plan else {}
        self._is_planned = plan is not None
        self._splitter: Splitter | None = None
        self._for_speed = plan is None and tile is None and not is_drill
        if is_drill and plan is None:
            # The same arithmetic, but a drill shows nothing if all work stays on a primary node.
            self.layout = self._regroup(cluster.size)
        self._free_bytes = require_room(
            self.layout, cluster.primary_store_bytes, cluster.size.primary
        )
        self._require_unchanged_files()

    def as_plan(self) -> Plan:
        return Plan.of(self.layout, self.cluster.machine.name, self.cluster.size, None, self._syncs)

    def carry_out(
        self,
        outputs: Outputs | None,
        on_progress: Callable[[float], None],
        hit_at: float | None = None,
        workdir: Workdir | None = None,
    ) -> Coordinator:
        """Without `outputs`, the program's one output stays on the cluster."""
        orders = Orders(
            syncs=self._syncs,
            sinks=outputs.on_nodes if outputs else None,
            as_priced=self._is_planned,
            tile_folder=workdir.tiles if workdir else None,
            # Caches and second copies take the other half.
            spare_bytes=self._free_bytes / 2,
            verdicts=workdir.verdicts if workdir else (),
            resume_after=workdir.last_instance if workdir else None,
        )
        session, kept = self.cluster.open_session(self.name), None
        try:
            coordinator = Coordinator(self.layout, session.nodes, self._regroup, orders)
            history = coordinator.history
            drill = None if hit_at is None else Drill(self.cluster, session, hit_at)
            on_output = partial(outputs.put, history) if outputs else lambda _: None
            drive(coordinator, session, on_output, on_progress, drill, workdir)
            self._require_unchanged_files()
            if not outputs:
                (kept,) = (history.bound[matrix] for matrix in history.template.outputs.values())
        finally:
            self.cluster.release(self.name, kept)
            session.close()
        return coordinator

    def _regroup(self, size: ClusterSize) -> Layout:
        if self._splitter is None:
            template, machine = self.layout.template, self.cluster.machine
            self._splitter = Splitter(template, machine, for_speed=self._for_speed)
        return self._splitter.regroup(self.layout, size).layout

    def _require_unchanged_files(self) -> None:
        for leaf in self.layout.template.inputs:
            if isinstance(leaf.source, WatchedSource):
                leaf.source.require_unchanged()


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
    return cluster or EmbeddedCluster()
