"""The baseline: the cheapest cluster of on-demand nodes alone that meets the user's conditions.

With neither primary nodes nor a deadline, it is the fastest that costs about as little as any.
"""

import math
from contextlib import suppress
from itertools import islice, product

from cumulon.optimizer.simulation.problem import MAX_NODES, Problem
from cumulon.optimizer.simulation.sizing import NEAR_CHEAPEST_RATIO, OnDemand, Sizer
from cumulon.optimizer.usage import hourly_bill
from cumulon.plans.resources import Machine, NodePool
from cumulon.tiles.errors import BadValueError, TooLargeError
from cumulon.tiles.units import SECONDS_PER_HOUR, format_count, format_hours

MAX_BASELINE_HOURS = 24 * 365
TYPES_TIMED, TYPES_SIZED, TYPES_TILED = 48, 6, 2
"""A long list is narrowed in three rounds, each more thorough."""
EQUAL_COST = 0.005
"""Within this share, the cluster with fewer nodes is taken, and then one that needs no bucket."""


def choose_baseline(problem: Problem) -> OnDemand:
    sized, refusals = [], []
    stores = problem.baseline_stores
    for machine, store in product(_most_promising(problem), stores):
        try:
            sized.append(_with_best_slots(problem, machine, store))
        except TooLargeError as refusal:
            refusals.append(refusal)
    if not sized:
        raise refusals[len(stores) - 1]
    sized.sort(key=lambda options: min(_rank(problem, option) for option in options))
    choose = _fastest_of_the_cheap if problem.has_time_limit else _cheapest
    return _require_in_time(problem, choose(problem, sized))


def _cheapest(problem: Problem, sized: list[list[OnDemand]]) -> OnDemand:
    finalists: list[OnDemand] = []
    for options in sized[:TYPES_TILED]:
        best = min(options, key=lambda option: _rank(problem, option))
        fewest = min(options, key=lambda option: _rank(problem, option)[0])
        sizer = Sizer(problem, best.machine, best.store)
        finalists.append(best)
        # Better tiles may save a node, too.
        for nodes in {best.nodes, fewest.nodes, problem.primary or max(fewest.nodes - 1, 1)}:
            with suppress(TooLargeError):
                finalists.append(sizer.exactly(nodes))
    lateness, cost, _ = min(_rank(problem, option) for option in finalists)
    equals = (o for o in finalists if _rank(problem, o)[:2] <= (lateness, cost * (1 + EQUAL_COST)))
    return min(
        equals,
        key=lambda option: (option.nodes, option.workload.uses_bucket, _rank(problem, option)),
    )


def _fastest_of_the_cheap(problem: Problem, sized: list[list[OnDemand]]) -> OnDemand:
    def fastest() -> OnDemand:
        most_cost = NEAR_CHEAPEST_RATIO * min(option.cost for option in options)
        return min((o for o in options if o.cost <= most_cost), key=lambda o: (o.hours, o.cost))

    options = [option for each in sized for option in each]
    # Better tiles may lower the cheapest bill, or bring one more node within reach.
    cheapest, fast = min(options, key=lambda option: option.cost), fastest()
    for option, more in dict.fromkeys([(cheapest, 0), (fast, 0), (fast, 1)]):
        with suppress(TooLargeError):
            sizer = Sizer(problem, option.machine, option.store)
            options.append(sizer.exactly(min(option.nodes + more, MAX_NODES)))
    return fastest()


def _rank(problem: Problem, option: OnDemand) -> tuple[float, float, float]:
    lateness = max(option.worst_hours - (problem.allowed_hours or math.inf), 0)
    return lateness, option.cost, option.hours


def _most_promising(problem: Problem) -> list[Machine]:
    """With the fastest last, for a deadline that the cheap ones miss."""
    if len(problem.machines) <= TYPES_SIZED:
        return list(problem.machines)
    by_price = sorted(problem.machines, key=lambda machine: _least_cost(problem, machine))
    deadline, ranks = problem.allowed_hours or math.inf, {}
    # With a fixed count, only the types that are fast enough at their nominal speed can do.
    able = (
        m for m in by_price if _node_hours(problem, m) / (problem.primary or MAX_NODES) <= deadline
    )
    for machine in islice(able, TYPES_TIMED):
        nodes = problem.primary or math.ceil(_node_hours(problem, machine) / deadline) or 1
        with suppress(TooLargeError):
            lateness, cost, _ = _rank(
                problem, Sizer(problem, machine, problem.stores[-1]).roughly(nodes)
            )
            ranks[machine] = lateness if problem.primary else 0, cost
    fastest = max(by_price, key=lambda machine: (machine.flops_per_second, machine.memory_bytes))
    return list(dict.fromkeys([*sorted(ranks, key=ranks.__getitem__)[:TYPES_SIZED], fastest]))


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


def _node_hours(problem: Problem, machine: Machine) -> float:
    """If every flop ran at the speed of a dense product, and nothing else took time."""
    return problem.template.flops / machine.flops_per_second / SECONDS_PER_HOUR


def _least_cost(problem: Problem, machine: Machine) -> float:
    node = NodePool("primary", machine, 1)
    return _node_hours(problem, machine) * float(hourly_bill([node], problem.prices).total)


def _require_in_time(problem: Problem, best: OnDemand) -> OnDemand:
    nodes = format_count(best.nodes, f"{best.machine.name} node")
    if problem.deadline_hours and best.worst_hours > (problem.allowed_hours or math.inf):
        start_up = problem.start_up_hours
        loops = (
            ", if every loop goes on to its max_iter" if best.workload.overtime_hours > 0 else ""
        )
        message = (
            f"no cluster meets the deadline of {_rounded_up(problem.deadline_hours)}. The "
            f"shortest possible is {_rounded_up(start_up + best.worst_hours)}, on {nodes}{loops}."
        )
        if start_up > 0:
            message += f" That includes {format_hours(start_up)} for the nodes to start."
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
