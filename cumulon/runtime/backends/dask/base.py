"""What all clusters of Dask workers have in common."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from cumulon.tiles.errors import BadValueError, real_number

# A local cluster starts its fork server before the driver imports these.
if TYPE_CHECKING:
    from cumulon.runtime.backends.dask.connection import SchedulerConnection
    from cumulon.runtime.backends.dask.session import DaskSession
    from cumulon.runtime.protocol import ClusterNode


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

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def open_session(self, run: str) -> DaskSession:
        from cumulon.runtime.backends.dask.session import DaskSession

        self._require_open()
        return DaskSession(self.connection, run, self._shares_files)

    def release(self, run: str, keep: int | None = None) -> None:
        self.connection.release(run, keep)

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise BadValueError("the cluster is closed")
