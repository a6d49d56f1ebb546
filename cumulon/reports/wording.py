"""A recommendation in plain words, the same in the terminal and on the page."""

from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial

from cumulon.optimizer.search.alternatives import Alternative
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.search.sensitivity import WhatIf
from cumulon.optimizer.simulation.outcomes import likely_range
from cumulon.plans.disks import MIB, USUAL_DISK_BYTES_PER_SECOND, USUAL_DISK_GB
from cumulon.tiles.units import format_count, format_dollars, format_hours

MAX_LISTED_SYNCS = 16
LEAST_LIMITING_SHARE = 0.1

Row = tuple[str, str, str]


def format_chance(probability: float) -> str:
    """Never rounded to certainty or to nothing."""
    if 0.999 < probability < 1:
        return ">99.9%"
    if 0 < probability < 0.001:
        return "<0.1%"
    return f"{probability:.1%}".replace(".0%", "%")


def simulated_chance(advice: Recommendation, probability: float, has_spot: bool = True) -> str:
    """What never happened in the simulation of spot nodes is rare, not impossible."""
    finest = max(1 / advice.problem.simulations, 0.001)
    if has_spot and probability in (0, 1):
        return f">{format_chance(1 - finest)}" if probability else f"<{format_chance(finest)}"
    return format_chance(probability)


def dollars_of(advice: Recommendation) -> Callable[[float], str]:
    """Formats every cost of this advice with the same decimal places."""
    return partial(format_dollars, total=advice.recommended.expected_cost)


def budget_chance(advice: Recommendation) -> str:
    return simulated_chance(advice, advice.p_within_budget, bool(advice.spot))


def eased_limit(advice: Recommendation) -> str:
    """A sentence that begins with a space, if plans were held to less than `sigma`."""
    if advice.required_chance >= advice.problem.sigma:
        return ""
    return (
        f" No plan keeps the budget in {format_chance(advice.problem.sigma)} of runs, so "
        f"{format_chance(advice.required_chance)} is required instead, as on-demand nodes achieve."
    )


def headline(advice: Recommendation) -> str:
    dollars = dollars_of(advice)
    cost, likely = dollars(advice.expected_cost), span(advice.cost_range, dollars)
    ranged = "" if likely == cost else f" Nine runs in ten cost {likely}."
    if not advice.spot:
        if advice.expected_cost < advice.baseline.cost:
            return f"Take no spot nodes, and expect to pay {cost}.{ranged}"
        return f"Take no spot nodes, and expect to pay {cost}, which is the baseline.{ranged}"
    change = f"a saving of {advice.saving:.0%}"
    if advice.saving < 0:
        change = f"which is {-advice.saving:.0%} more"
    return (
        f"Expect to pay {cost} instead of {dollars(advice.baseline.cost)}, {change}.{ranged} The "
        f"chance of staying within the budget of {dollars(advice.budget)} is "
        f"{budget_chance(advice)}."
    )


def request(advice: Recommendation) -> str:
    sentences = [_nodes(advice)]
    if advice.store == "bucket":
        sentences.append("A bucket is the durable store.")
    if advice.spot:
        sentences.append(_syncs(advice.syncs, advice.sync_every))
    if advice.spot and not advice.one_bid:
        when = " while that pays" if advice.primary else ""
        if price := advice.spot.provisioning and advice.spot.provisioning.take_price:
            when = f" once the price is back at {format_dollars(price)} or less"
        sentences.append(f"Replace lost spot nodes{when}.")
    if len(advice.pools) > 1:
        sentences.append(_pools(advice.pools))
    if advice.reserve:
        risk = "the deadline is at risk" if advice.problem.deadline_hours else "they stay away"
        sentences.append(f"If {risk}, add {format_count(advice.reserve, 'on-demand node')}.")
    is_fast = advice.disk_mib_per_second * MIB > USUAL_DISK_BYTES_PER_SECOND
    if is_fast or advice.disk_gb > USUAL_DISK_GB:
        speed = f", at {advice.disk_mib_per_second} MiB/s" if is_fast else ""
        sentences.append(f"Each node needs a disk of {advice.disk_gb:,} GB{speed}.")
    return " ".join(sentences)


