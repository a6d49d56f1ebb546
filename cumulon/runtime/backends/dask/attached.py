"""`connect`: runs on a Dask cluster that someone else starts and stops."""

import os
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from distributed import Client, Security

from cumulon.plans.resources import ClusterSize, Machine, Role
from cumulon.runtime.backends.dask import software
from cumulon.runtime.backends.dask.base import DaskCluster
from cumulon.runtime.backends.dask.client import open_client
from cumulon.runtime.backends.dask.connection import SchedulerConnection
from cumulon.runtime.backends.dask.plugins.messages import DEFAULT_NAMES, TenantConfig
from cumulon.runtime.cluster import checked_size
from cumulon.runtime.host import local_machine
from cumulon.runtime.notices import NoticeSource
from cumulon.runtime.protocol import NodeInfo
from cumulon.tiles.errors import (
    BadTypeError,
    BadValueError,
    RunError,
    real_number,
    warn,
)
from cumulon.tiles.io.files import PathLike, as_path, reading
from cumulon.tiles.units import format_count

ANY_NUMBER = 10**9
MAX_NAMED = 5
_ADVICE = "Install the driver's own cumulon, dask, NumPy and SciPy everywhere, and restart Dask"


class AttachedCluster(DaskCluster):
    """What `connect` returns. Closing it removes cumulon's plugins and leaves Dask running."""

    _refusals_reported = 0

    @property
    def size(self) -> ClusterSize:
        return self.connection.membership.largest

    @property
    def machine(self) -> Machine:
        """The smallest node, so that any task fits on any node."""
        nodes = self._node_facts()
        slots = min(facts.node.slots for facts in nodes)
        least = min(nodes, key=lambda facts: facts.memory_bytes / facts.node.slots)
        share = slots / least.node.slots
        return local_machine(slots, share * least.memory_bytes, share * least.system_bytes)

    @property
    def primary_store_bytes(self) -> float:
        nodes = self._node_facts()
        return _store_bytes([facts for facts in nodes if facts.node.role == "primary"] or nodes[:1])

    @property
    def store_bytes(self) -> float:
        nodes = self._node_facts()
        return _store_bytes(nodes) * max(self.size.nodes / len(nodes), 1)

    def __repr__(self) -> str:
        primary, transient = map(self.connection.membership.count, DEFAULT_NAMES)
        return f"<cumulon cluster at {self.address}: {primary} primary, {transient} transient>"

    def release(self, run: str, keep: int | None = None) -> None:
        super().release(run, keep)
        self._warn_of_refusals()

    def kill_transient_nodes(self) -> None:
        for facts in list(self.connection.membership.nodes.values()):
            if (node := facts.node).role == "transient":
                if (facts.host, node.pid) == (socket.gethostname(), os.getpid()):
                    raise BadValueError("hit_at cannot kill workers that are threads of the driver")
                # A container's first process cannot send itself SIGKILL.
                exit_at_once = partial(os._exit, 137)
                self.connection.call(
                    node.address, self.connection.workers.passes(node.address, exit_at_once)
                )

    def _attach(
        self,
        client: Client,
        config: TenantConfig,
        is_direct: bool | None,
        most: ClusterSize | None = None,
    ) -> None:
        assert client.scheduler and config.software
        self.address = str(client.scheduler.address)
        found: software.Software | BaseException
        try:
            found = client.run_on_scheduler(software.describe)
        except Exception as error:
            found = error
        if fault := software.differences(config.software, found):
            raise BadValueError(f"the scheduler {fault}. {_ADVICE}")
        self.connection = SchedulerConnection(client, config, self._frozen_seconds, is_direct, most)
        self._cleanup.callback(self.connection.close)
        self._names = config.names

    def _node_facts(self) -> list[NodeInfo]:
        self._require_open()
        if nodes := list(self.connection.membership.nodes.values()):
            return nodes
        self.connection.check_scheduler()
        raise RunError(f"the cluster at {self.address} has no node left")

    def _require_nodes(self, least: ClusterSize, seconds: float) -> None:
        membership, deadline = self.connection.membership, time.monotonic() + seconds

        def missing() -> list[Role]:
            return [role for role in DEFAULT_NAMES if membership.count(role) < getattr(least, role)]

        def faults() -> dict[str, list[str]]:
            found: dict[str, list[str]] = {}
            for refusal in membership.refusals:
                if refusal.fault:
                    found.setdefault(refusal.fault, []).append(refusal.name)
            return found

        with membership.changed:
            membership.changed.wait_for(
                lambda: faults() or not missing(), deadline - time.monotonic()
            )
            if found := faults():
                listed = "; ".join(f"{_workers(names)}: {fault}" for fault, names in found.items())
                raise BadValueError(f"{listed}. {_ADVICE}")
            for role in missing():
                message = (
                    f"the cluster at {self.address} has "
                    f"{format_count(membership.count(role), f'{role} worker')}, and needs "
                    f"{getattr(least, role)}. {self._how_to_set_role(role)}."
                )
                if roleless := [refusal.name for refusal in membership.refusals]:
                    message += f" Without a role: {_workers(roleless)}"
                raise BadValueError(message)
        self._warn_of_refusals()

    def _warn_of_refusals(self) -> None:
        new = self.connection.membership.refusals[self._refusals_reported :]
        self._refusals_reported += len(new)
        messages = [
            f"worker {each.name} is not used: it {each.fault}" for each in new if each.fault
        ]
        if roleless := [each.name for each in new if not each.fault]:
            advice = ". ".join(map(self._how_to_set_role, DEFAULT_NAMES))
            messages.append(f"not used, for want of one role: {_workers(roleless)}. {advice}")
        warn(*messages)

    def _how_to_set_role(self, role: Role) -> str:
        word = self._names[role]
        return f"A {role} worker has {word!r} in its name, or --resources {word}=1"


