"""What is to be rented, looked up and checked against EC2 before anything starts."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from time import time
from typing import NamedTuple

from cumulon.cloud.aws.account.ec2_api import (
    Client,
    ec2_client,
    filters,
    paginate,
    translating_errors,
)
from cumulon.cloud.aws.account.price_history import spot_records
from cumulon.cloud.aws.bill import MINIMUM_SECONDS, hourly_bill
from cumulon.cloud.aws.bucket_access import require_instance_profile
from cumulon.cloud.aws.head import Head, choose_head
from cumulon.cloud.aws.settings import Settings
from cumulon.optimizer.catalog.presets import PRESETS, STATED_PRICE, find_machine
from cumulon.plans.disks import GB, MAX_DISK_GB, SYSTEM_GB, USUAL_DISK_GB, Storage
from cumulon.plans.plan import Forecast, Plan
from cumulon.plans.resources import ClusterPools, ClusterSize, Machine, NodePool
from cumulon.runtime.options import RunOptions
from cumulon.runtime.preparation import cluster_size, store_policy
from cumulon.tiles.errors import BadValueError, TooLargeError, real_number
from cumulon.tiles.io.files import PathLike
from cumulon.tiles.units import SECONDS_PER_HOUR, format_dollars

USUAL_MAX_HOURS = 12.0
SLOW_RUN_RATIO = 3
"""The default limits are so many times the plan's 95th percentiles, and a little more."""
START_HOURS = 0.25
"""The default `max_cost` pays all nodes this much longer: plans omit start-up and transfers."""
PRESET_REGIONS = "us-east-1", "us-east-2", "us-west-2"
"""The presets' prices are those of the first, and hold in the others too."""
LEAST_SECONDS = 2 * MINIMUM_SECONDS
"""No run could start, work and stop within a shorter limit."""
LEAST_BID = 0.001
_IMAGE_NAME = "al2023-ami-2023.*-kernel-*-{}"


class InstanceType(NamedTuple):
    name: str
    architecture: str
    image: str
    image_gb: int
    root_device: str
    has_live_console: bool
    """EC2 shows the console of an older, Xen type only as it was shortly after the boot."""


class Placement(NamedTuple):
    zone: str
    subnet: str
    vpc: str
    spot_price: float | None
    """The price of a transient node when it was looked up."""


