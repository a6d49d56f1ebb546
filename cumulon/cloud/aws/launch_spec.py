"""What is to be rented, looked up and checked against EC2 before anything starts."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from time import time
from typing import NamedTuple

from cumulon.cloud.aws.account.ec2_api import Client, asking, ec2_client, filters, listed
from cumulon.cloud.aws.account.price_history import spot_records
from cumulon.cloud.aws.bill import MINIMUM_SECONDS, extras_price
from cumulon.cloud.aws.settings import Settings
from cumulon.optimizer.catalog.presets import PRESETS, STATED_PRICE, find_machine
from cumulon.plans.disks import GB, MAX_DISK_GB, SYSTEM_GB, USUAL_DISK_GB, Storage
from cumulon.plans.plan import Forecast, Plan
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.runtime.preparation import cluster_size
from cumulon.runtime.protocol import Role
from cumulon.tiles.errors import BadValueError, TooLargeError, real_number
from cumulon.tiles.io.files import PathLike
from cumulon.tiles.units import SECONDS_PER_HOUR, format_dollars

USUAL_MAX_HOURS = 12.0
SLOW_RUN_RATIO = 3
"""The default limits are so many times the plan's 95th percentiles, and a little more."""
START_HOURS = 0.25
"""Of all the nodes, in the default `max_cost`: a plan leaves out their start and the transfers."""
PRESET_REGIONS = "us-east-1", "us-east-2", "us-west-2"
"""The presets' prices are those of the first, and hold in the others too."""
LEAST_SECONDS = 2 * MINIMUM_SECONDS
"""No run could start, work and stop within a shorter limit."""
LEAST_BID = 0.001
_IMAGE_NAME = "al2023-ami-2023.*-kernel-*-{}"


class Kind(NamedTuple):
    """Of instance."""

    profile: Machine
    image: str
    root_device: str
    has_live_console: bool
    """EC2 shows the console of an older, Xen type only as it was shortly after the boot."""

    @property
    def name(self) -> str:
        return self.profile.name.lower()


class Place(NamedTuple):
    zone: str
    subnet: str
    vpc: str
    spot_price: float | None
    """Of a transient node, when it was looked up."""


