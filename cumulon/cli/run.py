"""`cumulon run`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from cumulon.cli.options import (
    ANY_PATH,
    cluster_options,
    given,
    planning_options,
    print_json,
    program_options,
)
from cumulon.cli.program_file import load_program
from cumulon.language.program import compile_for
from cumulon.tiles.units import format_shape

if TYPE_CHECKING:
    from cumulon.runtime.replay import Replay


@click.command()
@program_options
@cluster_options
@click.option("--hit-at", type=float, help="Drill: kill the transient nodes at this share, 0 to 1.")
@click.option("--memory-limit", help="For each node, such as 2GiB.  [default: an even share]")
@click.option("--out", type=ANY_PATH, help="Folder that gets a file for each output.")
@click.option(
    "--format", help="npy, npz, mtx, csv, parquet or zarr.  [default: npy, or npz if sparse]"
)
@click.option("--workdir", type=ANY_PATH, help="Folder that keeps the primary store, for --resume.")
@click.option("--resume", is_flag=True, help="Go on from what an unfinished run left in --workdir.")
@click.option("--replay", type=ANY_PATH, help="A history: kill and add transient nodes as it says.")
@click.option("--speed", type=float, help="Of the replay.  [default: 1 with a plan, else 3600]")
@click.option("--replay-from", help="How far into the history the run starts: 48h.")
@click.option("--bid", type=float, help="In a replay of prices.  [default: the plan's]")
@planning_options(required=False)
def run(
    file: Path,
    settings: tuple[str, ...],
    tile: int | None,
    as_json: bool,
    plan_file: Path | None,
    primary: int | None,
    transient: int | None,
    hit_at: float | None,
    memory_limit: str | None,
    out: Path | None,
    format: str | None,
    workdir: Path | None,
    resume: bool,
    replay: Path | None,
    **planning: Any,
) -> None:
    """Run a program on a local cluster. With --machine and --market, plan it first.

    Example: cumulon run examples/rsvd.py --set path=A.npy --transient 2 --hit-at 0.6 --out results
    """
    from cumulon import running
    from cumulon.advice import optimize
    from cumulon.optimizer.storage import require_room
    from cumulon.reports.terminal import advice_summary, run_summary, show
    from cumulon.runtime import host, preparation
    from cumulon.runtime.workdir import unfinished_run

    program, plan = load_program(file, settings), preparation.find_plan(plan_file)
    preparation.require_data(program.template)
    running.wanted_outputs(program, program.template, out, format)
    earlier = unfinished_run(workdir, resume, program.identity() if workdir else None)
    policy = {name: planning.pop(name) for name in ("io_policy", "storage_primaries")}
    replayed = _replay(replay, planning)
    if planning := given(planning):
        if plan or "market" not in planning or not {"machine", "catalog"} & planning.keys():
            flag = min(planning, key=lambda name: name in ("machine", "market")).replace("_", "-")
            raise click.UsageError(
                f"--{flag} is for planning; to plan first, give both --machine and --market, and "
                "no --plan"
            )
        count = 1 if primary is None and "deadline" not in planning else primary
        advice = optimize(program, primary=count, tile=tile, **planning, **given(policy))
        plan = advice.plan
        if not as_json:
            show(advice_summary(advice))

    # Whatever would be refused is refused before any process starts.
    size = preparation.cluster_size(primary, transient, plan)
    preparation.check_drill(hit_at, size.transient, replayed)
    template, plan = compile_for(program, earlier.plan if earlier else plan)
    machine = host.node_machine(size, memory_limit=memory_limit)
    timed = preparation.choose_layout(template, machine, size, plan, None if earlier else tile)
    preparation.store_policy(**policy, plan=plan)
    require_room(timed.layout, host.primary_store_bytes(size, machine), size.primary)

    from cumulon.runtime.local_cluster import LocalCluster

    with LocalCluster(*size, memory_limit=memory_limit) as cluster:
        result = running.run(
            program,
            cluster,
            plan=plan,
            tile=tile,
            hit_at=hit_at,
            out=out,
            format=format,
            workdir=workdir,
            resume=resume,
            replay=replayed,
            **policy,
        )
    if as_json:
        print_json(result.stats)
        return
    show(run_summary(result.stats))
    for name, value in result.items():
        content = result.stats["outputs"].get(name) or "\n" + _preview(value)
        click.echo(f"{name} ({format_shape(value.shape)}, {value.dtype}): {content}")
    if not out:
        click.echo("Nothing was saved; pass --out DIR to keep the outputs.")


def _replay(history: Path | None, flags: dict[str, Any]) -> "Replay | None":
    """Takes its flags out. Without a market, the deadline and the series are its own too."""
    from cumulon.runtime.replay import Replay

    own = {"speed": flags.pop("speed"), "start": flags.pop("replay_from"), "bid": flags.pop("bid")}
    if history is None:
        if given(own):
            raise click.UsageError("--speed, --replay-from and --bid need --replay")
        return None
    if flags["market"] is None:
        own |= {name: flags.pop(name) for name in ("deadline", "series")}
    elif not Path(flags["market"]).exists():
        own["series"] = flags.pop("series")
    elif Path(flags["market"]) == history:
        own["series"] = flags["series"]
    return Replay(history, **given(own))


def _preview(value: Any) -> str:
    if hasattr(value, "nnz"):
        return f"sparse, with {value.nnz:,} entries"
    return np.array2string(np.asarray(value), 100, precision=4, threshold=36, edgeitems=2)
