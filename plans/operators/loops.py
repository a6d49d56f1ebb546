"""A loop in the graph. Its body is ordinary nodes over variables, so every rewrite reaches it."""

from dataclasses import dataclass
from typing import NamedTuple

from cumulon.plans.graph import Node, Operator, Scope
from cumulon.plans.leaves import Leaf


@dataclass(frozen=True)
class Variable(Leaf):
    """One matrix of a loop's state, as an iteration finds it."""

    loops: Scope
    slot: int
    assumed_density: float | None

    def signature(self) -> str:
        return f"state {self.slot}"

    def recipe(self) -> str:
        return self.signature()

    def density(self, node: Node) -> float | None:
        return self.assumed_density

    def scope(self, node: Node) -> Scope:
        return self.loops


class LoopOperands(NamedTuple):
    variables: tuple[Node, ...]
    initial: tuple[Node, ...]
    following: tuple[Node, ...]
    verdicts: tuple[Node, ...]
    """One, or none for a loop that always runs to its limit."""


@dataclass(frozen=True)
class Loop(Operator):
    """Has no value of its own. Its operands are a `LoopOperands`, end to end."""

    loops: Scope
    slots: int
    max_iter: int

    def recipe(self) -> str:
        return f"loop {self.max_iter} {self.loops[-1].expected_iter}"

    def scope(self, node: Node) -> Scope:
        return self.loops[:-1]

    def operands(self, node: Node) -> LoopOperands:
        inputs, n = node.inputs, self.slots
        return LoopOperands(inputs[:n], inputs[n : 2 * n], inputs[2 * n : 3 * n], inputs[3 * n :])


@dataclass(frozen=True)
class LoopResult(Operator):
    """A matrix of the final state; after those, the count of iterations and the last verdict."""

    slot: int

    def signature(self) -> str:
        return f"result {self.slot}"

    def density(self, node: Node) -> float | None:
        (loop,) = node.inputs
        assert isinstance(loop.op, Loop)
        return loop.inputs[self.slot].density if self.slot < loop.op.slots else None
