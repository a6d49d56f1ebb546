"""What this computer has to offer its nodes."""

import os
import re
import shutil
import tempfile

import psutil

from cumulon.plans.resources import ClusterSize, Machine
from cumulon.tiles.errors import BadValueError, real_number, whole_number

MAX_THREADS = 1024
PROCESS_BYTES = 200 * 2**20
"""About what a worker takes with its libraries and no tile."""
SYSTEM_BYTES = 1.25 * 2**30
"""What a worker leaves of a whole computer: for the system, a scheduler and a driver."""
UNLIMITED_SHARE = 1 / 2
"""Nodes without a limit share the computer with the user's programs, and with the outputs."""


def memory_bytes() -> int:
    return psutil.virtual_memory().total


def store_bytes(nodes: int, machine: Machine) -> float:
    """For the tiles of so many nodes: in memory, and on the disk that they spill to."""
    in_memory = min(memory_bytes(), nodes * machine.store_memory_bytes)
    return in_memory + shutil.disk_usage(tempfile.gettempdir()).free


def local_machine(slots: int, memory_bytes: float, system_bytes: float = 0) -> Machine:
    """A recent CPU with its store in memory. Good enough to choose splits, not to price them."""
    return Machine(
        name="this computer",
        description="Estimated.",
        on_demand_price=1.0,
        slots=slots,
        memory_bytes=memory_bytes,
        flops_per_second=slots * 50e9,
        elements_per_second=slots * 1e9,
        store_bytes_per_second=slots * 20e9,
        network_bytes_per_second=1e9,
        egress_bytes_per_second=1e9,
        ingress_bytes_per_second=1e9,
        task_seconds=0.01,
        tile_seconds=0.0002,
        system_bytes=system_bytes,
    )


def node_machine(
    size: ClusterSize, threads: int | None = None, memory_limit: float | str | None = None
) -> Machine:
    """One of `size.nodes` nodes that share this computer evenly, unless told otherwise."""
    if threads is None:
        threads = max(1, core_count() // size.nodes)
    slots = whole_number("threads", threads, 1, MAX_THREADS)
    if memory_limit is None:
        return _machine_with(slots, memory_bytes() / size.nodes, UNLIMITED_SHARE)
    limit_bytes = _parse_bytes(memory_limit)
    return _machine_with(slots, limit_bytes, min(_left_bytes() / size.nodes / limit_bytes, 1))


def worker_machine(slots: int, limit_bytes: float | None, usable_share: float = 1) -> Machine:
    """A worker that is stopped once it passes `usable_share` of its limit. Without a limit, it has
    as much of the memory as it has of the cores."""
    if not limit_bytes:
        return _machine_with(slots, memory_bytes() * min(slots / core_count(), 1), UNLIMITED_SHARE)
    return _machine_with(slots, limit_bytes, min(_left_bytes() / limit_bytes, usable_share))


def _left_bytes() -> float:
    return max(memory_bytes() - SYSTEM_BYTES, 0.75 * memory_bytes())


def _machine_with(slots: int, limit_bytes: float, usable_share: float) -> Machine:
    own_bytes = max(limit_bytes - PROCESS_BYTES, limit_bytes / 4)
    return local_machine(slots, own_bytes, (1 - usable_share) * limit_bytes)


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def _parse_bytes(limit: float | str) -> float:
    if isinstance(limit, str):
        from dask.utils import parse_bytes

        try:
            if not re.search(r"\d", limit):
                raise ValueError
            limit = parse_bytes(limit)
        except ValueError:
            raise BadValueError(f"memory_limit {limit!r} is not a size like 512MiB") from None
    return real_number("memory_limit in bytes", limit, 1)
