"""A recommendation in plain words, the same in the terminal and on the page."""

from cumulon.optimizer.recommendation import Recommendation
from cumulon.tiles.units import format_count, format_dollars, format_hours

LEFT_OUT = (
    "Costs are US dollars of machine time for one run. They leave out start-up, loading inputs and "
    "saving outputs, storage, data transfer and tax."
)


def format_chance(probability: float) -> str:
    """Never rounded to certainty or to nothing."""
    if 0.999 < probability < 1:
        return ">99.9%"
    if 0 < probability < 0.001:
        return "<0.1%"
    return f"{probability:.1%}".replace(".0%", "%")


def _simulated_chance(advice: Recommendation, probability: float) -> str:
    """What never happened in the simulation is rare, not impossible."""
    finest = 1 / advice.problem.simulations if advice.spot else 0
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
    on_demand = (
        f"Request {format_count(advice.primary, f'on-demand {advice.machine} node')} at "
        f"{format_dollars(advice.problem.machine.on_demand_price)} an hour each"
    )
    if advice.bid is None:
        return f"{on_demand}."
    return (
        f"{on_demand}, and {format_count(advice.transient, 'spot node')} with a bid of "
        f"{format_dollars(advice.bid)} (from a price of "
        f"{format_dollars(advice.problem.market.start_price)}). "
        + _syncs(advice.syncs, advice.sync_every)
    )


def comparison(advice: Recommendation) -> list[tuple[str, str, str]]:
    """Rows of (what, the baseline's, the recommendation's)."""
    baseline = advice.baseline
    cost, hours = format_dollars(baseline.cost), format_hours(baseline.hours)
    return [
        (
            "On-demand + spot nodes",
            f"{advice.primary} + 0",
            f"{advice.primary} + {advice.transient}",
        ),
        ("Expected total cost", cost, format_dollars(advice.expected_cost)),
        ("Total cost, 95th percentile", cost, format_dollars(advice.cost_p95)),
        ("Expected time", hours, format_hours(advice.expected_hours)),
        ("Time, 95th percentile", hours, format_hours(advice.hours_p95)),
        (
            "Chance of staying within budget",
            "100%",
            _simulated_chance(advice, advice.p_within_budget),
        ),
        (
            "Chance of losing the spot nodes",
            "-",
            _simulated_chance(advice, advice.p_hit) if advice.spot else "-",
        ),
    ]


def assumptions(advice: Recommendation) -> list[tuple[str, str]]:
    problem, machine = advice.problem, advice.problem.machine
    sigma = problem.sigma
    error = problem.chance_error
    return [
        (
            "Figures",
            f"Simulated. The search used {problem.simulations:,} price traces (seed "
            f"{problem.seed}); the recommendation's figures come from as many fresh ones. A chance "
            f"near {format_chance(sigma)} has a standard error of {100 * error:.1f} points.",
        ),
        (
            "Budget",
            f"{format_dollars(advice.budget)}, which is {100 * problem.delta:g}% over the "
            f"baseline, to be kept with probability {sigma:g}.",
        ),
        (
            "Machine",
            f"{machine.name}: {format_count(machine.slots, 'slot')}, "
            f"{machine.flops_per_second / 1e9:.3g} GFLOP/s, "
            f"{machine.network_bytes_per_second / 1e6:.0f} MB/s of network. {machine.description}",
        ),
        ("Market", problem.market.description),
        ("Billing", problem.billing.description),
        (
            "A hit",
            "When the price passes the bid, all spot nodes are lost at once. The on-demand nodes "
            "recompute what is still needed and finish alone; there is no second bid.",
        ),
        (
            "Times",
            "Job times come from a model and are taken as certain. Inputs start on the on-demand "
            "nodes, and outputs are copied there before the spot nodes are released.",
        ),
        ("Left out", LEFT_OUT),
    ]


def _syncs(numbers: list[int], every: dict[int, int]) -> str:
    jobs = [f"{n} (every {every[n]:,} iterations)" if n in every else str(n) for n in numbers]
    if not jobs:
        return "No sync is worth its time."
    if len(jobs) == 1:
        return f"Sync after job {jobs[0]}."
    return f"Sync after jobs {', '.join(jobs[:-1])} and {jobs[-1]}."
