"""`cumulon run --cloud` on EC2: shows the price, asks, rents nodes, runs, and reports the bill."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from cumulon.api import detached, run
from cumulon.api.kept_work import kept_work
from cumulon.api.result import Result
from cumulon.cli.options import ask
from cumulon.cli.venues import Request
from cumulon.cloud.aws.account.tagged import MAX_TAG_LENGTH
from cumulon.cloud.aws.bucket_access import is_in_s3, require_in_s3
from cumulon.cloud.aws.checks import check_launch, check_without_plan
from cumulon.cloud.aws.checks.buckets import INPUT_REMEDY, RunFiles, s3_path
from cumulon.cloud.aws.ec2_cluster import PACKAGES
from cumulon.cloud.aws.findings import Findings
from cumulon.cloud.aws.fleet import Fleet
from cumulon.cloud.aws.fleet_cluster import FleetCluster
from cumulon.cloud.aws.launch_spec import LaunchSpec, make_launch_spec
from cumulon.cloud.aws.quote import quote
from cumulon.cloud.aws.settings import read_settings
from cumulon.language.program import Program
from cumulon.plans.disks import Storage
from cumulon.plans.physical.input_access import local_inputs, streamable_inputs
from cumulon.plans.time_model.storage import storage_beside_bucket, storage_of, streamed_for
from cumulon.reports.text.run_summaries import bill_summary
from cumulon.reports.text.terminal import as_text
from cumulon.runtime.durable.workdir import workdir_beside
from cumulon.runtime.preparation import cluster_size, find_plan
from cumulon.tiles.errors import warn
from cumulon.tiles.extras import require_extra
from cumulon.tiles.formats.entries.source import EntrySource
from cumulon.tiles.formats.graph_parts.sources import OrderedGraph
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.io.locations import Location, as_local, is_url, locate
from cumulon.tiles.units import format_bytes, format_dollars

FEW_BYTES = 16 * 2**20
"""Sending so much takes seconds."""
RELAYED_NODE_BYTES, MAX_RELAYED_BYTES = 2**29, 15 * 2**30
"""What one node may have under way through the scheduler, and what the largest head allows."""


def run_on_ec2(
    request: Request, file: Path, bid: float | None, yes: bool, detaches: bool
) -> Result | dict[str, Any]:
    require_extra("aws", *PACKAGES)
    settings, options, packed = read_settings(file), request.options, None
    size = cluster_size(request.primary, request.transient, request.plan)
    findings, head_bytes, relayed = Findings(settings.ignore_checks), 0.0, (0.0, 0.0)
    if detaches:
        _check_detaching(options, settings.instance_profile, findings)
        with findings.collecting("settings"):
            packed = detached.pack(request.program)
            head_bytes = detached.driver_bytes(request.program, packed, options["format"])
    else:
        relayed = _relayed_bytes(request.program, options["out"])
        # The scheduler holds what it passes on twice, as it comes and as it goes.
        head_bytes = 2 * min(max(relayed), size.nodes * RELAYED_NODE_BYTES, MAX_RELAYED_BYTES)
    # The disks are for today's data, which a plan may have known only by a placeholder.
    plan, policy = request.plan and replace(request.plan, storage=None), request.policy(size)
    if plan and request.earlier:
        # What is left of a resumed run may well meet it.
        plan = replace(plan, least_hours=0)
    changes = *size, None, bid, policy.store, head_bytes
    spec = make_launch_spec(settings, plan, *changes, findings=findings)
    spec = replace(spec, commanded_at=request.commanded_at, download_bytes=relayed[1])
    with findings.collecting("program"):
        spec = replace(spec, storage=_storage(request, spec))
    written = _written(options["out"], options["workdir"], spec.uses_bucket, findings)
    check_launch(spec, findings, RunFiles(_remote_inputs(request.program), written))
    if request.file_error and not findings.has_problem("buckets"):
        findings.problem("files", str(request.file_error))
    findings.require_no_problem()
    cautions = _relay_cautions(relayed[0] if policy.uses_bucket else 0, spec)
    click.echo(as_text(quote(spec, cautions)), err=True)
    # Outside the quote, whose lines are wrapped: their commands must stay whole.
    warn(*findings.cautions)
    if not yes:
        ask("Start them?")
    fleet = Fleet(spec, options["out"] if detaches else None)
    click.echo(f"Starting run {fleet.run}, which takes a few minutes.", err=True)
    try:
        with FleetCluster(fleet, for_one_run=True) as cluster:
            if packed:
                detached.detach(cluster, packed, options, request.report)
                return {"run": fleet.run, "region": spec.region, "log": fleet.log_url}
            try:
                result = run.run(request.program, cluster, **options)
            finally:
                click.echo("Clearing up, which takes EC2 about a minute.", err=True)
    except BaseException as error:
        kept = kept_work()
        kept.fate_of_nodes, kept.has_living_nodes = _fate_of_nodes(fleet), bool(fleet.meter.living)
        if fleet.meter.instances:
            kept.bill = fleet.bill()
            click.echo(as_text(bill_summary(kept.bill)), err=True)
        if isinstance(error, KeyboardInterrupt):
            error.add_note(kept.fate_of_nodes)
        raise
    result.stats["bill"] = fleet.bill()
    return result


def _fate_of_nodes(fleet: Fleet) -> str:
    if fleet.has_ended and not fleet.meter.living:
        return "All rented nodes were ended, and cost nothing more."
    return (
        "Some rented nodes may still be running. To end them:\n"
        f"  cumulon cloud down {fleet.run} --region {fleet.spec.region}"
    )


def check_cloud_file(
    file: Path, plan_file: Path | None, inputs: Sequence[str], out: str | None, workdir: str | None
) -> Findings:
    require_extra("aws", *PACKAGES)
    settings, plan, read = read_settings(file), find_plan(plan_file), []
    findings = Findings(settings.ignore_checks)
    for url in inputs:
        with findings.collecting("buckets", INPUT_REMEDY):
            read.append(locate(url, None).matches())
    uses_bucket = bool(plan and plan.policy.uses_bucket and (out or workdir))
    files = RunFiles(read, _written(out, workdir, uses_bucket, findings))
    if plan:
        check_launch(make_launch_spec(settings, plan, findings=findings), findings, files)
    else:
        check_without_plan(settings, findings, files)
    return findings


def _written(out: Any, workdir: Any, uses_bucket: bool, findings: Findings) -> list[Location]:
    """The output folder and the work directory, where they are at URLs."""
    places = []
    if uses_bucket:
        with findings.collecting("settings"):
            require_in_s3(workdir := workdir or workdir_beside(out))
    for place in (out, workdir):
        with findings.collecting("buckets"):
            if place and is_url(as_local(place)):
                places.append(locate(place, None))
    return places


def _remote_inputs(program: Program) -> list[Sequence[Location]]:
    sources = (leaf.source for leaf in program.template.inputs)
    found = (s.files for s in sources if isinstance(s, WatchedSource | EntrySource | OrderedGraph))
    return [files for files in found if s3_path(files[0])]


def _storage(request: Request, spec: LaunchSpec) -> Storage:
    layout, nodes = request.layout(spec.size, spec.machine), spec.size.nodes
    if not spec.uses_bucket:
        return storage_of(layout, spec.machine)
    template, machine = layout.template, spec.pools.spot.machine
    # What the nodes cannot read themselves is sent to them, and they must keep it.
    readable = streamable_inputs(template) - local_inputs(template).keys()
    streamed = streamed_for(layout, machine, nodes) & readable
    return storage_beside_bucket(layout, streamed, machine, nodes)


def _relayed_bytes(program: Program, out: str) -> tuple[float, float]:
    """Of the inputs and of the outputs that pass through this computer, and so the scheduler."""
    template = program.template
    outputs = () if is_in_s3(out) else template.outputs.values()
    return (
        sum(local_inputs(template).values()),
        sum(template.matrices[m].nbytes for m in outputs),
    )


def _relay_cautions(input_bytes: float, spec: LaunchSpec) -> list[str]:
    """`input_bytes` are those that the plan counts on finding in the bucket."""
    cautions = []
    if input_bytes > FEW_BYTES:
        cautions.append(
            f"{format_bytes(input_bytes)} of inputs are sent from this computer, and again after "
            "each loss of nodes. No plan allows for that time: put them in S3 as .npy, Parquet or "
            "Zarr"
        )
    if spec.download_bytes > FEW_BYTES:
        cautions.append(
            f"{format_bytes(spec.download_bytes)} of outputs pass through this computer, as --out "
            f"is not in S3. AWS bills {format_dollars(spec.download_cost)} for that, and no plan "
            "knows the speed of your link"
        )
    return cautions


def _check_detaching(options: dict[str, Any], profile: str | None, findings: Findings) -> None:
    out, workdir = options["out"], options["workdir"]
    if not is_url(out) or (workdir is not None and not is_url(workdir)):
        findings.problem(
            "settings",
            "a detached run's disks end with it, so --out and any --workdir must be URLs, such as "
            "s3://bucket/results",
        )
    elif len(out) > MAX_TAG_LENGTH - 30:
        message = "the URL of --out is too long for the tag that leads to the log"
        findings.problem("settings", message, "Choose a shorter one")
    if not profile:
        message = "--detach needs an instance_profile that allows EC2 and the bucket"
        findings.problem("settings", message, "Set one in the cloud file")
