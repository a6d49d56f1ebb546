"""`cumulon plan`"""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import cumulon
from cumulon.cli.options import (
    ANY_PATH,
    given,
    planning_options,
    primary_option,
    print_json,
    program_options,
    store_option,
)
from cumulon.cli.program_file import load_program
from cumulon.tiles.errors import FileError
from cumulon.tiles.io.files import check_folder

Pick = tuple[int, int, float | None]


def _pick(_context: click.Context, _option: click.Parameter, text: str | None) -> Pick | None:
    if text is None:
        return None
    with suppress(ValueError):
        primary, transient, *bid = text.split(",", 2)
        return int(primary), int(transient), float(bid[0]) if bid else None
    raise click.BadParameter(
        "give the on-demand nodes, the spot nodes and any bid, as in 3,40,0.13"
    )


@click.command()
@program_options
@primary_option
@store_option
@planning_options(needs_market=False)
@click.option(
    "--pick",
    metavar="PRIMARY,SPOT[,BID]",
    callback=_pick,
    help="Take this plan from the report's maps, in place of the recommended one.",
)
@click.option("--out", type=ANY_PATH, help="Folder for the plan, report, heatmap and grid.")
def plan(
    file: Path,
    settings: tuple[str, ...],
    as_json: bool,
    pick: Pick | None,
    out: Path | None,
    **flags: Any,
) -> None:
    """Recommend what to rent and where to sync, with the whole bill.

    Example: cumulon plan examples/rsvd_paper.py
    """
    from cumulon.api.next_step import commands_for
    from cumulon.optimizer.catalog.saved import keep_plan
    from cumulon.reports.text.plan_summaries import advice_summary
    from cumulon.reports.text.terminal import prose, show

    program = load_program(file, settings, is_planning=True)
    if out:
        check_folder(out)
    advice = cumulon.optimize(program, **given(flags))
    if pick:
        advice = advice.pick(*pick)
    typed = _plan_command(file, settings, given(flags))
    try:
        plan_file = out / "plan.json" if out else keep_plan(advice.plan)
    except FileError as error:
        plan_file = Path("plan/plan.json")
        advice.warnings.append(f"The plan was not saved: {error}. Plan again with --out plan.")
    advice.commands = commands_for(advice, file, plan_file, settings, typed)
    if out:
        advice.save(out)
    if as_json:
        print_json(advice.to_dict())
        return
    show(advice_summary(advice, advice.alternatives, advice.sensitivity))
    if out:
        report_saved_files(out)
    show(prose(f"\n{advice.commands.before_run}"))
    # Unwrapped, so that it can be copied.
    click.echo(advice.command)


def _plan_command(file: Path, settings: tuple[str, ...], flags: dict[str, Any]) -> str:
    words = ["cumulon", "plan", str(file)]
    for name, value in ({"set": settings} | flags).items():
        flag = f"--{name.replace('_', '-')}"
        for each in value if isinstance(value, list | tuple) else [value]:
            words += [flag] if each is True else [flag, str(each)]
    return shlex.join(words)


def report_saved_files(out: Path) -> None:
    click.echo(f"Wrote {out / 'report.html'}, with plan.json, heatmap.png and grid.csv.")
