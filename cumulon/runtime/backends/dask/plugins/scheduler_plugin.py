"""cumulon's plugin in Dask's scheduler.

A tenant is one cluster object in some driver. For each tenant, the plugin installs the worker
plugin, reports workers that join, leave or stall, and cleans up when the tenant leaves. It
removes itself after the last one.
"""

import asyncio
import pickle
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler, SchedulerPlugin, Status
from distributed.core import ConnectionPool, clean_exception
from distributed.metrics import time
from distributed.scheduler import heartbeat_interval

from cumulon.runtime.backends.dask import software
from cumulon.runtime.backends.dask.plugins import worker_plugin
from cumulon.runtime.backends.dask.plugins.messages import (
    LOAD_METRIC,
    NAME,
    PEER_EVENT,
    TENANT_EVENT,
    Joined,
    Left,
    Refused,
    SchedulerEvent,
    TenantConfig,
)
from cumulon.runtime.backends.dask.transport.worker_client import MAX_CONNECTIONS
from cumulon.runtime.protocol import LoadReading, NodeNoticed
from cumulon.runtime.recovery.bursts import BURST_LEVEL

WATCH_SECONDS = 0.5
SILENT_HEARTBEATS = 2
STARTING_SECONDS = 0.01
NEWS_SECONDS, OWNER_SILENCE_SECONDS = 10.0, 120.0
"""How often a driver polls, and after what silence one that owns the cluster counts as dead."""
ADMISSION_SECONDS, ADMISSION_SILENCE_SECONDS = 30.0, 8.0
"""A worker that takes longer to answer a new tenant, or is silent for longer, joins it later."""


@dataclass
class _Tenant:
    terms: TenantConfig
    client: str
    news: list[SchedulerEvent] = field(default_factory=list)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    runs: set[str] = field(default_factory=set)
    nodes: set[str] = field(default_factory=set)
    let_go: set[str] = field(default_factory=set)
    silent_seconds: float = 0

    def report(self, news: SchedulerEvent) -> None:
        self.news.append(news)
        self.has_news.set()


async def attach(terms: TenantConfig, client: str, dask_scheduler: Scheduler) -> None:
    """Add a tenant. Returns once the present workers have been checked for it."""
    if NAME not in dask_scheduler.plugins:
        dask_scheduler.add_plugin(TenantsPlugin(dask_scheduler), name=NAME)
    plugin = dask_scheduler.plugins[NAME]
    assert isinstance(plugin, TenantsPlugin)
    await plugin.welcome(terms, client)


