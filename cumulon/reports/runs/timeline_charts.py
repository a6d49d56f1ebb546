"""A run's timeline as two Vega-Lite charts over one time axis: its nodes, and what it did."""

from typing import Any, NamedTuple

from cumulon.runtime.scheduler.timeline import Activity, Lane, Timeline
from cumulon.tiles.units import format_count, format_duration

LABEL_PIXELS, LANE_PIXELS, NODES_PIXELS = 124, 22, 110
_LABEL_ROOM = {"minExtent": LABEL_PIXELS, "maxExtent": LABEL_PIXELS}
"""The same in both charts, so that their times line up."""
_UNITS = ("hours", 3600), ("minutes", 60), ("seconds", 1)

Spec = dict[str, Any]


class Look(NamedTuple):
    name: str
    colour: str
    meaning: str


LOOKS = {
    Activity.START: Look(
        "Starting nodes", "grey", "Renting machines and waiting for them to boot."
    ),
    Activity.LOAD: Look("Reading inputs", "grey", "Loading the program's data into the nodes."),
    Activity.CATCH_UP: Look(
        "Catching up", "orange", "Reading the saved work, and computing what it lacked."
    ),
    Activity.JOB: Look("Jobs", "blue", "Computing. A job is one step of the program."),
    Activity.BATCH: Look(
        "Work thrown away",
        "red",
        "Short jobs that were stopped midway, so that their work was lost.",
    ),
    Activity.CONDITION: Look("Loop checks", "blue", "Finding out whether a loop has converged."),
    Activity.SYNC: Look(
        "Syncs", "green", "Waiting while results are copied to where a loss cannot reach them."
    ),
    Activity.BACKGROUND_SYNC: Look(
        "Background syncs", "green", "Saving results in the work directory while the jobs go on."
    ),
    Activity.SURVEY: Look(
        "Taking stock", "orange", "Letting tasks end, and finding out what the nodes still hold."
    ),
    Activity.WAIT: Look("Waiting for nodes", "orange", "Too few nodes were there to go on."),
    Activity.RECOVERY: Look("Redone work", "red", "Reading or computing again what a loss took."),
    Activity.DELIVER: Look("Saving outputs", "grey", "Writing or returning the results."),
}


def nodes_chart(timeline: Timeline, is_rented: bool) -> Spec:
    kinds = ["On demand", "Spot", "Reserve"] if is_rented else ["Primary", "Transient", "Reserve"]
    counts, (_, unit) = timeline.node_counts, _unit(timeline)
    stops = [*(count.at for count in counts[1:]), timeline.seconds]
    rows = [
        {
            "start": count.at / unit,
            "stop": stop / unit,
            "low": sum(count[1:place]),
            "high": sum(count[1 : place + 1]),
            "kind": kind,
            "tip": f"{kind}: {format_count(nodes, 'node')}, {_during(count.at, stop)}",
        }
        for count, stop in zip(counts, stops, strict=True)
        for place, (kind, nodes) in enumerate(zip(kinds, count[1:], strict=True), 1)
        if nodes
    ]
    colours = dict(zip(kinds, ["var(--steady)", "var(--blue)", "var(--orange)"], strict=True))
    colours = {kind: colours[kind] for kind in kinds if any(row["kind"] == kind for row in rows)}
    most = max(count.total for count in counts)
    axis = {"title": None, "values": sorted({0, most // 2, most}), "format": ",d"}
    scale = {"domain": [0, max(most, 1)], "nice": False}
    encoding = {
        "y": {"field": "low", "type": "quantitative", "scale": scale, "axis": axis | _LABEL_ROOM},
        "y2": {"field": "high"},
        "color": {
            "field": "kind",
            "scale": {"domain": list(colours), "range": list(colours.values())},
            "legend": {"title": None, "orient": "top"},
        },
    }
    chart = _chart(timeline, rows, {"type": "rect"}, encoding, NODES_PIXELS)
    if timeline.losses:
        # A rim sets the lines of losses off from the nodes behind them.
        rim = {"type": "rule", "color": "var(--page)", "strokeWidth": 4}
        chart["layer"].insert(1, chart["layer"][1] | {"mark": rim})
    return chart


def activity_chart(timeline: Timeline) -> Spec:
    lanes = sorted(timeline.spans, key=lambda lane: (lane.activity.value, lane.jobs.start))
    _, unit = _unit(timeline)
    rows = [
        {
            "start": span.start / unit,
            "stop": span.stop / unit,
            "lane": _name(lane),
            "opacity": round(0.3 + 0.7 * span.busy_seconds / (span.stop - span.start), 2),
            "tip": f"{_name(lane)}: {format_duration(span.busy_seconds)}, "
            + _during(span.start, span.stop),
        }
        for lane in lanes
        for span in timeline.spans[lane]
    ]
    names = [_name(lane) for lane in lanes]
    colours = [f"var(--{LOOKS[lane.activity].colour})" for lane in lanes]
    paint = {"field": "lane", "scale": {"domain": names, "range": colours}, "legend": None}
    axis = {"title": None, "labelOverlap": False, "ticks": False, "labelPadding": 6}
    encoding = {
        "y": {"field": "lane", "sort": names, "axis": axis | _LABEL_ROOM},
        "fill": paint,
        # The outline keeps a very short span in sight.
        "stroke": paint,
        "opacity": {"field": "opacity", "type": "quantitative", "scale": None},
    }
    mark = {"type": "bar", "strokeWidth": 0.6, "height": LANE_PIXELS - 8}
    return _chart(timeline, rows, mark, encoding, LANE_PIXELS * max(len(lanes), 1))


def _chart(timeline: Timeline, rows: list[Spec], mark: Spec, encoding: Spec, height: int) -> Spec:
    name, unit = _unit(timeline)
    scale = {"domain": [0, timeline.seconds / unit or 1], "nice": False}
    axis = {"title": f"{name.capitalize()} since the start", "tickCount": 6}
    x = {"x": {"field": "start", "type": "quantitative", "scale": scale, "axis": axis}}
    tip = {"tooltip": {"field": "tip"}}
    losses = [
        {
            "start": loss.at / unit,
            "tip": f"Lost {format_count(loss.nodes, 'node')} at {format_duration(loss.at)}",
        }
        for loss in timeline.losses
    ]
    rule = {"type": "rule", "color": "var(--red)", "strokeWidth": 2, "strokeDash": [4, 3]}
    bars = x | {"x2": {"field": "stop"}} | tip | encoding
    return {
        "height": height,
        "layer": [
            {"data": {"values": rows}, "mark": mark, "encoding": bars},
            *([{"data": {"values": losses}, "mark": rule, "encoding": x | tip}] if losses else []),
        ],
    }


def _unit(timeline: Timeline) -> tuple[str, int]:
    return next((unit for unit in _UNITS if timeline.seconds >= 3 * unit[1]), _UNITS[-1])


def _name(lane: Lane) -> str:
    if not (jobs := lane.jobs):
        return LOOKS[lane.activity].name
    return f"Jobs {jobs[0]} to {jobs[-1]}" if jobs[1:] else f"Job {jobs[0]}"


def _during(start: float, stop: float) -> str:
    return f"from {format_duration(start)} to {format_duration(stop)}"
