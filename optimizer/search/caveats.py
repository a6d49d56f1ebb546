"""What a recommendation may not be trusted for."""

from cumulon.optimizer.markets.market import Market, Overlay, Traits, market_cautions
from cumulon.optimizer.markets.recorded import HistoryMarket
from cumulon.optimizer.model.error import MODEL_ERRORS
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.search.grid_search import GridSearch
from cumulon.optimizer.search.partitioning import about_partitioning
from cumulon.optimizer.simulation.outcomes import Outcomes
from cumulon.plans.lowering.jobs import Gathered
from cumulon.plans.lowering.template import LoopBlock, Template
from cumulon.plans.operators.products import Product
from cumulon.plans.physical.input_access import local_inputs
from cumulon.tiles.units import (
    SECONDS_PER_HOUR,
    format_bytes,
    format_count,
    format_dollars,
    format_hours,
)

SHORT_RUN_HOURS = 1 / 6
MAX_LISTED_LOOPS = 2
LINK_MBIT_PER_SECOND = 100
"""Of the user's computer, as an example."""
LINK_SHARE_WORTH_TELLING, LINK_HOURS_WORTH_TELLING = 0.1, 1 / 60


def cautions(
    search: GridSearch, outcomes: Outcomes, workload: Workload, budget: float | None = None
) -> list[str]:
    """Give the `budget` if the plan is the best that the search found for it."""
    expected_hours = float(outcomes.hours.mean())
    problem, machine = search.problem, search.clusters.transient_machine
    found = list(problem.notes)
    if budget is not None and (chance := outcomes.chance_within(budget)) < problem.sigma:
        can_measure = workload.model_error > MODEL_ERRORS["measured"]
        found.append(
            f"Run times are uncertain, so no plan keeps the budget with probability "
            f"{problem.sigma:g}. This one does with {chance:.2f}. Allow a larger delta"
            + (", or measure the machine with cumulon calibrate." if can_measure else ".")
        )
    traded = Traits.of(problem.market).instance_type
    if traded and traded.lower() != machine.name.lower():
        found.append(f"The spot market is that of {traded}, but the machine is {machine.name}.")
    if (primary := search.clusters.alone.machine).price_is_assumed:
        found.append(
            f"The on-demand price of {format_dollars(primary.on_demand_price)} an hour is assumed. "
            "Give the real one with --on-demand-price."
        )
    found += market_cautions(problem.market, expected_hours)
    found += _about_capacity(problem.market, workload.size.transient)
    if expected_hours < SHORT_RUN_HOURS and not workload.start_up_hours:
        found.append(
            f"The run takes only {format_hours(expected_hours)}. The first start-up is not "
            "priced, and may outweigh any saving."
        )
    if unit := getattr(problem.billing, "unit_hours", 0):
        found.append(
            f"The bill jumps every {format_hours(unit)}, and the cheapest plan often ends just "
            "before it does. A slightly slower run may then cost much more."
        )
    if not Traits.of(problem.market).follows_paper:
        found += _about_link(workload, outcomes)
    found += _about_program(problem.template)
    found += about_partitioning(workload)
    if search.shortcuts:
        found.append(
            f"The program is long, so the search {search.shortcuts}. A thorough one may find a "
            "slightly cheaper plan."
        )
    return list(dict.fromkeys(found))


def _about_capacity(market: Market, transient: int) -> list[str]:
    while isinstance(market, Overlay):
        market = market.market
    recording = market.recording if isinstance(market, HistoryMarket) else None
    if not (recording and recording.has_capacity and transient > recording.most_nodes):
        return []
    return [
        f"The history never had more than {format_count(int(recording.most_nodes), 'node')}. The "
        f"plan assumes that {transient:,} are available in the same proportion."
    ]


def _about_link(workload: Workload, outcomes: Outcomes) -> list[str]:
    nbytes = sum(local_inputs(workload.layout.template).values()) + workload.egress_bytes
    hours = 8 * nbytes / (1e6 * LINK_MBIT_PER_SECOND) / SECONDS_PER_HOUR
    run_hours, bill = workload.start_up_hours + float(outcomes.hours.mean()), outcomes.bill.items()
    if hours <= max(LINK_SHARE_WORTH_TELLING * run_hours, LINK_HOURS_WORTH_TELLING):
        return []
    rent = sum(bill[item] for item in ("on_demand", "spot", "disks", "addresses"))
    return [
        f"The plan leaves out the time to move {format_bytes(nbytes)} between this computer and "
        f"rented nodes. At {LINK_MBIT_PER_SECOND} Mbit/s that adds {format_hours(hours)} and "
        f"{format_dollars(rent * hours / run_hours)}. To avoid it, keep dense inputs in a bucket, "
        "as .npy, Parquet or Zarr."
    ]


def _about_program(template: Template) -> list[str]:
    found = []
    steps = (visit.step for job in template.jobs for visit in job.visits)
    products = (s for s in steps if isinstance(s.op, Gathered) and isinstance(s.op.op, Product))
    if any(product.dtype.kind in "iu" and product.dtype.itemsize > 2 for product in products):
        found.append(
            "Integer products are priced as real ones. With entries above about a million, "
            "they take up to ten times as long."
        )
    if any(density is not None for density in template.densities):
        found.append(
            "The sizes of sparse results are estimates, and their work is priced as if it were "
            "spread evenly. A few very full rows or columns make a run longer."
        )
    if len(template.loops) <= MAX_LISTED_LOOPS:
        return [*found, *map(_loop_warning, template.loops)]
    places = ", ".join(dict.fromkeys(loop.origin for loop in template.loops))
    return [
        *found,
        f"The {len(template.loops)} loops at {places} are priced at their expected_iter, which "
        "cumulon explain lists. More iterations would cost more.",
    ]


def _loop_warning(loop: LoopBlock) -> str:
    count = format_count(loop.expected_iter, "iteration")
    priced = f"The loop at {loop.origin} is priced at {count}"
    if loop.expected_iter < loop.max_iter:
        return f"{priced}, its expected_iter. It may take up to {loop.max_iter:,}, and cost more."
    hint = "" if loop.verdict is None else " Give expected_iter if it converges sooner."
    return f"{priced}, its max_iter.{hint}"
