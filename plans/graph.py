"""The expression graph: immutable nodes, and ways to walk them that never recurse."""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from cumulon.tiles.grid import Shape

Item = TypeVar("Item", bound=Hashable)


@dataclass(frozen=True)
class Operator:
    """What a node does. Its `repr` is its identity, so that 1, 1.0 and True stay apart."""

    def signature(self) -> str:
        """The operation without its data or constants, which is what a plan is matched by."""
        return type(self).__name__.lower()


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """A matrix to be computed. Nodes that compute the same thing are equal."""

    op: Operator
    inputs: tuple["Node", ...] = field(repr=False)
    shape: Shape
    dtype: np.dtype[Any]
    origin: str = ""
    """The user's "file:line"."""
    digest: bytes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        identity = f"{self.op!r} {self.shape} {self.dtype.str}".encode()
        identity += b"".join(node.digest for node in self.inputs)
        object.__setattr__(self, "digest", hashlib.blake2b(identity, digest_size=16).digest())

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.digest == other.digest

    def with_inputs(self, inputs: Iterable["Node"]) -> "Node":
        return Node(self.op, tuple(inputs), self.shape, self.dtype, self.origin)


def post_order(roots: Sequence[Item], children: Callable[[Item], Sequence[Item]]) -> list[Item]:
    """Everything that `roots` reach, once each, children first and from left to right."""
    order: list[Item] = []
    seen: set[Item] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        item, children_done = stack.pop()
        if children_done:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            stack.extend((child, False) for child in reversed(children(item)))
    return order


def all_nodes(roots: Sequence[Node]) -> list[Node]:
    return post_order(roots, lambda node: node.inputs)


def count_uses(roots: Sequence[Node]) -> Counter[Node]:
    """How often each node is an operand or a root."""
    return Counter([*roots, *(operand for node in all_nodes(roots) for operand in node.inputs)])


def outline(roots: Sequence[Node]) -> dict[str, Any]:
    """The graph's operations, shapes and dtypes as JSON values, with no path, seed or constant."""
    numbers = {node: number for number, node in enumerate(all_nodes(roots))}
    nodes = [
        {
            "op": node.op.signature(),
            "inputs": [numbers[operand] for operand in node.inputs],
            "shape": list(node.shape),
            "dtype": node.dtype.name,
        }
        for node in numbers
    ]
    return {"nodes": nodes, "outputs": [numbers[root] for root in roots]}
