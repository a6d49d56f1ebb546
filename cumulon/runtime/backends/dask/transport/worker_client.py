"""The driver's calls to workers: straight to them or, where they are out of reach, through the
scheduler. Either is much quicker than a Dask task, and no task is blamed for nodes that die."""

import asyncio
import pickle
from collections.abc import AsyncIterator, Callable
from typing import Any

from distributed import Client
from distributed.core import ConnectionPool
from distributed.protocol.serialize import to_serialize

from cumulon.runtime.backends.dask.transport.loans import Borrower, Loan, ReadRefused
from cumulon.runtime.backends.dask.transport.parcels import tile_in
from cumulon.runtime.protocol import Command, Delivered, Outcome
from cumulon.tiles.io.traffic import Traffic, record
from cumulon.tiles.sparse import AnyTile
from cumulon.tiles.store.tile_store import TileKey

STRIP_BYTES = 8 * 2**20
"""Outputs travel in strips, whose buffers the driver reuses; whole tiles need fresh pages."""
MAX_CONNECTIONS = 2**14
"""Each command under way has one, so Dask's 512 would idle the slots of a large cluster."""


class WorkerClient:
    """All its methods run on the client's event loop."""

    def __init__(self, client: Client, is_direct: bool | None) -> None:
        """With None, calls to a worker are relayed until it proves to be in reach."""
        self.is_direct = is_direct
        self._pool = ConnectionPool(MAX_CONNECTIONS, connection_args=client.connection_args)
        self._borrower = Borrower()
        self._probes: dict[str, asyncio.Future[bool]] = {}
        assert client.scheduler
        self.scheduler = self._pool(client.scheduler.address)

    def goes_straight_to(self, node: str) -> bool:
        if self.is_direct is not None:
            return self.is_direct
        return bool((probe := self._probes.get(node)) and probe.done() and probe.result())

    async def open(self) -> None:
        await self._pool.start()

    async def close(self) -> None:
        self.is_direct = False
        for probe in self._probes.values():
            probe.cancel()
        await self._pool.close()

    async def perform(self, run: str, command: Command, uploads: list[AnyTile]) -> Outcome:
        answer = await self._ask(
            command.node,
            "cumulon_perform",
            run=run,
            pickled=pickle.dumps(command),
            uploads=list(map(to_serialize, uploads)),
        )
        outcome: Outcome = pickle.loads(answer)
        return outcome

    async def strips(self, node: str, run: str, key: TileKey) -> AsyncIterator[Delivered]:
        first_row, more, borrows = 0, True, self._borrower.may_borrow_from(node)
        while more:
            answer = await self._ask(
                node, "cumulon_strip", run=run, key=list(key), first_row=first_row, borrows=borrows
            )
            if "loan" in answer:
                async for strip in self._lent_strips(node, run, key, Loan(*answer["loan"])):
                    yield strip
                return
            yield Delivered(key, first_row, answer["rows"])
            first_row, more = first_row + answer["rows"].shape[0], answer["more"]

    async def passes(self, node: str, check: Callable[[], object]) -> bool:
        """Whether `check()` runs on the node without an error. Its traffic counts as ours."""
        has_passed, traffic = await self._ask(node, "cumulon_check", pickled=pickle.dumps(check))
        record(Traffic(*traffic))
        return bool(has_passed)

    async def release(self, node: str, run: str, keep: int | None) -> None:
        await self._ask(node, "cumulon_release", run=run, keep=keep)

    async def _lent_strips(
        self, node: str, run: str, key: TileKey, loan: Loan
    ) -> AsyncIterator[Delivered]:
        """If handing the tile back fails, it is collected again, over these strips."""
        rows = max(STRIP_BYTES // loan.row_bytes, 1)
        try:
            for first_row in range(0, loan.rows, rows):
                yield Delivered(key, first_row, await self._borrower.read(loan, first_row, rows))
        except ReadRefused:
            async for strip in self.strips(node, run, key):
                yield strip
        tile_in(await self._ask(node, "cumulon_hand_back", run=run, number=loan.number))

    async def _ask(self, node: str, handler: str, **arguments: Any) -> Any:
        if self.is_direct is None and node not in self._probes:
            self._probes[node] = asyncio.ensure_future(self._reaches(node))
        if self.goes_straight_to(node):
            return await getattr(self._pool(node), handler)(**arguments)
        return await self._relay(node, handler, arguments)

    async def _relay(self, node: str, handler: str, arguments: dict[str, Any]) -> Any:
        reply = await self.scheduler.cumulon_relay(node=node, handler=handler, arguments=arguments)
        if not reply:
            raise ConnectionError("it did not answer the scheduler")
        return reply["answer"]

    async def _reaches(self, node: str) -> bool:
        try:
            found = await self._pool(node).identity()
            relayed = await self._relay(node, "identity", {})
        except Exception:
            return False
        # A private address may belong to something else on the driver's side.
        return bool(found["id"] == relayed["id"])