def _pools(pools: list[dict[str, str]]) -> str:
    (first, *zones), (_, *types) = (
        dict.fromkeys(pool[key] for pool in pools) for key in ("zone", "machine")
    )
    options = [f"take {_either(types)}"] if types else []
    options += [f"move to {_either(zones)}"] if zones else []
    return f"If {first or 'their pool'} runs out of them, {', or '.join(options)}."


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _nodes(advice: Recommendation) -> str:
    steady = advice.node_pools.steady
    price = format_dollars(steady.machine.on_demand_price)
    on_demand = format_count(steady.count, f"on-demand {steady.machine.name} node")
    on_demand += f" at {price} an hour"
    if advice.primary != 1:
        on_demand += " each" if advice.primary else " for the scheduler"
    cores = ""
    if advice.slots < (advice.profile.vcpus or 0):
        cores = f", using only {format_count(advice.slots, 'core')} of each"
    if not advice.spot:
        return f"Request {on_demand}{cores}."
    is_same = advice.transient_machine == steady.machine.name
    kind = "spot node" if is_same else f"{advice.transient_machine} spot node"
    spot = format_count(advice.transient, kind)
    price = format_dollars(advice.problem.market.start_price)
    if advice.bid is None:
        spot += f" at {price} an hour{' each' if advice.transient > 1 else ''}"
    else:
        spot += f" with a bid of {format_dollars(advice.bid)} (the price is now {price})"
    if not advice.primary:
        return f"Request {spot}{cores}, and {on_demand}."
    delay = f", {format_hours(advice.delay_hours)} after the start," if advice.delay_hours else ""
    return f"Request {on_demand}{cores}, and{delay} {spot}."


def axes_name(advice: Recommendation) -> str:
    return "bid and number of spot nodes" if advice.has_bidding else "on-demand and spot nodes"


BILL_ITEMS = {
    "on_demand": "on-demand nodes",
    "spot": "spot nodes",
    "disks": "disks",
    "addresses": "internet addresses",
    "requests": "bucket requests",
    "storage": "bucket storage",
    "transfer": "data transfer",
}


def span(ends: tuple[float, float], format: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys(map(format, ends)))


def comparison_columns(advice: Recommendation) -> tuple[str, str, str]:
    return "", "Baseline", "Picked" if advice.picked_from else "Recommended"


def comparison(advice: Recommendation) -> list[Row]:
    """Rows of a figure's name, its value for the baseline, and for the recommendation."""
    return [*cluster_rows(advice), *bill_rows(advice), *risk_rows(advice)]


def cluster_rows(advice: Recommendation) -> list[Row]:
    baseline, nodes = advice.baseline, f"{advice.primary} + {advice.transient}"
    rows = [("Workers, on-demand + spot", f"{baseline.primary} + 0", nodes)]
    if not advice.primary:
        rows.append(
            ("On-demand node for the scheduler", "-", advice.node_pools.steady.machine.name)
        )
    if "bucket" in advice.problem.stores:
        rows.append(("Durable store", baseline.store, advice.store))
    if baseline.machine != advice.machine:
        rows.insert(0, ("Machine type", baseline.machine, advice.machine))
    return rows


def bill_rows(advice: Recommendation) -> list[Row]:
    baseline, dollars = advice.baseline, dollars_of(advice)
    items = {name: (baseline.bill[key], advice.bill[key]) for key, name in BILL_ITEMS.items()}
    return [
        ("Expected total cost", dollars(baseline.cost), dollars(advice.expected_cost)),
        *(
            (f"  of {name}", dollars(theirs) if theirs else "-", dollars(ours) if ours else "-")
            for name, (theirs, ours) in items.items()
            if theirs or ours
        ),
    ]


def risk_rows(advice: Recommendation) -> list[Row]:
    alone, dollars = advice.baseline_outcomes, dollars_of(advice)
    start_up = advice.problem.start_up_hours
    rows = [
        (
            "Total cost, in 90% of runs",
            span(likely_range(alone.cost), dollars),
            span(advice.cost_range, dollars),
        ),
        (
            "Total cost, mean of the worst 5%",
            dollars(alone.cost_worst_5),
            dollars(advice.cost_worst_5),
        ),
        ("Expected time", format_hours(advice.baseline.hours), format_hours(advice.expected_hours)),
        (
            "Time, in 90% of runs",
            span(likely_range(start_up + alone.hours), format_hours),
            span(advice.hours_range, format_hours),
        ),
    ]
    if limit_hours := advice.problem.time_limit_hours:
        rows.append(("Time limit, for 95% of runs", "-", format_hours(start_up + limit_hours)))
    if advice.problem.deadline_hours:
        rows.append(("Deadline, met through any hit", deadline(advice), deadline(advice)))
    p_hit = simulated_chance(advice, advice.p_hit) if advice.spot else "-"
    rows += [
        (
            "Chance of staying within budget",
            format_chance(alone.chance_within(advice.budget)),
            budget_chance(advice),
        ),
        ("Chance of losing spot nodes", "-", p_hit),
    ]
    if advice.spot and not advice.one_bid:
        hits = f"{advice.expected_hits:.2f}" if advice.expected_hits >= 0.01 else "<0.01"
        rows.append(("Losses in a run, on average", "-", hits))
    if advice.reserve:
        rows.append(
            ("Chance of adding on-demand nodes", "-", simulated_chance(advice, advice.p_reserve))
        )
    return rows


