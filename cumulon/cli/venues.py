"""Where `cumulon run` runs: on this computer, on a running Dask cluster, or on EC2.

Each refuses what it could not run before it starts anything.
"""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import click

from cumulon import running
from cumulon.cli.options import ask, given
from cumulon.language.program import Program, compile_for
from cumulon.optimizer.splitting import ClusterSize
from cumulon.optimizer.storage import require_room
from cumulon.plans.machine import Machine
from cumulon.plans.plan import Plan
from cumulon.reports.terminal import as_text, bill_summary
from cumulon.runtime import host, preparation
from cumulon.runtime.workdir import Manifest
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.remote_folder import is_url

MAX_TAG_LENGTH = 256


class Request(NamedTuple):
    program: Program
    primary: int | None
    transient: int | None
    earlier: Manifest | None
    options: dict[str, Any]
    """The keywords of `running.run`."""

    @property
    def plan(self) -> Plan | None:
        plan: Plan | None = self.options["plan"]
        return plan

    def require_fit(self, size: ClusterSize, machine: Machine, store_bytes: float) -> None:
        options, earlier = self.options, self.earlier
        preparation.check_drill(options["hit_at"], size.transient, options["replay"])
        template, plan = compile_for(self.program, earlier.plan if earlier else self.plan)
        tile = None if earlier else options["tile"]
        timed = preparation.choose_layout(template, machine, size, plan, tile)
        preparation.store_policy(options["io_policy"], options["storage_primaries"], plan)
        require_room(timed.layout, store_bytes, size.primary)


def run_here(request: Request, memory_limit: str | None, notices: dict[str, Any]) -> running.Result:
    size = preparation.cluster_size(request.primary, request.transient, request.plan)
    machine = host.node_machine(size, memory_limit=memory_limit)
    request.require_fit(size, machine, host.primary_store_bytes(size, machine))

    from cumulon.runtime.on_dask.local_cluster import LocalCluster

    with LocalCluster(*size, memory_limit=memory_limit, **notices) as cluster:
        return running.run(request.program, cluster, **request.options)


def run_attached(request: Request, address: str, flags: dict[str, Any]) -> running.Result:
    from cumulon.runtime.on_dask.attached import connect

    counts = given({"primary": request.primary, "transient": request.transient})
    with connect(address, **counts, **flags) as cluster:
        plan, size = request.plan, cluster.size
        if plan and not counts and size != (plan.primary, plan.transient):
            warnings.warn(
                f"the plan is for {plan.primary} primary and {plan.transient} transient nodes, and "
                f"the cluster has {size.primary} and {size.transient}, so its cost will not hold",
                RuntimeWarning,
                stacklevel=1,
            )
        return running.run(request.program, cluster, **request.options)


def run_on_ec2(
    request: Request, file: Path, bid: float | None, yes: bool, detaches: bool
) -> running.Result | dict[str, Any]:
    """A detached run gives only its name and its log."""
    from cumulon.cloud import detached
    from cumulon.cloud.ec2_api import require_extra
    from cumulon.cloud.ec2_cluster import PACKAGES
    from cumulon.cloud.fleet import Fleet
    from cumulon.cloud.fleet_cluster import FleetCluster
    from cumulon.cloud.order import make_order
    from cumulon.cloud.quote import quote
    from cumulon.cloud.settings import read_settings

    require_extra(*PACKAGES)
    settings, options, packed = read_settings(file), request.options, None
    if request.plan is None:
        raise click.UsageError("--cloud needs --plan, or --machine and --market to plan first")
    if options["out"] is None:
        raise click.UsageError("--cloud needs --out, or the results would end with the nodes")
    if detaches:
        options = _for_detaching(options, settings.instance_profile)
        packed = detached.pack(request.program)
    order = make_order(settings, request.plan, request.primary, request.transient, bid=bid)
    request.require_fit(order.size, order.machine, order.primary_store_bytes)
    click.echo(as_text(quote(order)), err=True)
    if not yes:
        ask("Start them?")
    fleet = Fleet(order, options["out"] if detaches else None)
    click.echo(f"Starting run {fleet.run}, which takes a few minutes.", err=True)
    try:
        with FleetCluster(fleet, for_one_run=True) as cluster:
            if packed:
                detached.detach(cluster, packed, options)
                return {"run": fleet.run, "region": order.region, "log": fleet.log_url}
            try:
                result = running.run(request.program, cluster, **options)
            finally:
                click.echo("Clearing up, which takes EC2 about a minute.", err=True)
    except BaseException:
        if fleet.meter.tenures:
            click.echo(as_text(bill_summary(fleet.bill())), err=True)
        raise
    result.stats["bill"] = fleet.bill()
    return result


def _for_detaching(options: dict[str, Any], instance_profile: str | None) -> dict[str, Any]:
    out, workdir = options["out"], options["workdir"]
    if not is_url(out) or (workdir is not None and not is_url(workdir)):
        raise BadValueError(
            "a detached run's disks end with it, so --out and any --workdir must be URLs, such as "
            "s3://bucket/results"
        )
    if len(out) > MAX_TAG_LENGTH - 30:
        raise BadValueError("the URL of --out is too long for the tag that leads to the log")
    if not instance_profile:
        raise BadValueError("--detach needs an instance_profile that allows EC2 and the bucket")
    return options
