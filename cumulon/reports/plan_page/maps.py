"""The maps of cost, risk and time, and what the page says of each of their cells."""

from typing import Any

import numpy as np

from cumulon.optimizer.search.plan_map import MapCell, plan_map
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.reports.commands import Commands
from cumulon.reports.plan_page.charts import Spec
from cumulon.reports.wording import dollars_of, eased_limit, format_chance, simulated_chance
from cumulon.tiles.grid import Floats
from cumulon.tiles.units import format_count, format_dollars, format_hours

ROW_PIXELS = 48
MAX_LABEL_LENGTH = 5
"""What fits a cell on a phone, with a gap to the next."""
LEAST_SHADE = 0.3
"""Even a cell that is next to the limit shows which side it is on."""
TAGS = {
    "★": "The recommended plan.",
    "late": "It can miss the deadline.",
    "slow": "Over 5% of its runs take more than twice the baseline's time.",
    "risky": "It overruns the budget too often.",
    "close": "It is cheaper, but too near a limit on risk or time.",
    "tie": "It seems cheaper, but by less than the simulation's error.",
}


def describe_map(advice: Recommendation, commands: Commands) -> dict[str, Any] | None:
    """None if no plan with spot nodes can run."""
    if not (cells := plan_map(advice)):
        return None
    assert advice.examined
    best, dollars = advice.recommended, dollars_of(advice)
    described = [_describe(best, cell, commands) for cell in cells]
    own = advice.examined.workload.size.primary, *advice.examined.cell[:2]
    places = [(cell.primary, cell.transient, cell.bid or np.inf) for cell in cells]
    row_title = "Bid, for a node and an hour" if advice.has_bidding else "On-demand nodes"
    costs, hours = [c.expected_cost for c in cells], [c.expected_hours for c in cells]
    risks, allowed = [1 - cell.p_within_budget for cell in cells], 1 - best.required_chance

    def chart(labels: list[str], values: list[float], neutral: float) -> Spec:
        return _chart(described, labels, _shades(np.array(values), neutral), row_title)

    tags = {tag for cell in described for tag in cell["tag"].split()}
    return {
        "cells": described,
        "key": {tag: meaning for tag, meaning in TAGS.items() if tag in tags},
        "first": places.index(own) if own in places else 0,
        "row_title": row_title,
        "rows": list(dict.fromkeys(cell["row"] for cell in described)),
        "columns": list(dict.fromkeys(cell["column"] for cell in described)),
        "views": [
            {
                "name": "Cost",
                "caption": "Expected cost, in dollars. Blue is cheaper than the baseline of "
                f"{dollars(best.baseline.cost)}, and orange is dearer.",
                "chart": chart(_cost_labels(best, costs), costs, best.baseline.cost),
            },
            {
                "name": "Risk",
                "caption": f"The chance of overrunning the budget of {dollars(best.budget)}, in "
                f"percent. Blue is under the {format_chance(allowed)} that is allowed, and orange "
                f"is over it.{eased_limit(best)}",
                "chart": chart([_risk_label(best, risk) for risk in risks], risks, allowed),
            },
            {
                "name": "Time",
                "caption": "Expected time. Blue is faster than the baseline's "
                f"{format_hours(best.baseline.hours)}, and orange is slower.",
                "chart": chart(list(map(format_hours, hours)), hours, best.baseline.hours),
            },
        ],
    }


def _describe(best: Recommendation, cell: MapCell, commands: Commands) -> dict[str, Any]:
    dollars, (tag, verdict) = dollars_of(best), _verdict(best, cell)
    name = format_count(cell.transient, f"{best.transient_profile.name} spot node")
    if cell.bid is not None:
        name += f" at a bid of {format_dollars(cell.bid)}"
    if cell.primary:
        name += f", and {cell.primary:,} on demand"
    is_refused = best.problem.deadline_hours and not cell.is_in_time
    return {
        "row": f"{cell.primary:,}" if cell.bid is None else format_dollars(cell.bid),
        "column": f"{cell.transient:,}",
        "name": name,
        "tag": tag,
        "verdict": verdict,
        "figures": {
            "Expected cost": dollars(cell.expected_cost),
            "95% of runs cost at most": dollars(cell.cost_p95),
            "Within budget": simulated_chance(best, cell.p_within_budget),
            "Expected time": format_hours(cell.expected_hours),
            "95% of runs take at most": format_hours(cell.hours_p95),
            "Syncs": f"{len(cell.syncs):,}",
        },
        "command": "" if is_refused else commands.pick(*cell[:3]),
    }


