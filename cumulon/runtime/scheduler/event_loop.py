"""The loop that connects a coordinator to a cluster."""

from collections.abc import Callable, Sequence

from cumulon.runtime.cluster import Cluster, Session
from cumulon.runtime.durable.workdir import Workdir
from cumulon.runtime.preparation import check_drill
from cumulon.runtime.protocol import Delivered, NodeLost
from cumulon.runtime.scheduler.coordinator import Coordinator


class FaultInjector:
    """Kills the transient nodes at a share of the run. It tells the coordinator nothing."""

    def __init__(self, cluster: Cluster, session: Session, hit_at: float) -> None:
        self._cluster, self._hit_at, self.has_struck = cluster, hit_at, False
        self.unnoticed = {node.address for node in session.nodes if node.role == "transient"}
        check_drill(hit_at, len(self.unnoticed))

    def observe(self, progress: float) -> None:
        if not self.has_struck and progress >= self._hit_at:
            self._cluster.kill_transient_nodes()
            self.has_struck = True


def drive(
    coordinator: Coordinator,
    session: Session,
    on_output: Callable[[Delivered], None],
    observers: Sequence[Callable[[Coordinator], None]],
    drill: FaultInjector | None = None,
    workdir: Workdir | None = None,
) -> None:
    commands = coordinator.start(session.now())
    while True:
        for command in commands:
            session.send(command)
        for observe in observers:
            observe(coordinator)
        if drill:
            drill.observe(coordinator.progress)
        # A short run can end before word of the drill arrives, and should still count the hit.
        if coordinator.done and not (drill and drill.unnoticed):
            return
        while isinstance(event := session.next_event(), Delivered):
            on_output(event)
        if isinstance(event, NodeLost) and drill:
            drill.unnoticed.discard(event.node)
        commands = coordinator.handle(event, session.now())
        if workdir:
            workdir.note(coordinator.verdicts)
