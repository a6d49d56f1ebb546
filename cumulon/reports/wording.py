"""A recommendation in plain words, the same in the terminal and on the page."""

from collections.abc import Iterable

import numpy as np

from cumulon.optimizer.markets.market import Traits
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.search.sensitivity import WhatIf
from cumulon.plans.disks import USUAL_DISK_GB
from cumulon.plans.physical.store_policy import DEFAULT_POLICY
from cumulon.plans.resources import Machine
from cumulon.tiles.units import format_bytes, format_count, format_dollars, format_hours

MAX_LISTED_SYNCS = 16


def format_chance(probability: float) -> str:
    """Never rounded to certainty or to nothing."""
    if 0.999 < probability < 1:
        return ">99.9%"
    if 0 < probability < 0.001:
        return "<0.1%"
    return f"{probability:.1%}".replace(".0%", "%")


def _simulated_chance(advice: Recommendation, probability: float) -> str:
    """What never happened in the simulation is rare, not impossible."""
    finest = 1 / advice.problem.simulations if advice.spot or probability < 1 else 0
    return format_chance(min(max(probability, finest), 1 - finest))


def headline(advice: Recommendation) -> str:
    budget = format_dollars(advice.budget)
    chance = _simulated_chance(advice, advice.p_within_budget)
    if not advice.spot:
        return (
            f"Take no spot nodes: the baseline of {format_dollars(advice.baseline.cost)} is best."
        )
    return (
        f"Expect to pay {format_dollars(advice.expected_cost)} instead of "
        f"{format_dollars(advice.baseline.cost)}, a saving of {advice.saving:.0%}. The chance of "
        f"staying within the budget of {budget} is {chance}."
    )


def request(advice: Recommendation) -> str:
    sentences = [_nodes(advice)]
    if advice.store == "bucket":
        sentences.append("A bucket is the durable store.")
    if advice.spot:
        sentences.append(_syncs(advice.syncs, advice.sync_every))
    if advice.spot and not advice.one_bid:
        sentences.append(f"Replace lost spot nodes{' while that pays' if advice.primary else ''}.")
    if advice.reserve:
        limit = "the deadline" if advice.problem.deadline_hours else "the time limit"
        reserve = format_count(advice.reserve, "on-demand node")
        sentences.append(f"If {limit} is at risk, add {reserve}.")
    if advice.disk_gb > USUAL_DISK_GB:
        sentences.append(f"Each node needs a disk of {advice.disk_gb:,} GB.")
    return " ".join(sentences)


def _nodes(advice: Recommendation) -> str:
    steady = advice.pools.steady
    price = format_dollars(steady.machine.on_demand_price)
    on_demand = format_count(steady.count, f"on-demand {steady.machine.name} node")
    on_demand += f" at {price} an hour {'each' if advice.primary else 'for the scheduler'}"
    cores = ""
    if advice.profile not in advice.problem.machines:
        cores = f", using only {format_count(advice.slots, 'core')} of each"
    if not advice.spot:
        return f"Request {on_demand}{cores}."
    is_same = advice.transient_machine == steady.machine.name
    kind = "spot node" if is_same else f"{advice.transient_machine} spot node"
    spot = format_count(advice.transient, kind)
    price = format_dollars(advice.problem.market.start_price)
    if advice.bid is None:
        spot += f" at {price}"
    else:
        spot += f" with a bid of {format_dollars(advice.bid)} (the price is now {price})"
    if not advice.primary:
        return f"Request {spot}{cores}, and {on_demand}."
    delay = f", {format_hours(advice.delay_hours)} after the start," if advice.delay_hours else ""
    return f"Request {on_demand}{cores}, and{delay} {spot}."


def left_out(advice: Recommendation) -> str:
    items = [] if advice.workload.start_up_hours else ["the first start-up"]
    if not advice.workload.transfers.outputs.requests:
        items.append("loading inputs and saving outputs")
    items += ["disks", "addresses", "data transfer"]
    return f"Costs are US dollars for one run. They leave out {', '.join(items)} and tax."


def axes_name(advice: Recommendation) -> str:
    return "bid and number of spot nodes" if advice.has_bidding else "on-demand and spot nodes"


