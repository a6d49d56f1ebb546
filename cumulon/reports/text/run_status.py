"""One line on a run that is under way."""

from datetime import datetime, timedelta

from cumulon.runtime.monitor import Status
from cumulon.tiles.units import SECONDS_PER_HOUR, format_count, format_dollars, format_seconds

MAX_CLOCK_SECONDS = 365 * 24 * SECONDS_PER_HOUR


def status_line(status: Status) -> str:
    """
    >>> from cumulon.runtime.scheduler.timeline import NodeCount
    >>> status_line(Status(NodeCount(0, 1, 4, 0), hits=1, cost=2.5, seconds_left=40))
    '5 nodes (4 transient), 1 loss | $2.50 spent | about 40 s left'
    """
    nodes = status.nodes
    held = format_count(nodes.total, "node") if nodes.total else "Waiting for nodes"
    counts = (nodes.transient, "transient"), (nodes.reserve, "reserve")
    if kinds := ", ".join(f"{count:,} {kind}" for count, kind in counts if count):
        held += f" ({kinds})"
    if status.hits:
        held += f", {status.hits:,} loss{'es' if status.hits > 1 else ''}"
    spent = "no bill" if status.cost is None else f"{format_dollars(status.cost)} spent"
    return f"{held} | {spent} | {_finish(status.seconds_left)}"


def _finish(seconds: float | None) -> str:
    if seconds is None:
        return "finish not known yet"
    if seconds < 1:
        return "nearly done"
    left = f"about {format_seconds(seconds)} left"
    if not 120 <= seconds <= MAX_CLOCK_SECONDS:
        return left
    now = datetime.now()
    end = now + timedelta(seconds=seconds)
    return f"{left}, until {end:{'%H:%M' if end.date() == now.date() else '%d %b %H:%M'}}"
