"""The instances of one run: what they are started with, what they cost, and their end."""

import math
import sys
import threading
import uuid
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from time import sleep, time
from typing import Any

from cumulon.cloud.aws.account import firewall, tagged
from cumulon.cloud.aws.account.ec2_api import Record, ec2_client, error_code
from cumulon.cloud.aws.account.instant_fleet import launch_spot, make_template
from cumulon.cloud.aws.account.launch import LaunchRefused, launch
from cumulon.cloud.aws.account.owners import owner_name
from cumulon.cloud.aws.account.price_history import spot_records
from cumulon.cloud.aws.account.timing import FleetTiming
from cumulon.cloud.aws.bill import Meter
from cumulon.cloud.aws.boot.startup import END_MARK, StartupScript
from cumulon.cloud.aws.instance_request import instance_request, run_tags, spot_choices
from cumulon.cloud.aws.launch_spec import LaunchSpec
from cumulon.cloud.aws.placements import Placement
from cumulon.optimizer.catalog.saved import load_quotas
from cumulon.optimizer.catalog.type_names import is_standard
from cumulon.plans.provisioning import SpotPool
from cumulon.plans.resources import ClusterPools, NodePool
from cumulon.runtime.cluster import Allowance, Limit
from cumulon.tiles.errors import CumulonError, RunError, warn
from cumulon.tiles.io.remote_folder import RemoteFolder
from cumulon.tiles.io.traffic import Traffic
from cumulon.tiles.units import SECONDS_PER_HOUR, format_dollars

ENDING_MARGIN_SECONDS = 10.0
"""From the decision to end the instances until EC2 stops billing them."""
LAUNCH_WAIT_SECONDS = 60.0
CONSOLE_LINES = 6
RECLAIMED = "Server.SpotInstanceTermination"


