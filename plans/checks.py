"""Mistakes that show only in a whole graph."""

from collections.abc import Sequence

from cumulon.plans.graph import Node, all_nodes
from cumulon.plans.operators.loops import Loop
from cumulon.plans.operators.products import MatMul, Power
from cumulon.plans.operators.tilewise import untransposed
from cumulon.tiles.errors import BadValueError


def require_closed_loops(roots: Sequence[Node]) -> None:
    """A matrix made inside a loop's step has no value outside it."""
    uses = [((), root) for root in roots] + [
        (node.op.loops if isinstance(node.op, Loop) else node.scope, operand)
        for node in all_nodes(roots)
        for operand in node.inputs
    ]
    for scope, operand in uses:
        if operand.scope != scope[: len(operand.scope)]:
            raise BadValueError(
                f"{operand.origin}: this matrix depends on the state of cm.iterate, so it has a "
                "value only inside the step. Return it as part of the state"
            )


def integer_product_warnings(roots: Sequence[Node]) -> list[str]:
    """Where a real product takes an integer one, which is seldom what its author meant."""
    origins = {
        operand.origin: operand.dtype.name
        for node in all_nodes(roots)
        if isinstance(node.op, MatMul) and node.dtype.kind == "f"
        for operand in map(untransposed, node.inputs)
        if isinstance(operand.op, MatMul | Power) and operand.dtype.kind in "iu"
    }
    return [
        f"{origin}: a product of {dtype} matrices feeds a real one. As in NumPy it may overflow "
        "silently, so it cannot be reordered. Convert its operands with .astype(float)."
        for origin, dtype in origins.items()
    ]
