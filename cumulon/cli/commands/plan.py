"""`cumulon plan`"""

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
from cumulon.tiles.io.files import check_folder


@click.command()
@program_options
@primary_option
@store_option
@planning_options(required=True)
@click.option("--out", type=ANY_PATH, help="Folder for the plan, report, heatmap and grid.")
def plan(
    file: Path, settings: tuple[str, ...], as_json: bool, out: Path | None, **flags: Any
) -> None:
    """Recommend how many spot nodes, at what bid, and where to sync.

    Example: cumulon plan examples/rsvd_paper.py --machine c1.medium --market ec2-2014 --primary 3
    """
    from cumulon.reports.text.plan_summaries import advice_summary
    from cumulon.reports.text.terminal import show

    program = load_program(file, settings)
    if out:
        check_folder(out)
    advice = cumulon.optimize(program, **given(flags))
    if out:
        advice.save(out)
    if as_json:
        print_json(advice.to_dict())
        return
    show(advice_summary(advice, advice.sensitivity))
    if out:
        report_saved_files(out)


def report_saved_files(out: Path) -> None:
    click.echo(f"Wrote {out / 'report.html'}, with plan.json, heatmap.png and grid.csv.")
