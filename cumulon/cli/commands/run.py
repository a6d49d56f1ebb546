"""`cumulon run`"""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from cumulon.cli.interrupts import explaining_interrupts, reporting_stops
from cumulon.cli.options import (
    ANY_PATH,
    cluster_options,
    format_option,
    given,
    listing_option,
    planning_options,
    print_json,
    program_options,
    scheduler_options,
    split_paths,
    take,
    take_scheduler_flags,
    yes_option,
)
from cumulon.cli.program_file import load_program
from cumulon.tiles.errors import FileError
from cumulon.tiles.units import format_shape

if TYPE_CHECKING:
    from cumulon.api.result import Result
    from cumulon.plans.plan import Plan
    from cumulon.runtime.autoscale.replay import Replay
    from cumulon.runtime.durable.manifest import Manifest


@click.command()
@program_options
@cluster_options
@scheduler_options
@click.option("--cloud", type=ANY_PATH, help="A TOML file: rent the plan's nodes from EC2.")
@yes_option
@click.option("--detach", is_flag=True, help="With --cloud: drive the run from the cloud.")
@listing_option("--notices", "{}: watch that cloud's metadata service.", "runtime.notices:SERVICES")
@click.option("--notice-address", metavar="URL", help="Of that service.  [default: the usual]")
@click.option(
    "--hit-at",
    type=float,
    help="Drill: kill the transient nodes once this share of the tasks is done, from 0 to 1.",
)
@click.option("--memory-limit", help="For each node, such as 2GiB.  [default: an even share]")
@click.option("--out", metavar="DIR", help="Folder or URL that gets a file for each output.")
@format_option
@click.option(
    "--report", metavar="FILE", help="A web page of the run's bill and timeline: run.html."
)
@click.option(
    "--overwrite",
    is_flag=True,
    help="Let an output replace an input or a protected file.",
)
@click.option(
    "--workdir",
    metavar="DIR",
    help="Folder or URL that keeps tiles, for --resume or as the bucket.",
)
@click.option(
    "--store",
    help="nodes or bucket: where tiles are safe from a hit.  [default: the plan's]",
)
@click.option("--resume", is_flag=True, help="Go on from what an unfinished run left in --workdir.")
@click.option(
    "--replay",
    multiple=True,
    callback=lambda _, __, values: split_paths(values) or None,
    metavar="PATH",
    help="Kill and add transient nodes as a history says, or pools: a folder or several files.",
)
@click.option("--speed", type=float, help="Of the replay.  [default: 1 with a plan, else 3600]")
@click.option("--replay-from", help="How far into the history the run starts: 48h.")
@click.option("--bid", type=float, help="On EC2, or in a replay of prices.  [default: the plan's]")
@planning_options(needs_market=False)
@explaining_interrupts()
def run(
    file: Path,
    settings: tuple[str, ...],
    tile: int | None,
    as_json: bool,
    plan_file: Path | None,
    primary: int | None,
    transient: int | None,
    scheduler: str | None,
    cloud: Path | None,
    yes: bool,
    detach: bool,
    memory_limit: str | None,
    replay: list[str] | None,
    report: str | None,
    **flags: Any,
) -> None:
    """Run a program on this computer, a Dask cluster or EC2.

    --scheduler chooses Dask, and --cloud EC2. Without --plan, it plans first for --cloud, or
    if --machine and --market are given.

    Example: cumulon run examples/rsvd.py --set path=A.npy --transient 2 --hit-at 0.6 --out results
    """
    commanded_at = time.time()

    from cumulon.api.kept_work import tracking_kept_work
    from cumulon.api.optimize import optimize
    from cumulon.api.report_file import ReportFile, ReportRequest
    from cumulon.api.result import save_report
    from cumulon.api.run import check_data_and_folders
    from cumulon.cli import venues
    from cumulon.reports.text.plan_summaries import advice_summary
    from cumulon.reports.text.terminal import show
    from cumulon.runtime import preparation
    from cumulon.runtime.durable.workdir import workdir_beside
    from cumulon.runtime.options import SaveOptions
    from cumulon.tiles.io.locations import is_url

    attaching, notices = (
        take_scheduler_flags(flags, scheduler),
        take(flags, "notices", "notice_address"),
    )
    _check_cluster_flags(
        scheduler, cloud, detach, {"memory-limit": memory_limit, "replay": replay}, notices
    )
    places = "out", "format", "workdir", "resume", "overwrite"
    options = {name: flags.pop(name) for name in ("hit_at", *places)}
    if detach and options["workdir"] is None and options["out"] is not None:
        # So that a run that stops at its limit can go on, whatever its store.
        options["workdir"] = workdir_beside(options["out"])
    policy = {name: flags.pop(name) for name in ("io_policy", "storage_primaries")}
    bid = flags.pop("bid") if cloud else None
    # What the file itself computes is not the run that an interrupt is about.
    with tracking_kept_work():
        program, plan = load_program(file, settings), preparation.find_plan(plan_file)
    policy["store"] = flags.pop("store")
    save = SaveOptions(**{name: options[name] for name in places})

    if report is not None:
        if detach and not is_url(report):
            raise click.UsageError("with --detach, --report must be a URL: s3://bucket/run.html")
        folders = filter(None, [save.out, save.workdir])
        ReportFile(report).require_apart_from(program.loaded_paths, folders)

    def check(plan: "Plan | None") -> "Manifest | None":
        primaries = preparation.cluster_size(primary, transient or 1, plan).primary
        store = policy["store"] or (plan.store if plan else None)
        return check_data_and_folders(program, save, store == "bucket" or not primaries)

    # EC2's checks report a bad folder or a late start together with their other findings.
    earlier, file_error, checks_later = None, None, venues.is_ec2(cloud)
    try:
        earlier = check(plan)
    except FileError as error:
        if not (checks_later and plan):
            raise
        file_error = error
    replayed = _replay(replay, flags)
    if plan and not (earlier or replayed or checks_later):
        plan.require_time_left(commanded_at)
    # A flag such as --deadline alone must not turn a local run into one on a plan's many nodes.
    if (planning := given(flags)) or (cloud and not plan):
        is_named = "market" in planning and bool({"machine", "catalog"} & planning.keys())
        if plan or not (cloud or is_named):
            flag = min(planning, key=lambda name: name in ("machine", "market")).replace("_", "-")
            raise click.UsageError(
                f"--{flag} is for planning; to plan first, give no --plan, and either --cloud or "
                "both --machine and --market"
            )
        if cloud and not {"catalog", "region"} & planning.keys():
            # Its prices, quotas and zones are those that the launch will meet.
            planning = venues.place_in(cloud, planning.get("market")) | planning
        count = 1 if is_named and primary is None and "deadline" not in planning else primary
        advice = optimize(program, primary=count, tile=tile, **planning, **given(policy))
        plan = advice.plan
        earlier = check(plan) if plan.policy.uses_bucket else earlier
        if not as_json:
            show(advice_summary(advice))

    options |= policy | {"plan": plan, "tile": tile, "replay": replayed}
    typed = click.get_current_context().obj
    wanted = ReportRequest(report, file.name, typed) if report else None
    request = venues.Request(
        program, primary, transient, earlier, options, commanded_at, file_error, wanted
    )
    with reporting_stops(wanted, options):
        if cloud:
            result = venues.run_in_cloud(request, cloud, bid, yes, detach)
        elif scheduler is not None:
            result = venues.run_attached(request, scheduler, attaching | notices)
        else:
            result = venues.run_here(request, memory_limit, notices)
    _show(result, as_json)
    if report is not None and not isinstance(result, dict):
        click.echo(save_report(result, report, file.name), err=as_json)


