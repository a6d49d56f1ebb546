"""What only the page says. Its reader pays the bill, and may know nothing of spot markets."""

import math
from collections.abc import Sequence

from cumulon.optimizer.billing import Hourly
from cumulon.optimizer.search.alternatives import Alternative
from cumulon.optimizer.search.frontier import FrontierPoint
from cumulon.optimizer.search.recommend import WORTH_A_CHANGE
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.search.sensitivity import MAX_SIMULATIONS
from cumulon.reports.commands import Commands
from cumulon.reports.wording import (
    budget_chance,
    deadline,
    dollars_of,
    format_chance,
    plan_name,
    simulated_chance,
    span,
)
from cumulon.tiles.units import format_count, format_dollars, format_hours

WORDS = {
    "Node": "One rented machine.",
    "On-demand node": "A node at the full price, which the provider never takes back. One that "
    "works from the start of the run is also called a primary node.",
    "Spot node": "A node at a discount, which the provider may take back at any time. The commands "
    "call it a transient node.",
    "Bid": "The most that you will pay for a spot node for an hour, on a market that takes bids. "
    "You lose the nodes when the price passes it.",
    "Pool": "The spot nodes of one machine type in one of the provider's zones.",
    "Hit": "A loss of spot nodes. The run redoes the lost work, and gives the same result.",
    "Job": "One step of the program, which computes one matrix in blocks that are called tiles.",
    "Sync": "A copy of a job's result to the durable store, so that a hit cannot lose it.",
    "Durable store": "Where results are safe from a hit: a bucket, or the on-demand nodes.",
    "Baseline": "The same program on on-demand nodes alone.",
    "Budget": "The baseline's expected cost plus a margin, which --delta sets. --sigma sets how "
    "surely a plan must stay within it. It guides the choice of a plan, and does not stop a run.",
    "Time limit": "Without a deadline, 95% of runs must end within twice the baseline's time, "
    "unless --primary names a number of on-demand nodes.",
    "Trace": "One simulated future of the spot market. An expected figure is the mean over many.",
}


def program_name(advice: Recommendation, commands: Commands) -> str:
    first, *others = advice.problem.template.outputs
    more = f" and {format_count(len(others), 'other output')}" if others else ""
    return commands.program_file or f"the program that computes {first}{more}"


def summary(advice: Recommendation) -> tuple[str, str]:
    """The page's first sentence, and the rest of its paragraph."""
    dollars, problem = dollars_of(advice), advice.problem
    first = (
        f"One run should cost {dollars(advice.expected_cost)} "
        f"and take {format_hours(advice.expected_hours)}."
    )
    rest = _with_spot(advice) if advice.spot else _without_spot(advice)
    costs, times = span(advice.cost_range, dollars), span(advice.hours_range, format_hours)
    if costs != dollars(advice.expected_cost):
        rest.append(f"Nine runs in ten cost {costs}, and take {times}.")
    rest.append(
        f"The budget is the baseline plus {100 * problem.delta:g}%, or {dollars(advice.budget)}, "
        f"and the chance of staying within it is {budget_chance(advice)}."
    )
    if problem.deadline_hours:
        rest.append(f"The deadline of {deadline(advice)} holds whatever the spot market does.")
    return first, " ".join(rest)


def _with_spot(advice: Recommendation) -> list[str]:
    beside = f", beside {advice.primary:,} on demand"
    if not advice.primary:
        beside = ", and a small on-demand machine that directs the work"
    return [
        _saving(advice),
        f"The plan rents {format_count(advice.transient, 'spot node')}{beside}. Spot nodes are "
        "machines that are cheap because the provider may take them back.",
        f"The chance of such a loss, called a hit, is {simulated_chance(advice, advice.p_hit)}. "
        "The run then redoes the lost work, and these figures allow for that.",
    ]


def _without_spot(advice: Recommendation) -> list[str]:
    if advice.examined:
        why = "no plan with them is cheaper, safe enough and in time"
    elif advice.clusters.most_transient:
        why = "their memory or their disks are too small"
    else:
        why = "the quotas leave no room for them"
    sentences = [
        f"The plan rents {format_count(advice.primary, 'ordinary on-demand machine')}. It takes no "
        f"spot machines, which the provider may take back, because {why}."
    ]
    if advice.expected_cost < advice.baseline.cost:
        return [_saving(advice), *sentences]
    return [*sentences, "So it is the same as the baseline, with which all plans are compared."]


def _saving(advice: Recommendation) -> str:
    change = f"{abs(advice.saving):.0%} {'less' if advice.saving >= 0 else 'more'} than"
    if change.startswith("0%"):
        change = "about the same as"
    return (
        f"That is {change} the baseline of {dollars_of(advice)(advice.baseline.cost)}, which "
        f"takes {format_hours(advice.baseline.hours)} on ordinary on-demand machines."
    )


