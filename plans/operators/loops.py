"""Loops. A body is ordinary expressions over variables, so every rewrite reaches it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cumulon.plans.ir.expression import ONE_OR_MORE, Expression, Form, Operator, Scope
from cumulon.plans.ir.leaves import Leaf

MAX_ITERATIONS, MAX_LOOP_DEPTH = 1_000_000, 8
"""The limits for a graph that another process has sent."""

COUNT: Form = (1, 1), np.dtype(np.int64)
_VERDICT: Form = (1, 1), np.dtype(bool)


@dataclass(frozen=True)
class Variable(Leaf):
    """One matrix of a loop's state, as an iteration finds it."""

    loops: Scope
    slot: int
    assumed_density: float | None

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        is_density = 0 <= (self.assumed_density or 0) <= 1
        return is_within_limits(self.loops) and self.slot >= 0 and is_density

    def signature(self) -> str:
        return f"state {self.slot}"

    def recipe(self) -> str:
        return self.signature()

    def density(self, expr: Expression) -> float | None:
        return self.assumed_density

    def scope(self, expr: Expression) -> Scope:
        return self.loops


class LoopOperands(NamedTuple):
    variables: tuple[Expression, ...]
    initial: tuple[Expression, ...]
    following: tuple[Expression, ...]
    verdicts: tuple[Expression, ...]
    """The stop condition, or none for a loop that always runs to its limit."""


@dataclass(frozen=True)
class Loop(Operator):
    """Has no value of its own. Its operands are a `LoopOperands`, end to end."""

    loops: Scope
    slots: int
    max_iter: int
    deadline_iter: int | None = field(default=None, kw_only=True)
    """The iterations that a deadline allows for, if fewer than `max_iter`."""
    operand_counts = ONE_OR_MORE

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        loops, slots = self.loops, self.slots
        if not (is_within_limits(loops) and 0 <= 3 * slots <= len(inputs)):
            return False
        for slot, variable in enumerate(inputs[:slots]):
            op, forms = variable.op, {expr.form for expr in inputs[slot : 3 * slots : slots]}
            is_own = isinstance(op, Variable) and (op.loops, op.slot) == (loops, slot)
            if not is_own or len(forms) > 1:
                return False
        verdicts = [expr.form for expr in inputs[3 * slots :]]
        allowed = self.max_iter if self.deadline_iter is None else self.deadline_iter
        is_bounded = loops[-1].expected_iter <= allowed <= self.max_iter <= MAX_ITERATIONS
        return is_bounded and verdicts in ([], [_VERDICT]) and result == _VERDICT

    def recipe(self) -> str:
        return f"loop {self.max_iter} {self.loops[-1].expected_iter}"

    def scope(self, expr: Expression) -> Scope:
        return self.loops[:-1]

    def operands(self, expr: Expression) -> LoopOperands:
        inputs, n = expr.inputs, self.slots
        return LoopOperands(inputs[:n], inputs[n : 2 * n], inputs[2 * n : 3 * n], inputs[3 * n :])


@dataclass(frozen=True)
class Tally(Loop):
    """A loop that makes the run warn if it repeats at all. The results of stop conditions are the
    only values that the driver sees and a resumed run replays, so a warning about values uses
    one."""

    warning: str
    """Its "{count}" stands for the number of repeats."""


@dataclass(frozen=True)
class LoopResult(Operator):
    """A matrix of the final state. Two more slots hold `n_iter` and `converged`."""

    slot: int

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        (loop,) = inputs
        if not isinstance(loop.op, Loop):
            return False
        forms = [*(expr.form for expr in loop.inputs[: loop.op.slots]), COUNT, _VERDICT]
        return 0 <= self.slot < len(forms) and result == forms[self.slot]

    def signature(self) -> str:
        return f"result {self.slot}"

    def density(self, expr: Expression) -> float | None:
        (loop,) = expr.inputs
        assert isinstance(loop.op, Loop)
        return loop.inputs[self.slot].density if self.slot < loop.op.slots else None


def is_within_limits(loops: Scope) -> bool:
    iterations = (1 <= loop.expected_iter <= MAX_ITERATIONS for loop in loops)
    return 0 < len(loops) <= MAX_LOOP_DEPTH and all(iterations)
