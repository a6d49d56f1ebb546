"""A run's security group: its nodes reach each other, and only its driver the scheduler."""

import ipaddress
import socket
from urllib.request import ProxyHandler, build_opener

from cumulon.cloud.aws.account.ec2_api import Client, Record, translating_errors
from cumulon.cloud.aws.account.tagged import tag_specifications
from cumulon.cloud.aws.boot.startup import SCHEDULER_PORT
from cumulon.tiles.errors import RunError

ADDRESS_SERVICE = "https://checkip.amazonaws.com"
TIMEOUT_SECONDS = 10


def make_group(ec2: Client, run: str, vpc: str, tags: dict[str, str]) -> str:
    with translating_errors("make a security group"):
        made = ec2.create_security_group(
            GroupName=f"cumulon-{run}",
            Description=f"The nodes of cumulon run {run}",
            VpcId=vpc,
            TagSpecifications=tag_specifications(tags, "security-group"),
        )
        ec2.get_waiter("security_group_exists").wait(GroupIds=[group := str(made["GroupId"])])
    _allow(ec2, group, 0, 65535, {"UserIdGroupPairs": [{"GroupId": group}]})
    return group


def let_driver_in(ec2: Client, group: str, head_address: str, cidr: str | None) -> None:
    source = str(ipaddress.IPv4Network(cidr or _own_address(head_address)))
    _allow(ec2, group, SCHEDULER_PORT, SCHEDULER_PORT, {"IpRanges": [{"CidrIp": source}]})


def _allow(ec2: Client, group: str, first_port: int, last_port: int, source: Record) -> None:
    rule = {"IpProtocol": "tcp", "FromPort": first_port, "ToPort": last_port} | source
    with translating_errors("open a port to the run's own traffic"):
        ec2.authorize_security_group_ingress(GroupId=group, IpPermissions=[rule])


def _own_address(head_address: str) -> ipaddress.IPv4Address:
    """This computer's address, as the head node will see it."""
    try:
        if ipaddress.ip_address(head_address).is_global:
            # Dask's traffic takes no proxy, so this must not either.
            opener = build_opener(ProxyHandler({}))
            with opener.open(ADDRESS_SERVICE, timeout=TIMEOUT_SECONDS) as answer:
                return ipaddress.IPv4Address(answer.read().decode().strip())
        # This only looks up the route, and sends nothing.
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((head_address, SCHEDULER_PORT))
            return ipaddress.IPv4Address(probe.getsockname()[0])
    except (OSError, ValueError) as error:
        raise RunError(
            f"cannot tell this computer's address, to let it in ({error}). Give it as driver_cidr"
        ) from None
