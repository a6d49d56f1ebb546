"""What a launch will start and may cost, for the user to agree to."""

from dataclasses import replace

from rich.console import Group, RenderableType

from cumulon.cloud.aws.bill import hourly_bill
from cumulon.cloud.aws.launch_spec import LaunchSpec
from cumulon.reports.text.terminal import prose, table, warning
from cumulon.tiles.units import format_dollars, format_hours

_COLUMNS = "Nodes", "Type", "Rented", "Each, an hour"


def quote(spec: LaunchSpec) -> RenderableType:
    placement, settings, forecast = spec.placements[0], spec.settings, spec.forecast
    primary, spot, reserve = spec.pools
    highest, plan = format_dollars(spec.highest_spot_price), spec.plan
    now = f"{format_dollars(placement.spot_price)} now, " if placement.spot_price else ""
    delay = f", after {format_hours(plan.delay_hours)}" if plan and plan.delay_hours else ""
    rows = [
        (primary, "on demand", format_dollars(primary.machine.on_demand_price)),
        (spot, f"spot{delay}", f"{now}at most {highest}"),
        (
            reserve,
            "on demand, if the deadline needs them",
            format_dollars(reserve.machine.on_demand_price),
        ),
    ]
    cells = [
        (f"{pool.count} {pool.role}", spec.instance_types[pool.machine].name, *rest)
        for pool, *rest in rows
        if pool.count
    ]
    extras = hourly_bill([replace(primary, count=1)], spec.disk_gb).disks_and_addresses
    expected = "There is no prediction for these nodes: that takes a plan made for them."
    if forecast:
        expected = (
            f"The plan expects {format_dollars(forecast.cost)} and {format_hours(forecast.hours)}, "
            f"and at most {format_dollars(forecast.cost_p95)} in 95% of runs. Starting the nodes "
            "and moving inputs and outputs come on top."
        )
    origin = "the default max_cost for this plan" if settings.max_cost is None else "max_cost"
    cautions = []
    if spot.count and (placement.spot_price or 0) > spec.highest_spot_price:
        cautions.append("the spot price is above the bid, so the primary nodes will start alone")
    if forecast and (spec.most_cost < forecast.cost or spec.max_hours < forecast.hours):
        cautions.append("the limit is below what the plan expects, so the run will likely stop")
    others = ", or another zone if that has no primary nodes" if len(spec.placements) > 1 else ""
    return Group(
        prose(f"To start on EC2, in {primary.zone}{others}:", "bold"),
        table(_COLUMNS, cells, right=()),
        prose(
            f"In all about {format_dollars(spec.opening_hourly_cost)} an hour, with "
            f"{format_dollars(extras)} for each node's {spec.disk_gb:,} "
            f"GB disk and address. {expected}"
        ),
        prose(
            f"The run stops before {format_hours(spec.max_hours)} or "
            f"{format_dollars(spec.max_cost)} ({origin}), so it costs at most "
            f"{format_dollars(spec.most_cost)}.",
            "bold",
        ),
        *map(warning, cautions),
        prose(
            "On-demand prices are the profile's. Data transfer, S3 and tax are left out. Unless "
            "it is detached, a run's outputs pass through this computer, which is billed transfer.",
            "dim",
        ),
    )
