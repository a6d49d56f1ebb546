"""The loop that connects a coordinator to a cluster."""

from collections.abc import Callable

from cumulon.runtime.cluster import Cluster, Session
from cumulon.runtime.coordinator import Coordinator
from cumulon.runtime.messages import Finished, NodeLost
from cumulon.runtime.preparation import check_drill
from cumulon.tiles.grid import Tile
from cumulon.tiles.store import TileKey


class Drill:
    """Kills the transient nodes at a share of the run. It tells the coordinator nothing."""

    def __init__(self, cluster: Cluster, session: Session, hit_at: float) -> None:
        self._kill: Callable[[], None] | None = cluster.kill_transient_nodes
        self._hit_at = hit_at
        self.unnoticed = {node.address for node in session.nodes if node.role == "transient"}
        check_drill(hit_at, len(self.unnoticed))

    def observe(self, progress: float) -> None:
        if self._kill and progress >= self._hit_at:
            self._kill()
            self._kill = None


def drive(
    coordinator: Coordinator,
    session: Session,
    on_tile: Callable[[TileKey, Tile], None],
    on_progress: Callable[[float], None],
    drill: Drill | None = None,
) -> None:
    commands = coordinator.start()
    tiles: dict[TileKey, Tile] = {}
    while True:
        for command in commands:
            session.send(command)
        # After the commands, so that the nodes work while the driver copies.
        while tiles:
            on_tile(*tiles.popitem())
        on_progress(coordinator.progress)
        if drill:
            drill.observe(coordinator.progress)
        # A short run can end before word of the drill arrives, and should still count the hit.
        if coordinator.done and not (drill and drill.unnoticed):
            return
        event = session.next_event()
        if isinstance(event, Finished):
            tiles = event.tiles
        elif isinstance(event, NodeLost) and drill:
            drill.unnoticed.discard(event.node)
        commands = coordinator.handle(event)
