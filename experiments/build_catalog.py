"""Builds the catalogue of AWS types that cumulon ships, from two public files.

    python -m experiments.build_catalog TYPES.csv ADVISOR.json PRICES_DATE ADVISOR_DATE

docs/machines.md names the sources, and docs/design.md their columns.
"""

import csv
import json
from datetime import date, datetime
from pathlib import Path

import click

from cumulon.optimizer.catalog import type_names
from cumulon.optimizer.catalog.aws import CATALOG_FILE, CATALOG_REGION, AwsCatalog, AwsType
from cumulon.optimizer.markets.histories import read_market_file
from cumulon.optimizer.markets.histories.evidence import Advisory

CREDITS = [
    "Sizes, bandwidths and on-demand prices: AWS's figures, from the generated tables of "
    "aws/karpenter-provider-aws (Apache-2.0).",
    "Spot savings and interruption bands: AWS's Spot Instance Advisor, from the snapshot in "
    "alexei-led/spotinfo (Apache-2.0).",
]


def build(types: Path, advisor: Path, prices_on: date, advisor_on: date) -> AwsCatalog:
    advice = json.loads(advisor.read_bytes())["spot_advisor"][CATALOG_REGION]["Linux"]
    # The Advisor has one loss for each band, so one type of each is enough to look it up.
    by_band = {figures["r"]: name for name, figures in advice.items()}
    losses = {}
    for band, name in by_band.items():
        evidence = read_market_file(advisor, f"{name},{CATALOG_REGION},Linux").evidence
        assert isinstance(evidence, Advisory)
        losses[band] = evidence.monthly_loss
    with types.open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if _can_be_a_worker(row)]
    listed = []
    for row in rows:
        spot = advice.get(row["type"], {})
        listed.append(
            AwsType(
                name=row["type"],
                vcpus=int(row["vcpus"]),
                memory_gib=float(row["memory_gib"]),
                cpu_maker=row["cpu_maker"],
                generation=int(row["generation"]),
                clock_mhz=int(row["clock_mhz"]),
                network_mbit=int(row["baseline_network_mbit"] or 0) or None,
                ebs_mbit=int(row["ebs_mbit"] or 0) or None,
                on_demand_price=float(row["on_demand_usd_hour"]),
                spot_saving=spot.get("s", 0) / 100 or None,
                monthly_loss=losses.get(spot.get("r")),
            )
        )
    return AwsCatalog(CREDITS, prices_on, advisor_on, listed)


def _can_be_a_worker(row: dict[str, str]) -> bool:
    """A type without a clock speed is too old to boot the nodes' image."""
    name = row["type"]
    is_special = row["accelerators"] or type_names.has_accelerator(name)
    return not (is_special or type_names.is_burstable(name)) and int(row["clock_mhz"]) > 0


@click.command()
@click.argument("types", type=click.Path(exists=True, path_type=Path))
@click.argument("advisor", type=click.Path(exists=True, path_type=Path))
@click.argument("prices_date", type=click.DateTime(["%Y-%m-%d"]))
@click.argument("advisor_date", type=click.DateTime(["%Y-%m-%d"]))
def main(types: Path, advisor: Path, prices_date: datetime, advisor_date: datetime) -> None:
    """Rewrite the built-in catalogue. The dates are those of the two files' figures."""
    catalog = build(types, advisor, prices_date.date(), advisor_date.date())
    Path(str(CATALOG_FILE)).write_text(catalog.as_text(), encoding="utf-8")
    click.echo(f"Wrote {len(catalog.types):,} types to {CATALOG_FILE}.")


if __name__ == "__main__":
    main()
