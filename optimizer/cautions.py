"""What a recommendation may not be trusted for."""

from datetime import UTC, datetime, timedelta

from cumulon.optimizer.markets.cyclic import CyclicMarket
from cumulon.optimizer.markets.fitted import FittedMarket
from cumulon.optimizer.markets.paths import Market
from cumulon.optimizer.outcomes import Outcomes
from cumulon.optimizer.study import Study
from cumulon.plans.jobs import Gathered
from cumulon.plans.operators.products import Product
from cumulon.plans.template import LoopBlock, Template
from cumulon.tiles.units import format_count, format_dollars, format_hours

SHORT_RUN_HOURS = 1 / 6
STALE_AFTER = timedelta(days=7)
HISTORY_RUNS = 20
"""A history that holds fewer runs than this, end to end, is called short."""
FEW_CYCLES = 30


def cautions(study: Study, outcomes: Outcomes, budget: float) -> list[str]:
    expected_hours = float(outcomes.hours.mean())
    problem, machine = study.problem, study.clusters.transient_machine
    found = [*problem.template.warnings, *problem.notes]
    if (chance := outcomes.chance_within(budget)) < problem.sigma:
        found.append(
            f"Run times vary, so even the baseline keeps the budget with probability {chance:.2f} "
            "only. Allow a larger delta."
        )
    traded = getattr(problem.market, "instance_type", "")
    if traded and traded.lower() != machine.name.lower():
        found.append(f"The spot prices are those of {traded}, but the machine is {machine.name}.")
    if (primary := study.clusters.alone.machine).price_is_assumed:
        found.append(
            f"The on-demand price of {format_dollars(primary.on_demand_price)} an hour is assumed. "
            "Give the real one with --on-demand-price."
        )
    found += _about_history(problem.market, expected_hours)
    if expected_hours < SHORT_RUN_HOURS:
        found.append(
            f"The run takes only {format_hours(expected_hours)}. Start-up time is not priced, and "
            "may outweigh any saving."
        )
    if unit := getattr(problem.billing, "unit_hours", 0):
        found.append(
            f"The bill jumps every {format_hours(unit)}, and the cheapest plan often ends just "
            "before it does. A slightly slower run may then cost much more."
        )
    found += _about_program(problem.template)
    if study.thins_counts or study.uses_patterns:
        counts = format_count(len({cell.transient for cell in study.cells}), "node count")
        syncs = ", and began with regular patterns of syncs" * study.uses_patterns
        found.append(
            f"The program is long, so the search tried {counts}{syncs}. A thorough one may find a "
            "slightly cheaper plan."
        )
    return list(dict.fromkeys(found))


def _about_history(market: Market, expected_hours: float) -> list[str]:
    if not isinstance(market, FittedMarket):
        return []
    found = []
    if datetime.now(UTC) - market.end > STALE_AFTER:
        found.append(f"The history ends on {market.end:%Y-%m-%d}; today's prices may be different.")
    if market.ends_in_spike:
        found.append("The history ends in a price spike of unknown length. Plan again after it.")
    if not market.spikes:
        found.append(
            "The history has no price spike, so the simulation has none. "
            "That does not prove that none will come."
        )
    if market.history_hours < HISTORY_RUNS * expected_hours:
        found.append(
            f"The history covers {format_hours(market.history_hours)}, which is short for "
            f"a run of {format_hours(expected_hours)}: the risk may be higher than stated."
        )
    if isinstance(market, CyclicMarket) and market.cycles < FEW_CYCLES:
        found.append(
            f"Each day is drawn from only {market.cycles} past ones, so a risk below 1 in "
            f"{market.cycles} may not show."
        )
    return found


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
            "Sparse matrices are priced as if their entries were spread evenly. A few very "
            "full rows or columns make a run longer."
        )
    return [*found, *map(_loop_warning, template.loops)]


def _loop_warning(loop: LoopBlock) -> str:
    count = format_count(loop.expected_iter, "iteration")
    priced = f"The loop at {loop.origin} is priced at {count}"
    if loop.expected_iter < loop.max_iter:
        return f"{priced}, its expected_iter. It may take up to {loop.max_iter:,}, and cost more."
    hint = "" if loop.verdict is None else " Give expected_iter if it converges sooner."
    return f"{priced}, its max_iter.{hint}"