def _check_cluster_flags(
    scheduler: str | None,
    cloud: Path | None,
    detach: bool,
    local: dict[str, Any],
    notices: dict[str, Any],
) -> None:
    if scheduler is not None and cloud:
        raise click.UsageError("give --scheduler or --cloud, not both")
    if detach and not cloud:
        raise click.UsageError("--detach needs --cloud")
    if notices and cloud:
        raise click.UsageError("--cloud watches for notices by itself")
    for flag in given(local) if scheduler is not None or cloud else ():
        raise click.UsageError(f"--{flag} is only for a local cluster")


def _show(result: "Result | dict[str, Any]", as_json: bool) -> None:
    from cumulon.reports.text.run_summaries import run_summary
    from cumulon.reports.text.terminal import show

    if as_json:
        print_json(result if isinstance(result, dict) else result.stats)
    elif isinstance(result, dict):
        click.echo(
            "Run {run} goes on by itself, and ends its nodes. Its log is {log}. Follow it with:\n"
            "cumulon cloud logs {run} --region {region}".format(**result)
        )
    else:
        show(run_summary(result.stats))
        for name, value in result.items():
            content = result.stats["outputs"].get(name) or "\n" + _preview(value)
            click.echo(f"{name} ({format_shape(value.shape)}, {value.dtype}): {content}")
        if not result.stats["outputs"]:
            click.echo("Nothing was saved; pass --out DIR to keep the outputs.")


def _replay(history: list[str] | None, flags: dict[str, Any]) -> "Replay | None":
    """Takes its flags out. Without a market, the deadline and the series are its own too."""
    from cumulon.runtime.autoscale.replay import Replay

    own = {
        "speed": flags.pop("speed"),
        "start": flags.pop("replay_from"),
        "bid": flags.pop("bid", None),
    }
    if history is None:
        if given(own):
            raise click.UsageError("--speed, --replay-from and --bid need --replay")
        return None
    market = flags["market"] if isinstance(flags["market"], list) else [flags["market"]]
    if market == [None]:
        own |= {name: flags.pop(name) for name in ("deadline", "series")}
    elif len(market) == 1 and not Path(market[0]).exists():
        own["series"] = flags.pop("series")
    elif set(map(Path, market)) == set(map(Path, history)):
        own["series"] = flags["series"]
    return Replay(history, **given(own))


def _preview(value: Any) -> str:
    if hasattr(value, "nnz"):
        return f"sparse, with {value.nnz:,} entries"
    return np.array2string(np.asarray(value), 100, precision=4, threshold=36, edgeitems=2)
