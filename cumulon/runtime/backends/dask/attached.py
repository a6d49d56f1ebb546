"""A Dask cluster that is already running, and is someone else's to start and end."""

import os
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from distributed import Client, Security

from cumulon.optimizer.catalog.presets import local_machine
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.runtime.backends.dask import software
from cumulon.runtime.backends.dask.base import DaskCluster
from cumulon.runtime.backends.dask.client import open_client
from cumulon.runtime.backends.dask.connection import SchedulerConnection
from cumulon.runtime.backends.dask.plugins.messages import USUAL_NAMES, TenantTerms
from cumulon.runtime.notices import NoticeSource
from cumulon.runtime.protocol import NodeFacts, Role
from cumulon.tiles.errors import (
    BadTypeError,
    BadValueError,
    RunError,
    real_number,
    warn,
    whole_number,
)
from cumulon.tiles.io.files import PathLike, as_path, reading
from cumulon.tiles.units import format_count

ANY_NUMBER = 10**9
MAX_NAMED = 5
_ADVICE = "Install the driver's own cumulon, dask, NumPy and SciPy everywhere, and restart Dask"


class AttachedCluster(DaskCluster):
    """What `connect` gives. Closing it takes cumulon off the Dask cluster, which runs on."""

    _reported = 0

    @property
    def size(self) -> ClusterSize:
        return self.link.roster.largest

    @property
    def machine(self) -> Machine:
        """The least of the nodes, so that any task fits any of them."""
        nodes = self._facts()
        slots = min(facts.node.slots for facts in nodes)
        return local_machine(slots, slots * min(f.memory_bytes / f.node.slots for f in nodes))

    @property
    def primary_store_bytes(self) -> float:
        nodes = self._facts()
        primaries = [facts for facts in nodes if facts.node.role == "primary"] or nodes[:1]
        disks = {facts.host: facts.disk_bytes for facts in primaries}
        stores = (local_machine(1, facts.memory_bytes).store_memory_bytes for facts in primaries)
        return sum(disks.values()) + sum(stores)

    def __repr__(self) -> str:
        primary, transient = map(self.link.roster.count, USUAL_NAMES)
        return f"<cumulon cluster at {self.address}: {primary} primary, {transient} transient>"

    def release(self, run: str, keep: int | None = None) -> None:
        super().release(run, keep)
        self._warn_of_refusals()

    def kill_transient_nodes(self) -> None:
        for facts in list(self.link.roster.nodes.values()):
            if (node := facts.node).role == "transient":
                if (facts.host, node.pid) == (socket.gethostname(), os.getpid()):
                    raise BadValueError("hit_at cannot kill workers that are threads of the driver")
                # A container's first process cannot send itself SIGKILL.
                ending = partial(os._exit, 137)
                self.link.call(node.address, self.link.line.passes(node.address, ending))

    def _attach(
        self,
        client: Client,
        terms: TenantTerms,
        is_direct: bool | None,
        most: ClusterSize | None = None,
    ) -> None:
        assert client.scheduler and terms.software
        self.address = str(client.scheduler.address)
        found: software.Software | BaseException
        try:
            found = client.run_on_scheduler(software.describe)
        except Exception as error:
            found = error
        if fault := software.differences(terms.software, found):
            raise BadValueError(f"the scheduler {fault}. {_ADVICE}")
        self.link = SchedulerConnection(client, terms, self._frozen_seconds, is_direct, most)
        self._cleanup.callback(self.link.close)
        self._names = terms.names

    def _facts(self) -> list[NodeFacts]:
        self._require_open()
        if nodes := list(self.link.roster.nodes.values()):
            return nodes
        self.link.check_scheduler()
        raise RunError(f"the cluster at {self.address} has no node left")

    def _require_nodes(self, least: ClusterSize, seconds: float) -> None:
        roster, deadline = self.link.roster, time.monotonic() + seconds

        def missing() -> list[Role]:
            return [role for role in USUAL_NAMES if roster.count(role) < getattr(least, role)]

        def faults() -> dict[str, list[str]]:
            found: dict[str, list[str]] = {}
            for refusal in roster.refusals:
                if refusal.fault:
                    found.setdefault(refusal.fault, []).append(refusal.name)
            return found

        with roster.changed:
            roster.changed.wait_for(lambda: faults() or not missing(), deadline - time.monotonic())
            if found := faults():
                told = "; ".join(f"{_workers(names)}: {fault}" for fault, names in found.items())
                raise BadValueError(f"{told}. {_ADVICE}")
            for role in missing():
                roleless = [refusal.name for refusal in roster.refusals]
                raise BadValueError(
                    f"the cluster at {self.address} has "
                    f"{format_count(roster.count(role), f'{role} worker')}, and needs "
                    f"{getattr(least, role)}. {self._naming(role)}."
                    + f" Without a role: {_workers(roleless)}"
                    * bool(roleless)
                )
        self._warn_of_refusals()

    def _warn_of_refusals(self) -> None:
        new = self.link.roster.refusals[self._reported :]
        self._reported += len(new)
        messages = [
            f"worker {each.name} is not used: it {each.fault}" for each in new if each.fault
        ]
        if roleless := [each.name for each in new if not each.fault]:
            advice = ". ".join(map(self._naming, USUAL_NAMES))
            messages.append(f"not used, for want of one role: {_workers(roleless)}. {advice}")
        warn(*messages)

    def _naming(self, role: Role) -> str:
        word = self._names[role]
        return f"A {role} worker has {word!r} in its name, or --resources {word}=1"


