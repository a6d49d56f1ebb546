"""Decides which nodes are stored, each by a job. All others are fused into a neighbour.

Only shapes enter the decision, never the tiling or the cluster, so job numbers stay put.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from cumulon.plans.graph import Node, all_nodes
from cumulon.plans.leaves import Leaf
from cumulon.plans.operators import MatMul, Transpose

# Every task that reads an operand repeats the steps fused into that read.
MAX_STEPS_BEFORE_PRODUCT = 4


class _Place(Enum):
    RESULT = auto()
    AFTER_PRODUCT = auto()
    BEFORE_PRODUCT = auto()
    BROADCAST = auto()


class _Use(NamedTuple):
    pipeline: tuple[Node, int]
    """The node that ends the pipeline, or a product and the side of it."""
    place: _Place
    transposed: bool


def stored_nodes(outputs: Sequence[Node]) -> set[Node]:
    """The nodes that get a job. An output that is an input needs none, but is among them."""
    nodes = all_nodes(outputs)
    weights = _weights(nodes)
    stored = set(outputs)
    uses: dict[Node, set[_Use]] = {node: set() for node in nodes}
    for node in reversed(nodes):
        mine = uses.pop(node)
        if isinstance(node.op, Leaf):
            continue
        if _must_store(node, mine, weights[node]):
            stored.add(node)
        if node in stored:
            mine = {_Use((node, -1), _Place.RESULT, False)}
        for side, operand in enumerate(node.inputs):
            uses[operand].update(_use_of_operand(node, side, use) for use in mine)
    return stored


def _must_store(node: Node, uses: set[_Use], weight: int) -> bool:
    if isinstance(node.op, Transpose) or not uses:
        return False
    if len(uses) > 1:
        return True
    (use,) = uses
    if use.place in (_Place.BEFORE_PRODUCT, _Place.BROADCAST):
        return isinstance(node.op, MatMul) or weight > MAX_STEPS_BEFORE_PRODUCT
    return use.place is _Place.AFTER_PRODUCT and _may_need_partial_sums(node)


def _use_of_operand(node: Node, side: int, use: _Use) -> _Use:
    if isinstance(node.op, MatMul):
        return _Use((node, side), _Place.BEFORE_PRODUCT, False)
    if isinstance(node.op, Transpose):
        return use._replace(transposed=not use.transposed)
    if use.place is _Place.BEFORE_PRODUCT:
        return use
    if use.place is _Place.BROADCAST or node.inputs[side].shape != node.shape:
        return use._replace(place=_Place.BROADCAST)
    return use._replace(place=_Place.AFTER_PRODUCT)


def _may_need_partial_sums(node: Node) -> bool:
    """A product that is longest on the inside has too few output tiles to share out."""
    return isinstance(node.op, MatMul) and node.inputs[0].shape[1] > max(node.shape)


def _weights(nodes: list[Node]) -> dict[Node, int]:
    """How many steps fusing a node would bring along, counted up to one past the limit.

    A product that steps can follow counts as too many, so that they join its job and run once.
    """
    too_many = MAX_STEPS_BEFORE_PRODUCT + 1
    weights: dict[Node, int] = {}
    for node in nodes:
        if isinstance(node.op, MatMul):
            weights[node] = 0 if _may_need_partial_sums(node) else too_many
        else:
            own = 0 if isinstance(node.op, Leaf | Transpose) else 1
            weights[node] = min(too_many, own + sum(weights[operand] for operand in node.inputs))
    return weights
