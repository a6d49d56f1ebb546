"""`cumulon calibrate`"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import cumulon
from cumulon.cli.options import (
    ANY_PATH,
    json_option,
    print_json,
    scheduler_options,
    take_scheduler_flags,
)
from cumulon.tiles.io.files import check_file


@click.command()
@click.option("--out", type=ANY_PATH, required=True, help="The profile's file, for --machine.")
@click.option("--slots", type=int, help="Cores of one node.  [default: all]")
@click.option("--name", help="The machine type, such as c7i.large.")
@click.option("--on-demand-price", type=float, help="Dollars an hour.  [default: assumed]")
@click.option("--store", metavar="URL", help="Also measure this bucket: s3://bucket/scratch.")
@scheduler_options
@json_option
def calibrate(out: Path, as_json: bool, **flags: Any) -> None:
    """Measure the speeds of this computer, or of a cluster's nodes.

    The profile has the kernels, disk, network and overheads.

    Example: cumulon calibrate --name c7i.large --on-demand-price 0.089 --out c7i.json
    """
    from cumulon.reports.text.plan_summaries import profile_summary
    from cumulon.reports.text.terminal import show

    check_file(out)
    scheduler_flags = take_scheduler_flags(flags, flags["scheduler"])
    machine = cumulon.calibrate(**flags, **scheduler_flags)
    machine.save(out)
    if as_json:
        print_json(asdict(machine))
        return
    show(profile_summary(machine))
    click.echo(f"Wrote {out}. Plan with --machine {out}")
