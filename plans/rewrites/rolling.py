"""Rolls a step that a Python loop has written out many times into a loop of the graph.

The step is then compiled, laid out and sent to the nodes once.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from cumulon.plans.ir.expression import Expression, LoopId, Scope, all_expressions, post_order
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.plans.operators.gather import Gather
from cumulon.plans.operators.loops import Loop, LoopResult, Variable
from cumulon.plans.operators.selections import Take
from cumulon.plans.rewrites.common import Rewritten

TRIED_KINDS, TRIED_ENDS, TRIED_PERIODS = 8, 8, 4
"""How many operations are tried as a step's last, from how many of their last uses, and as how
many of its uses a step."""
MAX_FLOPS_RATIO = 1.1
"""Of a step in a loop, over one that is optimised together with its neighbours."""

Optimise = Callable[[Sequence[Expression]], Rewritten]
Binding = dict[Expression, Expression]
"""For each expression of the last step, and each that it reads: its like in an earlier one."""


class _Step(NamedTuple):
    body: list[Expression]
    """Operands first."""
    following: dict[Expression, Expression]
    """For each matrix of the state, what takes its place in the next step."""
    invariants: list[Expression]

    def variables(self, loops: Scope) -> list[Expression]:
        return [
            Expression(Variable(loops, slot, None), (), *state.form, state.origin)
            for slot, state in enumerate(self.following)
        ]

    def applied_to(self, states: Sequence[Expression]) -> list[Expression]:
        made = dict(zip(self.following, states, strict=True))
        for expr in self.body:
            made[expr] = expr.with_inputs(made.get(each, each) for each in expr.inputs)
        return [made[each] for each in self.following.values()]

    def live_bytes(self) -> list[int]:
        """What is still to be read, at the start and after each operation."""
        last_readers = {operand: expr for expr in self.body for operand in expr.inputs}
        kept = {*self.invariants, *self.following.values()}
        live = [sum(state.nbytes for state in self.following)]
        for expr in self.body:
            spent = (each for each in set(expr.inputs) - kept if last_readers[each] == expr)
            live.append(live[-1] + expr.nbytes - sum(each.nbytes for each in spent))
        return live


def roll_up_repeats(
    roots: Sequence[Expression], thresholds: Thresholds, optimise: Optimise
) -> Rewritten:
    """`optimise` stands for the rewrites that follow."""
    roots, notes = list(roots), []
    while found := _Graph(roots, thresholds, optimise).rolled():
        roots, count, origin = found
        notes.append(f"{origin}: {count} repeats of one step run as a loop")
    return Rewritten(roots, notes)


class _Graph:
    def __init__(self, roots: list[Expression], thresholds: Thresholds, optimise: Optimise) -> None:
        self._roots, self._thresholds, self._optimise = roots, thresholds, optimise
        self._least_steps = thresholds.min_rolled_steps
        self._exprs = all_expressions(roots)
        self._places = {expr: place for place, expr in enumerate(self._exprs)}
        self._kinds: dict[Expression, int] = {}
        """Equal for those that do the same to operands of their own."""

    def rolled(self) -> tuple[list[Expression], int, str] | None:
        if len(self._exprs) < self._least_steps:
            return None
        known: dict[object, int] = {}
        for expr in self._exprs:
            kind = repr(expr.op), expr.form, expr.density, len(expr.inputs)
            self._kinds[expr] = known.setdefault(kind, len(known))
        refused = set[Expression]()
        for last, before in self._ends_of_steps():
            if last in refused or not (step := self._step_between(last, before)):
                continue
            if len(steps := list(self._repeats(step, before))) <= self._least_steps:
                continue
            if self._ends_badly(step, len(steps)):
                # The same step may do well if it ends at another operation.
                refused.update(binding[last] for binding in steps)
                continue
            unseen = self._longest_unseen(step, steps) if self._is_worth_rolling(step) else []
            if len(unseen) >= self._least_steps:
                return self._with_loop(step, steps, unseen), len(unseen), last.origin
            refused.update(binding[expr] for binding in steps for expr in step.body)
        return None

    def _ends_of_steps(self) -> Iterator[tuple[Expression, Expression]]:
        """A step that ends in its dearest product stores nothing that it would not anyway. But
        only the last operation has all of a state behind it that is merely added up."""
        alike = defaultdict[int, list[Expression]](list)
        for expr in reversed(self._exprs):
            if not expr.scope:
                alike[self._kinds[expr]].append(expr)
        common = [each for each in alike.values() if len(each) > self._least_steps]
        dearest = sorted(common, key=lambda each: -each[0].op.flops(each[0].inputs, each[0]))
        for each in (*dearest[:1], *common[:TRIED_KINDS]):
            for end, last in enumerate(each[:TRIED_ENDS], 1):
                yield from ((last, before) for before in each[end : end + TRIED_PERIODS])

    def _step_between(self, last: Expression, before: Expression) -> _Step | None:
        """Go back from both in step, until all that `last` reads is of the step before."""
        earlier, later = {last: before}, dict[Expression, Expression]()
        step, waiting = _Step([], {}, []), [-self._places[last]]
        while waiting:
            expr = self._exprs[-heapq.heappop(waiting)]
            if (like := earlier[expr]) == expr:
                step.invariants.append(expr)
                continue
            later[like] = expr
            if expr in later:
                step.following[expr] = later[expr]
                continue
            step.body.append(expr)
            is_too_long = len(step.body) * self._least_steps > len(self._exprs)
            if is_too_long or self._kinds[expr] != self._kinds[like]:
                return None
            for operand, its_like in zip(expr.inputs, like.inputs, strict=True):
                if operand not in earlier:
                    heapq.heappush(waiting, -self._places[operand])
                if earlier.setdefault(operand, its_like) != its_like:
                    return None
        step.body.reverse()
        return step if before in step.following else None

    def _ends_badly(self, step: _Step, count: int) -> bool:
        """A loop's state is computed as it is written, and stored. So it must hold no matrix that
        would otherwise never exist, such as the W @ H of V / (W @ H) for a sparse V."""
        live, limits = step.live_bytes(), self._thresholds
        if live[0] > max(limits.oversized_bytes, limits.oversized_ratio * min(live)):
            return True
        if any(state.is_sparse for state in step.following):
            return False
        once = step.applied_to(step.variables((LoopId("trial", count),)))
        one, two = map(self._flops_in_loop, (once, step.applied_to(once)))
        return one > MAX_FLOPS_RATIO * (two - one) + limits.min_saved_flops

    def _flops_in_loop(self, roots: list[Expression]) -> float:
        exprs = all_expressions(self._optimise(roots)[0])
        in_loop = (expr for expr in exprs if expr.scope and expr.scope[0].token == "trial")
        return sum(expr.op.flops(expr.inputs, expr) for expr in in_loop)

    def _is_worth_rolling(self, step: _Step) -> bool:
        """No rewrite sees past a loop's edge. Element-wise steps would no longer be fused, a chain
        of products reordered, or a few rows of a matrix computed alone."""
        if any(state.is_sparse for state in step.following):
            return False
        if not any(isinstance(expr.op, Gather) for expr in step.body):
            return False
        if all(1 in state.shape for state in step.following):
            return True
        reads = [e for expr in step.body for e in expr.inputs if e not in step.invariants]
        later = self._exprs[self._places[step.body[-1]] + 1 :]
        return len(set(reads)) < len(reads) and not any(isinstance(e.op, Take) for e in later)

    def _repeats(self, step: _Step, before: Expression) -> Iterator[Binding]:
        """From the last step backwards."""
        binding: Binding | None = {expr: expr for expr in (*step.body, *step.following)}
        while binding:
            yield binding
            binding = self._step_before(step, binding, binding[before])

    def _step_before(self, step: _Step, after: Binding, end: Expression) -> Binding | None:
        binding = {expr: expr for expr in step.invariants} | {step.body[-1]: end}
        for expr in reversed(step.body):
            if self._kinds[expr] != self._kinds[like := binding[expr]]:
                return None
            for operand, its_like in zip(expr.inputs, like.inputs, strict=True):
                if binding.setdefault(operand, its_like) != its_like:
                    return None
        for state, following in step.following.items():
            start = binding[state]
            if binding[following] != after[state] or start.form != state.form or start.is_sparse:
                return None
        return binding

    def _longest_unseen(self, step: _Step, steps: list[Binding]) -> list[int]:
        """The most steps in a row of which nothing else reads a part. The last is always seen."""
        parts = [{binding[expr] for expr in step.body} for binding in steps]
        inside = set[Expression]().union(*parts)
        seen = {operand for expr in self._exprs if expr not in inside for operand in expr.inputs}
        seen |= {*self._roots, *step.invariants}
        runs = groupby(range(1, len(steps)), lambda at: seen.isdisjoint(parts[at]))
        return max((list(run) for is_unseen, run in runs if is_unseen), key=len, default=[])

    def _with_loop(self, step: _Step, steps: list[Binding], rolled: list[int]) -> list[Expression]:
        end, states = step.body[-1], list(step.following)
        loops = (LoopId(end.digest.hex(), len(rolled)),)
        variables, initial = step.variables(loops), [steps[rolled[-1]][state] for state in states]
        operands = (*variables, *initial, *step.applied_to(variables))
        op = Loop(loops, len(states), len(rolled))
        loop = Expression(op, operands, (1, 1), np.dtype(bool), end.origin)
        new = {
            steps[rolled[0] - 1][state]: Expression(
                LoopResult(slot), (loop,), *state.form, state.origin
            )
            for slot, state in enumerate(states)
        }
        for expr in post_order(self._roots, lambda each: () if each in new else each.inputs):
            if expr not in new:
                new[expr] = expr.with_inputs(new[operand] for operand in expr.inputs)
        return [new[root] for root in self._roots]
