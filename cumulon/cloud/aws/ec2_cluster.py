"""`EC2Cluster`: nodes that are rented from EC2 for as long as it is open."""

from collections.abc import Mapping

from cumulon.cloud.aws.fleet import Fleet
from cumulon.cloud.aws.fleet_cluster import FleetCluster
from cumulon.cloud.aws.launch_spec import make_launch_spec
from cumulon.cloud.aws.settings import Settings
from cumulon.plans.plan import Plan
from cumulon.plans.resources import Machine
from cumulon.runtime.preparation import find_plan
from cumulon.tiles.extras import require_extra
from cumulon.tiles.io.files import PathLike

PACKAGES = "boto3", "cryptography"


class EC2Cluster(FleetCluster):
    """Starts primary nodes on demand and transient nodes as spot, in one zone. It costs money at
    once, and asks nothing. Closing it ends every instance.

    `plan` gives the instance types, prices, counts and bid, and the next four arguments override
    it. A run stops, resumably, before `max_cost` dollars or `max_hours`. Both follow from the plan
    by default; without a plan, `max_cost` must be given. docs/ec2.md has the rest.
    """

    def __init__(
        self,
        plan: Plan | PathLike | None = None,
        *,
        primary: int | None = None,
        transient: int | None = None,
        machine: Machine | PathLike | None = None,
        bid: float | None = None,
        region: str | None = None,
        zone: str | None = None,
        subnet: str | None = None,
        instance_profile: str | None = None,
        image: str | None = None,
        disk_gb: int | None = None,
        tags: Mapping[str, str] | None = None,
        max_cost: float | None = None,
        max_hours: float | None = None,
        driver_cidr: str | None = None,
        start_timeout: float = Settings.start_timeout,
    ) -> None:
        require_extra("aws", *PACKAGES)
        place = {"region": region, "zone": zone, "subnet": subnet, "driver_cidr": driver_cidr}
        nodes = {"instance_profile": instance_profile, "image": image, "disk_gb": disk_gb}
        limits = {"max_cost": max_cost, "max_hours": max_hours, "start_timeout": start_timeout}
        settings = Settings.of({**place, **nodes, **limits, "tags": dict(tags or {})})
        order = make_launch_spec(settings, find_plan(plan), primary, transient, machine, bid)
        super().__init__(Fleet(order))
