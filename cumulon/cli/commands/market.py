"""`cumulon market`"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from cumulon.cli.options import ANY_PATH, json_option, market_options, print_json, series_option
from cumulon.tiles.io.files import check_file, is_json


@click.group()
def market() -> None:
    """Look at, fit and download histories of spot markets.

    Example: cumulon market show history.json
    """


@market.command()
@click.argument("file", type=ANY_PATH)
@series_option
@click.option("--out", type=ANY_PATH, help="The plot.  [default: market.png; none with --json]")
@json_option
def show(file: Path, series: str | None, out: Path | None, as_json: bool) -> None:
    """Summarise a history, and plot it with its survival curve.

    Example: cumulon market show history.json --series c7i.large,us-east-1b --out market.png
    """
    from cumulon.optimizer.markets.histories import read_market_file
    from cumulon.optimizer.markets.summary import summarise
    from cumulon.reports.text import terminal
    from cumulon.reports.text.market_summaries import market_summary

    evidence = read_market_file(file, series).evidence
    if out := out or (None if as_json else Path("market.png")):
        from cumulon.reports.charts.figures import save_figure
        from cumulon.reports.charts.market_plots import market_figure

        name = file.name if evidence.series == "unnamed" else evidence.series
        out = out if out.suffix else out / "market.png"
        save_figure(market_figure(evidence, name), out)
    if as_json:
        print_json(summarise(evidence))
        return
    terminal.show(market_summary(summarise(evidence)))
    click.echo(f"Wrote {out}.")


@market.command()
@click.argument("file", type=ANY_PATH)
@click.option("--out", type=ANY_PATH, required=True, help="The model's .json file, for --market.")
@market_options
@json_option
def fit(file: Path, out: Path, series: str | None, as_json: bool, **terms: Any) -> None:
    """Fit a model to a history, and save it with the terms given.

    Example: cumulon market fit history.json --interruptions-per-hour 0.02 --out model.json
    """
    from cumulon.optimizer.markets import MarketSource, market_terms
    from cumulon.optimizer.markets.histories import read_market_file
    from cumulon.optimizer.markets.summary import summarise

    _check_json(out, compressed=False)
    model = read_market_file(file, series)
    if out.exists() and out.samefile(file):
        raise click.UsageError(f"--out would overwrite {file}; name another file")
    source = MarketSource(model, terms=market_terms(**terms))
    # Fit now to report errors early. A missing price is no error: it can be given when planning.
    priced_terms = source.terms if source.has_price else replace(source.terms, spot_price=1)
    description = MarketSource(model, terms=priced_terms).fit().description
    replace(model, terms=source.terms).save(out)
    if as_json:
        print_json(summarise(model.evidence) | {"model": str(out)})
        return
    click.echo(
        description if source.has_price else "It has no prices, so a plan needs a spot price."
    )
    click.echo(f"Wrote {out}. Plan with --market {out}")


@market.command()
@click.option(
    "--instance-type", "--machine", "types", required=True, help="One, or several with commas."
)
@click.option("--region", help="[default: the zone's, or your AWS profile's]")
@click.option("--zone", help="[default: all of the region's]")
@click.option("--product", default="Linux/UNIX", show_default=True)
@click.option("--days", type=float, default=90, show_default=True, help="How far back.")
@click.option("--out", type=ANY_PATH, required=True, help="A .json or .json.gz file, for --market.")
@json_option
def fetch(
    types: str,
    region: str | None,
    zone: str | None,
    product: str,
    days: float,
    out: Path,
    as_json: bool,
) -> None:
    """Download spot prices from EC2, with your AWS credentials. Needs cumulon[aws].

    Example: cumulon market fetch --instance-type c7i.large --zone us-east-1b --out history.json
    """
    from cumulon.cloud.aws.account.price_history import fetch_prices, save_prices
    from cumulon.optimizer.catalog import region_name

    _check_json(out, compressed=True)
    names = [name.strip() for name in types.split(",")]
    records = fetch_prices(names, region or (zone and region_name(zone)), zone, product, days)
    save_prices(records, out)
    series = sorted({f"{each['InstanceType']},{each['AvailabilityZone']}" for each in records})
    if as_json:
        print_json({"records": len(records), "series": series, "path": str(out)})
    else:
        click.echo(f"Wrote {len(records):,} prices to {out}. Series: {'; '.join(series)}")


def _check_json(out: Path, compressed: bool) -> None:
    check_file(out)
    if not (is_json(out) if compressed else out.suffix.lower() == ".json"):
        raise click.UsageError(f"--out must end in .json, by which it is known when read: {out}")
