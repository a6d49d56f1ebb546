"""Flags that several commands share."""

import json
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import click

Command = Callable[..., None]
Decorator = Callable[[Command], Command]


def _combine(*decorators: Decorator) -> Decorator:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


class _RegistryOption(click.Option):
    def __init__(self, *arguments: Any, registries: tuple[str, ...], **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._registries = registries

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        rows = (pkgutil.resolve_name(f"cumulon.{registry}") for registry in self._registries)
        self.help = (self.help or "").format(", ".join(chain.from_iterable(rows)))
        return super().get_help_record(ctx)


def listing_option(flag: str, help: str, *registries: str, **settings: Any) -> Decorator:
    """An option whose help lists, at its {}, the names in `registries`. These are slow to import,
    so they are loaded only when the help is shown."""
    return click.option(flag, cls=_RegistryOption, registries=registries, help=help, **settings)


def split_paths(values: Iterable[str]) -> list[str]:
    """Commas separate paths, except in the name of one that exists."""
    paths = []
    for value in values:
        parts = [part.strip() for part in value.split(",") if part.strip()]
        is_list = "," in value and parts and not os.path.lexists(Path(value).expanduser())
        paths += parts if is_list else [value]
    return paths


def _market(
    _: click.Context, __: click.Parameter, values: tuple[str, ...]
) -> str | list[str] | None:
    paths = split_paths(values)
    return paths[0] if len(paths) == 1 else paths or None


ANY_PATH = click.Path(path_type=Path, readable=False)

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
primary_option = click.option(
    "--primary",
    type=int,
    help="On-demand nodes, from 0.  [default: none, or what --deadline needs]",
)
store_option = click.option(
    "--store", help="nodes or bucket: where tiles are safe from a hit.  [default: the cheaper]"
)
format_option = listing_option(
    "--format", "{}.  [default: npy, or npz if sparse]", "tiles.formats.writing:OUTPUT_FORMATS"
)
series_option = click.option(
    "--series", help="Only these types, zones or product of a history: c1.medium,us-east-1b."
)
market_options = _combine(
    series_option,
    click.option("--cycle", help="daily or weekly, if the history has such a cycle."),
    click.option("--spot-price", type=float, help="Dollars an hour, if the market gives none."),
    click.option("--interruptions-per-hour", type=float, help="Of one node, whatever the bid."),
    click.option("--max-lifetime", help="Spot nodes never last longer: 24h."),
    click.option("--capacity-wait", help="Mean wait after an interruption.  [default: 30m]"),
    click.option("--boot-time", help="From a node's launch until it works.  [default: 3m]"),
)
settings_option = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="An argument of the file's program().",
)
program_options = _combine(
    click.argument("file", type=ANY_PATH),
    settings_option,
    click.option("--tile", type=int, help="Force square tiles of this edge."),
    json_option,
)
cluster_options = _combine(
    click.option("--plan", "plan_file", type=ANY_PATH, help="A saved plan.json."),
    click.option("--primary", type=int, help="On-demand nodes.  [default: the plan's, or 1]"),
    click.option("--transient", type=int, help="Spot nodes.  [default: the plan's, or 0]"),
)


yes_option = click.option("--yes", is_flag=True, help="Do not ask first.")
scheduler_options = _combine(
    click.option("--scheduler", metavar="ADDRESS", help="Of a running Dask cluster to use."),
    click.option("--tls-ca-file", type=ANY_PATH, help="[default: Dask's configuration]"),
    click.option("--tls-cert", type=ANY_PATH, help="The client's certificate."),
    click.option("--tls-key", type=ANY_PATH, help="Its key."),
    click.option("--primary-name", help="In a worker's name or resources.  [default: primary]"),
    click.option("--transient-name", help="The same.  [default: transient]"),
)
_SCHEDULER_FLAGS = "tls_ca_file", "tls_cert", "tls_key", "primary_name", "transient_name"


