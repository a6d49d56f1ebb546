"""Which float32 and float16 nodes are computed in float64.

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
        nodes = all_expressions(roots)
        users: defaultdict[Expression, list[Expression]] = defaultdict(list)
        totals: set[Expression] = set()
        for node in nodes:
            for operand in node.inputs:
                users[operand].append(node)
            if _is_sum(node) or _follows_from(totals, node):
                self._wide.add(node)
                if _is_narrow(node):
                    totals.add(node)
        squares: set[Expression] = set()
        for node in reversed(nodes):
            if not _is_narrow(node):
                continue
            readers = [end for user in users[node] for end in _past_transpose(user, users)]
            if _name(node) in _POWERS and readers and all(map(_is_sum, readers)):
                squares.add(node)
                self._wide.add(node)
            elif _name(node) == "subtract" and squares & {*readers} and totals & {*node.inputs}:
                self._wide.add(node)
            # A large matrix is not stored at twice its size for the sake of one use among others.
            enough = any if node in totals else all
            is_state = any(isinstance(user.op, Loop) for user in users[node])
            is_wide = node in self._wide or isinstance(node.op, Transpose)
            if is_wide and readers and not is_state and enough(map(self._reads_wide, users[node])):
                self._kept.add(node)
        self._kept = {node for node in self._kept if untransposed(node) in self._wide}

    def _reads_wide(self, user: Expression) -> bool:
        return user in (self._kept if isinstance(user.op, Transpose) else self._wide)

    def kept_in(self, node: Expression) -> np.dtype[Any]:
        return _DOUBLE if node in self._kept else node.dtype

    def made_in(self, node: Expression) -> np.dtype[Any]:
        """A sum does its own rounding, so that its job can still leave partial results."""
        is_step = node in self._wide and not isinstance(node.op, Gather)
        return _DOUBLE if is_step else self.kept_in(node)

    def read_in(self, operand: Expression, user: Expression) -> np.dtype[Any]:
        if user not in self._wide or operand.dtype.kind != "f":
            return operand.dtype
        return self.kept_in(operand) if isinstance(user.op, Gather) else _DOUBLE


def _is_narrow(node: Expression) -> bool:
    return node.dtype.kind == "f" and node.dtype != _DOUBLE


def _is_sum(node: Expression) -> bool:
    return isinstance(node.op, Gather) and node.op.working_dtype(node.dtype) != node.dtype


def _name(node: Expression) -> str:
    """Of an element-wise step with a real operand."""
    op, operands = node.op, node.inputs
    if isinstance(op, AtEntries):
        op, operands = op.inner, operands[1:]
    return op.signature() if any(operand.dtype.kind == "f" for operand in operands) else ""


def _follows_from(totals: set[Expression], node: Expression) -> bool:
    if node.dtype.kind != "f" or totals.isdisjoint(node.inputs):
        return False
    # The mean of float16 is built as that of float32, and then cast.
    if isinstance(node.op, Transpose) or node.op == Cast("float16"):
        return True
    values = node.inputs[_name(node) == "where" :]
    return _name(node) in _ARITHMETIC and any(v in totals and v.shape == node.shape for v in values)


def _past_transpose(
    user: Expression, users: dict[Expression, list[Expression]]
) -> list[Expression]:
    return users[user] or [user] if isinstance(user.op, Transpose) else [user]
