"""What a recommendation's figures rest on, in plain words."""

from cumulon.optimizer.markets.market import Traits
from cumulon.optimizer.model.error import P95_DEVIATIONS, error_factors
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.plans.physical.store_policy import DEFAULT_POLICY
from cumulon.plans.resources import Machine
from cumulon.reports.wording import dollars_of, eased_limit, format_chance
from cumulon.tiles.units import format_bytes, format_count, format_flops, format_hours


def chief_assumptions(advice: Recommendation) -> list[str]:
    """Those that a reader should know before renting anything."""
    problem = advice.problem
    scope = _speeds(advice), *_deadline_scope(advice), bill_scope(advice)
    market = [problem.market.description] if advice.spot else []
    return [*problem.assumptions, *market, *scope]


def all_assumptions(advice: Recommendation) -> list[tuple[str, str]]:
    problem = advice.problem
    profiles = dict.fromkeys([*advice.workload.machines, advice.baseline_option.machine])
    ruled_out = "" if advice.spot else ", for the plans with spot nodes that were ruled out"
    return [
        (
            "Figures",
            f"Simulated, on {problem.simulations:,} traces of the market (seed {problem.seed}) "
            f"that the search had not seen. A chance near {format_chance(problem.sigma)} has a "
            f"standard error of {100 * problem.chance_error:.1f} points.",
        ),
        (
            "Budget",
            f"{dollars_of(advice)(advice.budget)}, which is {100 * problem.delta:g}% over the "
            f"baseline, to be kept with probability {problem.sigma:g}.{eased_limit(advice)}",
        ),
        *([("Prices", " ".join(problem.assumptions))] if problem.assumptions else []),
        *(("Machine", _machine(profile)) for profile in profiles),
        (f"Market{ruled_out}", problem.market.description),
        ("Billing", problem.billing.description),
        (f"A hit{ruled_out}", _after_a_hit(advice)),
        ("Times", _speeds(advice)),
        *(("Deadline", text) for text in _deadline_scope(advice)),
        ("Store", _store(advice)),
        ("The bill", bill_scope(advice)),
    ]


def _speeds(advice: Recommendation) -> str:
    workload = advice.workload
    kinds = dict.fromkeys(f"the profile of {m.name} is {m.provenance}" for m in workload.machines)
    text = f"Times come from a model, and {' and '.join(kinds)}."
    if workload.model_error:
        low, high = (error_factors(workload.model_error, n * P95_DEVIATIONS) for n in (-1, 1))
        return f"{text} The ranges allow for work that takes {low:.2g} to {high:.2g} times as long."
    if spread := workload.time_spread:
        return f"{text} Tasks vary, so a run's time has a standard deviation of {spread:.1%}."
    return f"{text} The times are taken as certain."


def _deadline_scope(advice: Recommendation) -> list[str]:
    """A sentence, if some loop may go on for longer than the deadline allows for."""
    conditions = dict.fromkeys(
        f"the loop at {loop.origin} ends within {format_count(loop.deadline_iter, 'iteration')}"
        for loop in advice.problem.template.loops
        if loop.deadline_iter < loop.max_iter
    )
    if not (conditions and advice.problem.deadline_hours):
        return []
    return [
        f"The deadline holds if {' and '.join(conditions)}. That depends on the data. A run that "
        "needs more is planned again and still finishes, but it may be late."
    ]


def bill_scope(advice: Recommendation) -> str:
    problem, start_up_hours = advice.problem, advice.problem.start_up_hours
    left_out = [] if start_up_hours else ["the first start-up"]
    if Traits.of(problem.market).follows_paper and not advice.workload.uses_bucket:
        left_out.append("loading inputs and saving outputs")
    if not Traits.of(problem.market).has_extras:
        left_out += ["disks", "addresses", "data transfer"]
    text = "Costs are simulated, in US dollars for one run."
    if left_out:
        return f"{text} They leave out {', '.join(left_out)} and tax."
    files = (
        "Inputs are taken to be in a bucket in the nodes' region, and the outputs to stay there."
    )
    if problem.downloads_outputs:
        files = (
            "The outputs come back to this computer. Its files are taken to move as fast as a "
            "bucket's."
        )
    start_up = format_hours(start_up_hours)
    return f"{text} They include {start_up} for the nodes to start, and no tax. {files}"


def _machine(machine: Machine) -> str:
    return (
        f"{machine.name}, {machine.provenance}: {format_count(machine.slots, 'slot')}, "
        f"{format_flops(machine.flops_per_second)}/s, "
        f"{machine.network_bytes_per_second / 1e6:.0f} MB/s of network. {machine.description}"
    )


def _store(advice: Recommendation) -> str:
    policy, workload = advice.problem.policy, advice.workload
    sentences = []
    if not (workload.uses_bucket or advice.spot):
        sentences.append("The on-demand nodes hold the inputs and the results.")
    elif not workload.uses_bucket:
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
