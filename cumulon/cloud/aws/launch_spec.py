"""What is to be rented, as it was looked up in EC2 before anything starts."""

from dataclasses import dataclass, replace
from time import time

from cumulon.cloud.aws.account.ec2_api import Client, ec2_client
from cumulon.cloud.aws.account.owners import caller_arn
from cumulon.cloud.aws.bill import hourly_bill
from cumulon.cloud.aws.findings import Findings
from cumulon.cloud.aws.head import Head, choose_head
from cumulon.cloud.aws.instance_types import InstanceType, look_up_stand_ins, look_up_type
from cumulon.cloud.aws.placements import Needs, Placement, find_placements
from cumulon.cloud.aws.settings import Settings
from cumulon.optimizer.catalog.aws import aws_offer
from cumulon.optimizer.catalog.presets import find_machine
from cumulon.optimizer.catalog.stand_ins import stand_ins
from cumulon.optimizer.usage import AWS_PRICES, Usage, make_bill
from cumulon.plans.disks import GB, SYSTEM_GB, USUAL_DISK_GB, Storage
from cumulon.plans.plan import Forecast, Plan
from cumulon.plans.provisioning import ZoneOutlook
from cumulon.plans.resources import ClusterPools, ClusterSize, Machine, NodePool
from cumulon.runtime.options import RunOptions
from cumulon.runtime.preparation import cluster_size, store_policy
from cumulon.tiles.errors import BadValueError, real_number
from cumulon.tiles.io.files import PathLike
from cumulon.tiles.units import format_dollars

USUAL_MAX_HOURS = 12.0
SLOW_RUN_RATIO = 3
"""The default limits are so many times the plan's 95th percentiles, and a little more."""
START_HOURS = 0.25
"""The default `max_cost` pays all nodes this much longer, for a slow start."""
LEAST_BID = 0.001


