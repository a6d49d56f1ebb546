"""The default cluster: one primary node whose slots are threads of this process."""

import os
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue

from cumulon.plans.resources import ClusterSize
from cumulon.runtime import host
from cumulon.runtime.protocol import ClusterNode, Command, Delivered, Outcome
from cumulon.runtime.worker.agent import NodeAgent
from cumulon.runtime.worker.mail.outbox import Link
from cumulon.runtime.worker.run_tiles import TileUnavailable
from cumulon.tiles.kernels.blas_threads import one_blas_thread
from cumulon.tiles.sparse import AnyTile
from cumulon.tiles.store.tile_store import TileKey, TileMemory

_ADDRESS = "this process"


class InProcessCluster:
    def __init__(self) -> None:
        self.size = ClusterSize(1, 0)
        self.machine = host.node_machine(self.size)
        self.primary_store_bytes = self.store_bytes = host.store_bytes(1, self.machine)
        self._agent = NodeAgent(_ADDRESS, _NoPeers(), TileMemory(self.machine.tile_memory_bytes))

    def open_session(self, run: str) -> "_Session":
        return _Session(self._agent, run, self.machine.slots)

    def release(self, run: str, keep: int | None = None) -> None:
        self._agent.release(run, keep)

    def kill_transient_nodes(self) -> None:
        """There are none."""


class _Session:
    def __init__(self, agent: NodeAgent, run: str, slots: int) -> None:
        self.nodes = [ClusterNode(_ADDRESS, "primary", slots, os.getpid())]
        self._agent, self._run = agent, run
        self._done: SimpleQueue[Future[list[Outcome | Delivered]]] = SimpleQueue()
        self._answers: deque[Outcome | Delivered] = deque()
        self._cleanup = ExitStack()
        self._cleanup.enter_context(one_blas_thread())
        self._threads = ThreadPoolExecutor(slots, "cumulon-slot")

    def send(self, command: Command) -> None:
        answering = self._threads.submit(self._agent.answer, self._run, command)
        answering.add_done_callback(self._done.put)

    def next_event(self) -> Outcome | Delivered:
        if not self._answers:
            self._answers += self._done.get().result()
        return self._answers.popleft()

    def now(self) -> float:
        return time.monotonic()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._cleanup.close()


class _NoPeers:
    def fetch(self, peer: str, run: str, key: TileKey, upstream: str | None) -> Future[AnyTile]:
        raise TileUnavailable(f"{peer} is not part of this cluster")

    def push(
        self, peer: str, run: str, key: TileKey, tile: AnyTile, is_first: bool
    ) -> Future[None]:
        raise TileUnavailable(f"{peer} is not part of this cluster")

    def link(self, peer: str, run: str, batch: int, crosses: bool) -> Link:
        raise TileUnavailable(f"{peer} is not part of this cluster")
