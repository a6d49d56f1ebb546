"""The zones and subnets in which a run's instances could start."""

import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from cumulon.cloud.aws.account.ec2_api import Client, Record, filters, paginate, translating_errors
from cumulon.cloud.aws.account.price_history import spot_records
from cumulon.cloud.aws.findings import Findings
from cumulon.cloud.aws.settings import Settings


class Placement(NamedTuple):
    """The defaults stand for a subnet that was not found, so that the other checks can go on."""

    zone: str = ""
    subnet: str = ""
    vpc: str = ""
    free_addresses: int = 0
    gives_public_addresses: bool = False
    spot_prices: Mapping[str, float | None] = {}
    """Of the run's spot types that the zone offers, when they were looked up."""

    @property
    def spot_price(self) -> float | None:
        return min(filter(None, self.spot_prices.values()), default=None)


class Needs(NamedTuple):
    types: Sequence[str]
    """A zone must offer all of these."""
    spot_types: Sequence[str]
    instances: int
    first_zones: Sequence[str] = ()
    only_zones: Sequence[str] = ()
    """By default, any will do."""


def find_placements(
    ec2: Client, settings: Settings, needs: Needs, findings: Findings
) -> list[Placement]:
    """One for each zone that suits: the `first_zones` in their order, and then the cheapest.
    Subnets without addresses for all instances are left out, unless no other is left."""
    subnets, prices = list[Record](), dict[tuple[str, str], float]()
    with findings.collecting("zone", "Set subnet to one of this region, or leave it out"):
        subnets = _subnets(ec2, settings, findings)
    if subnets and needs.only_zones:
        subnets = _within(subnets, needs.only_zones, findings) or subnets
    offered = {(each["AvailabilityZone"], name) for each in subnets for name in needs.types}
    if needs.types:
        with findings.collecting("zone"):
            offered = _offered(ec2, sorted({*needs.types, *needs.spot_types}))
            subnets = _offering(subnets, offered, sorted(set(needs.types)), findings) or subnets
    if needs.spot_types:
        with findings.collecting("zone"):
            now = datetime.now(UTC)
            prices = {
                (each["AvailabilityZone"], each["InstanceType"]): float(each["SpotPrice"])
                for each in spot_records(ec2, list(needs.spot_types), None, now, now)
            }
    placements = [
        Placement(
            zone := subnet["AvailabilityZone"],
            subnet["SubnetId"],
            subnet["VpcId"],
            subnet["AvailableIpAddressCount"],
            subnet["MapPublicIpOnLaunch"],
            # A price of 0 is no price.
            {n: prices.get((zone, n)) or None for n in needs.spot_types if (zone, n) in offered},
        )
        for subnet in sorted(subnets, key=lambda each: each["AvailableIpAddressCount"])
    ]
    placements = [p for p in placements if p.free_addresses >= needs.instances] or placements
    if not settings.subnets:
        placements = [each for each in placements if each.gives_public_addresses] or placements
    ranks = {zone: rank for rank, zone in enumerate(needs.first_zones)}
    # Of two subnets in one zone, the later has more room.
    return sorted(
        {each.zone: each for each in placements}.values(),
        key=lambda each: (ranks.get(each.zone, math.inf), each.spot_price or math.inf, each.zone),
    )


def _subnets(ec2: Client, settings: Settings, findings: Findings) -> list[Record]:
    region, zone, named = ec2.meta.region_name, settings.zone, ", ".join(settings.subnets)
    with translating_errors(f"find the subnet {named or 'to use'}"):
        if named:
            subnets = ec2.describe_subnets(SubnetIds=sorted(set(settings.subnets)))["Subnets"]
        else:
            usual = filters({"default-for-az": "true"})
            subnets = paginate(ec2, "describe_subnets", "Subnets", Filters=usual)
    if len(vpcs := sorted({each["VpcId"] for each in subnets})) > 1:
        findings.problem(
            "zone",
            f"the subnets {named} are in several VPCs, {' and '.join(vpcs)}, whose nodes could not "
            "reach each other",
            "List the subnets of one",
        )
    if in_zone := [each for each in subnets if zone in (None, each["AvailabilityZone"])]:
        return in_zone
    if named:
        findings.problem(
            "zone",
            f"the subnet {' or '.join(settings.subnets)} is not in the zone {zone}",
            f"Set zone to {subnets[0]['AvailabilityZone']}, or leave it out",
        )
        return list(subnets)
    making = (
        f"create-default-subnet --availability-zone {zone}" if subnets else "create-default-vpc"
    )
    findings.problem(
        "zone",
        f"{zone or region} has no default subnet",
        "Check the name, set subnet, or make one",
        f"aws ec2 {making} --region {region}",
    )
    return []


def _within(subnets: list[Record], zones: Sequence[str], findings: Findings) -> list[Record]:
    """A history may name a zone by its ID, such as use1-az4."""
    names = {zone.lower() for zone in zones}
    kept = [s for s in subnets if names & {s["AvailabilityZone"], s.get("AvailabilityZoneId")}]
    if not kept:
        where = ", ".join(sorted({subnet["AvailabilityZone"] for subnet in subnets}))
        findings.problem(
            "zone",
            f"the plan is for --zones {','.join(zones)}, and the run's subnets are in {where}",
            "Plan again for one of those or without --zones, or change the cloud file's region, "
            "zone or subnet",
        )
    return kept


def _offered(ec2: Client, names: list[str]) -> set[tuple[str, str]]:
    """Each zone with each of these types that it has."""
    with translating_errors("list the zones that offer a type"):
        offers = paginate(
            ec2,
            "describe_instance_type_offerings",
            "InstanceTypeOfferings",
            LocationType="availability-zone",
            Filters=filters({"instance-type": names}),
        )
    return {(offer["Location"], offer["InstanceType"]) for offer in offers}


def _offering(
    subnets: list[Record], offered: set[tuple[str, str]], names: list[str], findings: Findings
) -> list[Record]:
    zones = sorted({zone for zone, _ in offered if all((zone, n) in offered for n in names)})
    suitable = [subnet for subnet in subnets if subnet["AvailabilityZone"] in zones]
    if subnets and not suitable:
        where = ", ".join(sorted({subnet["AvailabilityZone"] for subnet in subnets}))
        elsewhere = f", or take a subnet in {' or '.join(zones)}" if zones else ""
        findings.problem(
            "zone",
            f"EC2 does not offer {' with '.join(names)} in {where}",
            f"Plan for another --machine{elsewhere}",
        )
    return suitable
