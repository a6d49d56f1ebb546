"""The baseline: the cheapest cluster of on-demand nodes alone that meets the user's conditions.

With neither primary nodes nor a deadline, it is the fastest that costs about as little as any.
"""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product

from cumulon.optimizer.simulation.problem import Problem
from cumulon.optimizer.simulation.sizing import NEAR_CHEAPEST_RATIO, OnDemand, Sizer, faster_disks
from cumulon.optimizer.usage import hourly_bill
from cumulon.plans.resources import Machine, NodePool
from cumulon.tiles.errors import BadValueError, TooLargeError
from cumulon.tiles.units import SECONDS_PER_HOUR, format_count, format_hours

MAX_BASELINE_HOURS = 24 * 365
TYPES_TILED = 2
EQUAL_COST = 0.005
"""Within this share, the cluster with fewer nodes is taken, and then one that needs no bucket."""


def sized_options(problem: Problem) -> list[OnDemand]:
    """The clusters tried in a search over node counts, for every type and store."""
    options, refusals = [], []
    stores = problem.baseline_stores
    allowed = (m for m in problem.machines if problem.most_nodes(m) >= (problem.primary or 1))
    for machine, store in product(allowed, stores):
        try:
            options += (sized := _with_best_slots(problem, machine, store))
            # The smallest cluster has the most to gain from a faster disk.
            for fast in faster_disks(problem, sized[0], 1) if sized else ():
                if fast.hours < (1 - EQUAL_COST) * sized[0].hours:
                    rate = fast.machine.disk_bytes_per_second
                    faster = replace(machine, disk_bytes_per_second=rate)
                    options += _with_best_slots(problem, faster, store)
        except TooLargeError as refusal:
            refusals.append(refusal)
    if not options:
        raise refusals[len(stores) - 1]
    return options


def best_of(problem: Problem, options: list[OnDemand]) -> tuple[OnDemand, list[OnDemand]]:
    """The baseline, after better tiles, disks and stores for the best. Also returns all tried."""
    eligible = [option for option in options if problem.primary in (None, 0, option.nodes)]
    others = [option for option in options if option not in eligible]
    best = min(eligible, key=lambda option: _rank(problem, option))
    eligible += faster_disks(problem, best)
    for store in {*problem.baseline_stores} - {o.store for o in eligible}:
        with suppress(TooLargeError):
            sizer = Sizer(problem, best.machine, store)
            eligible.append(sizer.with_room(sizer.roughly(best.nodes)))
    choose = _fastest_of_the_cheap if problem.has_time_limit else _cheapest
    return _require_in_time(problem, choose(problem, eligible)), eligible + others


def _cheapest(problem: Problem, options: list[OnDemand]) -> OnDemand:
    """It adds those that it tries to `options`."""
    kinds: dict[tuple[Machine, str], list[OnDemand]] = {}
    for option in sorted(options, key=lambda option: _rank(problem, option)):
        kinds.setdefault((option.machine, option.store), []).append(option)
    finalists: list[OnDemand] = []
    for (machine, store), alike in islice(kinds.items(), TYPES_TILED):
        fewest = min(alike, key=lambda option: (_rank(problem, option)[0], option.nodes))
        sizer = Sizer(problem, machine, store)
        finalists.append(alike[0])
        # Better tiles may save a node, too.
        for nodes in {alike[0].nodes, fewest.nodes, problem.primary or max(fewest.nodes - 1, 1)}:
            with suppress(TooLargeError):
                finalists.append(sizer.exactly(nodes))
    options += finalists
    lateness, cost, _ = min(_rank(problem, option) for option in finalists)
    equals = (o for o in finalists if _rank(problem, o)[:2] <= (lateness, cost * (1 + EQUAL_COST)))
    return min(
        equals,
        key=lambda option: (option.nodes, option.workload.uses_bucket, _rank(problem, option)),
    )