def outcome_rows(advice: Recommendation) -> list[list[str]]:
    """Runs with a hit and without, if there are both. Their mean may be like neither."""
    runs, start_up = advice.outcomes, advice.problem.start_up_hours
    if not 0 < advice.p_hit < 1:
        return []
    return [
        ["Runs", "Chance", "Mean cost", "Mean time"],
        *(
            [
                name,
                format_chance(float(which.mean())),
                dollars_of(advice)(float(runs.cost[which].mean())),
                format_hours(start_up + float(runs.hours[which].mean())),
            ]
            for name, which in (("Without a hit", ~runs.was_hit), ("With a hit", runs.was_hit))
        ),
    ]


def alternatives_note(advice: Recommendation, rows: Sequence[Alternative]) -> str:
    """Why one that looks better was not recommended."""
    best = advice.recommended
    cheaper = [row for row in rows if row.expected_cost < (1 - WORTH_A_CHANGE) * best.expected_cost]
    safe = [
        row for row in cheaper if row.is_in_time and row.p_within_budget >= best.required_chance
    ]
    if not safe:
        return "Any that costs less takes too long, or is too risky." if cheaper else ""
    if not best.primary:
        return ""
    if all(row.name != "all-spot-restart" for row in safe):
        return (
            "One of them is cheaper than the recommended plan, but the search was held to "
            f"{format_count(best.primary, 'on-demand node')}. To change that, plan with --primary."
        )
    return (
        "One of them is cheaper than the recommended plan, and safe enough, but the search was "
        "held to plans with on-demand workers. To search without them, plan with --primary 0."
    )


def frontier_rows(advice: Recommendation, commands: Commands) -> list[list[str]]:
    dollars = dollars_of(advice)
    figures = "Expected cost", "Within budget", "Time", "95th percentile", "Mean of the worst 5%"
    rows = [["Plan", *figures, "To take it"]]
    for point in advice.frontier:
        name = plan_name(point.transient, point.bid, point.syncs)
        argument = commands.pick_argument(advice.grid_primary, point.transient, point.bid)
        rows.append(
            [
                f"{name} ({_verdict(advice, point)})",
                dollars(point.expected_cost),
                simulated_chance(advice, point.p_within_budget, bool(point.transient)),
                format_hours(point.expected_hours),
                dollars(point.cost_p95),
                dollars(point.cost_worst_5),
                argument if point.transient and not point.is_recommended else "",
            ]
        )
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]


def _verdict(advice: Recommendation, point: FrontierPoint) -> str:
    if point.is_recommended:
        return "recommended"
    if point.expected_cost > advice.recommended.expected_cost:
        return "safer, but dearer"
    return "too risky" if point.p_within_budget < advice.required_chance else "too near the limit"


def frontier_note(advice: Recommendation) -> str:
    points = advice.frontier
    if not advice.examined:
        return "No plan with spot nodes can run, so there is no risk to trade for a saving."
    if len(points) == 1:
        plans = "that the search tried"
        if advice.grid_primary:
            plans = f"with {format_count(advice.grid_primary, 'on-demand node')}"
        return (
            f"Among the plans {plans}, there is no trade-off to make. None was found that is in "
            "time and is clearly cheaper or safer than the recommended one."
        )
    text = (
        "In the table, each plan costs more than the one before it, and is more likely to keep "
        "the budget."
    )
    if points[0].is_recommended:
        return f"{text} The search found none that saves money by taking more risk."
    least = format_chance(advice.required_chance)
    return f"{text} That chance must be at least {least}, by more than the simulation's own error."


def hit_note(advice: Recommendation) -> str:
    """Which plan the chart of hits shows, if not the recommended one."""
    if advice.spot or not (plan := advice.examined):
        return ""
    primary = plan.workload.size.primary
    nodes = format_count(plan.cell.transient, "spot node")
    if bid := plan.cell.stated_bid:
        nodes += f" at a bid of {format_dollars(bid)}"
    workers = format_count(primary, "on-demand worker") if primary else "no on-demand worker"
    text = (
        f"This chart is of a plan that was ruled out: {nodes} and {workers}, for an expected "
        f"{dollars_of(advice)(plan.outcomes.expected_cost)}. The search found none cheaper with "
        f"spot nodes and {workers}."
    )
    return text if advice.has_bidding else f"{text} The map's other rows may have cheaper ones."


def what_ifs_note(advice: Recommendation) -> str:
    """Why more hits can seem to do good."""
    if not advice.spot:
        return ""
    problem, chance = advice.problem, advice.p_within_budget
    traces = min(problem.simulations, MAX_SIMULATIONS)
    # Two standard errors of the difference between the two simulations.
    spread = 2 * math.sqrt(1 / traces + 1 / problem.simulations)
    dollars = dollars_of(advice)(spread * float(advice.outcomes.cost.std()))
    points = 100 * spread * math.sqrt(max(chance * (1 - chance), 1 / traces))
    text = (
        f"A row can look better than the plan itself. It is simulated on {traces:,} other traces, "
        f"so a difference of up to {dollars}, or {points:.1f} points of chance, may be luck."
    )
    if not problem.one_bid:
        text += " To double the hits, the market runs twice as fast, so lost nodes return sooner."
    if getattr(problem.billing, "waived_hours", 0) or isinstance(problem.billing, Hourly):
        text += (
            " The provider also waives some of the bill of a node that it takes back, so more "
            "hits can really cost less."
        )
    return text
