"""A seeded discrete-event cluster, for what a few cores cannot show.

It drives the real coordinator. Its nodes are the real agents, or phantoms that only note what they
would hold.
"""

import heapq
import math
import random
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from itertools import count
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from cumulon.plans.lowering.template import LoopBlock
from cumulon.plans.resources import ClusterSize, Role
from cumulon.runtime.host import local_machine
from cumulon.runtime.protocol import (
    Batch,
    BatchReport,
    ClusterNode,
    Command,
    Compute,
    Delivered,
    Event,
    Failed,
    Finished,
    FreeTiles,
    ListTiles,
    Load,
    NodeJoined,
    NodeLost,
    NodeNoticed,
    Outcome,
    RemoveNode,
    Restore,
    Sync,
    Tick,
    Write,
)
from cumulon.runtime.routes import Route
from cumulon.runtime.worker.agent import NodeAgent
from cumulon.runtime.worker.mail.bundles import Bundle
from cumulon.runtime.worker.mail.inbox import Wait
from cumulon.runtime.worker.run_tiles import TileUnavailable
from cumulon.tiles.errors import FileError, RunError
from cumulon.tiles.sparse import AnyTile, is_sparse
from cumulon.tiles.store.tile_store import TileKey, TileMemory

TASK_SECONDS = 0.05
TICK_SECONDS = 0.25
FROZEN_SECONDS = 10.0
NOTICE_TASKS = 5
"""A notice comes about so many tasks' time before its loss."""
SLOWDOWN = 1000
HANG_SECONDS = 3600.0
OUTAGE_SECONDS = 20.0
"""The longest time for which the store refuses to read and write."""


class DriverKilled(BaseException):
    pass


class Fault(NamedTuple):
    kind: Literal["kill", "freeze", "slow", "damage", "join", "notice", "outage", "kill driver"]
    node: str = ""
    """Nodes are p0, p1, ... and t0, t1, ...; the letter gives a new one its role."""


class Phantom:
    def __init__(self) -> None:
        self._held: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def answer(self, run: str, command: Command) -> list[Outcome | Delivered]:
        for instance in command.drop:
            self._held.pop(instance, None)
        match command.work:
            case Load(keys=keys) | Sync(reads=keys):
                tiles = np.array(list(keys))
                self._held[int(tiles[0, 0])].append(tiles[:, 1:])
            case Compute(_, piece):
                self._hold(piece.output, piece)
            case Batch(plan, tasks):
                return [Finished(command.attempt, batch=self._go_through(plan, tasks))]
            case ListTiles(instance_count=count):
                for instance in [m for m in self._held if count is not None and m >= count]:
                    del self._held[instance]
                held = {instance: np.concat(tiles) for instance, tiles in self._held.items()}
                return [Finished(command.attempt, held=held)]
        return [Finished(command.attempt)]

    def release(self, run: str, keep: int | None = None) -> None:
        self._held.clear()

    def _hold(self, instance, piece):
        self._held[instance].append(np.insert(piece.block.tiles, 0, piece.layer, 1))

    def _go_through(self, plan, tasks):
        """No loop ever converges."""
        cursor, verdicts, made = plan.cursor.part(plan.extent.positions), [], {}
        for step in plan.extent.walk(cursor):
            if isinstance(step, LoopBlock):
                verdicts += [False] * (step.verdict is not None)
                for instance in cursor.decide(False):
                    self._held[instance].append(np.zeros((1, 3), int))
            else:
                made[cursor.instance_count - 1] = tasks.get(step.job.number, ())
        for instance in filter(cursor.is_needed, made):
            for task in made[instance]:
                self._hold(instance, task.piece)
        ran = {task.piece.job.number for each in made.values() for task in each}
        return BatchReport(verdicts, dict.fromkeys(ran, TASK_SECONDS))


class SimulatedAgent(NodeAgent):
    """A simulated fetch takes the peer's lock while it holds its own, and the slots of a batch are
    real threads. So all nodes share one lock, or two that fetch from each other would deadlock."""

    _tiles_lock = threading.RLock()

    def tiles_of(self, run, working_bytes=0):
        tiles = super().tiles_of(run, working_bytes)
        tiles._lock = self._tiles_lock
        return tiles


