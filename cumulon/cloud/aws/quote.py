"""What an order will start and may cost, for the user to agree to."""

from rich.console import Group, RenderableType

from cumulon.cloud.aws.bill import extras_price
from cumulon.cloud.aws.launch_spec import LaunchSpec
from cumulon.reports.text.terminal import prose, table, warning
from cumulon.tiles.units import format_dollars, format_hours

_COLUMNS = "Nodes", "Type", "Rented", "Each, an hour"


def quote(order: LaunchSpec) -> RenderableType:
    place, settings, forecast = order.places[0], order.settings, order.forecast
    (primary, transient), kinds = order.size, order.kinds
    highest, plan = format_dollars(order.highest_spot_price), order.plan
    now = f"{format_dollars(place.spot_price)} now, " if place.spot_price else ""
    delay = f", after {format_hours(plan.delay_hours)}" if plan and plan.delay_hours else ""
    rows = [
        (primary, "primary", "on demand", format_dollars(order.price("primary"))),
        (transient, "transient", f"spot{delay}", f"{now}at most {highest}"),
        (
            order.reserve,
            "transient",
            "on demand, if the deadline needs them",
            format_dollars(order.price("transient")),
        ),
    ]
    names = {str(role): kind.name for role, kind in kinds.items()}
    cells = [(f"{count} {role}", names[role], *rest) for count, role, *rest in rows if count]
    expected = "There is no prediction for these nodes: that takes a plan made for them."
    if forecast:
        expected = (
            f"The plan expects {format_dollars(forecast.cost)} and {format_hours(forecast.hours)}, "
            f"and at most {format_dollars(forecast.cost_p95)} in 95% of runs. Starting the nodes "
            "and moving inputs and outputs come on top."
        )
    origin = "the default max_cost for this plan" if settings.max_cost is None else "max_cost"
    cautions = []
    if transient and (place.spot_price or 0) > order.highest_spot_price:
        cautions.append("the spot price is above the bid, so the primary nodes will start alone")
    if forecast and (order.most_cost < forecast.cost or order.max_hours < forecast.hours):
        cautions.append("the limit is below what the plan expects, so the run will likely stop")
    others = ", or another zone if that has no primary nodes" * (len(order.places) > 1)
    return Group(
        prose(f"To start on EC2, in {place.zone}{others}:", "bold"),
        table(_COLUMNS, cells, right=()),
        prose(
            f"In all about {format_dollars(order.opening_hourly_cost)} an hour, with "
            f"{format_dollars(extras_price(order.disk_gb))} for each node's {order.disk_gb:,} "
            f"GB disk and address. {expected}"
        ),
        prose(
            f"The run stops before {format_hours(order.max_hours)} or "
            f"{format_dollars(order.max_cost)} ({origin}), so it costs at most "
            f"{format_dollars(order.most_cost)}.",
            "bold",
        ),
        *map(warning, cautions),
        prose(
            "On-demand prices are the profile's. Data transfer, S3 and tax are left out. Unless "
            "it is detached, a run's outputs pass through this computer, which is billed transfer.",
            "dim",
        ),
    )
