"""The zones and subnets in which a run's instances could start."""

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
    spot_price: float | None = None
    """The price of a transient node when it was looked up."""
    free_addresses: int = 0
    gives_public_addresses: bool = False


def find_placements(
    ec2: Client, settings: Settings, type_names: list[str], instances: int, findings: Findings
) -> list[Placement]:
    """Those that offer all the types, of which the last is the spot nodes'. The cheapest come
    first. Subnets without addresses for all `instances` are left out, unless no other is left."""
    subnets, prices = list[Record](), dict[str, float]()
    with findings.collecting("zone", "Set subnet to one of this region, or leave it out"):
        subnets = _subnets(ec2, settings, findings)
    if type_names:
        with findings.collecting("zone"):
            subnets = _offering(ec2, subnets, sorted(set(type_names)), findings) or subnets
        with findings.collecting("zone"):
            now = datetime.now(UTC)
            records = spot_records(ec2, type_names[-1:], None, now, now)
            prices = {each["AvailabilityZone"]: float(each["SpotPrice"]) for each in records}
    placements = [
        Placement(
            subnet["AvailabilityZone"],
            subnet["SubnetId"],
            subnet["VpcId"],
            # A price of 0 is no price.
            prices.get(subnet["AvailabilityZone"]) or None,
            subnet["AvailableIpAddressCount"],
            subnet["MapPublicIpOnLaunch"],
        )
        for subnet in subnets
    ]
    placements = [each for each in placements if each.free_addresses >= instances] or placements
    return sorted(placements, key=lambda placement: (placement.spot_price or 1e9, placement.zone))


def _subnets(ec2: Client, settings: Settings, findings: Findings) -> list[Record]:
    region, zone = ec2.meta.region_name, settings.zone
    with translating_errors(f"find the subnet {settings.subnet or 'to use'}"):
        if settings.subnet:
            subnets = ec2.describe_subnets(SubnetIds=[settings.subnet])["Subnets"]
        else:
            usual = filters({"default-for-az": "true"})
            subnets = paginate(ec2, "describe_subnets", "Subnets", Filters=usual)
    if in_zone := [each for each in subnets if zone in (None, each["AvailabilityZone"])]:
        return in_zone
    if settings.subnet:
        findings.problem(
            "zone",
            f"the subnet {settings.subnet} is not in the zone {zone}",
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


def _offering(
    ec2: Client, subnets: list[Record], names: list[str], findings: Findings
) -> list[Record]:
    with translating_errors("list the zones that offer a type"):
        offers = paginate(
            ec2,
            "describe_instance_type_offerings",
            "InstanceTypeOfferings",
            LocationType="availability-zone",
            Filters=filters({"instance-type": names}),
        )
    offered = {(offer["Location"], offer["InstanceType"]) for offer in offers}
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
