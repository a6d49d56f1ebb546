"""Mistakes that show only in a whole graph."""

from collections.abc import Sequence

from cumulon.plans.ir.expression import Expression, all_expressions
from cumulon.plans.operators.loops import Loop
from cumulon.tiles.errors import BadValueError


def require_closed_loops(roots: Sequence[Expression]) -> None:
    """A matrix made inside a loop's step has no value outside it."""
    uses = [((), root) for root in roots] + [
        (node.op.loops if isinstance(node.op, Loop) else node.scope, operand)
        for node in all_expressions(roots)
        for operand in node.inputs
    ]
    for scope, operand in uses:
        if operand.scope != scope[: len(operand.scope)]:
            raise BadValueError(
                f"{operand.origin}: this matrix depends on the state of cm.iterate, so it has a "
                "value only inside the step. Return it as part of the state"
            )