def take(flags: dict[str, Any], *names: str) -> dict[str, Any]:
    """Removes `names` from `flags`, and returns those that were given."""
    return given({name: flags.pop(name) for name in names})


def take_scheduler_flags(flags: dict[str, Any], scheduler: str | None) -> dict[str, Any]:
    if (taken := take(flags, *_SCHEDULER_FLAGS)) and scheduler is None:
        raise click.UsageError(f"--{next(iter(taken)).replace('_', '-')} needs --scheduler")
    return taken


def ask(question: str) -> None:
    """Asks for confirmation, and raises unless it is given."""
    try:
        agrees = click.confirm(question, err=True)
    except click.Abort:
        if sys.stdin.isatty():
            raise
        raise click.UsageError("there is nobody to ask; pass --yes") from None
    if not agrees:
        raise click.ClickException("not agreed, so nothing was done")


def planning_options(needs_market: bool) -> Decorator:
    """The keywords of `optimize`. Those left out arrive as None."""
    return _combine(
        listing_option(
            "--machine",
            "AWS types (a,b,c7*), {}, or a profile file.  [default: all]",
            "optimizer.catalog.presets:PRESETS",
        ),
        listing_option(
            "--market",
            "{}, a history or model file, or pools: a folder or several files."
            + ("" if needs_market else "  [default: aws]"),
            "optimizer.markets:CLOUDS",
            "optimizer.markets:PRESETS",
            required=needs_market,
            multiple=True,
            callback=_market,
        ),
        market_options,
        click.option("--deadline", help="Hard: 12h from the run's command, or 'tomorrow 9:00'."),
        click.option("--catalog", type=ANY_PATH, help="CSV of machine types and prices."),
        click.option("--region", help="Of the prices.  [default: the last fetched, or us-east-1]"),
        click.option("--transient-machine", help="The spot nodes' type, if not the others'."),
        click.option(
            "--zones",
            help="To plan for and run in, such as a,b.  [default: the history's, or three]",
        ),
        listing_option(
            "--stand-ins",
            "Other types that may replace spot nodes: {}.  [default: same-cpu]",
            "optimizer.catalog.stand_ins:RULES",
        ),
        click.option("--max-delay", help="Also try bidding up to so long after the start: 12h."),
        click.option("--one-bid", is_flag=True, default=None, help="Never add nodes in mid-run."),
        click.option("--delta", type=float, help="Budget over the baseline.  [default: 0.05]"),
        click.option("--sigma", type=float, help="Least chance of keeping it.  [default: 0.9]"),
        listing_option("--billing", "{}.  [default: the market's]", "optimizer.billing:RULES"),
        click.option(
            "--on-demand-price", type=float, help="Dollars an hour, if not the machine's."
        ),
        click.option("--max-transient", type=int, help="Most spot nodes to try.  [default: 150]"),
        click.option("--spot-quota", type=int, help="Most spot vCPUs.  [default: as last checked]"),
        click.option("--on-demand-quota", type=int, help="The same, of on-demand vCPUs."),
        click.option("--simulations", type=int, help="Market traces.  [default: 10000]"),
        click.option("--seed", type=int, help="For the traces.  [default: 0]"),
        click.option("--task-spread", type=float, help="Task times' deviation over their mean."),
        click.option(
            "--model-error", type=float, help="Of run times, as a share.  [default: the profile's]"
        ),
        click.option(
            "--thorough", is_flag=True, default=None, help="Try every bid and node count."
        ),
        listing_option("--io-policy", "{}.", "plans.physical.store_policy:IO_POLICIES"),
        click.option(
            "--storage-primaries", is_flag=True, default=None, help="Primary nodes only store."
        ),
    )


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that the user gave."""
    return {name: value for name, value in flags.items() if value is not None}


def print_json(document: dict[str, Any]) -> None:
    click.echo(json.dumps(document, indent=2))
