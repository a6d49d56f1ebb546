"""Where `cumulon run` runs: on this computer, on a running Dask cluster, or in a cloud.

Each checks that the program can run there before it starts any node.
"""

import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click

from cumulon.api import run
from cumulon.api.report_file import ReportRequest
from cumulon.api.result import Result
from cumulon.cli.options import given
from cumulon.cloud.aws.settings import EC2, provider_of, read_settings
from cumulon.language.program import Program, compile_for
from cumulon.plans.physical.layout import Layout
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.plan import Plan
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.runtime import host, preparation
from cumulon.runtime.durable.manifest import Manifest
from cumulon.runtime.options import RunOptions, SaveOptions
from cumulon.tiles.errors import BadValueError, FileError, warn

PROVIDERS = {EC2: "cumulon.cli.ec2_provider:run_on_ec2"}
"""To add a cloud, add its name here, as a cloud file's `provider` key gives it. The value names a
function with the arguments of `run_in_cloud`, which is imported only when it is used."""


class Request(NamedTuple):
    program: Program
    primary: int | None
    transient: int | None
    earlier: Manifest | None
    options: dict[str, Any]
    """The keywords of `run.run`."""
    commanded_at: float
    """In seconds since 1970."""
    file_error: FileError | None = None
    """Why its folders cannot be used. EC2 reports that together with its own problems."""
    report: ReportRequest | None = None
    """Where a detached run writes its report. The command writes that of any other."""

    @property
    def plan(self) -> Plan | None:
        plan: Plan | None = self.options["plan"]
        return plan

    @property
    def run_options(self) -> RunOptions:
        """Those that decide where tiles are kept."""
        given = {name: self.options[name] for name in ("io_policy", "storage_primaries", "store")}
        plan = self.earlier.continued_by(self.plan) if self.earlier else self.plan
        return RunOptions(plan, save=SaveOptions(self.options["out"]), **given)

    def policy(self, size: ClusterSize) -> StorePolicy:
        return preparation.store_policy(self.run_options, size)

    def layout(self, size: ClusterSize, machine: Machine) -> Layout:
        """Refuses options and tasks that such nodes could not run."""
        options, earlier = self.options, self.earlier
        preparation.check_drill(options["hit_at"], size.transient, options["replay"])
        template, plan = compile_for(self.program, earlier.plan if earlier else self.plan)
        tile = None if earlier else options["tile"]
        timed = preparation.choose_layout(template, machine, size, plan, tile, self.policy(size))
        return timed.layout


def run_here(request: Request, memory_limit: str | None, notices: dict[str, Any]) -> Result:
    size = preparation.cluster_size(request.primary, request.transient, request.plan)
    machine, policy = host.node_machine(size, memory_limit=memory_limit), request.policy(size)
    store_bytes = host.store_bytes(size.nodes if policy.uses_bucket else size.primary, machine)
    layout = request.layout(size, machine)
    preparation.checked_room(layout, request.run_options, size, machine, store_bytes)

    from cumulon.runtime.backends.dask.local_cluster import LocalCluster

    with LocalCluster(*size, memory_limit=memory_limit, **notices) as cluster:
        return run.run(request.program, cluster, **request.options)


def run_attached(request: Request, address: str, flags: dict[str, Any]) -> Result:
    from cumulon.runtime.backends.dask.attached import connect

    counts = given({"primary": request.primary, "transient": request.transient})
    if request.plan and not request.plan.primary:
        flags = {"primary": 0} | flags
    with connect(address, **flags | counts) as cluster:
        plan, size = request.plan, cluster.size
        if plan and not counts and size != (plan.primary, plan.transient):
            warn(
                f"the plan is for {plan.primary} primary and {plan.transient} transient nodes, and "
                f"the cluster has {size.primary} and {size.transient}, so its cost will not hold"
            )
        return run.run(request.program, cluster, **request.options)


def is_ec2(cloud_file: Path | None) -> bool:
    return cloud_file is not None and provider_of(cloud_file) == EC2


def place_in(cloud_file: Path, market: object) -> dict[str, str]:
    """The planning options that say where the run will be."""
    if not (is_ec2(cloud_file) and (region := (file := read_settings(cloud_file)).named_region)):
        return {}
    # A history may lack the zone, and a Local Zone is none that a plan can assume.
    if market in (None, "aws") and file.zone and file.zone[:-1] == region:
        return {"region": region, "zones": file.zone}
    return {"region": region}


def run_in_cloud(
    request: Request, file: Path, bid: float | None, yes: bool, detaches: bool
) -> Result | dict[str, Any]:
    """For a detached run it returns only the run's name, region and log."""
    if (provider := provider_of(file)) not in PROVIDERS:
        known = ", ".join(PROVIDERS)
        raise BadValueError(f"unknown provider {provider!r} in {file}: choose from {known}")
    if request.options["out"] is None:
        raise click.UsageError("--cloud needs --out, or the results would end with the nodes")
    runner: Callable[..., Result | dict[str, Any]] = pkgutil.resolve_name(PROVIDERS[provider])
    return runner(request, file, bid, yes, detaches)