def deadline(advice: Recommendation) -> str:
    if at := advice.problem.deadline_at:
        return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M}"
    return format_hours(advice.problem.deadline_hours or 0)


_RESOURCES = {
    "cpu": "CPU speed",
    "memory": "memory",
    "disk": "disk speed",
    "network": "network speed between nodes",
    "store": "speed to the bucket",
}


def limit(advice: Recommendation) -> str:
    resource, share = _RESOURCES[advice.bottleneck], advice.limit.saved_share
    text = f"The work is limited by {resource}: twice as much would cut its time by {share:.0%}."
    if share < LEAST_LIMITING_SHARE:
        text = (
            f"No one resource limits the work. Twice the {resource} helps most, and would shorten "
            f"it by {share:.0%}."
        )
    if advice.problem.start_up_hours > advice.expected_hours / 2:
        text += " Most of the time and the bill go to starting the nodes."
    return text


ALTERNATIVE_COLUMNS = "Alternative", "Nodes", "Expected cost", "Time", "Within budget"
_ALTERNATIVES = {
    "on-demand": "All on demand",
    "one-machine": "One machine",
    "all-spot-restart": "All spot, restarting",
}


def alternatives(advice: Recommendation, rows: Iterable[Alternative]) -> list[list[str]]:
    return [
        [
            _ALTERNATIVES[row.name],
            f"{row.nodes:,} {row.machine}",
            dollars_of(advice)(row.expected_cost),
            format_hours(row.expected_hours)
            + _lateness(advice, row.is_in_time, row.expected_hours),
            simulated_chance(advice, row.p_within_budget, row.name == "all-spot-restart"),
        ]
        for row in rows
    ]


def _lateness(advice: Recommendation, is_in_time: bool, expected_hours: float = 0) -> str:
    if is_in_time:
        return ""
    if not (deadline_hours := advice.problem.deadline_hours):
        return ", too slow"
    return ", late" if expected_hours > deadline_hours else ", may be late"


WHAT_IF_COLUMNS = (
    "What if",
    "Baseline",
    "This plan",
    "Within budget",
    "Best plan then",
    "Its cost",
)


def what_ifs(advice: Recommendation, rows: Iterable[WhatIf]) -> list[list[str]]:
    def cost(dollars: float, meets_deadline: bool) -> str:
        return dollars_of(advice)(dollars) + _lateness(advice, meets_deadline)

    return [
        [
            row.change,
            cost(row.baseline_cost, row.baseline_meets_deadline),
            cost(row.expected_cost, row.meets_deadline),
            simulated_chance(advice, row.p_within_budget, bool(advice.spot)),
            plan_name(row.transient, row.bid, row.syncs),
            cost(row.best_expected_cost, row.best_meets_deadline),
        ]
        for row in rows
    ]


def plan_name(transient: int, bid: float | None, syncs: list[int]) -> str:
    if not transient:
        return "No spot nodes"
    terms = "spot" if bid is None else f"spot, bid {format_dollars(bid)}"
    return f"{transient:,} {terms}, {format_count(len(syncs), 'sync')}"


def _syncs(numbers: list[int], every: dict[int, int]) -> str:
    jobs = [f"{n} (every {every[n]:,} iterations)" if n in every else str(n) for n in numbers]
    if not jobs:
        return "No sync is worth its time."
    if len(jobs) > MAX_LISTED_SYNCS:
        return f"Sync {len(jobs):,} times, from job {jobs[0]} to job {jobs[-1]}."
    if len(jobs) == 1:
        return f"Sync after job {jobs[0]}."
    return f"Sync after jobs {', '.join(jobs[:-1])} and {jobs[-1]}."
