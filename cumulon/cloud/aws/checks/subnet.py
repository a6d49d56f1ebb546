"""Whether the subnet has addresses for the nodes, and a route to the packages that they install."""

from cumulon.cloud.aws.account.ec2_api import Account, Record, filters, paginate
from cumulon.cloud.aws.findings import Findings
from cumulon.cloud.aws.launch_spec import LaunchSpec
from cumulon.cloud.aws.placements import Placement

EVERYWHERE = "0.0.0.0/0"


def check_subnet(account: Account, spec: LaunchSpec, findings: Findings) -> None:
    place, count = spec.placements[0], spec.steady.count + spec.size.transient
    if not place.subnet:
        return
    if place.free_addresses < count:
        findings.problem(
            "subnet",
            f"the subnet {place.subnet} has {place.free_addresses} free addresses, and the run "
            f"starts {count} instances",
            "Set subnet to a larger one, or take fewer nodes",
        )
    with findings.reading("subnet", f"the routes of {place.subnet}", "ec2"):
        _check_route(spec, _route_table(account, place), findings)


def _route_table(account: Account, place: Placement) -> Record:
    """The subnet's own, or else its VPC's main one."""
    wanted = filters({"vpc-id": place.vpc})
    tables = paginate(account.client("ec2"), "describe_route_tables", "RouteTables", Filters=wanted)
    by_subnet = {
        "main" if link.get("Main") else link.get("SubnetId"): table
        for table in tables
        for link in table.get("Associations", ())
    }
    return by_subnet.get(place.subnet) or by_subnet.get("main", {})


def _check_route(spec: LaunchSpec, table: Record, findings: Findings) -> None:
    subnet, region = spec.placements[0].subnet, spec.region
    routes = (each for each in table.get("Routes", ()) if each.get("State") != "blackhole")
    route = next((r for r in routes if r.get("DestinationCidrBlock") == EVERYWHERE), None)
    is_public = spec.placements[0].gives_public_addresses
    if route is None:
        # AWS makes default subnets with the route. Its emulators have none, and yet work.
        (findings.problem if spec.settings.subnet else findings.warning)(
            "subnet",
            f"the subnet {subnet} has no route to the internet, where nodes get their packages",
            "Take another subnet, or add a route to the VPC's internet gateway",
            f"aws ec2 create-route --route-table-id {table.get('RouteTableId', 'TABLE')} "
            f"--destination-cidr-block {EVERYWHERE} --gateway-id GATEWAY --region {region}",
        )
    elif not is_public and route.get("GatewayId", "").startswith("igw-"):
        findings.problem(
            "subnet",
            f"the subnet {subnet} gives no public addresses, without which its internet gateway "
            "is of no use to the nodes",
            "Take another subnet, or change this one",
            f"aws ec2 modify-subnet-attribute --subnet-id {subnet} --map-public-ip-on-launch "
            f"--region {region}",
        )
    elif not is_public:
        message = f"the subnet {subnet} is private, so this computer must be able to reach into it"
        findings.warning("subnet", message)