@dataclass(frozen=True)
class LaunchSpec:
    settings: Settings
    region: str
    size: ClusterSize
    kinds: dict[Role, Kind]
    places: list[Place]
    """The cheapest first. The others are for when it has no primary nodes to give."""
    bid: float | None
    plan: Plan | None
    commanded_at: float
    """When the user asked for the run, in seconds since 1970. A deadline counts from then."""
    storage: Storage | None
    """What the program needs to hold, if that is known."""

    def __post_init__(self) -> None:
        if self.storage is None:
            return
        memory_bytes = self.kinds["primary"].profile.store_memory_bytes
        if (least_gb := self.storage.least_disk_gb(self.size.primary, memory_bytes)) > self.disk_gb:
            remedy = "Raise disk_gb, leave it out, or take" if least_gb <= MAX_DISK_GB else "Take"
            raise TooLargeError(
                f"each primary node needs a disk of at least {least_gb:,} GB for the program's "
                f"tiles, and would have {self.disk_gb:,} GB. {remedy} more primary nodes"
            )

    @property
    def disk_gb(self) -> int:
        """Of each node."""
        if self.settings.disk_gb or not self.storage:
            return self.settings.disk_gb or USUAL_DISK_GB
        memory_bytes = min(kind.profile.store_memory_bytes for kind in self.kinds.values())
        return self.storage.disk_gb(*self.size, memory_bytes)

    @property
    def forecast(self) -> Forecast | None:
        """Only for the plan's own nodes."""
        plan = self.plan
        is_as_planned = plan and (self.size, self.bid) == ((plan.primary, plan.transient), plan.bid)
        return plan.forecast if plan and is_as_planned else None

    @property
    def max_hours(self) -> float:
        if self.settings.max_hours is not None:
            return self.settings.max_hours
        usual = SLOW_RUN_RATIO * self.forecast.hours_p95 + 1 if self.forecast else USUAL_MAX_HOURS
        return max(usual, 2 * ((self.plan and self.plan.deadline_hours) or 0))

    @property
    def max_cost(self) -> float:
        if self.settings.max_cost is not None:
            return self.settings.max_cost
        if not (self.plan and (forecast := self.plan.forecast)):
            raise BadValueError(
                "give max_cost, in dollars: there is no plan for this machine to derive it from. "
                f"These nodes cost about {format_dollars(self.opening_hourly_cost)} an hour"
            )
        # To keep a deadline, a run may rent its whole reserve until then.
        dearest_rate = self.hourly_cost(self.highest_spot_price, self.reserve)
        for_deadline = dearest_rate * (self.plan.deadline_hours or 0) if self.reserve else 0
        for_work = max(SLOW_RUN_RATIO * forecast.cost_p95, for_deadline)
        return for_work + START_HOURS * self.opening_hourly_cost

    @property
    def reserve(self) -> int:
        known = self.plan and self.plan.provisioning
        return known.reserve if known and self.size.transient else 0

    @property
    def machine(self) -> Machine:
        """The primary nodes' profile, with no more memory for a task than any node has."""
        profile, profiles = self.kinds["primary"].profile, [k.profile for k in self.kinds.values()]
        slot_bytes = min(each.memory_bytes / each.slots for each in profiles)
        return replace(profile, memory_bytes=profile.slots * slot_bytes)

    @property
    def primary_store_bytes(self) -> float:
        disk_bytes = (self.disk_gb - SYSTEM_GB) * GB
        return self.size.primary * (self.machine.store_memory_bytes + disk_bytes)

    def price(self, role: Role) -> float:
        """Of one node on demand."""
        return self.kinds[role].profile.on_demand_price

    def hourly_cost(self, spot_price: float, reserve: int = 0) -> float:
        primary, transient = self.size
        machines = primary * self.price("primary") + reserve * self.price("transient")
        extras = (self.size.nodes + reserve) * extras_price(self.disk_gb)
        return machines + transient * spot_price + extras

    @property
    def highest_spot_price(self) -> float:
        return self.price("transient") if self.bid is None else self.bid

    @property
    def opening_hourly_cost(self) -> float:
        return self.hourly_cost(min(self.places[0].spot_price or 1e9, self.highest_spot_price))

    @property
    def most_cost(self) -> float:
        worst = self.max_hours * self.hourly_cost(self.highest_spot_price, self.reserve)
        return min(worst, self.max_cost)


def make_launch_spec(
    settings: Settings,
    plan: Plan | None,
    primary: int | None = None,
    transient: int | None = None,
    machine: Machine | PathLike | None = None,
    bid: float | None = None,
) -> LaunchSpec:
    """It only reads from EC2."""
    commanded_at, storage = time(), plan.storage if plan else None
    size, profiles = cluster_size(primary, transient, plan), _profiles(plan, machine)
    if plan and machine is not None:
        plan = replace(plan, forecast=None)
    if (bid := plan.bid if bid is None and plan else bid) is not None:
        real_number("the bid", bid, LEAST_BID)
    ec2 = ec2_client(settings.named_region)
    _require_regions_price(profiles[0], ec2.meta.region_name)
    found = {profile: _kind(ec2, profile, settings) for profile in dict.fromkeys(profiles)}
    kinds: dict[Role, Kind] = {"primary": found[profiles[0]], "transient": found[profiles[-1]]}
    places = _places(ec2, settings, kinds)
    order = LaunchSpec(
        settings, ec2.meta.region_name, size, kinds, places, bid, plan, commanded_at, storage
    )
    least_cost = order.opening_hourly_cost * LEAST_SECONDS / SECONDS_PER_HOUR
    if order.max_cost < least_cost:
        raise BadValueError(
            f"max_cost is less than the {format_dollars(least_cost)} that these nodes cost in "
            f"{LEAST_SECONDS} s, before they have started. Raise it, or take fewer nodes"
        )
    if order.max_hours * SECONDS_PER_HOUR < LEAST_SECONDS:
        raise BadValueError(f"max_hours is under {LEAST_SECONDS} s, in which no node could start")
    return order