def _fastest_of_the_cheap(problem: Problem, options: list[OnDemand]) -> OnDemand:
    """It adds those that it tries to `options`."""

    def fastest() -> OnDemand:
        most_cost = NEAR_CHEAPEST_RATIO * min(option.cost for option in options)
        return min((o for o in options if o.cost <= most_cost), key=lambda o: (o.hours, o.cost))

    # Better tiles may lower the cheapest bill, or bring one more node within reach.
    cheapest, fast = min(options, key=lambda option: option.cost), fastest()
    for option, more in dict.fromkeys([(cheapest, 0), (fast, 0), (fast, 1)]):
        with suppress(TooLargeError):
            sizer = Sizer(problem, option.machine, option.store)
            options.append(
                sizer.exactly(min(option.nodes + more, problem.most_nodes(sizer.machine)))
            )
    return fastest()


def _rank(problem: Problem, option: OnDemand) -> tuple[float, float, float]:
    lateness = max(option.worst_hours - (problem.allowed_hours or math.inf), 0)
    return lateness, option.cost, option.hours


def _with_best_slots(problem: Problem, machine: Machine, store: str) -> list[OnDemand]:
    """Clusters by rising size. Idle cores pay only where tasks lack memory."""
    best: list[OnDemand] = []
    for slots in (machine.slots >> halvings for halvings in range(machine.slots.bit_length())):
        sizer = Sizer(problem, machine.with_slots(slots), store)
        rank = min((_rank(problem, option) for option in best), default=(math.inf,) * 3)
        if _least_cost(problem, sizer.machine) >= rank[1]:
            break
        try:
            if problem.primary:
                options = [sizer.with_room(sizer.roughly(problem.primary))]
            elif problem.has_time_limit:
                options = sizer.near_cheapest()
            else:
                options = sizer.around(problem.allowed_hours or math.inf)
        except TooLargeError:
            if slots == 1 and not best:
                raise
            continue
        if min(_rank(problem, option) for option in options) >= rank:
            break
        best = options
    return best


def _least_cost(problem: Problem, machine: Machine) -> float:
    """If every flop ran at the speed of a dense product, and nothing else took time."""
    node_hours = problem.template.flops / machine.flops_per_second / SECONDS_PER_HOUR
    node = NodePool("primary", machine, 1)
    return node_hours * float(hourly_bill([node], problem.prices).total)


def _require_in_time(problem: Problem, best: OnDemand) -> OnDemand:
    nodes = format_count(best.nodes, f"{best.machine.name} node")
    if problem.deadline_hours and best.worst_hours > (problem.allowed_hours or math.inf):
        start_up = problem.start_up_hours
        is_capped = any(loop.deadline_iter < loop.max_iter for loop in problem.template.loops)
        loops = f", if every loop goes on to its {'deadline_iter' if is_capped else 'max_iter'}"
        loops = loops if best.workload.overtime_hours > 0 else ""
        message = (
            f"no cluster meets the deadline of {_rounded_up(problem.deadline_hours)}. The "
            f"shortest possible is {_rounded_up(start_up + best.worst_hours)}, on {nodes}{loops}."
        )
        if start_up > 0:
            message += f" That includes {format_hours(start_up)} for the nodes to start."
        if best.workload.model_error:
            message += (
                f" It allows for a run {best.workload.most_slowdown:.2g} times as long as "
                f"predicted from this {best.machine.provenance} profile; see --model-error."
            )
        if problem.primary:
            message += " Leave out primary to have the count chosen."
        raise BadValueError(message)
    if best.hours > MAX_BASELINE_HOURS:
        raise TooLargeError(
            f"the program would take {format_hours(best.hours)} on {nodes}; the limit is a year. "
            "Use more nodes"
        )
    return best


def _rounded_up(hours: float) -> str:
    """As a deadline that would be accepted."""
    seconds = math.ceil(hours * SECONDS_PER_HOUR * (1 - 1e-12))
    if seconds < 600:
        return f"{seconds}s"
    whole_hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return (f"{whole_hours}h" if whole_hours else "") + (f"{minutes}m" if minutes else "")
