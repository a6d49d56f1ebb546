"""The loop that connects a coordinator to a cluster."""

from collections.abc import Iterator

from cumulon.runtime.cluster import Cluster, Session
from cumulon.runtime.durable.store import DurableStore
from cumulon.runtime.outputs import Outputs
from cumulon.runtime.protocol import Delivered, NodeLost
from cumulon.runtime.scheduler.coordinator import Coordinator


class FaultInjector:
    """Kills the transient nodes at a share of the run. It tells the coordinator nothing."""

    def __init__(self, cluster: Cluster, session: Session, hit_at: float) -> None:
        self._cluster, self._hit_at, self.has_fired = cluster, hit_at, False
        self.victims = {node.address for node in session.nodes if node.role == "transient"}
        """The nodes whose loss has not yet been reported."""

    def fire_if_due(self, progress: float) -> None:
        if not self.has_fired and progress >= self._hit_at:
            self._cluster.kill_transient_nodes()
            self.has_fired = True


def event_loop(
    coordinator: Coordinator,
    session: Session,
    store: DurableStore,
    outputs: Outputs | None,
    injector: FaultInjector | None,
) -> Iterator[None]:
    """Run to the end. It yields after each event, once the resulting commands are sent."""
    journaled = len(coordinator.verdicts)
    commands = coordinator.start(session.now())
    while True:
        for command in commands:
            session.send(command)
        yield
        if injector:
            injector.fire_if_due(coordinator.progress)
        # A short run can end before the kills are reported, and should still count the hit.
        if coordinator.done and not (injector and injector.victims):
            return
        while isinstance(event := session.next_event(), Delivered):
            if outputs:
                outputs.put(coordinator.history, event)
        if isinstance(event, NodeLost) and injector:
            injector.victims.discard(event.node)
        commands = coordinator.handle(event, session.now())
        if new := coordinator.verdicts[journaled:]:
            store.append_journal(new)
            journaled += len(new)