@dataclass(frozen=True)
class LaunchSpec:
    settings: Settings
    region: str
    pools: ClusterPools
    """The pools are in the zone of the first placement."""
    instance_types: dict[Machine, InstanceType]
    placements: list[Placement]
    """The cheapest first. The others are tried if it has no capacity for the on-demand machines."""
    plan: Plan | None
    commanded_at: float
    """When the user asked for the run, in seconds since 1970. A deadline counts from then."""
    storage: Storage | None
    """What the program needs to hold, if that is known."""
    uses_bucket: bool
    head: Head | None
    """None if a primary node holds the scheduler."""

    def __post_init__(self) -> None:
        if self.storage is None:
            return
        kind = "node" if self.uses_bucket else "primary node"
        keepers = self.size.nodes if self.uses_bucket else self.size.primary
        memory_bytes = self.pools.primary.machine.tile_memory_bytes(self.storage.working_bytes)
        if (least_gb := self.storage.least_disk_gb(keepers, memory_bytes)) > self.disk_gb:
            remedy = "Raise disk_gb, leave it out, or take" if least_gb <= MAX_DISK_GB else "Take"
            raise TooLargeError(
                f"each {kind} needs a disk of at least {least_gb:,} GB for the program's "
                f"tiles, and would have {self.disk_gb:,} GB. {remedy} more {kind}s"
            )

    @property
    def size(self) -> ClusterSize:
        return self.pools.size

    @property
    def steady(self) -> NodePool:
        """What is held from start to end: the primary nodes, or else the head machine."""
        return (
            replace(self.head.pool, zone=self.pools.spot.zone) if self.head else self.pools.primary
        )

    @property
    def delay_hours(self) -> float:
        """Until the spot nodes start. A delay counts on the plan's primary nodes working."""
        return self.plan.delay_hours if self.plan and self.size.primary else 0

    @property
    def disk_gb(self) -> int:
        """The size of each node's disk."""
        if self.settings.disk_gb or not self.storage:
            return self.settings.disk_gb or USUAL_DISK_GB
        working_bytes = self.storage.working_bytes
        memory_bytes = min(each.tile_memory_bytes(working_bytes) for each in self.pools.machines)
        return self.storage.disk_gb(*self.size, memory_bytes)

    @property
    def forecast(self) -> Forecast | None:
        """Only for the plan's own nodes and store."""
        plan, chosen = self.plan, (self.size, self.pools.spot.bid, self.uses_bucket)
        is_as_planned = plan and chosen == (plan.size, plan.bid, plan.policy.uses_bucket)
        return plan.forecast if plan and is_as_planned else None

    @property
    def max_hours(self) -> float:
        if self.settings.max_hours is not None:
            return self.settings.max_hours
        usual = SLOW_RUN_RATIO * self.forecast.hours_p95 + 1 if self.forecast else USUAL_MAX_HOURS
        known = self.plan.provisioning if self.plan else None
        aim_hours = (self.plan and self.plan.deadline_hours) or (known and known.time_limit_hours)
        return max(usual, 2 * (aim_hours or 0))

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
        reserve_hours = (self.plan.deadline_hours or 0) if self.pools.reserve.count else 0
        for_deadline = self.highest_hourly_cost * reserve_hours
        for_work = max(SLOW_RUN_RATIO * forecast.cost_p95, for_deadline)
        if self.head:
            # If no spot node is to be had, the reserve does all the work.
            reserve_cost = (
                forecast.hours_p95 * hourly_bill([self.pools.reserve], self.disk_gb).total
            )
            for_work = max(for_work, forecast.cost_p95 + reserve_cost)
        return for_work + START_HOURS * self.opening_hourly_cost

    @property
    def machine(self) -> Machine:
        """The primary nodes' profile, with no more memory for a task than any node has."""
        profile = self.pools.primary.machine
        slot_bytes = min(each.memory_bytes / each.slots for each in self.pools.machines)
        return replace(profile, memory_bytes=profile.slots * slot_bytes)

    @property
    def primary_store_bytes(self) -> float:
        return self.size.primary * self.node_store_bytes

    @property
    def node_store_bytes(self) -> float:
        return self.machine.store_memory_bytes + (self.disk_gb - SYSTEM_GB) * GB

    @property
    def steady_hourly_cost(self) -> float:
        if self.head:
            return self.head.least_hourly_cost
        return hourly_bill([self.pools.primary], self.disk_gb).total

    def hourly_cost(self, spot_price: float) -> float:
        """Without the reserve."""
        spot_cost = hourly_bill([self.pools.spot], self.disk_gb, spot_price).total
        return self.steady_hourly_cost + spot_cost

    @property
    def highest_spot_price(self) -> float:
        spot = self.pools.spot
        return spot.machine.on_demand_price if spot.bid is None else spot.bid

    @property
    def opening_hourly_cost(self) -> float:
        return self.hourly_cost(min(self.placements[0].spot_price or 1e9, self.highest_spot_price))

    @property
    def highest_hourly_cost(self) -> float:
        head_cost = self.head.highest_hourly_cost if self.head else 0
        return head_cost + hourly_bill(self.pools, self.disk_gb, self.highest_spot_price).total

    @property
    def most_cost(self) -> float:
        return min(self.max_hours * self.highest_hourly_cost, self.max_cost)


