"""`cumulon explain`"""

from pathlib import Path

import click

from cumulon.cli.options import cluster_options, listing_option, print_json, program_options
from cumulon.cli.program_file import load_program


@click.command()
@program_options
@cluster_options
@listing_option(
    "--machine",
    "{}, or a profile file.  [default: this computer]",
    "optimizer.catalog.presets:PRESETS",
)
def explain(
    file: Path,
    settings: tuple[str, ...],
    tile: int | None,
    as_json: bool,
    plan_file: Path | None,
    primary: int | None,
    transient: int | None,
    machine: str | None,
) -> None:
    """Show the jobs that a program compiles to.

    Example: cumulon explain examples/rsvd.py --set path=A.npy --primary 1 --transient 2
    """
    from cumulon.api.explain import explain_as_dict
    from cumulon.reports.text.plan_summaries import explanation
    from cumulon.reports.text.terminal import show
    from cumulon.runtime.preparation import cluster_size, find_plan

    program, plan = load_program(file, settings, is_planning=True), find_plan(plan_file)
    facts = explain_as_dict(program, machine, cluster_size(primary, transient, plan), tile, plan)
    if as_json:
        print_json(facts)
    else:
        show(explanation(facts))
