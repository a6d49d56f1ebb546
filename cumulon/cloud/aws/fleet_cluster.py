"""A Dask cluster on a fleet's instances, which it starts and ends."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic, sleep
from typing import Any

from cumulon.cloud.aws import bucket_access
from cumulon.cloud.aws.account.ec2_api import Record
from cumulon.cloud.aws.bill import MINIMUM_SECONDS
from cumulon.cloud.aws.boot.startup import END_MARK, SCHEDULER_PORT
from cumulon.cloud.aws.fleet import Fleet
from cumulon.cloud.aws.fleet_monitor import FleetMonitor
from cumulon.cloud.aws.head import busy_cpu_seconds
from cumulon.cloud.aws.key_delivery import Fingerprints, offer_key, offer_key_to_all
from cumulon.cloud.aws.transient_zones import Request, TransientZones
from cumulon.plans.resources import ClusterSize, Machine, NodePool
from cumulon.runtime.backends.dask import software
from cumulon.runtime.backends.dask.attached import AttachedCluster
from cumulon.runtime.backends.dask.client import open_client, upload_cumulon
from cumulon.runtime.backends.dask.connection import SchedulerConnection
from cumulon.runtime.backends.dask.membership import Membership
from cumulon.runtime.backends.dask.plugins.messages import TenantConfig
from cumulon.runtime.cluster import Allowance, Limit, Offer
from cumulon.runtime.notices import NoticeSource
from cumulon.runtime.protocol import ClusterNode, NodeInfo
from cumulon.tiles.errors import BadValueError, CumulonError, RunError, warn
from cumulon.tiles.io.traffic import Traffic
from cumulon.tiles.units import SECONDS_PER_HOUR, format_count

FROZEN_SECONDS = 10.0
CONNECT_SECONDS = 30.0
POLL_SECONDS = 0.2
READING_SECONDS = 1.0
RECLAIM_SECONDS = 30.0
"""EC2 gets this long after a notice expires to end the instance itself, which may make it free."""


class FleetCluster(AttachedCluster):
    def __init__(self, fleet: Fleet, for_one_run: bool = False) -> None:
        """Launches the fleet. If it has a head already, this is the detached driver on it.
        With `for_one_run` the nodes end as soon as a run releases them, before it uploads."""
        super().__init__(FROZEN_SECONDS)
        self.fleet, self._has_run = fleet, False
        self._fingerprints = Fingerprints(fleet)
        self._offer: Future[None] | None = None
        self._membership: Membership | None = None
        self._for_one_run, self._own_instance = for_one_run, fleet.head
        self._cleanup.callback(fleet.close)
        self._monitor = FleetMonitor(fleet)
        self._cleanup.callback(self._monitor.close)
        try:
            if fleet.head_address:
                self._open_zones()
                self._connect(fleet.head_address, is_direct=True)
            else:
                self._launch()
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> ClusterSize:
        return self.fleet.spec.size

    @property
    def machine(self) -> Machine:
        return self.fleet.spec.machine

    @property
    def store_bytes(self) -> float:
        return self.size.nodes * self.fleet.spec.node_store_bytes

    @property
    def primary_store_bytes(self) -> float:
        return super().primary_store_bytes if self.size.primary else 0

    @property
    def hours(self) -> float:
        return self.fleet.hours

    @property
    def zone(self) -> str:
        """Where the transient nodes are, or last were."""
        return self.fleet.zone

    def bill(self) -> dict[str, Any]:
        """Return what the instances and their use of S3 have cost, by the driver's own meter.

        Returns
        -------
        dict
            In US dollars, ``cost``, and in ``items`` its parts, with the keys of a plan's bill.
            Some of those are also ``on_demand_cost``, ``spot_cost``, ``disk_and_address_cost``,
            ``request_cost`` and ``storage_cost``. Besides, ``hours``, ``run``, the head's ``zone``,
            all ``zones`` in the order of their first use, and the plan's ``predicted_cost``,
            ``predicted_items`` and ``predicted_hours``, which are None without a forecast.

        Examples
        --------
        >>> cluster.bill()["cost"]  # doctest: +SKIP
        1.42
        """
        return self.fleet.bill()

    def limit(self) -> Limit:
        fleet = self.fleet
        # The head machine alone could wait for days on what is too little for the nodes.
        is_alone = fleet.spec.head and fleet.meter.living == [fleet.head]
        if is_alone and (limit := self._limit_too_near_for(fleet.pools.spot)):
            return limit._replace(seconds_left=0)
        return fleet.limit()

    def check_store(self, workdir: str | None, is_priced: bool) -> None:
        if is_priced:
            bucket_access.require_in_s3(workdir)
        if not bucket_access.is_in_s3(workdir):
            warn(
                "the nodes cannot reach this run's durable store, so what they save passes through "
                f"this computer, slowly and at a charge. {bucket_access.S3_REMEDY}"
            )
            return
        self._require_open()
        self.connection.check_scheduler()
        client = self.connection.client
        if refusal := client.run_on_scheduler(bucket_access.refusal_to_write, workdir):
            raise BadValueError(f"the nodes {refusal}. {bucket_access.PROFILE_REMEDY}")

    def meter_traffic(self, traffic: Traffic) -> None:
        self.fleet.meter_traffic(traffic)

    def meter_download(self, nbytes: float) -> None:
        # Nothing leaves AWS for a detached driver, or for one inside a private subnet's network.
        if not self._own_instance and self.fleet.placement.gives_public_addresses:
            self.fleet.meter_egress(nbytes)

    def meter_crossing(self, nbytes: float) -> None:
        self.fleet.meter_crossing(nbytes)

    def meter_storage(self, nbytes: float) -> None:
        self.fleet.meter_storage(nbytes)

    def begin_run(self) -> float:
        had_run, self._has_run = self._has_run, True
        waited_hours = (self.fleet.launched - self.fleet.spec.commanded_at) / SECONDS_PER_HOUR
        return self.hours if had_run else -waited_hours

    @property
    def profiles(self) -> tuple[Machine, ...]:
        return self.fleet.spec.pools.machines

    def machine_of(self, node: ClusterNode) -> Machine | None:
        """Return the profile of the node's own type, or None if the node is gone."""
        facts = self.connection.membership.nodes.get(node.address)
        instance = facts and self.fleet.meter.instances.get(_instance_of(facts.name))
        return instance.pool.machine if instance else None

    def allowance(self) -> Allowance:
        return self.fleet.allowance()

    def spot_offer(self, wanted: int) -> Offer:
        return self._transient.offer(wanted)

    def acquire(self, count: int, on_demand: bool, cancelled: threading.Event) -> list[ClusterNode]:
        request: Request = "on-demand" if on_demand else "spot"
        # A loss may free it to ask other zones before the retry time is up.
        while not (cancelled.is_set() or self._transient.may_ask(request)):
            cancelled.wait(POLL_SECONDS)
        if cancelled.is_set():
            return []
        return self._add_nodes(partial(self._launch_transient, count, request), request, cancelled)

    def move(
        self, count: int, zones: Sequence[str], cancelled: threading.Event
    ) -> list[ClusterNode]:
        """Take all `count` spot nodes from the first of these zones that has them, and end the
        transient nodes elsewhere. Returns the nodes that have joined, or none."""
        pool = replace(self.fleet.pools.spot, count=count)
        if self._limit_too_near_for(pool):
            self._transient.pause("move")
            return []
        if cancelled.is_set():
            return []
        launch = partial(self._transient.move, count, zones, self._end_instances)
        return self._add_nodes(launch, "move", cancelled)

    def remove(self, nodes: Iterable[ClusterNode]) -> None:
        """End their instances."""
        gone = set(nodes)
        for node in (node for node in self._joined().values() if node in gone):
            self.connection.membership.end(node.address)

    def end_run(self) -> None:
        if self.fleet.spec.head:
            # Otherwise the time since the last reading would be billed as busy.
            with suppress(Exception):
                reading = self.connection.start(_read_head_cpu(self.fleet, self.connection))
                reading.result(READING_SECONDS)
        if self._for_one_run:
            # Closing tries again, and warns.
            with suppress(CumulonError):
                self.fleet.end_instances(self._own_instance)

    def hand_over(self) -> None:
        """Leave the fleet to another driver that has attached."""
        self.fleet.is_closed = self.fleet.has_ended = True
        self.close()

    def _launch(self) -> None:
        fleet, started = self.fleet, monotonic()
        spec, deadline = fleet.spec, started + fleet.spec.settings.start_timeout
        primaries, spot = fleet.launch_primaries()[: spec.size.primary], []
        self._open_zones()
        if spec.size.transient and not spec.delay_hours:
            spot = self._launch_transient(spec.size.transient, "spot")
        self._connect(self._await_scheduler(deadline), is_direct=False)
        never = threading.Event()
        joined = self._await_nodes(primaries, deadline, never, needs_all=True)
        if len(joined) < len(primaries):
            late = next(name for name in primaries if name not in self._joined())
            if fault := self._faults().get(late):
                raise RunError(f"the primary node {late} {fault}")
            raise self._startup_error(f"only {len(joined)} of {len(primaries)} primary nodes", late)
        fleet.boot_seconds = monotonic() - started
        if primaries:
            deadline = min(deadline, monotonic() + fleet.timing.straggler_seconds)
        joined = self._await_nodes(spot, deadline, never)
        if spot and not (primaries or joined):
            self._require_reclaimed(spot[0], deadline)
        if len(joined) < len(spot):
            self._transient.pause("spot", fleet.zone)

    def _open_zones(self) -> None:
        self._transient = TransientZones(self.fleet, self._staying)
        self.zones = self._transient.chooser

    def _staying(self) -> list[str]:
        """The transient instances, starting or joined, that have no notice and no time to end."""
        meter, leaving = self.fleet.meter, self._monitor.ending
        if self._membership:
            noticed = self._membership.noticed
            leaving |= {name for name, node in self._joined().items() if node.address in noticed}
        living = (name for name in meter.living if name not in leaving)
        return [name for name in living if meter.instances[name].pool.role == "transient"]

    def _end_instances(self, names: set[str]) -> None:
        self.remove(node for name, node in self._joined().items() if name in names)
        for name in names:
            self._monitor.end_after(name, 0)

    def _add_nodes(
        self, launch: Callable[[], list[str]], request: Request, cancelled: threading.Event
    ) -> list[ClusterNode]:
        try:
            if not (names := launch()):
                return []
            zone, timeout = self.zone, self.fleet.spec.settings.start_timeout
            nodes = self._await_nodes(names, monotonic() + timeout, cancelled)
        except CumulonError as error:
            warn(f"no nodes were added: {error}")
            self._transient.pause(request)
            return []
        if len(nodes) < len(names) and not cancelled.is_set():
            self._transient.pause(request, zone)
        return nodes

    def _require_reclaimed(self, name: str, deadline: float) -> None:
        """If it did not join for another reason, then neither would the nodes that replace it."""
        if fault := self._faults().get(name):
            raise RunError(f"the node {name} {fault}")
        if monotonic() >= deadline or END_MARK in self.fleet.console_of(name):
            raise self._startup_error("no node", name, is_late=monotonic() >= deadline)

    def _limit_too_near_for(self, pool: NodePool) -> Limit | None:
        """The limit that would come before these nodes could do any work, if there is one."""
        limit, boot_seconds = self.fleet.limit(pool), self.fleet.boot_seconds
        return (
            limit if boot_seconds and limit.seconds_left < boot_seconds + MINIMUM_SECONDS else None
        )

    def _launch_transient(self, count: int, request: Request) -> list[str]:
        pools = self.fleet.pools
        pool = replace(pools.spot if request == "spot" else pools.reserve, count=count)
        names: list[str] = []
        cause: object
        if limit := self._limit_too_near_for(pool):
            cause = f"they could do no work within {limit.name}"
            self._transient.pause(request)
        else:
            names, cause = self._transient.launch(count, request)
        if cause:
            warn(f"going on with {len(names)} of the {count} {request} nodes asked for ({cause})")
        return names

    def _await_scheduler(self, deadline: float) -> str:
        """Returns the head's address, as the driver reaches it."""
        fleet, address, refreshed = self.fleet, None, -math.inf
        while monotonic() < deadline and fleet.head in fleet.meter.living:
            pause_seconds = fleet.timing.starting_poll_seconds if address else POLL_SECONDS * 5
            if monotonic() - refreshed > pause_seconds:
                head, refreshed = self._poll().get(fleet.head), monotonic()
                if not address and head and head["State"]["Name"] == "running":
                    address = str(head.get("PublicIpAddress") or head["PrivateIpAddress"])
                    fleet.let_driver_in(address)
            fingerprint = self._fingerprints.known().get(fleet.head)
            if address and fingerprint and offer_key(fleet.startup.keys, address, fingerprint):
                return address
            sleep(POLL_SECONDS)
        raise self._startup_error("no scheduler", fleet.head)

    def _connect(self, head_address: str, is_direct: bool) -> None:
        """Only a driver on the head node can reach the workers."""
        security = self.fleet.startup.keys.for_client()
        address = f"tls://{head_address}:{SCHEDULER_PORT}"
        client = open_client(address, security, CONNECT_SECONDS, self._cleanup)
        if not is_direct:
            upload_cumulon(client)
        notices = NoticeSource("aws")
        terms = TenantConfig(
            software.describe(), notices=notices, watches_load=True, owns_cluster=True
        )
        self._attach(client, terms, is_direct)
        connection, self._membership = self.connection, self.connection.membership
        connection.on_loss = partial(
            _end_instance, self._monitor, self.fleet.head, connection.membership
        )
        self._monitor.on_end = connection.close
        if self.fleet.spec.head:
            fleet = self.fleet
            self._monitor.on_refresh = lambda: connection.start(_read_head_cpu(fleet, connection))

    def _await_nodes(
        self,
        names: list[str],
        deadline: float,
        cancelled: threading.Event,
        needs_all: bool = False,
    ) -> list[ClusterNode]:
        """Returns the nodes that joined in time. The other instances are ended."""
        fleet, membership, refreshed = self.fleet, self.connection.membership, monotonic()
        try:
            while monotonic() < deadline and not cancelled.is_set():
                self.connection.check_scheduler()
                settled = self._joined().keys() | self._faults().keys()
                if not (awaited := set(fleet.meter.living) & set(names) - settled):
                    break
                if 2 * len(awaited) < len(names) and not needs_all:
                    deadline = min(deadline, monotonic() + fleet.timing.straggler_seconds)
                lacks_address = any(name not in fleet.addresses for name in awaited)
                pause_seconds = (
                    POLL_SECONDS if lacks_address else fleet.timing.starting_poll_seconds
                )
                if monotonic() - refreshed > pause_seconds:
                    refreshed = monotonic()
                    self._poll()
                self._send_key_to_new_nodes()
                with membership.changed:
                    membership.changed.wait(POLL_SECONDS)
        finally:
            joined = self._joined()
            for name in (late := set(names) - joined.keys()):
                self._monitor.end_after(name, 0)
        # A launch that brought no node at all may be about to fail.
        goes_on = not needs_all and (joined or self._has_run)
        if late and goes_on and not cancelled.is_set():
            warn(f"going on without {format_count(len(late), 'instance')} that did not join")
        return [joined[name] for name in names if name in joined]

    def _send_key_to_new_nodes(self) -> None:
        fleet, joined = self.fleet, {self.fleet.head, *self._joined()}
        shown = self._fingerprints.known().items()
        reachable = set(fleet.addresses) - joined
        new = {fleet.addresses[name]: each for name, each in shown if name in reachable}

        async def offer() -> None:
            await self.connection.client.run_on_scheduler(offer_key_to_all, fleet.startup.keys, new)

        # An offer that fails is made again, until its node joins or is given up.
        if new and (self._offer is None or self._offer.done()):
            self._offer = self.connection.start(offer())

    def _poll(self) -> dict[str, Record]:
        """The living instances, or none if the call fails."""
        with suppress(RunError):
            return self.fleet.refresh()
        return {}

    def _joined(self) -> dict[str, ClusterNode]:
        return {
            _instance_of(facts.name): facts.node
            for facts in list(self.connection.membership.nodes.values())
        }

    def _faults(self) -> dict[str, str | None]:
        return {
            _instance_of(each.name): each.fault
            for each in list(self.connection.membership.refusals)
        }

    def _startup_error(self, what: str, instance: str, is_late: bool = False) -> RunError:
        fleet = self.fleet
        if (limit := fleet.limit()).seconds_left <= 0:
            return RunError(f"the nodes were still starting at {limit.name}, and were ended")
        why = f"timed out after {fleet.spec.settings.start_timeout:g} s"
        if not (is_late or instance in fleet.meter.living):
            why = f"{instance} ended while starting"
        console = fleet.failure_log_of(instance)
        return RunError(
            f"{why}: {what} came up, so all instances are ended. Nodes must reach PyPI and "
            f"GitHub, and this computer the head node's port {SCHEDULER_PORT}."
            + (f" From {instance}:\n{console}" if console else "")
        )


async def _read_head_cpu(fleet: Fleet, connection: SchedulerConnection) -> None:
    fleet.meter_head_cpu(await connection.client.run_on_scheduler(busy_cpu_seconds))


def _instance_of(worker_name: str) -> str:
    return worker_name.partition("-")[2]


def _end_instance(
    monitor: FleetMonitor, head: str, membership: Membership, facts: NodeInfo
) -> None:
    """Ends a lost node's instance, unless it is the head, which also runs the scheduler."""
    if (name := _instance_of(facts.name)) != head:
        notice_seconds = membership.noticed.get(facts.node.address)
        monitor.end_after(name, 0 if notice_seconds is None else notice_seconds + RECLAIM_SECONDS)
