"""The expression graph: immutable expressions, and ways to walk them that never recurse."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from cumulon.tiles.grid import Shape
from cumulon.tiles.sparse import can_be_sparse, stored_bytes

Item = TypeVar("Item", bound=Hashable)


class Sized(Protocol):
    """What a cost depends on. Costs use plain arithmetic, so these may be SymPy symbols."""

    @property
    def shape(self) -> Shape: ...

    @property
    def density(self) -> float | None: ...


def fill(matrix: Sized) -> float:
    """The share of a matrix's elements that work is done on: its density, or 1 if it is dense."""
    return 1 if matrix.density is None else matrix.density


def entries(matrix: Sized) -> float:
    return matrix.shape[0] * matrix.shape[1] * fill(matrix)


class LoopId(NamedTuple):
    token: str
    expected_iter: int


Form = tuple[Shape, np.dtype[Any]]
ONE_OR_MORE = range(1, 2**31)
Scope = tuple[LoopId, ...]
"""The loops that something is computed in, outermost first."""


@dataclass(frozen=True)
class Operator:
    """What an expression does. Its `repr` is its identity, so that 1, 1.0 and True stay apart."""

    operand_counts: ClassVar[Container[int]] = (1,)

    def admits(self, inputs: Sequence["Expression"], result: Form) -> bool:
        """Whether the language could have built this. Asked of graphs from other processes."""
        return False

    def signature(self) -> str:
        """The operation without its data or constants, which is what a plan is matched by."""
        return type(self).__name__.lower()

    def recipe(self) -> str:
        """The operation with its constants, as text that is the same in every process."""
        return repr(self)

    def density(self, expr: "Expression") -> float | None:
        """The expected share of non-zero entries if the result is sparse; None if it is dense."""
        return None

    @property
    def keeps_stored_zeros(self) -> bool:
        """Whether it sees the stored zeros of sparse operands, and may have some in its result."""
        return False

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 0

    def rebuilt(self, expr: "Expression", inputs: tuple["Expression", ...]) -> "Expression":
        return Expression(self, inputs, expr.shape, expr.dtype, expr.origin)

    def scope(self, expr: "Expression") -> Scope:
        """The loops that it runs in: only those of its operands, which hoists loop invariants."""
        return max((operand.scope for operand in expr.inputs), key=len, default=())


@dataclass(frozen=True, eq=False, slots=True)
class Expression:
    """A matrix to be computed. Expressions that compute the same thing are equal."""

    op: Operator
    inputs: tuple["Expression", ...] = field(repr=False)
    shape: Shape
    dtype: np.dtype[Any]
    origin: str = ""
    """The user's "file:line"."""
    digest: bytes = field(init=False, repr=False)
    density: float | None = field(init=False)
    scope: Scope = field(init=False, repr=False)

    def __post_init__(self) -> None:
        density = self.op.density(self) if can_be_sparse(self.dtype) else None
        object.__setattr__(self, "density", density)
        object.__setattr__(self, "scope", self.op.scope(self))
        identity = f"{self.op!r} {self.shape} {self.dtype.str}".encode()
        identity += b"".join(expr.digest for expr in self.inputs)
        object.__setattr__(self, "digest", hashlib.blake2b(identity, digest_size=16).digest())

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.digest == other.digest

    @property
    def form(self) -> Form:
        return self.shape, self.dtype

    @property
    def is_sparse(self) -> bool:
        return self.density is not None

    @property
    def nbytes(self) -> int:
        return stored_bytes(self.shape, self.dtype, self.density)

    @property
    def runs(self) -> int:
        """How often it is expected to be computed."""
        return math.prod(loop.expected_iter for loop in self.scope)

    def with_inputs(self, inputs: Iterable["Expression"]) -> "Expression":
        inputs = tuple(inputs)
        if inputs == self.inputs:
            return self
        return self.op.rebuilt(self, inputs)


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


def all_expressions(roots: Sequence[Expression]) -> list[Expression]:
    return post_order(roots, lambda expr: expr.inputs)


def transform(
    roots: Sequence[Expression], change: Callable[[Expression, Expression], Expression]
) -> list[Expression]:
    """Rebuild the graph from its leaves up. `change` gets each expression as it was and with its
    new operands, and returns what takes its place."""
    new: dict[Expression, Expression] = {}
    for expr in all_expressions(roots):
        new[expr] = change(expr, expr.with_inputs(new[operand] for operand in expr.inputs))
    return [new[root] for root in roots]


def count_uses(roots: Sequence[Expression]) -> Counter[Expression]:
    """How often each expression is an operand or a root."""
    return Counter(
        [*roots, *(operand for expr in all_expressions(roots) for operand in expr.inputs)]
    )


def outline(roots: Sequence[Expression]) -> dict[str, Any]:
    """The graph's operations, shapes and dtypes as JSON values, with no path, seed or constant."""
    numbers = {expr: number for number, expr in enumerate(all_expressions(roots))}
    name_of = cache(lambda dtype: dtype.name)
    exprs = [
        {
            "op": expr.op.signature(),
            "inputs": [numbers[operand] for operand in expr.inputs],
            "shape": list(expr.shape),
            "dtype": name_of(expr.dtype),
        }
        for expr in numbers
    ]
    return {"nodes": exprs, "outputs": [numbers[root] for root in roots]}
