"""`cumulon run --cloud` on EC2: shows the price, asks, rents nodes, runs, and reports the bill."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from cumulon.api import detached, run
from cumulon.api.result import Result
from cumulon.cli.options import ask
from cumulon.cli.venues import Request
from cumulon.cloud.aws.account.tagged import MAX_TAG_LENGTH
from cumulon.cloud.aws.ec2_cluster import PACKAGES
from cumulon.cloud.aws.fleet import Fleet
from cumulon.cloud.aws.fleet_cluster import FleetCluster
from cumulon.cloud.aws.launch_spec import make_launch_spec
from cumulon.cloud.aws.quote import quote
from cumulon.cloud.aws.settings import read_settings
from cumulon.plans.time_model.storage import storage_of
from cumulon.reports.text.run_summaries import bill_summary
from cumulon.reports.text.terminal import as_text
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.extras import require_extra
from cumulon.tiles.io.locations import is_url


def run_on_ec2(
    request: Request, file: Path, bid: float | None, yes: bool, detaches: bool
) -> Result | dict[str, Any]:
    require_extra("aws", *PACKAGES)
    settings, options, packed = read_settings(file), request.options, None
    if detaches:
        options = _for_detaching(options, settings.instance_profile)
        packed = detached.pack(request.program)
    # The disks are for today's data, which a plan may have known only by a placeholder.
    plan = request.plan and replace(request.plan, storage=None)
    spec = make_launch_spec(settings, plan, request.primary, request.transient, bid=bid)
    storage = storage_of(request.layout(spec.size, spec.machine))
    spec = replace(spec, commanded_at=request.commanded_at, storage=storage)
    click.echo(as_text(quote(spec)), err=True)
    if not yes:
        ask("Start them?")
    fleet = Fleet(spec, options["out"] if detaches else None)
    click.echo(f"Starting run {fleet.run}, which takes a few minutes.", err=True)
    try:
        with FleetCluster(fleet, for_one_run=True) as cluster:
            if packed:
                detached.detach(cluster, packed, options)
                return {"run": fleet.run, "region": spec.region, "log": fleet.log_url}
            try:
                result = run.run(request.program, cluster, **options)
            finally:
                click.echo("Clearing up, which takes EC2 about a minute.", err=True)
    except BaseException:
        if fleet.meter.instances:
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