class TenantsPlugin(SchedulerPlugin):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._tenants: dict[str, _Tenant] = {}
        self._noticed: dict[str, asyncio.Event] = {}
        self._departed: set[str] = set()
        self._tasks: dict[asyncio.Task[Any], str] = {}
        # Relayed tiles stay the bytes that they came as.
        self._pools = {
            is_read: ConnectionPool(
                MAX_CONNECTIONS, is_read, connection_args=scheduler.connection_args
            )
            for is_read in (False, True)
        }
        self._handlers: dict[str, Callable[..., Any]] = {
            "cumulon_news": self._news,
            "cumulon_own": self._own,
            "cumulon_let_go": self._let_go,
            "cumulon_leave": self._leave,
            "cumulon_relay": self._relay,
            "cumulon_notice": self._notice,
            "cumulon_reprieve": self._reprieve,
        }
        scheduler.handlers.update(self._handlers)
        self._started = asyncio.gather(*(pool.start() for pool in self._pools.values()))
        self._watching = asyncio.ensure_future(self._watch())

    async def welcome(self, terms: TenantConfig, client: str) -> None:
        self._tenants[terms.tenant] = tenant = _Tenant(terms, client)
        workers, deadline = self._scheduler.workers, time() + ADMISSION_SECONDS
        calls = {self._start_task(at, self._admit(tenant, at)): workers[at] for at in list(workers)}
        while time() < deadline:
            heard = (
                call
                for call, worker in calls.items()
                if time() - worker.last_seen < ADMISSION_SILENCE_SECONDS
            )
            if not (awaited := [call for call in heard if not call.done()]):
                return
            await asyncio.wait(awaited, timeout=WATCH_SECONDS)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if worker in self._departed:
            # It has the port of a dead one.
            self._departed.remove(worker)
            self._broadcast({"op": PEER_EVENT, "peer": worker, "alive": True})
        for tenant in self._tenants.values():
            self._start_task(worker, self._admit(tenant, worker))

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        """A call to a dead peer would take 30 s to fail, so every worker is told at once."""
        self._departed.add(worker)
        self._noticed.pop(worker, asyncio.Event()).set()
        for task in [task for task, address in self._tasks.items() if address == worker]:
            task.cancel()
        for tenant in self._tenants.values():
            tenant.nodes.discard(worker)
            tenant.let_go.discard(worker)
            tenant.report(Left(worker))
        self._broadcast({"op": PEER_EVENT, "peer": worker, "alive": False})

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for name in [name for name, tenant in self._tenants.items() if tenant.client == client]:
            self._leave(name)

    async def _admit(self, tenant: _Tenant, address: str) -> None:
        terms, worker = tenant.terms, self._scheduler.workers[address]
        if (role := terms.role_of(name := str(worker.name), worker.resources)) is None:
            tenant.report(Refused(name))
            return
        # Until then it may still be loading code that was uploaded to the cluster.
        while worker.status is Status.init:
            await asyncio.sleep(STARTING_SECONDS)
        if terms.software:
            found = await self._run(address, software.describe)
            if fault := software.differences(terms.software, found):
                tenant.report(Refused(name, fault))
                return
        if address in self._noticed or terms.tenant not in self._tenants:
            return
        facts = await self._run(address, worker_plugin.install, terms, role)
        if isinstance(facts, BaseException):
            tenant.report(Refused(name, f"could not be set up ({facts!r})"))
        elif terms.tenant not in self._tenants:
            self._scheduler.worker_send(address, _leave_message(tenant))
        elif address not in self._noticed:
            tenant.nodes.add(address)
            tenant.report(Joined(facts))

    async def _run(self, address: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function on a worker. Returns its result, or the exception that it raised."""
        await self._started
        try:
            answer = await self._pools[True](address).run(
                function=pickle.dumps(function), args=pickle.dumps(arguments)
            )
        except OSError as error:
            # If it has died, that is no fault to report, and this task is about to be cancelled.
            await asyncio.sleep(WATCH_SECONDS)
            return error
        except Exception as error:
            return error
        return answer["result"] if answer["status"] == "OK" else clean_exception(**answer)[1]

    async def _news(self, tenant: str, waits: bool) -> bytes | None:
        """The tenant's pending events, by long polling. None once the tenant has left."""
        if waits and tenant in self._tenants:
            self._tenants[tenant].silent_seconds = 0
            with suppress(TimeoutError):
                await asyncio.wait_for(self._tenants[tenant].has_news.wait(), NEWS_SECONDS)
        if (found := self._tenants.get(tenant)) is None:
            return None
        found.has_news.clear()
        news, found.news = found.news, []
        return pickle.dumps(news)

    def _own(self, tenant: str, run: str, is_owned: bool) -> None:
        """Register or end a run. The tiles of a registered run are freed if its tenant leaves."""
        if is_owned:
            self._tenants[tenant].runs.add(run)
            return
        self._tenants[tenant].runs.discard(run)
        # For the nodes that the driver did not wait for.
        self._broadcast({"op": TENANT_EVENT, "ended_runs": [run]})

    def _let_go(self, tenant: str, node: str, is_let_go: bool) -> None:
        """Stop, or resume, using a node for this tenant's runs. The worker keeps running."""
        found = self._tenants[tenant]
        if node in found.nodes:
            (found.let_go.add if is_let_go else found.let_go.discard)(node)
            runs = list(found.runs)
            self._broadcast({"op": PEER_EVENT, "peer": node, "alive": not is_let_go, "runs": runs})
            self._release_noticed_nodes()

    def _leave(self, tenant: str) -> None:
        if (gone := self._tenants.get(tenant)) is None:
            return
        for address in gone.nodes:
            self._scheduler.worker_send(address, _leave_message(gone))
        del self._tenants[tenant]
        gone.has_news.set()
        self._release_noticed_nodes()
        if gone.terms.owns_cluster and not any(
            t.terms.owns_cluster for t in self._tenants.values()
        ):
            self._start_task("", self._scheduler.close(reason="cumulon-driver-gone"))
        if not self._tenants:
            self._watching.cancel()
            self._scheduler.remove_plugin(NAME)
            for name in self._handlers:
                del self._scheduler.handlers[name]
            self._start_task("", self._close_pools(list(self._tasks)))

    async def _close_pools(self, users: list[asyncio.Task[Any]]) -> None:
        await asyncio.gather(*users, return_exceptions=True)
        await asyncio.gather(*(pool.close() for pool in self._pools.values()))

    async def _relay(self, node: str, handler: str, arguments: dict[str, Any]) -> Any:
        """Pass a call on, for a driver that cannot reach the workers itself."""
        if node in self._scheduler.workers:
            call = self._start_task(node, getattr(self._pools[False](node), handler)(**arguments))
            with suppress(OSError, asyncio.CancelledError):
                return {"answer": await call}
        return {}

    async def _notice(self, node: str, seconds: float) -> None:
        """Announce a preemption. Returns once no tenant needs the node."""
        if node in self._scheduler.workers and self._scheduler.status is Status.running:
            self._noticed[node] = is_free = asyncio.Event()
            for tenant in self._tenants.values():
                tenant.report(NodeNoticed(node, seconds))
            self._release_noticed_nodes()
            await is_free.wait()

    def _reprieve(self, node: str) -> None:
        """Admit again a node that has outlived its notice."""
        if self._noticed.pop(node, None):
            for name, tenant in self._tenants.items():
                self._let_go(name, node, is_let_go=False)
                tenant.report(Left(node))
                self._start_task(node, self._admit(tenant, node))

    def _release_noticed_nodes(self) -> None:
        for node, is_free in self._noticed.items():
            if not any(node in tenant.nodes - tenant.let_go for tenant in self._tenants.values()):
                is_free.set()

    async def _watch(self) -> None:
        """Report silent and overloaded workers.

        Time is counted in rounds of this loop, so a pause of the scheduler is no stall of a worker.
        """
        clock, heard, bursting = 0.0, dict[str, tuple[float, float]](), set[tuple[str, bool]]()
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            # Dask sees no tasks, and would count the cluster as idle.
            self._scheduler.idle_since = None
            self._drop_frozen_owners()
            clock, workers, readings = clock + WATCH_SECONDS, self._scheduler.workers, []
            least_seconds = SILENT_HEARTBEATS * heartbeat_interval(len(workers))
            earlier, heard = heard, {}
            for address, worker in workers.items():
                seen, since = earlier.get(address, (0, clock))
                heard[address] = worker.last_seen, since if seen == worker.last_seen else clock
                is_silent = clock - heard[address][1] >= least_seconds
                if is_silent and (address, True) not in bursting:
                    readings.append(LoadReading(address, since, 1, None, True))
                readings.append(LoadReading(address, clock, is_silent, None, True))
                level, cause = worker.metrics.get(LOAD_METRIC) or (0, None)
                readings.append(LoadReading(address, clock, level, cause, False))
            were_bursting = bursting
            bursting = {(r.node, r.is_of_silence) for r in readings if r.level >= BURST_LEVEL}
            to_report = bursting | were_bursting
            for reading in (r for r in readings if (r.node, r.is_of_silence) in to_report):
                for tenant in self._tenants.values():
                    tenant.report(reading)

    def _drop_frozen_owners(self) -> None:
        for name, tenant in list(self._tenants.items()):
            tenant.silent_seconds += WATCH_SECONDS
            if tenant.terms.owns_cluster and tenant.silent_seconds > OWNER_SILENCE_SECONDS:
                self._leave(name)

    def _broadcast(self, message: dict[str, Any]) -> None:
        """Only those with our plugin, since an unknown message would crash a worker."""
        for address in set().union(*(tenant.nodes for tenant in self._tenants.values())):
            self._scheduler.worker_send(address, dict(message))

    def _start_task(self, address: str, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task that is cancelled if that worker is removed."""
        self._tasks[task := asyncio.ensure_future(work)] = address
        task.add_done_callback(self._tasks.pop)
        return task


def _leave_message(tenant: _Tenant) -> dict[str, Any]:
    return {"op": TENANT_EVENT, "ended_runs": list(tenant.runs), "gone": tenant.terms.tenant}
