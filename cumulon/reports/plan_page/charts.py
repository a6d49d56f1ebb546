"""The page's charts of one plan and of the frontier, as Vega-Lite."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cumulon.optimizer.model.recovery import make_timetable
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.search.validation import SpotPlan
from cumulon.reports.wording import dollars_of, format_chance, plan_name, simulated_chance, span
from cumulon.tiles.grid import Floats, Mask
from cumulon.tiles.units import dollar_places, format_hours

Spec = dict[str, Any]

BINS, MAX_POINTS, HEIGHT = 40, 300, 190
TAIL_QUANTILE = 0.995
"""The last bar also holds all runs beyond this, which would squeeze the others."""
KINDS = "Without a hit", "With a hit"
SAVING = "Saving results"
OVERFLOW = "\N{RIGHTWARDS ARROW}"
_DASHES = [[1, 0], [7, 5], [2.5, 2.5]]
_RULE_COLOURS = ["var(--ink)", "var(--green)", "var(--red)"]


def cost_distribution(advice: Recommendation) -> Spec:
    dollars, costs = dollars_of(advice), advice.outcomes.cost
    marks = {
        f"{name}: {dollars(cost)}": cost
        for name, cost in (
            ("Expected", advice.expected_cost),
            ("Baseline", advice.baseline.cost),
            ("Budget", advice.budget),
        )
    }
    edges = _edges(costs, *marks.values())
    bars = _bars(costs, advice.outcomes.was_hit, edges, list(map(dollars, edges)))
    axis = _money_axis(advice, "Total cost of one run")
    return _histogram(bars, edges, marks, axis, _overflow(costs, edges, dollars))


def time_distribution(advice: Recommendation) -> Spec:
    problem = advice.problem
    hours = problem.start_up_hours + advice.outcomes.hours
    named = {"Expected": advice.expected_hours, "Baseline": advice.baseline.hours}
    if problem.deadline_hours:
        named["Deadline"] = problem.deadline_hours
    elif problem.time_limit_hours:
        named["Time limit"] = problem.start_up_hours + problem.time_limit_hours
    edges = _edges(hours, *named.values())
    unit, scale = _time_unit(edges[-1])
    labels = [f"{scale * edge:,.1f} {unit.lower()}" for edge in edges]
    bars = _bars(scale * hours, advice.outcomes.was_hit, scale * edges, labels)
    marks = {f"{name}: {format_hours(value)}": scale * value for name, value in named.items()}
    axis = {"title": f"{unit} until the run ends"}
    return _histogram(bars, scale * edges, marks, axis, _overflow(hours, edges, format_hours))


def frontier(advice: Recommendation) -> Spec | None:
    """None if there are too few plans for a chart to add anything to their table."""
    if len(advice.frontier) < 3:
        return None
    points = [
        {
            "risk": 1 - point.p_within_budget,
            "cost": point.expected_cost,
            "kind": "Recommended" if point.is_recommended else "Other plans",
            "Plan": plan_name(point.transient, point.bid, point.syncs),
            "Expected cost": dollars_of(advice)(point.expected_cost),
            "Within budget": simulated_chance(advice, point.p_within_budget, bool(point.transient)),
        }
        for point in advice.frontier
    ]
    risk_axis = {"title": "Chance of overrunning the budget", "format": ".1~%", "tickCount": 5}
    place = {
        "x": _quantity("risk", risk_axis),
        "y": _quantity("cost", _money_axis(advice, "Expected cost"), zero=False),
    }
    colours = {"Recommended": "var(--green)", "Other plans": "var(--blue)"}
    tooltip = _tooltip("Plan", "Expected cost", "Within budget")
    allowed = 1 - advice.required_chance
    return {
        "height": HEIGHT,
        "data": {"values": points},
        "layer": [
            {"mark": {"type": "line", "color": "var(--grey)"}, "encoding": place},
            {
                "mark": {"type": "circle", "size": 110, "opacity": 1},
                "encoding": place | {"color": _colour(colours), "tooltip": tooltip},
            },
            _rules("x", {f"Allowed: {format_chance(allowed)}": allowed}, 2),
        ],
    }


def cost_by_hit_time(advice: Recommendation, plan: SpotPlan) -> Spec | None:
    """None if no run was hit, and the model has no curve for it either."""
    cell, workload, outcomes, curve, *_ = plan
    hit = np.flatnonzero(outcomes.was_hit)[:MAX_POINTS]
    # A run that had to wait for its nodes can be hit long after the others have ended.
    hit = hit[outcomes.hit_hours[hit].argsort()[: len(hit) - len(hit) // 50]]
    if not (len(hit) or curve):
        return None
    timetable = make_timetable(workload, workload.synced([cell.syncs]))
    synced = timetable.synced[:, 0] & ~workload.always_synced
    finish = workload.delay_hours + float(timetable.finish[0])
    starts = workload.delay_hours + timetable.starts[:, 0] + workload.full_hours
    spans = [*zip(starts[synced], (starts + workload.sync_hours)[synced], strict=True)]
    spans.append((finish - timetable.closing_sync_hours[0], finish))
    unit, scale = _time_unit(finish)
    x = _quantity("time", {"title": f"{unit} until the first hit", "tickCount": 6})
    bands = [{"kind": SAVING, "time": scale * a, "end": scale * b} for a, b in spans if a < b]
    colours = {"A simulated run": "var(--orange)"} | ({SAVING: "var(--band)"} if bands else {})
    if curve:
        colours["At the mean price"] = "var(--blue)"
    colour = _colour(colours)
    place = {"x": x, "y": _quantity("cost", _money_axis(advice, "Total cost")), "color": colour}

    def points(kind: str, hours: Floats, costs: Floats) -> Spec:
        known = np.isfinite(costs)
        pairs = zip((scale * hours[known]).tolist(), costs[known].tolist(), strict=True)
        return {"values": [{"kind": kind, "time": time, "cost": cost} for time, cost in pairs]}

    runs = points("A simulated run", outcomes.hit_hours[hit], outcomes.cost[hit])
    layers: list[Spec] = [
        {
            "data": {"values": bands},
            "mark": "rect",
            "encoding": {"x": x, "x2": {"field": "end"}, "color": colour},
        },
        {
            "data": runs,
            "mark": {"type": "circle", "size": 22 if len(hit) > 30 else 60},
            "encoding": place,
        },
        _rules("y", {f"Budget: {dollars_of(advice)(advice.budget)}": advice.budget}, 2),
    ]
    if curve:
        layers.append(
            {"data": points("At the mean price", *curve), "mark": "line", "encoding": place}
        )
    # Vega warns of a layer that has no data.
    return {"height": HEIGHT, "layer": [each for each in layers if each["data"]["values"]]}


def _edges(values: Floats, *marks: float) -> Floats:
    low, high = min(values.min(), *marks), max(np.quantile(values, TAIL_QUANTILE), *marks)
    margin = max(0.03 * (high - low), 0.03 * high)
    return np.linspace(max(low - margin, 0), high + margin, BINS + 1)


def _bars(values: Floats, was_hit: Mask, edges: Floats, labels: list[str]) -> list[Spec]:
    """Stacked, with the runs that were hit on top."""
    bars, below = [], np.zeros(BINS)
    ranges = [f"{labels[at]} to {labels[at + 1]}" for at in range(BINS - 1)]
    ranges.append(f"{labels[-2]} or more")
    for kind, which in zip(KINDS, (~was_hit, was_hit), strict=True):
        shares = np.histogram(np.minimum(values[which], edges[-1]), edges)[0] / len(values)
        bars += [
            {
                "kind": kind,
                "from": edges[at],
                "to": edges[at + 1],
                "bottom": below[at],
                "top": below[at] + shares[at],
                "Range": ranges[at],
                "Share of all runs": format_chance(shares[at]),
            }
            for at in np.flatnonzero(shares)
        ]
        below += shares
    return bars


def _overflow(values: Floats, edges: Floats, format: Callable[[float], str]) -> str | None:
    """What the last bar holds, if some runs lie beyond the chart."""
    if values.max() <= edges[-1]:
        return None
    return f"{OVERFLOW} Last bar: {span((edges[-2], values.max()), format)}"


def _histogram(
    bars: list[Spec], edges: Floats, marks: dict[str, float], axis: Spec, overflow: str | None
) -> Spec:
    kinds = {bar["kind"] for bar in bars}
    colours = dict(zip(KINDS, ("var(--blue)", "var(--orange)"), strict=True))
    # A label that is pushed in from the edge would seem to be on the wrong side of a rule.
    axis = axis | {"tickCount": 5, "grid": False, "labelFlush": False, "labelBound": True}
    if overflow:
        axis["title"] = [axis["title"], overflow]
    encoding: Spec = {
        "x": _quantity("from", axis, domain=[edges[0], edges[-1]], nice=False, zero=False),
        "x2": {"field": "to"},
        "y": _quantity("top", {"title": "Share of runs", "format": "~%", "tickCount": 4}),
        "y2": {"field": "bottom"},
        "color": _colour({kind: colour for kind, colour in colours.items() if kind in kinds}),
        "tooltip": [{"field": "kind", "title": "Runs"}, *_tooltip("Range", "Share of all runs")],
    }
    if KINDS[1] not in kinds:
        encoding["color"]["legend"] = None
    layers = [{"data": {"values": bars}, "mark": "rect", "encoding": encoding}, _rules("x", marks)]
    if overflow:
        top = max(bar["top"] for bar in bars if bar["to"] == edges[-1])
        arrow = {"type": "text", "text": OVERFLOW, "fontSize": 16, "align": "left", "dx": -5}
        layers.append(
            {
                "data": {"values": [{"from": edges[-1], "top": top}]},
                "mark": arrow | {"baseline": "bottom"},
                "encoding": {channel: encoding[channel] for channel in "xy"},
            }
        )
    return {"height": HEIGHT, "layer": layers}


def _rules(channel: str, marks: dict[str, float], first_look: int = 0) -> Spec:
    """Each has a rim that sets it off from the bars. Where two meet, the first shows through the
    dashes of the second."""
    legend = {"title": None, "direction": "vertical", "symbolSize": 400, "labelLimit": 200}
    place = {channel: {"field": "at", "type": "quantitative"}}
    looks = {
        name: {
            "field": "name",
            "scale": {"domain": list(marks), "range": options[first_look:]},
            "legend": legend | {"symbolStrokeWidth": 2},
        }
        for name, options in (("stroke", _RULE_COLOURS), ("strokeDash", _DASHES))
    }
    return {
        "data": {"values": [{"name": name, "at": at} for name, at in marks.items()]},
        "layer": [
            {"mark": {"type": "rule", "color": "var(--page)", "strokeWidth": 4}, "encoding": place},
            {"mark": {"type": "rule", "strokeWidth": 2}, "encoding": place | looks},
        ],
    }


def _quantity(field: str, axis: Spec, **scale: Any) -> Spec:
    return {"field": field, "type": "quantitative", "axis": axis, "scale": scale}


def _colour(colours: dict[str, str]) -> Spec:
    scale = {"domain": list(colours), "range": list(colours.values())}
    legend = {"title": None, "direction": "vertical", "symbolOpacity": 1}
    return {"field": "kind", "scale": scale, "legend": legend}


def _tooltip(*fields: str) -> list[Spec]:
    return [{"field": field} for field in fields]


def _money_axis(advice: Recommendation, title: str) -> Spec:
    places = dollar_places(advice.recommended.expected_cost)
    # Ticks that are closer than the last decimal place would repeat a label.
    ticks = {"format": f"$,.{places}f", "tickCount": 5, "tickMinStep": 10**-places}
    # "$6.000" would read as thousands.
    is_in_cents = "abs(100 * datum.value - round(100 * datum.value)) < 1e-6"
    label = f"{is_in_cents} ? format(datum.value, '$,.2f') : datum.label"
    return {"title": title, "labelExpr": label} | ticks


def _time_unit(longest_hours: float) -> tuple[str, int]:
    return ("Hours", 1) if longest_hours >= 2 else ("Minutes", 60)
