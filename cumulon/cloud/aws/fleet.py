"""The instances of one run: what they are started with, what they cost, and their end."""

import math
import threading
import uuid
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from time import sleep, time
from typing import Any

from cumulon.cloud.aws.account import firewall, tagged
from cumulon.cloud.aws.account.ec2_api import Record, ec2_client, error_code
from cumulon.cloud.aws.account.launch import Refusal, launch
from cumulon.cloud.aws.account.owners import current_owner
from cumulon.cloud.aws.account.price_history import spot_records
from cumulon.cloud.aws.bill import Meter, Tenure, extras_price
from cumulon.cloud.aws.boot.startup import END_MARK, Startup
from cumulon.cloud.aws.launch_spec import Kind, LaunchSpec, Place
from cumulon.runtime.cluster import Limit
from cumulon.runtime.protocol import Role
from cumulon.tiles.errors import CumulonError, RunError, warn
from cumulon.tiles.io.remote_folder import RemoteFolder
from cumulon.tiles.units import SECONDS_PER_HOUR, format_dollars

ENDING_MARGIN_SECONDS = 10.0
"""From the decision to end the instances until EC2 stops billing them."""
LAUNCH_WAIT_SECONDS = 60.0
CONSOLE_LINES = 6


class Fleet:
    """Safe to use from several threads. It travels to a detached driver."""

    def __init__(self, order: LaunchSpec, out: str | None = None, owner: str | None = None) -> None:
        """`out` is the URL that gets a detached run's log. `owner` is by default the caller, and
        also owns the nodes that a detached driver adds."""
        self.owner = owner or current_owner(order.region)
        self.order, self.run, self.launched = order, uuid.uuid4().hex[:10], time()
        self.place, self.head = order.places[0], ""
        self.meter = Meter(self._spot_price_in(self.place), extras_price(order.disk_gb))
        self.is_closed = self.has_ended = False
        """Closed, it launches no more. Ended, nothing of it is left for this driver to end."""
        self.boot_seconds = 0.0
        self.log_name = f"cumulon-{self.run}.log"
        self.log_url = out and RemoteFolder(out).url_of(self.log_name)
        """Without credentials, since it goes into a tag."""
        self.addresses: dict[str, str] = {}
        """The private one of each instance."""
        self._kinds: dict[str, Kind] = {}
        self.head_address: str | None = None
        # Should all else fail, the nodes' own timers keep at least the primary ones within it.
        primaries_rate = order.size.primary * (order.price("primary") + self.meter.extras_price)
        affordable_hours = order.max_cost / primaries_rate
        ends_by = self.launched + SECONDS_PER_HOUR * min(order.max_hours, affordable_hours)
        self.startup = Startup.of(order.region, ends_by, order.settings.start_timeout)
        self._group, self._is_unsettled, self._closed_at = "", False, math.inf
        self._connect()

    def __getstate__(self) -> dict[str, Any]:
        own = "ec2", "_lock", "_closing"
        return {name: value for name, value in vars(self).items() if name not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect()

    @property
    def hours(self) -> float:
        return (min(time(), self._closed_at) - self.launched) / SECONDS_PER_HOUR

    def launch_primaries(self) -> list[str]:
        """All of them or none, in the first zone that has them."""
        self._group = firewall.make_group(self.ec2, self.run, self.place.vpc, self._tags())
        for self.place in self.order.places:  # noqa: B020
            self.meter.spot_prices = {0.0: self._spot_price_in(self.place)}
            self.head_address = None
            names, refusal = self.launch("primary", 1, False)
            if not refusal:
                others, refusal = self.launch("primary", self.order.size.primary - 1, False)
                names += others
            if not refusal:
                return names
            self.terminate(names)
            if not refusal.is_of_zone:
                break
        raise RunError(
            f"EC2 gave {len(names)} of {self.order.size.primary} primary nodes in "
            f"{self.place.zone} ({refusal}). Take fewer, or another type or zone, or try later"
        )

    def launch(self, role: Role, count: int, is_spot: bool) -> tuple[list[str], Refusal | None]:
        """The first instance is the head."""
        names, kind, is_head = list[str](), self.order.kinds[role], self.head_address is None
        tags = self._tags() | {tagged.ROLE_TAG: tagged.HEAD if is_head else role}
        with self._lock:
            if self.is_closed:
                return [], Refusal("the cluster is closed")
            was_unsettled, self._is_unsettled, began = self._is_unsettled, True, time()
            try:
                request = self._request(role, is_spot)
                for instance in launch(self.ec2, request, tags, count, lambda: self.is_closed):
                    names.append(name := instance["InstanceId"])
                    self.addresses[name], self._kinds[name] = instance["PrivateIpAddress"], kind
                    price = None if is_spot else kind.profile.on_demand_price
                    self.meter.tenures[name] = Tenure(price, began)
                    if is_head:
                        self.head, self.head_address = name, self.addresses[name]
            except Refusal as refusal:
                self._is_unsettled = was_unsettled or not (
                    refusal.is_of_zone or refusal.is_of_quota
                )
                return names, refusal
            self._is_unsettled = was_unsettled
        return names, None

    def let_driver_in(self, head_address: str) -> None:
        firewall.let_driver_in(self.ec2, self._group, head_address, self.order.settings.driver_cidr)

    def terminate(self, names: Collection[str]) -> None:
        """One that EC2 does not know yet is ended when `refresh` sees it."""
        tagged.terminate(self.ec2, names)
        for name in names:
            self.meter.end(name, time())

    def refresh(self) -> dict[str, Record]:
        """Note the instances that have ended, and end any that should have. Returns the others."""
        with self._lock:
            found = tagged.instances_of(self.ec2, self.run)
            living = {each["InstanceId"]: each for each in found if tagged.is_living(each)}
            for instance in found:
                if instance["InstanceId"] not in living:
                    self.meter.end(instance["InstanceId"], time())
            if not self.is_closed:
                self.terminate(living.keys() - set(self.meter.living))
        return living

    def refresh_prices(self) -> None:
        since, now = (datetime.fromtimestamp(at, UTC) for at in (self.launched, time()))
        name, zone = self.order.kinds["transient"].name, self.place.zone
        self.meter.spot_prices = self.meter.spot_prices | {
            record["Timestamp"].timestamp(): price
            for record in spot_records(self.ec2, [name], zone, since, now)
            if record["AvailabilityZone"] == zone and (price := float(record["SpotPrice"]))
        }

    def limit(self, more_hourly_cost: float = 0) -> Limit:
        hours, max_cost = self.order.max_hours, self.order.max_cost
        limits = [Limit(SECONDS_PER_HOUR * (hours - self.hours), f"max_hours of {hours:.3g}")]
        if rate := self.meter.hourly_cost + more_hourly_cost:
            seconds = SECONDS_PER_HOUR * (max_cost - self.meter.costs(time())["cost"]) / rate
            # The nodes' timers count on every primary node.
            seconds = min(seconds, max(self.startup.ends_by - time(), 0) + 1)
            limits.append(Limit(seconds, f"max_cost of {format_dollars(max_cost)}"))
        seconds, name = min(limits)
        return Limit(seconds - ENDING_MARGIN_SECONDS, name)

    def bill(self) -> dict[str, Any]:
        forecast = self.order.forecast
        return self.meter.costs(time()) | {
            "hours": self.hours,
            "predicted_cost": forecast and forecast.cost,
            "predicted_hours": forecast and forecast.hours,
            "run": self.run,
            "zone": self.place.zone,
        }

    def console_of(self, name: str) -> str:
        """Nothing if EC2 cannot show it just now. It raises only for want of permission."""
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.parsers import ResponseParserError

        is_live = self._kinds[name].has_live_console
        try:
            answer = self.ec2.get_console_output(InstanceId=name, Latest=is_live)
            return str(answer.get("Output", ""))
        except (BotoCoreError, ClientError, ResponseParserError) as error:
            if error_code(error) == "UnauthorizedOperation":
                raise RunError(
                    "these credentials lack ec2:GetConsoleOutput, by which nodes are identified"
                ) from None
        return ""

    def last_words_of(self, name: str) -> str:
        """Why EC2 ended it, and its console up to the end of its script, as far as EC2 has them."""
        lines = []
        with suppress(CumulonError):
            for instance in tagged.instances_with(self.ec2, {"instance-id": name}):
                lines += [instance.get("StateReason", {}).get("Message", "")]
            before, mark, after = self.console_of(name).partition(END_MARK)
            lines += (before + mark + after.partition("\n")[0]).splitlines()[-CONSOLE_LINES:]
        return "\n".join(filter(None, lines))

    def end_instances(self, spared: str = "") -> None:
        """And launch no more. It does not wait for a launch that is under way."""
        self.is_closed = True
        self.terminate(set(self.meter.living) - {spared})
        if not spared:
            self._closed_at = min(self._closed_at, time())

    def close(self) -> None:
        """If EC2 fails it, it warns, and can be called again."""
        with self._closing:
            if self.has_ended:
                return
            known, advice = (
                self.meter.living,
                f"cumulon cloud down {self.run} --region {self.order.region}",
            )
            try:
                self.end_instances()
                if self._lock.acquire(timeout=LAUNCH_WAIT_SECONDS):
                    self._lock.release()
                self.end_instances()
                # A call that was cut short may still bring an instance.
                sleep(tagged.LOOK_SECONDS * self._is_unsettled)
                tagged.end_instances(self.ec2, self.run, known)
                if not tagged.remove_groups(self.ec2, self.run):
                    raise RunError("the instances are slow to go, and hold up their security group")
                self.has_ended = True
            except CumulonError as error:
                message = (
                    f"{error}. Nodes end themselves without a driver; to be sure, run: {advice}"
                )
                warn(message)

    def _connect(self) -> None:
        self.ec2, self._lock = ec2_client(self.order.region), threading.RLock()
        self._closing = threading.Lock()

    def _spot_price_in(self, place: Place) -> float:
        return place.spot_price or self.order.highest_spot_price

    def _tags(self) -> dict[str, str]:
        ends_by = datetime.fromtimestamp(self.startup.ends_by, UTC).isoformat(timespec="seconds")
        tags = {"Name": f"cumulon-{self.run}"} | self.order.settings.tags
        tags |= {tagged.RUN_TAG: self.run, tagged.ENDS_TAG: ends_by, tagged.OWNER_TAG: self.owner}
        return tags | ({tagged.LOG_TAG: self.log_url} if self.log_url else {})

    def _request(self, role: Role, is_spot: bool) -> Record:
        settings, kind = self.order.settings, self.order.kinds[role]
        disk = {"VolumeSize": self.order.disk_gb, "VolumeType": "gp3", "Encrypted": True}
        request: Record = {
            "ImageId": kind.image,
            "InstanceType": kind.name,
            "SubnetId": self.place.subnet,
            "SecurityGroupIds": [self._group],
            "UserData": self.startup.script(role, kind.profile, self.head_address),
            "InstanceInitiatedShutdownBehavior": "terminate",
            "MetadataOptions": {"HttpTokens": "required"},
            "BlockDeviceMappings": [
                {"DeviceName": kind.root_device, "Ebs": disk | {"DeleteOnTermination": True}}
            ],
        }
        if profile := settings.instance_profile:
            request["IamInstanceProfile"] = {
                "Arn" if profile.startswith("arn:") else "Name": profile
            }
        if is_spot:
            # A persistent request would start new instances after the run.
            spot = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
            spot |= {} if self.order.bid is None else {"MaxPrice": f"{self.order.bid:.6f}"}
            request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": spot}
        return request