def _store_bytes(nodes: list[NodeInfo]) -> float:
    disks = {facts.host: facts.disk_bytes for facts in nodes}
    stores = (local_machine(1, facts.memory_bytes).store_memory_bytes for facts in nodes)
    return sum(disks.values()) + sum(stores)


def _workers(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return (
        f"{'workers' if len(names) > 1 else 'worker'} {', '.join(sorted(names)[:MAX_NAMED])}{more}"
    )


def connect(
    address_or_client: Any,
    *,
    primary: int | None = None,
    transient: int | None = None,
    primary_name: str = DEFAULT_NAMES["primary"],
    transient_name: str = DEFAULT_NAMES["transient"],
    tls_ca_file: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    notices: str | None = None,
    notice_address: str | None = None,
    frozen_after: float = 10.0,
    timeout: float = 30.0,
) -> AttachedCluster:
    """Use a running Dask cluster whose workers are marked as primary or transient.

    Parameters
    ----------
    address_or_client : str or distributed.Client
        The scheduler's address, or a client that is connected to it.
    primary, transient : int, optional
        Wait for so many workers of that role, and use no more. By default all are used, also those
        that join later. Give `primary=0` for a cluster of transient workers alone.
    primary_name, transient_name : str
        A worker has a role if it has a resource of this name, or else this word in its own name.
    tls_ca_file, tls_cert, tls_key : path, optional
        By default, those of Dask's configuration.
    notices : {"aws", "gcp", "azure"}, optional
        Transient nodes watch this cloud's metadata service for preemption notices.
    notice_address : str, optional
        The address of that service, if it is not the usual one.
    frozen_after : float
        The seconds of silence after which a worker counts as stalled.
    timeout : float
        The seconds to wait for the scheduler, and for workers.

    Returns
    -------
    AttachedCluster
        A cluster for `run`, with `nodes` and `close`. Closing it leaves Dask running.

    Examples
    --------
    >>> with cm.connect("tcp://127.0.0.1:8786") as cluster:  # doctest: +SKIP
    ...     result = cm.run(cm.Program(Y=cm.ones(3) + 1), cluster)
    """
    cluster, timeout = AttachedCluster(frozen_after), real_number("timeout", timeout, 0.1)
    least = checked_size(
        1 if primary is None else primary, int(primary == 0) if transient is None else transient
    )
    most = ClusterSize(*(ANY_NUMBER if count is None else count for count in (primary, transient)))
    names: Mapping[Role, str] = {"primary": str(primary_name), "transient": str(transient_name)}
    if any(a.lower() in b.lower() for a, b in (names.values(), reversed(list(names.values())))):
        raise BadValueError("neither of primary_name and transient_name may contain the other")
    source = NoticeSource.of(notices, notice_address)
    config = TenantConfig(software.describe(), names, notices=source, watches_load=True)
    files = {"TLS CA file": tls_ca_file, "TLS certificate": tls_cert, "TLS key": tls_key}
    try:
        client = _client_for(address_or_client, files, timeout, cluster._cleanup)
        cluster._attach(client, config, None, most)
        membership = cluster.connection.membership
        is_starting = not (membership.nodes or membership.refusals)
        cluster._require_nodes(
            least, timeout if primary is not None or transient or is_starting else 0
        )
    except BaseException:
        cluster.close()
        raise
    return cluster


def _client_for(
    target: Any, files: dict[str, PathLike | None], timeout: float, cleanup: ExitStack
) -> Client:
    paths = {what: as_path(path, what) for what, path in files.items() if path is not None}
    if isinstance(target, Client):
        if paths:
            raise BadValueError("a client brings its own TLS settings; give files with an address")
        if target.asynchronous or target.status != "running":
            raise BadValueError("the client must be running, and not asynchronous")
        return target
    if not isinstance(target, str) or not target.strip():
        raise BadTypeError(f"expected a scheduler's address or a Dask client, not {target!r}")
    if not paths:
        return open_client(target.strip(), None, timeout, cleanup)
    for what, path in paths.items():
        with reading(path, what):
            pass
    if len(paths.keys() - {"TLS key"}) < 2:
        raise BadValueError("TLS needs both the CA file and a certificate")
    ca, cert, key = (str(paths[what]) if what in paths else None for what in files)
    security = Security(True, tls_ca_file=ca, tls_client_cert=cert, tls_client_key=key)
    try:
        security.get_connection_args("client")
    except OSError as error:
        raise BadValueError(
            f"the TLS files are not PEM, or the key is another's: {error}"
        ) from None
    return open_client(target if "://" in target else f"tls://{target}", security, timeout, cleanup)