def _verdict(best: Recommendation, cell: MapCell) -> tuple[str, str]:
    """A word or two for the cell itself, and why its plan is not the recommended one."""
    problem = best.problem
    if cell[:3] == (best.primary, best.transient, best.bid):
        return "★", "This is the recommended plan."
    faults = {}
    if not cell.is_in_time and problem.deadline_hours:
        faults["late"] = f"{TAGS['late']} To take it, plan with a later one."
    elif not cell.is_in_time:
        faults["slow"] = TAGS["slow"]
    if cell.p_within_budget < best.required_chance:
        least = format_chance(best.required_chance)
        faults["risky"] = f"Its chance of keeping the budget is under the {least} that is required."
    if faults:
        return " ".join(faults), " ".join(faults.values())
    extra, dollars = cell.expected_cost - best.expected_cost, dollars_of(best)
    noise = 2 * (best.examined or best).outcomes.cost_error
    if extra > noise:
        return "", f"It costs {dollars(extra)} more than the recommended plan."
    if extra >= -noise:
        text = "Its cost is too near the recommended plan's for the simulation to rank them."
        return "tie" if extra < 0 else "", text
    saving = f"It costs {dollars(-extra)} less than the recommended plan"
    if problem.primary not in (None, cell.primary):
        asked = format_count(problem.primary or 0, "on-demand node")
        return "", f"{saving}, whose search kept to {asked}."
    if cell.is_in_doubt:
        return "close", f"{saving}, but is too near a limit on risk or time to be sure of it."
    return "", f"{saving}, and the search missed it. With --thorough, it tries more plans."


def _cost_labels(advice: Recommendation, costs: list[float]) -> list[str]:
    """With as much of each amount as fits."""
    full = list(map(dollars_of(advice), costs))
    for labels in (full, [label.replace("$", "") for label in full]):
        if max(map(len, labels)) <= MAX_LABEL_LENGTH:
            return labels
    return list(map(_short_cost, costs))


def _short_cost(cost: float) -> str:
    if cost < 0.01:
        return f"{cost:.4f}".removeprefix("0")
    labels = (f"{cost:.{places}f}" for places in (3, 2, 1))
    return next((label for label in labels if len(label) <= MAX_LABEL_LENGTH), f"{cost:.0f}")


def _risk_label(advice: Recommendation, risk: float) -> str:
    """Without the percent sign, for which a phone has no room."""
    return ">99" if risk > 0.99 else simulated_chance(advice, risk).removesuffix("%")


def _shades(values: Floats, neutral: float) -> list[float]:
    """From -1 for the least, to at most 1, with a jump over 0 at `neutral`. Most of the blue goes
    to the best cells, among which the choice is made."""
    below = np.maximum(neutral - values, 0) / max(neutral - values.min(), neutral / 20, 1e-12)
    ratios = np.maximum(values / max(neutral, 1e-12), 1)
    above = np.log(ratios) / np.log(max(ratios.max(), 2))
    least = np.where(values > neutral, LEAST_SHADE, -LEAST_SHADE)
    return list((least + (1 - LEAST_SHADE) * (above**0.7 - below**2)).round(3))


def _chart(cells: list[Spec], labels: list[str], shades: list[float], row_title: str) -> Spec:
    values = [
        {"at": at, "label": label, "shade": shade, "Plan": cell["name"]}
        | {key: cell[key] for key in ("row", "column", "tag")}
        | {"top": -6.5 * len(cell["tag"].split())}
        | cell["figures"]
        for at, (cell, label, shade) in enumerate(zip(cells, labels, shades, strict=True))
    ]
    rows, columns = (list(dict.fromkeys(cell[key] for cell in cells)) for key in ("row", "column"))
    axis = {"ticks": False, "domain": False, "labelAngle": 0, "labelPadding": 5}
    colours = {"domain": [-1, 0, 1], "range": ["var(--low)", "var(--panel)", "var(--high)"]}
    tooltip = [
        {"field": key} for key in ("Plan", "Expected cost", "Within budget", "Expected time")
    ]
    tag = {"type": "text", "fontSize": 11, "fontWeight": "bold"}
    outline = {"type": "rect", "filled": False, "stroke": "var(--ink)", "strokeWidth": 2.5}
    return {
        "height": ROW_PIXELS * len(rows),
        "data": {"values": values},
        "params": [{"name": "chosen", "value": -1}],
        "encoding": {
            "x": {"field": "column", "sort": columns, "title": "Spot nodes", "axis": axis},
            "y": {"field": "row", "sort": rows[::-1], "title": row_title, "axis": axis},
            "tooltip": tooltip,
        },
        "config": {"mark": {"cursor": "pointer"}},
        "layer": [
            {
                "mark": {"type": "rect", "stroke": "var(--page)"},
                "encoding": {
                    "color": {
                        "field": "shade",
                        "type": "quantitative",
                        "scale": colours | {"interpolate": "rgb"},
                        "legend": None,
                    }
                },
            },
            {
                "mark": {"type": "text", "fontSize": 11, "dy": {"expr": "datum.top"}},
                "encoding": {"text": {"field": "label"}},
            },
            {
                "mark": tag
                | {"lineBreak": " ", "lineHeight": 12, "dy": {"expr": "datum.top + 14"}},
                "encoding": {"text": {"field": "tag"}},
            },
            {
                "mark": outline | {"strokeOpacity": {"expr": "datum.at === chosen ? 1 : 0"}},
            },
        ],
    }