class Fleet:
    """Safe to use from several threads. It is pickled and sent to a detached driver."""

    def __init__(
        self,
        spec: LaunchSpec,
        out: str | None = None,
        owner: str | None = None,
        timing: FleetTiming | None = None,
    ) -> None:
        """`out` is the URL that gets a detached run's log. `owner` is by default the caller, and
        also owns the nodes that a detached driver adds."""
        self.owner = owner or owner_name(spec.caller_arn)
        self.timing = timing or FleetTiming()
        self.spec, self.run, self.launched = spec, uuid.uuid4().hex[:10], time()
        self.placement, self.head = spec.placements[0], ""
        self.zone = self.placement.zone
        """That of the latest transient nodes. `placement` is the head's."""
        self.meter = Meter(spec.highest_spot_price, spec.disk_gb, spec.head)
        for place in spec.placements:
            for name, price in place.spot_prices.items():
                self.meter.note_price(
                    SpotPool(place.zone, name), 0, price or spec.highest_spot_price
                )
        self.is_closed = self.has_ended = False
        """Once closed it launches no more. Once ended, this driver has nothing left to end."""
        self.boot_seconds = 0.0
        self.log_name = f"cumulon-{self.run}.log"
        self.log_url = out and RemoteFolder(out).url_of(self.log_name)
        """Without credentials, since it goes into a tag."""
        self.addresses: dict[str, str] = {}
        """The private one of each instance. A spot instance's is known once EC2 lists it."""
        self.refusals: dict[str, float] = {}
        """When each zone last refused spot nodes, in seconds since 1970."""
        self.head_address: str | None = None
        self._quotas = None
        # The account's check has just saved them. A detached driver could not read that file.
        with suppress(CumulonError):
            self._quotas = load_quotas(spec.region)
        # If all else fails, the nodes' own timers keep at least the steady ones within max_cost.
        affordable_hours = spec.max_cost / spec.steady_hourly_cost
        ends_by = self.launched + SECONDS_PER_HOUR * min(spec.max_hours, affordable_hours)
        self.startup = StartupScript.of(spec.region, ends_by, spec.settings.start_timeout)
        self._group, self._launch_is_unconfirmed, self._closed_at = "", False, math.inf
        self._templates: set[str] = set()
        self._connect()

    def __getstate__(self) -> dict[str, Any]:
        own = "ec2", "_lock", "_closing", "_metering"
        return {name: value for name, value in vars(self).items() if name not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect()

    @property
    def hours(self) -> float:
        return (min(time(), self._closed_at) - self.launched) / SECONDS_PER_HOUR

    @property
    def pools(self) -> ClusterPools:
        """In the zones in which they are now."""
        pools = self.spec.pools.in_zone(self.zone)
        return pools._replace(primary=replace(pools.primary, zone=self.placement.zone))

    def launch_primaries(self) -> list[str]:
        """All of them or none, in the first zone that has them; without any, the head machine."""
        self._group = firewall.make_group(self.ec2, self.run, self.placement.vpc, self._tags())
        for self.placement in self.spec.placements:  # noqa: B020
            self.zone, self.head_address = self.placement.zone, None
            pool = replace(self.spec.steady, zone=self.placement.zone)
            names, refusal = self.launch(replace(pool, count=1))
            if not refusal:
                others, refusal = self.launch(replace(pool, count=pool.count - 1))
                names += others
            if not refusal:
                return names
            self.terminate(names)
            if not refusal.zone_lacks_capacity:
                break
        if refusal and refusal.is_for_account:
            raise RunError(f"EC2 starts nothing for this account: {refusal}")
        if self.spec.head:
            raise RunError(
                f"EC2 gave no {pool.machine.name} for the scheduler in {self.placement.zone} "
                f"({refusal}). Take another zone or a primary node, or try later"
            )
        raise RunError(
            f"EC2 gave {len(names)} of {self.spec.size.primary} primary nodes in "
            f"{self.placement.zone} ({refusal}). Take fewer, or another type or zone, or try later"
        )

    def launch(
        self, pool: NodePool, all_or_none: bool = False
    ) -> tuple[list[str], LaunchRefused | None]:
        """In the pool's zone. The first instance is the head. `all_or_none` is for spot nodes,
        which may be of any of the run's spot types."""
        names, is_head, refusal = list[str](), self.head_address is None, None
        with self._lock:
            if self.is_closed:
                return [], LaunchRefused("the cluster is closed")
            was_unconfirmed, self._launch_is_unconfirmed, began = (
                self._launch_is_unconfirmed,
                True,
                time(),
            )
            try:
                for instance, own_pool in self._start(pool, is_head, all_or_none):
                    names.append(name := instance["InstanceId"])
                    self.meter.begin(name, own_pool, began)
                    self._note_address(instance)
                    if is_head:
                        self.head, self.head_address = name, self.addresses[name]
            except LaunchRefused as error:
                refusal, was_unconfirmed = error, was_unconfirmed or not error.is_certain
            self._launch_is_unconfirmed = was_unconfirmed
            if refusal and all_or_none:
                self.terminate(names)
                return [], refusal
            if names and pool.role == "transient":
                self.zone = pool.zone or self.zone
        return names, refusal

    def let_driver_in(self, head_address: str) -> None:
        firewall.let_driver_in(self.ec2, self._group, head_address, self.spec.settings.driver_cidr)

    def terminate(self, names: Collection[str]) -> None:
        """One that EC2 does not know yet is ended when `refresh` sees it."""
        tagged.terminate(self.ec2, names)
        for name in names:
            self.meter.end(name, time())

    def refresh(self) -> dict[str, Record]:
        """Note the instances that have ended, and end any that should have. Returns the others."""
        with self._lock:
            living = self._note_endings()
            if not self.is_closed:
                self.terminate(living.keys() - set(self.meter.living))
        return living

    def refresh_prices(self) -> None:
        since, now = (datetime.fromtimestamp(at, UTC) for at in (self.launched, time()))
        names = [self.spec.instance_types[machine].name for machine in self.spec.spot_machines]
        for record in spot_records(self.ec2, names, None, since, now):
            if price := float(record["SpotPrice"]):
                pool = SpotPool(record["AvailabilityZone"], record["InstanceType"])
                self.meter.note_price(pool, record["Timestamp"].timestamp(), price)

    def spot_price_in(self, zone: str) -> float:
        """The latest of the cheapest type that the zone offers."""
        spot = replace(self.spec.pools.spot, zone=zone)
        machines = spot_choices(self.spec, self._placement_in(zone), self.run)
        return min(self.meter.spot_price(replace(spot, machine=each)) for each in machines)

    def meter_traffic(self, traffic: Traffic) -> None:
        with self._metering:
            self.meter.traffic = self.meter.traffic.plus(traffic)

    def meter_egress(self, nbytes: float) -> None:
        with self._metering:
            self.meter.egress_bytes += nbytes

    def meter_crossing(self, nbytes: float) -> None:
        with self._metering:
            self.meter.cross_zone_bytes += nbytes if self.zone != self.placement.zone else 0

    def meter_storage(self, nbytes: float) -> None:
        self.meter.store(nbytes, time())

    def meter_head_cpu(self, busy_seconds: float) -> None:
        self.meter.head_cpu_reading = busy_seconds, time()

    def limit(self, *added: NodePool) -> Limit:
        """The limit that comes first, if the `added` nodes were running too."""
        hours, max_cost = self.spec.max_hours, self.spec.max_cost
        limits = [Limit(SECONDS_PER_HOUR * (hours - self.hours), f"max_hours of {hours:.3g}")]
        if rate := self.meter.hourly_cost(*added):
            seconds = SECONDS_PER_HOUR * (max_cost - self.meter.bill(time()).total) / rate
            # The nodes' timers count on every primary node.
            seconds = min(seconds, max(self.startup.ends_by - time(), 0) + 1)
            limits.append(Limit(seconds, f"max_cost of {format_dollars(max_cost)}"))
        seconds, name = min(limits)
        return Limit(seconds - ENDING_MARGIN_SECONDS, name)

    def allowance(self) -> Allowance:
        spec, quotas, counts = self.spec, self._quotas, [sys.maxsize] * 2
        spot, steady = (spec.instance_types[p.machine] for p in (spec.pools.spot, spec.steady))
        if quotas and is_standard(spot.name):
            held = 0, spec.steady.count * steady.vcpus
            largest = max(spec.instance_types[machine].vcpus for machine in spec.spot_machines)
            each = largest, spot.vcpus
            for at, vcpus in enumerate((quotas.spot_vcpus, quotas.on_demand_vcpus)):
                counts[at] = counts[at] if vcpus is None else (vcpus - held[at]) // each[at]
        cost = spec.max_cost - self.meter.bill(time()).total
        return Allowance(cost, spec.max_hours - self.hours, *counts)

    def bill(self) -> dict[str, Any]:
        bill, forecast = self.meter.bill(time()), self.spec.forecast
        return {
            "cost": bill.total,
            "on_demand_cost": bill.on_demand,
            "spot_cost": bill.spot,
            "disk_and_address_cost": bill.disks + bill.addresses,
            "request_cost": bill.requests,
            "storage_cost": bill.storage,
            "items": bill.items(),
            "hours": self.hours,
            "predicted_cost": forecast and forecast.cost,
            "predicted_items": (forecast and forecast.bill) or None,
            "predicted_hours": forecast and forecast.hours,
            "run": self.run,
            "zone": self.placement.zone,
            "zones": self.meter.zones,
        }

    def console_of(self, name: str) -> str:
        """Empty if EC2 cannot show it just now. Only a missing permission is an error."""
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.parsers import ResponseParserError

        is_live = self.spec.instance_types[self.meter.instances[name].pool.machine].has_live_console
        try:
            answer = self.ec2.get_console_output(InstanceId=name, Latest=is_live)
            return str(answer.get("Output", ""))
        except (BotoCoreError, ClientError, ResponseParserError) as error:
            if error_code(error) == "UnauthorizedOperation":
                raise RunError(
                    "these credentials lack ec2:GetConsoleOutput, by which nodes are identified"
                ) from None
        return ""

    def failure_log_of(self, name: str) -> str:
        """Why EC2 ended it, and its console up to the end of its script, as far as EC2 has them."""
        lines = []
        with suppress(CumulonError):
            for instance in tagged.instances_with(self.ec2, {"instance-id": name}):
                lines += [instance.get("StateReason", {}).get("Message", "")]
            before, mark, after = self.console_of(name).partition(END_MARK)
            lines += (before + mark + after.partition("\n")[0]).splitlines()[-CONSOLE_LINES:]
        return "\n".join(filter(None, lines))

    def end_instances(self, spared: str = "") -> None:
        """End all but `spared`, and launch no more. This does not wait for a launch under way."""
        self.is_closed = True
        self.terminate(set(self.meter.living) - {spared})
        if not spared:
            self._closed_at = min(self._closed_at, time())

    def close(self) -> None:
        """End the instances, their group and templates. If that fails, warn; it can be retried."""
        with self._closing:
            if self.has_ended:
                return
            known, poll_seconds = self.meter.living, self.timing.ending_poll_seconds
            command = f"cumulon cloud down {self.run} --region {self.spec.region}"
            try:
                self.end_instances()
                if self._lock.acquire(timeout=LAUNCH_WAIT_SECONDS):
                    self._lock.release()
                self.end_instances()
                # A call that was cut short may still bring an instance.
                sleep(poll_seconds * self._launch_is_unconfirmed)
                tagged.end_instances(self.ec2, self.run, known, poll_seconds)
                if not tagged.remove_setup(self.ec2, self.run, poll_seconds):
                    raise RunError("the instances are slow to go, and hold up their security group")
                self.has_ended = True
                # The bill depends on why each instance ended, and on the prices up to then.
                with suppress(CumulonError):
                    self._note_endings()
                    if self._templates:
                        self.refresh_prices()
            except CumulonError as error:
                warn(f"{error}. Nodes end themselves without a driver; to be sure, run: {command}")

    def _note_endings(self) -> dict[str, Record]:
        """Returns the living instances."""
        found = {each["InstanceId"]: each for each in tagged.instances_of(self.ec2, self.run)}
        for name, instance in found.items():
            self._note_address(instance)
            if not tagged.is_living(instance):
                was_reclaimed = instance.get("StateReason", {}).get("Code") == RECLAIMED
                self.meter.end(name, time(), was_reclaimed)
        return {name: instance for name, instance in found.items() if tagged.is_living(instance)}

    def _connect(self) -> None:
        self.ec2, self._lock = ec2_client(self.spec.region), threading.RLock()
        self._closing, self._metering = threading.Lock(), threading.Lock()

    def _note_address(self, instance: Record) -> None:
        if address := instance.get("PrivateIpAddress"):
            self.addresses[instance["InstanceId"]] = address

    def _placement_in(self, zone: str | None) -> Placement:
        return next(each for each in self.spec.placements if each.zone == zone)

    def _start(
        self, pool: NodePool, is_head: bool, all_or_none: bool
    ) -> Iterator[tuple[Record, NodePool]]:
        """Each new instance, with the pool of its own type."""
        tags = self._tags() | {tagged.ROLE_TAG: tagged.HEAD if is_head else pool.role}
        place, count = self._placement_in(pool.zone), pool.count
        pauses = self.timing.launch_pauses_seconds
        if not (pool.is_spot and count):
            request = self._request(pool) | {"SubnetId": place.subnet}
            for instance in launch(self.ec2, request, tags, count, pauses, lambda: self.is_closed):
                yield instance, pool
            return
        choices, pools = spot_choices(self.spec, place, self.run), {}
        for machine, choice in choices.items():
            pools[choice.type_name] = own_pool = replace(pool, machine=machine)
            if choice.template not in self._templates:
                make_template(self.ec2, choice.template, self._request(own_pool), self._tags())
                self._templates.add(choice.template)
        wanted = list(choices.values()), tags, count, pauses, all_or_none
        for instance in launch_spot(self.ec2, *wanted, lambda: self.is_closed):
            yield instance, pools[instance["InstanceType"]]

    def _tags(self) -> dict[str, str]:
        tags = run_tags(self.spec, self.run, self.owner, self.startup.ends_by)
        return tags | ({tagged.LOG_TAG: self.log_url} if self.log_url else {})

    def _request(self, pool: NodePool) -> Record:
        role = None if self.spec.head and pool.role == "primary" else pool.role
        return instance_request(self.spec, pool) | {
            "SecurityGroupIds": [self._group],
            "UserData": self.startup.script(role, pool.machine, self.head_address),
        }
