"""Checks of an algorithm's input, which fail the run on the user's line."""

from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.ufuncs import isfinite
from cumulon.plans.graph import Node
from cumulon.plans.operators.guards import Guard


def guarded(value: Matrix, condition: Matrix, complaint: str) -> Matrix:
    """`value`, but the run fails unless all of `condition` holds. One node takes both whole."""
    operands = value.node, condition.node
    node = Node(Guard(complaint), operands, value.node.shape, value.dtype, user_line())
    return Matrix(node, value.shape)


def finite(summary: Matrix, name: str) -> Matrix:
    """`summary` is small, and any NaN or infinity in the input `name` would reach it."""
    return guarded(summary, isfinite(summary), f"{name} holds NaN or infinity")