class SimulatedLink:
    """Its tiles come in order, each after a delay. A peer that is gone never answers."""

    def __init__(self, simulator, peer, run, batch, crosses):
        self._simulator, self._peer, self._call = simulator, peer, (run, batch, crosses)
        self._waiting, self.ended = deque(), Future()

    def send(self, letter):
        if not isinstance(mail := letter.mail, Bundle):
            mail = [(key, _as_off_the_network(tile)) for key, tile in mail]
        self._waiting.append(mail)
        self._simulator.after_a_message(self._deliver)

    def close(self):
        self._waiting.append(None)
        self._simulator.after_a_message(self._deliver)

    def _deliver(self):
        tiles, (run, batch, crosses) = self._waiting.popleft(), self._call
        if (agent := self._simulator.agents.get(self._peer)) is None:
            return []
        if tiles:
            agent.tiles_of(run).receive_in_batch(batch, tiles, crosses)
        elif not self.ended.cancelled():
            self.ended.set_result(None)
        return self._simulator.go_on_with_batches()


class Simulator:
    """Both the cluster and its session."""

    primary_store_bytes = store_bytes = math.inf

    def __init__(
        self,
        primary: int,
        transient: int,
        slots: int = 1,
        seed: int = 0,
        faults: Mapping[int, Sequence[Fault]] | None = None,
        store_bytes: float = math.inf,
        arithmetic: bool = True,
    ) -> None:
        """`faults` come after so many events, or sooner if no node or no work is left."""
        # Tiles get only their least share of the memory, so `store_bytes` is all their room.
        self.size, self.machine = (
            ClusterSize(primary, transient),
            local_machine(slots, 2**32, 2**32),
        )
        self.agents: dict[str, NodeAgent | Phantom] = {}
        self.events = 0
        self.run = ""
        self.workdir: Path | None = None
        """Damage strikes one of its packs too."""
        self._store_bytes, self._arithmetic = store_bytes, arithmetic
        self._random, self._faults = random.Random(seed), dict(faults or {})
        self._nodes: dict[str, ClusterNode] = {}
        self._slow: set[str] = set()
        self._agenda: list[tuple[float, int, Callable[[], list[Event | Delivered]]]] = []
        self._answers: list[Event | Delivered] = []
        self._order = count()
        self._batches: dict[str, tuple[Callable[[], Wait | Outcome], Wait | None]] = {}
        self._lock = threading.Lock()
        self._now = self._last_event = self.down_until = 0.0
        for address in [f"p{n}" for n in range(primary)] + [f"t{n}" for n in range(transient)]:
            self._add(address)

    @property
    def nodes(self) -> list[ClusterNode]:
        return [self._nodes[address] for address in self.agents]

    def open_session(self, run: str) -> "Simulator":
        self.run = run
        return self

    def now(self) -> float:
        return self._now

    def send(self, command: Command) -> None:
        if isinstance(command.work, RemoveNode):
            self.inflict(Fault("kill", command.node))
            return
        is_slow = command.node in self._slow and isinstance(command.work, Compute | Batch)
        self._after(self._delay() * (SLOWDOWN if is_slow else 1), partial(self._answer, command))

    def next_event(self) -> Event | Delivered:
        while not self._answers:
            due = self.events if self._agenda and self.agents else min(self._faults, default=0)
            for fault in self._faults.pop(due, ()):
                self.inflict(fault)
            if not self._agenda or self._agenda[0][0] > self._now + TICK_SECONDS:
                self._now += TICK_SECONDS
                if self._now - self._last_event > HANG_SECONDS:
                    raise RunError("the simulated run hangs")
                return Tick()
            self._now, _, action = heapq.heappop(self._agenda)
            if answers := action():
                self._answers, self._last_event = answers[::-1], self._now
                self.events += 1
        return self._answers.pop()

    def close(self) -> None:
        self._agenda.clear()
        self._answers.clear()
        self._batches.clear()

    def release(self, run: str, keep: int | None = None) -> None:
        for agent in self.agents.values():
            agent.release(run, keep)

    def kill_transient_nodes(self) -> None:
        for node in self.nodes:
            if node.role == "transient":
                self.inflict(Fault("kill", node.address))

    def inflict(self, fault: Fault) -> None:
        kind, address = fault
        if kind == "join" and address not in self._nodes:
            joined: list[Event | Delivered] = [NodeJoined(self._add(address))]
            self._after(0, lambda: joined)
        elif kind == "kill driver":
            raise DriverKilled
        elif kind == "outage":
            self.down_until = self._now + OUTAGE_SECONDS * self._random.random() ** 3
        elif (agent := self.agents.get(address)) is None:
            return
        elif kind in ("kill", "freeze"):
            del self.agents[address]
            noticed = self._delay() + FROZEN_SECONDS * (kind == "freeze")
            self._after(noticed, lambda: [NodeLost(address)])
        elif kind == "notice":
            seconds = NOTICE_TASKS * self._delay()
            self._after(0, lambda: [NodeNoticed(address, seconds)])
            self._after(seconds, partial(self._reclaim, address))
        elif kind == "slow":
            self._slow.add(address)
        elif kind == "damage" and isinstance(agent, NodeAgent):
            store = agent.tiles_of(self.run).store
            if keys := store.tile_keys():
                store.put(self._random.choice(keys), None, lambda: None)
            if packs := sorted(self.workdir.rglob("*.arrow")) if self.workdir else []:
                self._random.choice(packs).unlink(missing_ok=True)

    def fetch(self, peer: str, run: str, key: TileKey, upstream: str | None) -> Future[AnyTile]:
        result: Future[AnyTile] = Future()
        try:
            if not isinstance(agent := self.agents.get(peer), NodeAgent):
                raise TileUnavailable(f"{peer} is gone")
            tile = agent.tiles_of(run).obtain(key, Route(peer, upstream)).result()
            result.set_result(_as_off_the_network(tile))
        except TileUnavailable as error:
            result.set_exception(error)
        return result

    def push(
        self, peer: str, run: str, key: TileKey, tile: AnyTile, is_first: bool
    ) -> Future[None]:
        if isinstance(agent := self.agents.get(peer), NodeAgent):
            agent.tiles_of(run).receive(key, _as_off_the_network(tile), is_first)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def link(self, peer: str, run: str, batch: int, crosses: bool) -> SimulatedLink:
        return SimulatedLink(self, peer, run, batch, crosses)

    def after_a_message(self, action: Callable[[], list[Event | Delivered]]) -> None:
        """A message counts as an event, so that faults also strike within a batch."""

        def counted() -> list[Event | Delivered]:
            self.events += not (answers := action())
            return answers

        # A node of several slots sends from several threads.
        with self._lock:
            self._after(self._delay() / 10, counted)

    def go_on_with_batches(self) -> list[Event | Delivered]:
        outcomes: list[Event | Delivered] = []
        for address, (advance, step) in list(self._batches.items()):
            while address in self.agents and (step is None or step.is_over()):
                if not isinstance(step := advance(), Wait):
                    outcomes.append(step)
                    del self._batches[address]
                    break
                self._batches[address] = advance, step
        return outcomes

    def _reclaim(self, address: str) -> list[Event | Delivered]:
        self.inflict(Fault("kill", address))
        return []

    def _add(self, address: str) -> ClusterNode:
        role: Role = "primary" if address.startswith("p") else "transient"
        self._nodes[address] = ClusterNode(address, role, self.machine.slots, 0)
        real = self._arithmetic
        space = TileMemory(self._store_bytes)
        self.agents[address] = SimulatedAgent(address, self, space) if real else Phantom()
        return self._nodes[address]

    def _answer(self, command: Command) -> list[Event | Delivered]:
        agent, work = self.agents.get(command.node), command.work
        uses_store = isinstance(work, Restore | Write) or (isinstance(work, Sync) and work.store)
        if agent and uses_store and self._now < self.down_until:
            agent.answer(self.run, command._replace(work=FreeTiles()))
            return [Failed(command.attempt, FileError("the store is down"), is_outage=True)]
        if isinstance(work, Batch) and isinstance(agent, NodeAgent):
            steps = agent.steps(self.run, command)
            self._batches[command.node] = partial(copy_context().run, next, steps), None
            return self.go_on_with_batches()
        return [*agent.answer(self.run, command), *self.go_on_with_batches()] if agent else []

    def _delay(self) -> float:
        return TASK_SECONDS * self._random.expovariate(1)

    def _after(self, seconds: float, action: Callable[[], list[Event | Delivered]]) -> None:
        heapq.heappush(self._agenda, (self._now + seconds, next(self._order), action))


def _as_off_the_network(tile: AnyTile) -> AnyTile:
    """A read-only copy at an odd address."""
    if is_sparse(tile):
        return tile.copy()
    return np.frombuffer(b"\0" + tile.tobytes(), tile.dtype, offset=1).reshape(tile.shape)