def _profiles(plan: Plan | None, machine: Machine | PathLike | None) -> list[Machine]:
    if machine is None and plan is None:
        raise BadValueError("give a plan or a machine: it names the instance type and its price")
    if machine is None and plan and plan.profiles:
        profiles = list(plan.profiles)
    else:
        profiles = [find_machine(plan.machine if machine is None and plan else machine or "")]
    for profile in profiles:
        if profile.price_is_assumed:
            raise BadValueError(
                f"the price of {profile.name} is only assumed, so no bill or limit would hold. "
                "Plan or calibrate with --on-demand-price"
            )
    return profiles


def _require_regions_price(profile: Machine, region: str) -> None:
    preset = PRESETS.get(profile.name.lower())
    is_presets_price = (
        preset
        and preset.on_demand_price == profile.on_demand_price
        and PRESET_REGIONS[0] in profile.description
        and STATED_PRICE not in profile.description
    )
    if is_presets_price and region not in PRESET_REGIONS:
        raise BadValueError(
            f"the price of {profile.name} is that of {PRESET_REGIONS[0]}, so no bill or limit "
            f"would hold in {region}. Plan or calibrate with that region's --on-demand-price"
        )


def _kind(ec2: Client, profile: Machine, settings: Settings) -> Kind:
    name = profile.name.lower()
    with asking(f"describe the instance type {name}, which the machine profile names"):
        (facts,) = ec2.describe_instance_types(InstanceTypes=[name])["InstanceTypes"]
    cpu = "arm64" if "arm64" in facts["ProcessorInfo"]["SupportedArchitectures"] else "x86_64"
    with asking(f"find the image {settings.image or 'of Amazon Linux 2023'}"):
        if settings.image:
            images = ec2.describe_images(ImageIds=[settings.image])["Images"]
        else:
            wanted = filters({"name": _IMAGE_NAME.format(cpu), "state": "available"})
            images = ec2.describe_images(Owners=["amazon"], Filters=wanted)["Images"]
    if not (images := [image for image in images if image["Architecture"] == cpu]):
        raise BadValueError(f"there is no {cpu} image {settings.image or 'to be found'} for {name}")
    image = max(images, key=lambda each: each["CreationDate"])
    profile = profile.with_slots(min(profile.slots, facts["VCpuInfo"]["DefaultVCpus"]))
    memory_bytes = min(profile.memory_bytes, facts["MemoryInfo"]["SizeInMiB"] * 2**20)
    profile = replace(profile, memory_bytes=memory_bytes)
    return Kind(
        profile, image["ImageId"], image["RootDeviceName"], facts.get("Hypervisor") != "xen"
    )


def _places(ec2: Client, settings: Settings, kinds: dict[Role, Kind]) -> list[Place]:
    names = sorted({kind.name for kind in kinds.values()})
    with asking(f"find the subnet {settings.subnet or 'to use'}"):
        if settings.subnet:
            subnets = ec2.describe_subnets(SubnetIds=[settings.subnet])["Subnets"]
        else:
            usual = filters({"default-for-az": "true"})
            subnets = listed(ec2, "describe_subnets", "Subnets", Filters=usual)
        offers = listed(
            ec2,
            "describe_instance_type_offerings",
            "InstanceTypeOfferings",
            LocationType="availability-zone",
            Filters=filters({"instance-type": names}),
        )
    where = settings.zone or ec2.meta.region_name
    if not (subnets := [s for s in subnets if settings.zone in (None, s["AvailabilityZone"])]):
        raise BadValueError(
            f"the subnet {settings.subnet} is not in the zone {where}"
            if settings.subnet
            else f"{where} has no default subnet: check the name, or give a subnet"
        )
    offered = {(offer["Location"], offer["InstanceType"]) for offer in offers}
    now = datetime.now(UTC)
    records = spot_records(ec2, [kinds["transient"].name], None, now, now)
    prices = {record["AvailabilityZone"]: float(record["SpotPrice"]) for record in records}
    places = [
        # A price of 0 is no price.
        Place(zone, subnet["SubnetId"], subnet["VpcId"], prices.get(zone) or None)
        for subnet in subnets
        for zone in [subnet["AvailabilityZone"]]
        if all((zone, name) in offered for name in names)
    ]
    if not places:
        raise BadValueError(f"EC2 does not offer {' with '.join(names)} in {where}")
    return sorted(places, key=lambda place: (place.spot_price or 1e9, place.zone))