def comparison(advice: Recommendation) -> list[tuple[str, str, str]]:
    """Rows of a figure's name, its value for the baseline, and for the recommendation."""
    baseline, alone, dollars = advice.baseline, advice.baseline_outcomes, format_dollars
    cost, chance = dollars(advice.expected_cost), _simulated_chance(advice, advice.p_within_budget)
    if advice.spot:
        cost += f" \N{PLUS-MINUS SIGN} {dollars(float(f'{advice.expected_cost_error:.1g}'))}"
        if error := round(100 * advice.p_within_budget_error, 1):
            chance += f" \N{PLUS-MINUS SIGN} {error}%"
    p_hit = _simulated_chance(advice, advice.p_hit) if advice.spot else "-"
    bucket_cost, bucket_rows = float(np.mean(alone.bucket_cost)), []
    if bucket_cost or advice.bucket_cost:
        costs = dollars(bucket_cost), dollars(advice.bucket_cost)
        bucket_rows.append(("  of requests and storage", *costs))
    rows = [
        (
            "On-demand + spot nodes",
            f"{baseline.primary} + 0",
            f"{advice.primary} + {advice.transient}",
        ),
        ("Expected total cost", dollars(baseline.cost), cost),
        (
            "  of on-demand nodes",
            dollars(baseline.cost - bucket_cost),
            dollars(advice.on_demand_cost),
        ),
        ("  of spot nodes", "-", dollars(advice.spot_cost) if advice.spot else "-"),
        *bucket_rows,
        ("Total cost, 95th percentile", dollars(alone.cost_p95), dollars(advice.cost_p95)),
        (
            "Total cost, mean of the worst 5%",
            dollars(alone.cost_worst_5),
            dollars(advice.cost_worst_5),
        ),
        ("Expected time", format_hours(baseline.hours), format_hours(advice.expected_hours)),
        ("Time, 95th percentile", format_hours(alone.hours_p95), format_hours(advice.hours_p95)),
        (
            "Chance of staying within budget",
            format_chance(alone.chance_within(advice.budget)),
            chance,
        ),
        ("Chance of losing spot nodes", "-", p_hit),
    ]
    if "bucket" in advice.problem.stores:
        rows.insert(1, ("Durable store", baseline.store, advice.store))
    if limit_hours := advice.problem.time_limit_hours:
        rows.insert(-2, ("Time limit, for 95% of runs", "-", format_hours(limit_hours)))
    if deadline := advice.problem.deadline_hours:
        limit = format_hours(deadline)
        rows.insert(-2, ("Deadline, met through any hit", limit, limit))
        if start_up := advice.problem.start_up_hours:
            rows.insert(-2, ("  of which start-up", format_hours(start_up), format_hours(start_up)))
    if advice.spot and not advice.one_bid:
        rows.append(("Losses in a run, on average", "-", f"{advice.expected_hits:.2f}"))
    if advice.reserve:
        rows.append(
            ("Chance of adding on-demand nodes", "-", _simulated_chance(advice, advice.p_reserve))
        )
    return rows


def provenance(advice: Recommendation) -> str:
    profiles = advice.profile, advice.transient_profile
    kinds = "; ".join(dict.fromkeys(f"the profile of {p.name} is {p.provenance}" for p in profiles))
    error = " \N{PLUS-MINUS SIGN} is the simulation's standard error." if advice.spot else ""
    return f"Costs are simulated; {kinds}.{error}"


FRONTIER_COLUMNS = (
    "Plan",
    "Expected cost",
    "Chance of an overrun",
    "95th percentile",
    "Mean of the worst 5%",
)


def frontier(advice: Recommendation) -> list[list[str]]:
    chosen = advice.transient, advice.bid, advice.syncs
    return [
        [
            plan_name(point.transient, point.bid, point.syncs)
            + (" (recommended)" if point[:3] == chosen else ""),
            format_dollars(point.expected_cost),
            format_chance(1 - point.p_within_budget),
            format_dollars(point.cost_p95),
            format_dollars(point.cost_worst_5),
        ]
        for point in advice.frontier
    ]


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
        return format_dollars(dollars) + ("" if meets_deadline else ", may be late")

    return [
        [
            row.change,
            cost(row.baseline_cost, row.baseline_meets_deadline),
            cost(row.expected_cost, row.meets_deadline),
            _simulated_chance(advice, row.p_within_budget),
            plan_name(row.transient, row.bid, row.syncs),
            cost(row.best_expected_cost, row.best_meets_deadline),
        ]
        for row in rows
    ]