def _workers(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMED} more" * (len(names) > MAX_NAMED)
    return f"worker{'s' * (len(names) > 1)} {', '.join(sorted(names)[:MAX_NAMED])}{more}"


def connect(
    address_or_client: Any,
    *,
    primary: int | None = None,
    transient: int | None = None,
    primary_name: str = USUAL_NAMES["primary"],
    transient_name: str = USUAL_NAMES["transient"],
    tls_ca_file: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    notices: str | None = None,
    notice_address: str | None = None,
    frozen_after: float = 10.0,
    timeout: float = 30.0,
) -> AttachedCluster:
    """Use a running Dask cluster: its scheduler's address, or a `distributed.Client`.

    A worker's role is given by a resource, or else a part of its name: `primary_name` or
    `transient_name`. By default all such workers are used, also those that come later. With
    `primary` or `transient`, so many are waited for, up to `timeout` seconds, and no more are used.
    TLS files default to Dask's configuration. With `notices`, "aws", "gcp" or "azure", transient
    nodes watch that cloud's metadata service, at `notice_address` if it is not the usual one.
    """
    cluster, timeout = AttachedCluster(frozen_after), real_number("timeout", timeout, 0.1)
    least = ClusterSize(
        1 if primary is None else whole_number("primary", primary, 1),
        0 if transient is None else whole_number("transient", transient, 0),
    )
    most = ClusterSize(*(ANY_NUMBER if count is None else count for count in (primary, transient)))
    names: Mapping[Role, str] = {"primary": str(primary_name), "transient": str(transient_name)}
    if any(a.lower() in b.lower() for a, b in (names.values(), reversed(list(names.values())))):
        raise BadValueError("neither of primary_name and transient_name may contain the other")
    source = NoticeSource.of(notices, notice_address)
    terms = TenantTerms(software.describe(), names, notices=source, watches_load=True)
    files = {"TLS CA file": tls_ca_file, "TLS certificate": tls_cert, "TLS key": tls_key}
    try:
        client = _client_for(address_or_client, files, timeout, cluster._cleanup)
        cluster._attach(client, terms, None, most)
        roster = cluster.link.roster
        is_starting = not (roster.nodes or roster.refusals)
        cluster._require_nodes(least, timeout if primary or transient or is_starting else 0)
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
