"""A run's report: one page that works offline."""

from collections.abc import Iterator
from typing import Any

from cumulon.reports.html import html_template
from cumulon.reports.runs import sentences, timeline_charts
from cumulon.reports.runs.account import Account
from cumulon.reports.runs.record import RunRecord, Stop
from cumulon.runtime.scheduler.timeline import Activity, Loss, Timeline
from cumulon.tiles.units import format_count, format_duration


def render(
    record: RunRecord, stats: dict[str, Any], name: str | None, stop: Stop | None = None
) -> str:
    account, timeline = Account.of(record, stats, is_finished=not stop), record.timeline
    is_rented = record.venue in ("rented", "replay")
    has_begun = bool(timeline.node_counts)
    return html_template("cumulon.reports.runs", "page").render(
        has_charts=has_begun,
        name=name,
        record=record,
        stats=stats,
        is_rented=is_rented,
        stop=stop,
        summary=sentences.stop_summary(record, stats, account, stop)
        if stop
        else sentences.summary(record, stats, account),
        bill=account.table() if account.items or account.forecast else None,
        bill_notes=sentences.bill_notes(record, stats, account, is_finished=not stop),
        nodes_chart=has_begun and timeline_charts.nodes_chart(timeline, is_rented),
        activity_chart=timeline_charts.activity_chart(timeline),
        activities=list(_activities(timeline)),
        losses=[
            ["When", "Nodes lost", "Tiles computed again", "Time to recover"],
            *map(_loss_cells, timeline.losses),
        ],
        other_seconds=account.seconds - timeline.seconds,
        duration=format_duration,
    )


def _activities(timeline: Timeline) -> Iterator[tuple[timeline_charts.Look, str, float | None]]:
    """Each with its time and its share of the run. What goes on in the background has no share."""
    for activity in Activity:
        if seconds := timeline.busy_seconds(activity):
            share = None if activity is Activity.BACKGROUND_SYNC else seconds / timeline.seconds
            yield timeline_charts.LOOKS[activity], format_duration(seconds), share


def _loss_cells(loss: Loss) -> list[str]:
    at = format_duration(loss.at)
    return [
        at if loss.hits == 1 else f"{format_count(loss.hits, 'time')} from {at} on",
        f"{loss.nodes:,}",
        f"{loss.tiles_recomputed:,}",
        format_duration(loss.seconds),
    ]
