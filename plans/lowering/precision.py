"""Which float32 and float16 expressions are computed in float64.

Every sum is. So that a mean, a variance or a norm is rounded only once, so are the arithmetic on a
sum's result, the squares that only sums use, and the deviations from a mean that are squared so.
Any other step sees a value rounded to its own dtype. This changes no job's place or number.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from cumulon.plans.ir.expression import Expression, all_expressions
from cumulon.plans.operators.gather import Gather
from cumulon.plans.operators.loops import Loop
from cumulon.plans.operators.tilewise import AtEntries, Cast, Transpose, untransposed

_DOUBLE = np.dtype(float)
_POWERS = ("square", "power")
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "sqrt", "where", *_POWERS)


class Precision:
    def __init__(self, roots: Sequence[Expression]) -> None:
        self._wide: set[Expression] = set()
        """These are computed in float64."""
        self._kept: set[Expression] = set()
        """These stay in float64 for their users."""
        exprs = all_expressions(roots)
        users: defaultdict[Expression, list[Expression]] = defaultdict(list)
        totals: set[Expression] = set()
        for expr in exprs:
            for operand in expr.inputs:
                users[operand].append(expr)
            if _is_sum(expr) or _follows_from(totals, expr):
                self._wide.add(expr)
                if _is_narrow(expr):
                    totals.add(expr)
        squares: set[Expression] = set()
        for expr in reversed(exprs):
            if not _is_narrow(expr):
                continue
            readers = [
                end for user in users[expr] for end in _readers_through_transpose(user, users)
            ]
            if _name(expr) in _POWERS and readers and all(map(_is_sum, readers)):
                squares.add(expr)
                self._wide.add(expr)
            elif _name(expr) == "subtract" and squares & {*readers} and totals & {*expr.inputs}:
                self._wide.add(expr)
            # A large matrix is not stored at twice its size for the sake of one use among others.
            enough = any if expr in totals else all
            is_state = any(isinstance(user.op, Loop) for user in users[expr])
            is_wide = expr in self._wide or isinstance(expr.op, Transpose)
            if is_wide and readers and not is_state and enough(map(self._reads_wide, users[expr])):
                self._kept.add(expr)
        self._kept = {expr for expr in self._kept if untransposed(expr) in self._wide}

    def _reads_wide(self, user: Expression) -> bool:
        return user in (self._kept if isinstance(user.op, Transpose) else self._wide)

    def kept_in(self, expr: Expression) -> np.dtype[Any]:
        return _DOUBLE if expr in self._kept else expr.dtype

    def made_in(self, expr: Expression) -> np.dtype[Any]:
        """A sum does its own rounding, so that its job can still leave partial results."""
        is_step = expr in self._wide and not isinstance(expr.op, Gather)
        return _DOUBLE if is_step else self.kept_in(expr)

    def read_in(self, operand: Expression, user: Expression) -> np.dtype[Any]:
        if user not in self._wide or operand.dtype.kind != "f":
            return operand.dtype
        return self.kept_in(operand) if isinstance(user.op, Gather) else _DOUBLE


def _is_narrow(expr: Expression) -> bool:
    return expr.dtype.kind == "f" and expr.dtype != _DOUBLE


def _is_sum(expr: Expression) -> bool:
    return isinstance(expr.op, Gather) and expr.op.working_dtype(expr.dtype) != expr.dtype


def _name(expr: Expression) -> str:
    """The name of an element-wise step with a real operand; otherwise empty."""
    op, operands = expr.op, expr.inputs
    if isinstance(op, AtEntries):
        op, operands = op.inner, operands[1:]
    return op.signature() if any(operand.dtype.kind == "f" for operand in operands) else ""


def _follows_from(totals: set[Expression], expr: Expression) -> bool:
    if expr.dtype.kind != "f" or totals.isdisjoint(expr.inputs):
        return False
    # The mean of float16 is built as that of float32, and then cast.
    if isinstance(expr.op, Transpose) or expr.op == Cast("float16"):
        return True
    values = expr.inputs[1:] if _name(expr) == "where" else expr.inputs
    return _name(expr) in _ARITHMETIC and any(v in totals and v.shape == expr.shape for v in values)


def _readers_through_transpose(
    user: Expression, users: dict[Expression, list[Expression]]
) -> list[Expression]:
    return users[user] or [user] if isinstance(user.op, Transpose) else [user]
