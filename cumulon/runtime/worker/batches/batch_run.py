"""Runs a node's tasks in a batch, each once its tiles are there.

It frees each result as soon as no later job reads it. So a batch counts only as a whole: one that
is halted is run again, from the tiles that it began with.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from itertools import chain, product

from cachetools import LRUCache

from cumulon.plans.lowering.jobs import Job
from cumulon.plans.lowering.template import LoopBlock
from cumulon.plans.physical.layout import Block
from cumulon.plans.physical.run_history import Instance
from cumulon.runtime.protocol import (
    Batch,
    BatchRead,
    BatchReport,
    BatchTask,
    JobBlock,
    ReplicationTargets,
)
from cumulon.runtime.routes import HeldHere, ReadAgain, Routes, find_read
from cumulon.runtime.worker.batches.exchange import Place, Sending, awaited_by, sent_by
from cumulon.runtime.worker.batches.relays import Relays, branch_of, uses_tree
from cumulon.runtime.worker.compute_task import start_read
from cumulon.runtime.worker.mail.inbox import Wait
from cumulon.runtime.worker.mail.outbox import FULL_LETTER_BYTES, Link, Outbox, in_letters
from cumulon.runtime.worker.run_tiles import RunTiles, TileUnavailable
from cumulon.tiles.grid import Index
from cumulon.tiles.sparse import AnyTile
from cumulon.tiles.store.tile_store import WHOLE, TileKey

_ONLY_TILE = slice(0, 1), slice(0, 1)


class BatchRun:
    def __init__(
        self, address: str, tiles: RunTiles, batch: Batch, compute: Callable[[JobBlock], object]
    ) -> None:
        self._batch, self._plan, self._tiles, self._compute = batch, batch.plan, tiles, compute
        self._address, self._node = address, batch.plan.nodes.index(address)
        self._cursor = batch.plan.cursor.part(batch.plan.extent.positions)
        self._outbox = Outbox(self._open_link, tiles.inbox.wake)
        self._made: dict[int, int] = {}
        """The template's matrix of each instance that the batch has made and still needs."""
        self._awaited: dict[tuple[int, int], frozenset[Place]] = {}
        self._earlier: dict[tuple[int, int], Routes] = {}
        self._relays = Relays(tiles, batch.plan.number, self._outbox.send)
        in_trees = {m: each for m, each in self._plan.outputs.items() if uses_tree(each)}
        self._branches = {m: branch_of(self._node, each) for m, each in in_trees.items()}
        self._sent: dict[tuple[int, int], list[Sending]] = {}
        self._recent: dict[tuple[int, int], tuple[int, LRUCache[Index, AnyTile]]] = {}
        self._verdicts: list[bool] = []
        self._done: list[tuple[Job, Block, float]] = []
        """Each task, and its seconds."""

    def steps(self, targets: ReplicationTargets) -> Iterator[Wait]:
        cursor, inbox, number = self._cursor, self._tiles.inbox, self._plan.number
        inbox.listen(number, self._relays.go_on)
        try:
            with ThreadPoolExecutor(self._batch.slots, "cumulon-batch") as slots:
                for step in self._plan.extent.walk(cursor):
                    self._require_running()
                    if isinstance(step, LoopBlock):
                        yield from self._decide(step)
                    else:
                        yield from self._run_job(step, slots)
                    yield from self._free_unneeded()
            yield from self._until(lambda: not self._relays)
            self._outbox.close()
            self._fetch_promised_copies()
            if targets.mirror:
                self._mirror_results(targets)
            yield from self._until(lambda: self._outbox.has_ended)
            self._outbox.confirm()
        finally:
            self._outbox.abandon()
            inbox.close(number)

    def report(self) -> BatchReport:
        job_seconds, tiles, flops = defaultdict[int, float](float), 0, 0.0
        for job, block, seconds in self._done:
            job_seconds[job.number] += seconds
            tiles += block.size
            flops += job.flops * block.size / self._plan.outputs[job.output].writers.size
        return BatchReport(self._verdicts, dict(job_seconds), tiles, flops)

    def _run_job(self, made: Instance, slots: ThreadPoolExecutor) -> Iterator[Wait]:
        assert made.job
        instance = self._cursor.instance_count - 1
        self._made[instance] = made.matrix
        tasks, running = self._batch.tasks.get(made.job.number, ()), list[Future[None]]()
        for at, (piece, reads) in enumerate(tasks):
            routes = {}
            for matrix, read in reads.items():
                routes[matrix] = yield from self._routes(read, made.operands[matrix])
            recent = self._recent_tiles(made, at, piece) if made.job.window else None
            piece = piece._replace(job=made.job, output=instance, reads=routes, recent=recent)
            if min(len(tasks), self._batch.slots) == 1:
                self._run_task(piece, at)
            else:
                running.append(slots.submit(copy_context().run, self._run_task, piece, at))
        for task in running:
            task.result()
        if branch := self._branches.get(made.matrix):
            self._relays.begin(instance, branch)

    def _recent_tiles(self, made: Instance, at: int, piece: JobBlock) -> LRUCache[Index, AnyTile]:
        """Room for one row of tiles, of the instance that the window reads now."""
        (operand,), known = made.operands.values(), self._recent.get((made.matrix, at))
        if known is None or known[0] != operand:
            known = self._recent[made.matrix, at] = operand, LRUCache(len(piece.block.columns))
        return known[1]

    def _run_task(self, piece: JobBlock, at: int) -> None:
        started, matrix = time.perf_counter(), piece.job.output
        self._compute(piece)
        self._done.append((piece.job, piece.block, time.perf_counter() - started))
        if (matrix, at) not in self._sent:
            output, is_direct = self._plan.outputs[matrix], matrix not in self._branches
            self._sent[matrix, at] = sent_by(self._node, output, piece.block) if is_direct else []
        for sending in self._sent[matrix, at]:
            keys = (TileKey(piece.output, *place) for place in sending.tiles)
            for mail, nbytes in in_letters((key, self._tiles.held(key)) for key in keys):
                self._outbox.send(sending.nodes, mail, nbytes)
                if not self._may_send_more():
                    for wait in self._until(self._may_send_more):
                        wait.block()

    def _may_send_more(self) -> bool:
        """Unsent tiles stay in memory even once they are spilled or freed."""
        unsent = self._outbox.unsent_bytes
        return unsent < FULL_LETTER_BYTES or unsent <= self._tiles.free_bytes

    def _free_unneeded(self) -> Iterator[Wait]:
        released = self._made.keys() & self._cursor.take_released()
        if not (unneeded := [each for each in released if not self._cursor.is_needed(each)]):
            return
        if self._relays:
            yield from self._until(lambda: not any(each in self._relays for each in unneeded))
        self._tiles.inbox.free(self._plan.number, unneeded)
        for each in unneeded:
            del self._made[each]

    def _decide(self, loop: LoopBlock) -> Iterator[Wait]:
        converged = False
        if (matrix := loop.verdict) is not None:
            read = self._batch.verdicts[matrix]
            routes = yield from self._routes(read, self._cursor.bound[matrix])
            converged = bool(start_read(self._tiles, find_read(routes, 0, 0))()[0, 0])
            self._verdicts.append(converged)
        for instance, fact in self._cursor.decide(converged).items():
            assert fact.source
            self._made[instance] = fact.matrix
            self._tiles.store.put(TileKey(instance, WHOLE, 0, 0), fact.source.read(_ONLY_TILE))

    def _routes(self, read: BatchRead, instance: int) -> Generator[Wait, None, Routes]:
        """It waits for the tiles that peers are to send."""
        if instance in read.earlier:
            if (key := (id(read), instance)) not in self._earlier:
                # Unless the loop is about to replace it, the next iteration reads it again.
                if read.is_invariant:
                    self._tiles.store.keep_fetched(self._tiles.run, instance)
                self._earlier[key] = list(map(ReadAgain, read.earlier[instance]))
            return self._earlier[key]
        if (output := self._plan.outputs.get(matrix := self._made[instance])) is None:
            # Every node knows a loop's count and its verdict.
            return [HeldHere(instance, range(1), "add")]
        if branch := self._branches.get(matrix):
            yield from self._await(instance, branch.whole)
            return [HeldHere(instance, range(1), output.merge)]
        if (awaited := self._awaited.get((id(read), matrix))) is None:
            awaited = self._awaited[id(read), matrix] = awaited_by(self._node, output, read.boxes)
        yield from self._await(instance, awaited)
        return [HeldHere(instance, output.layers, output.merge, awaited)]

    def _await(self, instance: int, places: Iterable[Place]) -> Iterator[Wait]:
        missing, store = [TileKey(instance, *place) for place in places], self._tiles.store

        def have_come() -> bool:
            while missing and missing[-1] in store:
                missing.pop()
            return not missing

        if not have_come():
            yield from self._until(have_come)

    @property
    def _all_tasks(self) -> Iterator[BatchTask]:
        return chain.from_iterable(self._batch.tasks.values())

    def _fetch_promised_copies(self) -> None:
        """The coordinator counts on them, even if their task never ran."""
        reads = (read for task in self._all_tasks for read in task.reads.values())
        for instance, routes in (pair for read in reads for pair in read.earlier.items()):
            if not self._cursor.is_needed(instance):
                continue
            for key, route in chain.from_iterable(r.to_be_cached_by(self._address) for r in routes):
                if key not in self._tiles.store:
                    self._tiles.obtain(key, route).result()

    def _mirror_results(self, targets: ReplicationTargets) -> None:
        for piece, _ in self._all_tasks:
            if self._node and self._plan.outputs[piece.job.output].is_replicated:
                continue
            instances = [each for each, matrix in self._made.items() if matrix == piece.job.output]
            for instance, index in product(instances, piece.block.tiles):
                key = TileKey(instance, piece.layer, *index)
                self._tiles.put(key, self._tiles.held(key), targets)

    def _until(self, is_over: Callable[[], bool]) -> Iterator[Wait]:
        yield self._tiles.inbox.until(self._plan.number, lambda: bool(self._failure) or is_over())
        self._require_running()

    @property
    def _failure(self) -> BaseException | None:
        return self._outbox.failure or self._relays.failure

    def _require_running(self) -> None:
        if failure := self._failure:
            raise failure
        if self._tiles.inbox.is_closed(self._plan.number):
            raise TileUnavailable("the batch was halted")

    def _open_link(self, node: int) -> Link:
        plan = self._plan
        crosses = (node < plan.primaries) != (self._node < plan.primaries)
        return self._tiles.link_to(plan.nodes[node], plan.number, crosses)
