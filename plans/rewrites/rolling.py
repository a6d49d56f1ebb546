"""Rolls a step that a Python loop has written out many times into a loop of the graph.

The step is then compiled, laid out and sent to the nodes once.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from cumulon.plans.ir.expression import Expression, LoopId, all_expressions, post_order
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.plans.operators.gather import Gather
from cumulon.plans.operators.loops import Loop, LoopResult, Variable
from cumulon.plans.operators.selections import Take
from cumulon.plans.rewrites.common import Rewritten

TRIED_KINDS, TRIED_ENDS, TRIED_PERIODS = 8, 8, 4
"""How many operations are tried as a step's last, from how many of their last uses, and as how
many of its uses a step."""

Binding = dict[Expression, Expression]
"""For each expression of the last step, and each that it reads: its like in an earlier one."""


class _Step(NamedTuple):
    body: list[Expression]
    """Operands first."""
    following: dict[Expression, Expression]
    """For each matrix of the state, what takes its place in the next step."""
    invariants: list[Expression]


def roll_up_repeats(roots: Sequence[Expression], thresholds: Thresholds) -> Rewritten:
    roots, notes = list(roots), []
    while found := _Graph(roots, thresholds.min_rolled_steps).rolled():
        roots, count, origin = found
        notes.append(f"{origin}: {count} repeats of one step run as a loop")
    return Rewritten(roots, notes)


class _Graph:
    def __init__(self, roots: list[Expression], least_steps: float) -> None:
        self._roots, self._least_steps = roots, least_steps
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
        inside = {
            state: Expression(Variable(loops, slot, None), (), *state.form, state.origin)
            for slot, state in enumerate(states)
        }
        variables = list(inside.values())
        for expr in step.body:
            inside[expr] = expr.with_inputs(inside.get(each, each) for each in expr.inputs)
        initial = [steps[rolled[-1]][state] for state in states]
        operands = (*variables, *initial, *(inside[each] for each in step.following.values()))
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