def make_launch_spec(
    settings: Settings,
    plan: Plan | None,
    primary: int | None = None,
    transient: int | None = None,
    machine: Machine | PathLike | None = None,
    bid: float | None = None,
    store: str | None = None,
    head_bytes: float = 0,
) -> LaunchSpec:
    """This only reads from EC2, and starts nothing.

    `head_bytes` is the data that a head machine must hold. The other arguments override the plan.
    """
    commanded_at, storage = time(), plan.storage if plan else None
    size, profiles = cluster_size(primary, transient, plan), _profiles(plan, machine)
    profiles = profiles if size.primary else profiles[-1:]
    if uses_bucket := store_policy(RunOptions(plan, store=store), size).uses_bucket:
        require_instance_profile(settings.instance_profile)
        storage = storage and replace(storage, mirrored_peak_bytes=storage.peak_bytes)
    if plan and machine is not None:
        plan = replace(plan, forecast=None)
    if (bid := plan.bid if bid is None and plan else bid) is not None:
        real_number("the bid", bid, LEAST_BID)
    ec2 = ec2_client(settings.named_region)
    _require_regions_price(profiles[0], ec2.meta.region_name)
    found = dict(_look_up_type(ec2, profile, settings) for profile in profiles)
    reserve, head = plan.reserve if plan else 0, None
    # Without primary nodes, on-demand nodes can always take the spot nodes' place.
    pools = ClusterPools.of(
        list(found), size, bid, reserve or (0 if size.primary else size.transient)
    )
    if not size.primary:
        nodes_type = found[pools.spot.machine]
        head = choose_head(nodes_type.architecture, head_bytes)
        head = replace(head, disk_gb=max(head.disk_gb, nodes_type.image_gb))
        head_type = nodes_type._replace(name=head.machine.name, has_live_console=True)
        found = {head.machine: head_type} | found
    placements = _placements(ec2, settings, [each.name for each in found.values()])
    pools, region = pools.in_zone(placements[0].zone), ec2.meta.region_name
    spec = LaunchSpec(
        settings, region, pools, found, placements, plan, commanded_at, storage, uses_bucket, head
    )
    least_cost = spec.opening_hourly_cost * LEAST_SECONDS / SECONDS_PER_HOUR
    if spec.max_cost < least_cost:
        raise BadValueError(
            f"max_cost is less than the {format_dollars(least_cost)} that these nodes cost in "
            f"{LEAST_SECONDS} s, before they have started. Raise it, or take fewer nodes"
        )
    if spec.max_hours * SECONDS_PER_HOUR < LEAST_SECONDS:
        raise BadValueError(f"max_hours is under {LEAST_SECONDS} s, in which no node could start")
    return spec


def _profiles(plan: Plan | None, machine: Machine | PathLike | None) -> tuple[Machine, ...]:
    if machine is None and plan is None:
        raise BadValueError("give a plan or a machine: it names the instance type and its price")
    if machine is None and plan and plan.pools:
        profiles = plan.pools.machines
    else:
        profiles = (find_machine(plan.machine if machine is None and plan else machine or ""),)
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


def _look_up_type(
    ec2: Client, profile: Machine, settings: Settings
) -> tuple[Machine, InstanceType]:
    """Also returns the profile, cut down to the cores and memory that the type really has."""
    name = profile.name.lower()
    with translating_errors(f"describe the instance type {name}, which the machine profile names"):
        (facts,) = ec2.describe_instance_types(InstanceTypes=[name])["InstanceTypes"]
    cpu = "arm64" if "arm64" in facts["ProcessorInfo"]["SupportedArchitectures"] else "x86_64"
    with translating_errors(f"find the image {settings.image or 'of Amazon Linux 2023'}"):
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
    has_live_console = facts.get("Hypervisor") != "xen"
    disks = (each.get("Ebs", {}) for each in image.get("BlockDeviceMappings", ()))
    image_gb = max((disk.get("VolumeSize", 0) for disk in disks), default=0)
    found = InstanceType(
        name, cpu, image["ImageId"], image_gb, image["RootDeviceName"], has_live_console
    )
    return replace(profile, memory_bytes=memory_bytes), found


def _placements(ec2: Client, settings: Settings, type_names: list[str]) -> list[Placement]:
    """The zones that offer all the types. The last type is that of the spot nodes."""
    names = sorted(set(type_names))
    with translating_errors(f"find the subnet {settings.subnet or 'to use'}"):
        if settings.subnet:
            subnets = ec2.describe_subnets(SubnetIds=[settings.subnet])["Subnets"]
        else:
            usual = filters({"default-for-az": "true"})
            subnets = paginate(ec2, "describe_subnets", "Subnets", Filters=usual)
        offers = paginate(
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
    records = spot_records(ec2, type_names[-1:], None, now, now)
    prices = {record["AvailabilityZone"]: float(record["SpotPrice"]) for record in records}
    placements = [
        # A price of 0 is no price.
        Placement(zone, subnet["SubnetId"], subnet["VpcId"], prices.get(zone) or None)
        for subnet in subnets
        for zone in [subnet["AvailabilityZone"]]
        if all((zone, name) in offered for name in names)
    ]
    if not placements:
        raise BadValueError(f"EC2 does not offer {' with '.join(names)} in {where}")
    return sorted(placements, key=lambda placement: (placement.spot_price or 1e9, placement.zone))
