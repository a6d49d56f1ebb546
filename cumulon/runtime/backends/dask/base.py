"""What all clusters of Dask workers have in common."""

import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from cumulon.runtime.backends.dask.connection import SchedulerConnection
from cumulon.runtime.backends.dask.file_access import FileAccessProbe
from cumulon.runtime.backends.dask.session import DaskSession
from cumulon.runtime.protocol import ClusterNode
from cumulon.runtime.worker.run_tiles import TileUnavailable
from cumulon.tiles.errors import BadValueError, real_number
from cumulon.tiles.sparse import AnyTile, in_standard_layout
from cumulon.tiles.store.tile_store import TileKey


class DaskCluster:
    connection: SchedulerConnection
    _shares_files = False

    def __init__(self, frozen_after: float) -> None:
        self._frozen_seconds = real_number("frozen_after, in seconds,", frozen_after, 1)
        self._cleanup = ExitStack()
        # Also at exit, or when the cluster is no longer referenced.
        self._finalizer = weakref.finalize(self, self._cleanup.close)

    @property
    def nodes(self) -> list[ClusterNode]:
        """The living nodes, each with its `role` and `pid`."""
        nodes = [facts.node for facts in list(self.connection.membership.nodes.values())]
        return sorted(nodes, key=lambda node: node.role) if self._finalizer.alive else []

    @property
    def has_notice(self) -> bool:
        return any(
            node in self.connection.membership.nodes
            for node in list(self.connection.membership.noticed)
        )

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def open_session(self, run: str) -> DaskSession:
        self._require_open()
        return DaskSession(self.connection, run, self._shares_files)

    def release(self, run: str, keep: int | None = None) -> None:
        self.connection.release(run, keep)

    def primaries_see(self, folder: Path) -> bool:
        file_access = FileAccessProbe(self.connection.workers)
        primaries = (node.address for node in self.nodes if node.role == "primary")
        try:
            return self._shares_files or all(
                self.connection.answer(node, file_access.sees_folder(node, folder))
                for node in primaries
            )
        except TileUnavailable:
            return False

    def pull(self, node: str, run: str, key: TileKey) -> AnyTile:
        return in_standard_layout(
            self.connection.answer(node, self.connection.workers.pull(node, run, key))
        )

    def push(self, node: str, run: str, key: TileKey, tile: AnyTile) -> None:
        self.connection.answer(node, self.connection.workers.push(node, run, key, tile))

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise BadValueError("the cluster is closed")
