"""A real Dask scheduler and a worker process for each node, on loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Self

from distributed import Client

from cumulon.optimizer.machines import find_machine
from cumulon.optimizer.splitting import ClusterSize
from cumulon.plans.machine import Machine
from cumulon.runtime import host
from cumulon.runtime.dask_link import DaskLink, DaskSession
from cumulon.runtime.messages import ClusterNode, Role
from cumulon.runtime.quiet import quiet
from cumulon.tiles.errors import BadValueError, RunError, TooLargeError, real_number, whole_number
from cumulon.tiles.files import PathLike
from cumulon.tiles.units import format_bytes

SPARE_MEMORY_SHARE = 1 / 8
"""Of a node's memory: how much freed memory it keeps for later tiles."""

_SETTINGS = {
    # Slots give the parallelism; BLAS threads would also change the last bits.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    # Reuse freed tiles' memory. Fresh pages from the kernel cost a tenth of a large multiply.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    # A tile that is sent in shards is copied to join them.
    "DASK_DISTRIBUTED__COMM__SHARD": "1GiB",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING": "False",
    "DASK_DISTRIBUTED__SCHEDULER__ACTIVE_MEMORY_MANAGER__START": "False",
    "DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES": "[]",
    "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}


class LocalCluster:
    """Primary and transient nodes as processes of this computer.

    `threads` (slots) and `memory_limit` are for each node; by default they share the computer.
    A node that is silent for `frozen_after` seconds is given up. With `pace`, a profile, each
    node has that profile's slots and is slowed to its speed.
    """

    def __init__(
        self,
        primary: int = 1,
        transient: int = 0,
        *,
        memory_limit: float | str | None = None,
        threads: int | None = None,
        frozen_after: float = 10.0,
        pace: Machine | PathLike | None = None,
    ) -> None:
        self.size = ClusterSize(
            whole_number("primary", primary, 1), whole_number("transient", transient, 0)
        )
        if self.size.nodes * host.PROCESS_BYTES > host.memory_bytes():
            raise TooLargeError(
                f"{primary:,} + {transient:,} worker processes do not fit this computer's "
                f"{format_bytes(host.memory_bytes())}; ask for fewer primary or transient nodes"
            )
        self._pace = None if pace is None else find_machine(pace)
        self._share = host.node_machine(self.size, threads, memory_limit)
        self.machine = self._pace or self._share
        self._frozen_seconds = real_number("frozen_after, in seconds,", frozen_after, 1)
        self._names = count()
        self._processes: list[subprocess.Popen[str]] = []
        self._workers: dict[ClusterNode, subprocess.Popen[str]] = {}
        self._cleanup = ExitStack()
        # Also at exit, or when the cluster is no longer referenced.
        self._finalizer = weakref.finalize(self, self._cleanup.close)
        started = time.monotonic()
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        self.boot_seconds = time.monotonic() - started

    @property
    def nodes(self) -> list[ClusterNode]:
        """The living nodes, each with its `role` and `pid`."""
        return [node for node, process in list(self._workers.items()) if process.poll() is None]

    @property
    def primary_store_bytes(self) -> float:
        return host.primary_store_bytes(self.size, self._share)

    def add(self, primary: int = 0, transient: int = 0) -> list[ClusterNode]:
        """Start more nodes, which runs under way put to work. Returns once they have joined."""
        if not self._finalizer.alive:
            raise BadValueError("the cluster is closed")
        counts = whole_number("primary", primary, 0), whole_number("transient", transient, 0)
        added = self._join(self._spawn_workers(ClusterSize(*counts)))
        roles: list[str] = [node.role for node in self.nodes]
        self.size = ClusterSize(*map(max, self.size, map(roles.count, ClusterSize._fields)))
        return added

    def remove(self, nodes: Iterable[ClusterNode]) -> None:
        """Kill nodes without notice, as a provider would."""
        _end([self._workers[node] for node in nodes])

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"cumulon.LocalCluster(primary={self.size.primary}, transient={self.size.transient})"

    def open_session(self, run: str) -> DaskSession:
        if not self._finalizer.alive:
            raise BadValueError("the cluster is closed")
        for node in self._workers.keys() - self.nodes:
            self.link.lose(node.address)
        return DaskSession(self.link, run)

    def release(self, run: str, keep: int | None = None) -> None:
        self.link.release(run, keep)

    def kill_transient_nodes(self) -> None:
        self.remove(node for node in list(self._workers) if node.role == "transient")

    def _start(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="cumulon-"))
        self._cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self._cleanup.callback(_end, self._processes)
        scheduler = self._spawn()
        workers = self._spawn_workers(self.size)
        self._address = _read_address(scheduler, self._folder)
        client = Client(self._address, set_as_default=False, direct_to_workers=True)
        self._cleanup.enter_context(quiet(client))
        self._cleanup.callback(client.close)
        # The plugins are in place before any worker joins, so none can go unnoticed.
        self.link = DaskLink(
            client, self._share.store_memory_bytes, self._frozen_seconds, self._pace
        )
        # A frozen node that woke up could still write files.
        processes = self._workers
        self.link.on_loss = lambda node: processes[node].kill()
        self._join(workers)

    def _spawn(self, *arguments: str) -> subprocess.Popen[str]:
        spare_bytes = int(self._share.memory_bytes * SPARE_MEMORY_SHARE)
        self._processes.append(process := _spawn(self._folder, spare_bytes, *arguments))
        return process

    def _spawn_workers(self, size: ClusterSize) -> list[tuple[Role, subprocess.Popen[str]]]:
        roles: list[Role] = ["primary"] * size.primary
        roles += ["transient"] * size.transient
        slots = str(self.machine.slots)
        return [(role, self._spawn(f"{role}-{next(self._names)}", slots)) for role in roles]

    def _join(self, workers: list[tuple[Role, subprocess.Popen[str]]]) -> list[ClusterNode]:
        for _, worker in workers:
            with suppress(BrokenPipeError):
                print(self._address, file=worker.stdin, flush=True)
        nodes = []
        for role, worker in workers:
            address = _read_address(worker, self._folder)
            nodes.append(node := ClusterNode(address, role, self.machine.slots, worker.pid))
            self._workers[node] = worker
            self.link.add(node)
        return nodes


def _spawn(folder: Path, spare_bytes: int, *arguments: str) -> subprocess.Popen[str]:
    environment = os.environ | _SETTINGS
    environment |= {"TMPDIR": str(folder), "DASK_TEMPORARY_DIRECTORY": str(folder)}
    environment["MALLOC_TRIM_THRESHOLD_"] = str(spare_bytes)
    with (folder / "log").open("a") as log:
        return subprocess.Popen(
            # -P keeps a user's random.py or numpy.py in the working folder from being imported.
            [sys.executable, "-P", "-m", "cumulon.runtime.local_process", str(folder), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            text=True,
            # Ctrl-C then reaches the driver alone, which ends the others in good order.
            start_new_session=True,
        )


def _read_address(process: subprocess.Popen[str], folder: Path) -> str:
    assert process.stdout is not None
    for line in process.stdout:
        if line.startswith("tcp://"):
            return line.strip()
    last_lines = (folder / "log").read_text(errors="replace").strip().splitlines()[-1:]
    status = process.wait()
    cause = last_lines[0] if last_lines and status > 0 else f"exit status {status}"
    raise RunError(f"a process of the local cluster ended while starting: {cause}")


def _end(processes: list[subprocess.Popen[str]]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        # Closes the pipes and waits.
        with suppress(BrokenPipeError), process:
            pass
