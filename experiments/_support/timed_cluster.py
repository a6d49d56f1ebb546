"""Simulated nodes with a clock each, which run the real code of a batch on stand-in tiles.

A node has one core, which its messages and tasks share. Bytes travel at no cost, so all the time
beyond the tasks' own is coordination.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from cumulon.plans.physical.layout import Layout
from cumulon.runtime.backends.dask.transport.frames import MAX_COPIED_BYTES
from cumulon.runtime.protocol import Batch, Command, Finished, JobBlock, ReplicationTargets
from cumulon.runtime.routes import ReadAgain, RouteMap
from cumulon.runtime.worker.batches.batch_run import BatchRun
from cumulon.runtime.worker.mail.bundles import Bundle
from cumulon.runtime.worker.mail.inbox import Wait
from cumulon.runtime.worker.mail.outbox import Letter
from cumulon.runtime.worker.run_tiles import RunTiles
from cumulon.tiles.store.tile_store import WHOLE, TileKey, TileMemory
from experiments._support.message_costs import MessageCosts

_NOT_CONVERGED = np.zeros((1, 1), bool)


class TimedNodes:
    def __init__(
        self,
        layout: Layout,
        costs: MessageCosts,
        latency_seconds: float,
        task_seconds: Callable[[JobBlock], float],
    ) -> None:
        self._layout, self._costs, self._latency_seconds = layout, costs, latency_seconds
        self._task_seconds = task_seconds
        self.messages = 0
        self._clocks = defaultdict[str, float](float)
        self._loop_clocks = defaultdict[str, float](float)
        self._tiles: dict[str, RunTiles] = {}
        self._runs: dict[str, tuple[int, BatchRun, Iterator[Wait], Wait | None]] = {}
        self._agenda: list[tuple[float, int, str, Callable[[], None]]] = []
        self._order, self._here = count(), ""
        self._tile_bytes: dict[int, float] = {}
        self._fetches_again: dict[tuple[str, int, int, int, int], int] = {}
        self._ended: list[tuple[float, Finished]] = []

    def run(self, commands: list[tuple[float, Command]]) -> list[tuple[float, Finished]]:
        """A whole batch, from the times at which its commands were sent to those of its answers."""
        self._ended = []
        for sent, command in commands:
            self._at(sent, command.node, partial(self._begin, command))
        while self._agenda:
            due, _, self._here, action = heapq.heappop(self._agenda)
            self._receive(due, action)
            self._go_on()
        assert not self._runs
        return sorted(self._ended, key=lambda pair: pair[0])

    def link(self, peer: str, run: str, batch: int, crosses: bool) -> "_Link":
        self._spend(self._costs.small_message)
        return _Link(self, self._here, peer, batch)

    def post(self, peer: str, letter: Letter, action: Callable[[RunTiles], None]) -> None:
        if isinstance(mail := letter.mail, Bundle):
            is_large, tile_seconds = False, len(mail.places) * self._costs.bundled_tile
        else:
            is_large = any(self._tile_bytes[key.matrix] > MAX_COPIED_BYTES for key, _ in mail[:1])
            tile_seconds = 0 if is_large else len(mail) * self._costs.tile
        messages = len(mail) if is_large else 1
        seconds = messages * (self._costs.large_message if is_large else self._costs.small_message)
        self.messages += messages
        self._spend(seconds)

        def arrive() -> None:
            self._spend(seconds + tile_seconds)
            action(self._tiles_of(peer))

        self._at(self._clocks[self._here], peer, arrive)

    def _receive(self, due: float, action: Callable[[], None]) -> None:
        """The event loop interrupts a task under way, which then ends so much later."""
        node, busy_until = self._here, self._clocks[self._here]
        self._clocks[node] = started = max(self._loop_clocks[node], due)
        action()
        self._loop_clocks[node] = self._clocks[node]
        self._clocks[node] += max(busy_until - started, 0)

    def _at(self, sent: float, node: str, action: Callable[[], None]) -> None:
        heapq.heappush(
            self._agenda, (sent + self._latency_seconds, next(self._order), node, action)
        )

    def _spend(self, seconds: float) -> None:
        self._clocks[self._here] += seconds

    def _tiles_of(self, node: str) -> RunTiles:
        if node not in self._tiles:
            peers: Any = self
            self._tiles[node] = RunTiles(node, "run", peers, TileMemory(), None)
        return self._tiles[node]

    def _begin(self, command: Command) -> None:
        assert isinstance(command.work, Batch)
        self._spend(self._costs.command_on_node)
        run = BatchRun(self._here, self._tiles_of(self._here), command.work, self._compute)
        self._runs[self._here] = command.attempt, run, run.steps(ReplicationTargets()), None

    def _go_on(self) -> None:
        if self._here not in self._runs:
            return
        attempt, run, steps, wait = self._runs[self._here]
        while wait is None or wait.is_over():
            if (wait := next(steps, None)) is None:
                del self._runs[self._here]
                answered = self._clocks[self._here] + self._latency_seconds
                self._ended.append((answered, Finished(attempt, batch=run.report())))
                return
        self._runs[self._here] = attempt, run, steps, wait

    def _compute(self, piece: JobBlock) -> None:
        self._spend(self._task_seconds(piece) + self._costs.task)
        for routes in (each for maps in piece.reads.values() for each in maps):
            if isinstance(routes, ReadAgain) and isinstance(earlier := routes.routes, RouteMap):
                self._fetch(piece.job.number, earlier)
        tiles, nbytes = self._layout.extent(piece.job.output)
        self._tile_bytes[piece.output] = nbytes / tiles
        for index in piece.block.tiles:
            key = TileKey(piece.output, piece.layer, *index)
            self._tiles[self._here].store.put(key, _NOT_CONVERGED)

    def _fetch(self, job: int, routes: RouteMap) -> None:
        """An earlier tile on another node takes a call. The node may keep it if it is whole."""
        name = self._here, job, routes.instance, routes.top, routes.left
        if (fetches := self._fetches_again.get(name)) is None:
            holders = routes.holders.max(axis=0)
            is_remote = (holders >= 0) & (holders != routes.addresses.index(self._here))
            fetches = int(is_remote.sum())
            is_remote[WHOLE] &= routes.instance not in self._tiles[self._here].store.spares
            self._fetches_again[name] = int(is_remote.sum())
        self._spend(fetches * self._costs.command_on_node)
        self.messages += 2 * fetches


class _Link:
    def __init__(self, nodes: TimedNodes, sender: str, peer: str, batch: int) -> None:
        self._nodes, self._sender, self._peer, self._batch = nodes, sender, peer, batch
        self.ended: Future[None] = Future()

    def send(self, letter: Letter) -> None:
        self._nodes.post(self._peer, letter, lambda to: to.inbox.receive(self._batch, letter.mail))

    def close(self) -> None:
        def answer(_: RunTiles) -> None:
            self._nodes.post(self._sender, Letter([]), lambda _: self.ended.set_result(None))

        self._nodes.post(self._peer, Letter([]), answer)
