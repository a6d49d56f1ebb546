"""`cumulon plan`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from cumulon.api.next_step import RunCommand
    from cumulon.language.program import Program


@click.command()
@program_options
@primary_option
@store_option
@planning_options(needs_market=False)
@click.option("--out", type=ANY_PATH, help="Folder for the plan, report, heatmap and grid.")
def plan(
    file: Path, settings: tuple[str, ...], as_json: bool, out: Path | None, **flags: Any
) -> None:
    """Recommend what to rent and where to sync, with the whole bill.

    Example: cumulon plan examples/rsvd_paper.py
    """
    from cumulon.api.next_step import run_command
    from cumulon.optimizer.catalog.saved import keep_plan
    from cumulon.reports.text.plan_summaries import advice_summary
    from cumulon.reports.text.terminal import show

    program = load_program(file, settings, is_planning=True)
    if out:
        check_folder(out)
    advice = cumulon.optimize(program, **given(flags))
    try:
        plan_file = out / "plan.json" if out else keep_plan(advice.plan)
        command = run_command(advice, file, plan_file, settings)
    except FileError as error:
        command = run_command(advice, file, "plan/plan.json", settings)
        advice.warnings.append(f"The plan was not saved: {error}. Plan again with --out plan.")
    advice.command = command.text
    if out:
        advice.save(out)
    if as_json:
        print_json(advice.to_dict())
        return
    show(advice_summary(advice, advice.alternatives, advice.sensitivity))
    if out:
        report_saved_files(out)
    click.echo(f"\n{_before_the_command(command, program)}\n{command.text}")


def _before_the_command(command: "RunCommand", program: "Program") -> str:
    from cumulon.api.next_step import CLOUD_FILE

    steps = []
    if any(leaf.source is None for leaf in program.template.inputs):
        steps.append("load real data in place of the placeholders")
    if command.is_on_ec2 and not Path(CLOUD_FILE).exists():
        steps.append(f"write {CLOUD_FILE} (cumulon cloud check --cloud {CLOUD_FILE} says how)")
    if command.lacks_bucket:
        steps.append("name your bucket")
    where = ""
    if not command.is_on_ec2:
        where = " on this computer (or with --scheduler, on machines that you rent yourself)"
    before = "".join(f", {step}" for step in steps)
    return f"To run the plan{where}{before}{', and type' if steps else ''}:"


def report_saved_files(out: Path) -> None:
    click.echo(f"Wrote {out / 'report.html'}, with plan.json, heatmap.png and grid.csv.")