@dataclass(frozen=True)
class LaunchSpec:
    settings: Settings
    region: str
    caller_arn: str
    pools: ClusterPools
    """The pools are in the zone of the first placement."""
    instance_types: dict[Machine, InstanceType]
    placements: list[Placement]
    """The plan's zones, and then the cheapest. The steady machines take the first that has them."""
    plan: Plan | None
    commanded_at: float
    """When the user asked for the run, in seconds since 1970. A deadline counts from then."""
    storage: Storage | None
    """What the program needs to hold, if that is known."""
    uses_bucket: bool
    head: Head | None
    """None if a primary node holds the scheduler."""
    stand_ins: tuple[Machine, ...] = ()
    """The other types that a spot node may be of."""
    takes_fewer: bool = False
    """Whether a quota may leave it with fewer spot nodes. A plan counts on all of them."""
    download_bytes: float = 0
    """The outputs that will come to this computer, if that is known."""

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
    def spot_machines(self) -> tuple[Machine, ...]:
        return self.pools.spot.machine, *self.stand_ins

    @property
    def planned_zones(self) -> tuple[ZoneOutlook, ...]:
        """Those between which the plan counts on moving."""
        zones = self.plan.provisioning.zones if self.plan and self.plan.provisioning else ()
        return zones if len(zones) > 1 else ()

    def spot_placements(self, steady: Placement) -> list[Placement]:
        """Where transient nodes may be, once the steady machines are in `steady`."""
        if not self.size.primary:
            return self.placements
        # Traffic between zones is priced and metered only between the two stores on nodes.
        is_priced = self.plan and self.plan.primary and not self.uses_bucket
        priced = {zone.name for zone in self.planned_zones if is_priced}
        return [steady, *(p for p in self.placements if p.zone in priced - {steady.zone})]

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
        machines = *self.pools.machines, *self.stand_ins
        memory_bytes = min(each.tile_memory_bytes(working_bytes) for each in machines)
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
        return for_work + START_HOURS * self.opening_hourly_cost + self.download_cost

    @property
    def download_cost(self) -> float:
        return make_bill(Usage[float]([], egress_bytes=self.download_bytes), AWS_PRICES).transfer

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
        """Of any type: above the on-demand price of the run's own, a stand-in saves nothing."""
        spot = self.pools.spot
        return spot.machine.on_demand_price if spot.bid is None else spot.bid

    @property
    def opening_hourly_cost(self) -> float:
        return self.hourly_cost(min(self.placements[0].spot_price or 1e9, self.highest_spot_price))

    @property
    def highest_hourly_cost(self) -> float:
        head_cost = self.head.highest_hourly_cost if self.head else 0
        dearest_disk = max(self.spot_machines, key=lambda each: each.disk_mib_per_second)
        pools = self.pools._replace(spot=replace(self.pools.spot, machine=dearest_disk))
        return head_cost + hourly_bill(pools, self.disk_gb, self.highest_spot_price).total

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
    *,
    findings: Findings,
) -> LaunchSpec:
    """This only reads from EC2. It adds what it cannot find to `findings` and goes on, so the spec
    may be launched only if they have no problem.

    `head_bytes` is the data that a head machine must hold. The other arguments override the plan.
    """
    commanded_at, storage = time(), plan.storage if plan else None
    size = cluster_size(primary, transient, plan)
    if uses_bucket := store_policy(RunOptions(plan, store=store), size).uses_bucket:
        storage = storage and replace(storage, mirrored_peak_bytes=storage.peak_bytes)
    if (bid := plan.bid if bid is None and plan else bid) is not None:
        with findings.collecting("settings"):
            given, bid = bid, None
            bid = real_number("the bid", given, LEAST_BID)
    ec2, caller = _sign_in(settings, findings)
    region = ec2.meta.region_name if ec2 else settings.named_region or ""
    profiles = _profiles(plan, machine, region if ec2 else None)
    profiles = profiles if size.primary else profiles[-1:]
    if plan and machine is not None:
        plan = replace(plan, forecast=None)
    found = dict(look_up_type(ec2, profile, settings.image, findings) for profile in profiles)
    # Without primary nodes, on-demand nodes can always take the spot nodes' place.
    reserve = (plan and plan.reserve) or (0 if size.primary else size.transient)
    pools, head = ClusterPools.of(list(found), size, bid, reserve), None
    if not size.primary:
        nodes_type = found[pools.spot.machine]
        head = choose_head(nodes_type.architecture, 0)
        with findings.collecting("settings"):
            head = choose_head(nodes_type.architecture, head_bytes)
        head = replace(head, disk_gb=max(head.disk_gb, nodes_type.image_gb))
        head_type = nodes_type._replace(
            name=head.machine.name, vcpus=head.machine.slots, has_live_console=True
        )
        found = {head.machine: head_type} | found
    names, count = [each.name for each in found.values() if each.is_known], size.nodes + bool(head)
    own_type, others = found[pools.spot.machine], dict[Machine, InstanceType]()
    if ec2 and own_type.image:
        if plan and plan.profiles and machine is None:
            wanted = plan.pool_profiles
        else:
            wanted = stand_ins(pools.spot.machine, aws_offer(region).machines.values())
        own = pools.spot.machine, own_type
        others = look_up_stand_ins(ec2, wanted, own, settings.image, findings)
    spot_names = [each.name for each in (own_type, *others.values()) if each.is_known]
    needs = Needs(names, spot_names, count, _zones_of(plan), plan.only_zones if plan else ())
    placements = (ec2 and find_placements(ec2, settings, needs, findings)) or [Placement()]
    return LaunchSpec(
        settings=settings,
        region=region,
        caller_arn=caller,
        pools=pools.in_zone(placements[0].zone),
        instance_types=found | others,
        placements=placements,
        plan=plan,
        commanded_at=commanded_at,
        storage=storage,
        uses_bucket=uses_bucket,
        head=head,
        stand_ins=tuple(others),
    )


def _zones_of(plan: Plan | None) -> list[str]:
    """The best first."""
    if plan is None or plan.zones_are_assumed:
        return []
    outlooks = plan.provisioning.zones if plan.provisioning else ()
    return list(dict.fromkeys([*(p.zone for p in plan.pools), *(zone.name for zone in outlooks)]))


def _sign_in(settings: Settings, findings: Findings) -> tuple[Client | None, str]:
    """EC2's client and the caller's ARN, unless AWS does not know the caller."""
    with findings.collecting("credentials"):
        ec2 = ec2_client(settings.named_region)
        remedy = "Sign in with `aws configure` or `aws sso login`, and check the region's name"
        with findings.collecting("credentials", remedy):
            return ec2, caller_arn(ec2.meta.region_name)
    return None, ""


def _profiles(
    plan: Plan | None, machine: Machine | PathLike | None, region: str | None
) -> tuple[Machine, ...]:
    if machine is None:
        if plan is None:
            raise BadValueError(
                "give a plan or a machine: it names the instance type and its price"
            )
        if plan.node_pools:
            return plan.node_pools.machines
        machine = plan.machine
    listed = isinstance(machine, str) and aws_offer(region).machines.get(machine.lower())
    return (listed or find_machine(machine),)