def plan_name(transient: int, bid: float | None, syncs: list[int]) -> str:
    if not transient:
        return "No spot nodes"
    terms = "spot" if bid is None else f"at {format_dollars(bid)}"
    return f"{transient:,} {terms}, {format_count(len(syncs), 'sync')}"


def _machine(machine: Machine) -> str:
    return (
        f"{machine.name}, {machine.provenance}: {format_count(machine.slots, 'slot')}, "
        f"{machine.flops_per_second / 1e9:.3g} GFLOP/s, "
        f"{machine.network_bytes_per_second / 1e6:.0f} MB/s of network. {machine.description}"
    )


def assumptions(advice: Recommendation) -> list[tuple[str, str]]:
    problem, spread = advice.problem, advice.workload.time_spread
    sigma = problem.sigma
    error = problem.chance_error
    profiles = dict.fromkeys([advice.profile, advice.transient_profile])
    variation = (
        f"Tasks vary, so a run's time has a standard deviation of {spread:.1%}."
        if spread
        else "They are taken as certain."
    )
    return [
        (
            "Figures",
            f"Simulated, on {problem.simulations:,} traces of the market (seed {problem.seed}) "
            "that the search had not seen. A chance "
            f"near {format_chance(sigma)} has a standard error of {100 * error:.1f} points.",
        ),
        (
            "Budget",
            f"{format_dollars(advice.budget)}, which is {100 * problem.delta:g}% over the "
            f"baseline, to be kept with probability {sigma:g}.",
        ),
        *(("Machine", _machine(profile)) for profile in profiles),
        ("Market", problem.market.description),
        ("Billing", problem.billing.description),
        ("A hit", _after_a_hit(advice)),
        ("Times", f"Job times come from a model. {variation}"),
        ("Store", _store(advice)),
        ("Left out", left_out(advice)),
    ]


def _store(advice: Recommendation) -> str:
    policy, workload = advice.problem.policy, advice.workload
    sentences = []
    if not workload.uses_bucket:
        sentences.append(
            "The on-demand nodes hold the inputs and the synced tiles. Outputs are copied there "
            "before the spot nodes are released."
        )
    if policy.io != DEFAULT_POLICY.io:
        sentences.append(f"The I/O policy is {policy.io}.")
    if policy.storage_primaries:
        sentences.append("Beside spot nodes, the on-demand nodes only store.")
    if advice.store_requests:
        held = (
            "inputs, synced tiles and outputs" if workload.uses_bucket else "input and output files"
        )
        speed = advice.transient_profile.bucket_speed.node_bytes_per_second
        sentences.append(
            f"A bucket in the same region holds the {held}, at S3's prices and "
            f"{speed / 1e6:.0f} MB/s for each node. A run without a hit makes about "
            f"{format_count(advice.store_requests, 'request')}, reads "
            f"{format_bytes(advice.bytes_from_store)} and writes "
            f"{format_bytes(advice.bytes_to_store)}."
        )
    return " ".join(sentences)


def _after_a_hit(advice: Recommendation) -> str:
    text = "After any loss, the nodes that are left recompute what is still needed"
    if advice.has_bidding:
        text = f"When the price passes the bid, all spot nodes are lost. {text}"
    if advice.one_bid:
        return f"{text} and finish alone; there is no second bid."
    boot = format_hours(Traits.of(advice.problem.market).boot_hours)
    if not advice.primary:
        return (
            f"{text}. If none is left, the run waits for spot nodes, or takes on-demand nodes when "
            f"time runs short, and goes on from the bucket. New nodes are billed while they boot "
            f"({boot})."
        )
    return (
        f"{text}. Spot nodes are taken again when they are available and are expected to pay. New "
        f"nodes are billed while they boot ({boot}) and reload the inputs."
    )


def _syncs(numbers: list[int], every: dict[int, int]) -> str:
    jobs = [f"{n} (every {every[n]:,} iterations)" if n in every else str(n) for n in numbers]
    if not jobs:
        return "No sync is worth its time."
    if len(jobs) > MAX_LISTED_SYNCS:
        return f"Sync {len(jobs):,} times, from job {jobs[0]} to job {jobs[-1]}."
    if len(jobs) == 1:
        return f"Sync after job {jobs[0]}."
    return f"Sync after jobs {', '.join(jobs[:-1])} and {jobs[-1]}."
