"""`cumulon backtest`"""

from pathlib import Path
from typing import Any

import click

import cumulon
from cumulon.cli.options import (
    given,
    planning_options,
    primary_option,
    print_json,
    program_options,
    store_option,
)
from cumulon.cli.program_file import load_program


@click.command()
@program_options
@primary_option
@store_option
@planning_options(needs_market=True)
@click.option("--runs", type=int, help="Start times to replay from.  [default: 400]")
@click.option("--folds", type=int, help="Plans, each made on all before its runs.  [default: 4]")
@click.option(
    "--fit-share", type=float, help="Of the history, before the first run.  [default: 0.5]"
)
def backtest(file: Path, settings: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Check a plan's promise against a history.

    Plans on the history's past, and replays the plan on what followed.

    Example: cumulon backtest examples/rsvd_paper.py --machine c1.medium --market h.json --primary 3
    """
    from cumulon.reports.text.market_summaries import backtest_summary
    from cumulon.reports.text.terminal import show

    test = cumulon.backtest(load_program(file, settings, is_planning=True), **given(flags))
    if as_json:
        print_json(test.to_dict())
    else:
        show(backtest_summary(test.to_dict(), test.folds[0].advice))
