"""The rewrite that orders products by cost, and turns powers into products.

A chain is a tree of products and transposes whose inner results nothing else uses. Its factors
may be bracketed in any way. A factor that is itself a chain or a power, and that only chains use,
may be opened up and join the chain: that is how G @ (A @ A.T)^5 avoids forming A @ A.T.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from cumulon.plans.chains import Bracketing, bracket
from cumulon.plans.graph import Node, all_nodes, count_uses
from cumulon.plans.operators import MatMul, Power, Transpose, matmul, transpose
from cumulon.tiles.units import format_flops, format_shape

MAX_OPENED_FACTORS = 10_000
MAX_OPENING_TRIALS = 8


@dataclass(frozen=True)
class _Chain:
    factors: list[Node]
    """Nodes of the original graph, or their transposes. Empty if there would be too many."""
    flops: int
    """To compute the chain on its own, with every factor that it has opened."""
    written_flops: int


def order_products(roots: Sequence[Node], reorder: bool = True) -> tuple[list[Node], list[str]]:
    """Return the rewritten roots, and a sentence on each chain that became cheaper."""
    best = _Ordering(roots, reorder, open_shared=True)
    if best.opened_shared:
        # If some chains open a shared factor and others keep it, it is paid for twice.
        best = min(_Ordering(roots, reorder, open_shared=False), best, key=_Ordering.flops)
    return best.roots, list(best.notes.values())


class _Ordering:
    def __init__(self, roots: Sequence[Node], reorder: bool, open_shared: bool) -> None:
        self.opened_shared = False
        self._open_shared = open_shared
        self.rewritten: dict[Node, Node] = {}
        self.notes: dict[Node, str] = {}
        self._uses = count_uses(roots)
        self._chains: dict[Node, _Chain] = {}
        nodes = all_nodes(roots)
        self._inner = self._inner_nodes(nodes)
        others = (node for node in nodes if not isinstance(node.op, MatMul | Transpose))
        needed_anyway = [*roots, *(operand for node in others for operand in node.inputs)]
        self._needed_anyway = set(map(_untransposed, needed_anyway))
        for node in nodes:
            operands = [self.rewritten[operand] for operand in node.inputs]
            if isinstance(node.op, Power):
                self.rewritten[node] = self._power(node, node.op.exponent)
            else:
                self.rewritten[node] = node.with_inputs(operands)
                if reorder and isinstance(node.op, MatMul) and node not in self._inner:
                    self._order_chain(node)
        self.roots = [self.rewritten[root] for root in roots]

    def flops(self) -> int:
        return sum(_flops(node) for node in all_nodes(self.roots) if isinstance(node.op, MatMul))

    def _inner_nodes(self, nodes: list[Node]) -> set[Node]:
        """The products and transposes that lie inside a larger chain."""
        inner: set[Node] = set()
        for node in reversed(nodes):
            if isinstance(node.op, MatMul) or node in inner:
                inner.update(
                    operand
                    for operand in node.inputs
                    if isinstance(operand.op, MatMul | Transpose)
                    and self._uses[operand] == 1
                    and _can_regroup(operand, node)
                )
        return inner

    def _power(self, node: Node, exponent: int) -> Node:
        """Compute a power by squaring, and keep its factors for a chain that may open it."""
        base = node.inputs[0]
        repeated = _Chain([base], 0, 0)
        if base in self._chains and self._uses[base] == 1:
            repeated = self._chains[base]
        products = exponent.bit_length() + exponent.bit_count() - 2
        flops = products * 2 * node.shape[0] ** 3
        fits = len(repeated.factors) * exponent <= MAX_OPENED_FACTORS
        self._chains[node] = _Chain(
            repeated.factors * exponent if fits else [],
            flops + repeated.flops,
            flops + repeated.written_flops,
        )
        result = self.rewritten[base]
        for bit in bin(exponent)[3:]:
            result = matmul(result, result, node.origin)
            if bit == "1":
                result = matmul(result, self.rewritten[base], node.origin)
        return result

    def _order_chain(self, root: Node) -> None:
        factors, flops = self._flatten(root)
        written_flops = flops
        best = bracket(_lengths(factors))
        for candidate, share in self._openable(root, factors)[:MAX_OPENING_TRIALS]:
            chain = self._chains[candidate]
            opened = _open(factors, candidate, chain.factors)
            if not opened:
                continue
            trial = bracket(_lengths(opened))
            if trial.flops < best.flops + share * chain.flops:
                factors, best = opened, trial
                flops += int(share * chain.flops)
                written_flops += int(share * chain.written_flops)
                self.opened_shared |= share < 1
                self.notes.pop(candidate, None)
        if best.flops < flops:
            self.rewritten[root] = self._multiply(root, factors, best)
            self.notes[root] = (
                f"{root.origin}: reordered a {format_shape(root.shape)} product of {len(factors)} "
                f"factors, from {format_flops(written_flops)} to {format_flops(best.flops)}"
            )
        self._chains[root] = _Chain(factors, min(best.flops, flops), written_flops)

    def _flatten(self, root: Node) -> tuple[list[Node], int]:
        """The factors of a chain from left to right, and the flops of its written order."""
        factors, flops = [], 0
        stack = [(root, False)]
        while stack:
            node, flipped = stack.pop()
            if node is not root and node not in self._inner:
                factors.append(transpose(node) if flipped else node)
            elif isinstance(node.op, Transpose):
                stack.append((node.inputs[0], not flipped))
            else:
                flops += _flops(node)
                stack += [(operand, flipped) for operand in node.inputs[:: 1 if flipped else -1]]
        return factors, flops

    def _openable(self, root: Node, factors: list[Node]) -> list[tuple[Node, Fraction]]:
        """Factors that only products use, dearest first, with this chain's share of their uses."""
        found = []
        here = Counter(factors)
        for node in dict.fromkeys(map(_untransposed, factors)):
            if (
                node in self._chains
                and node not in self._needed_anyway
                and _can_regroup(node, root)
            ):
                flipped = transpose(node)
                uses = self._uses[node] + max(self._uses[flipped] - 1, 0)
                share = Fraction(here[node] + here[flipped], uses)
                if share == 1 or self._open_shared:
                    found.append((node, share))
        return sorted(found, key=lambda pair: -self._chains[pair[0]].flops)

    def _multiply(self, root: Node, factors: list[Node], order: Bracketing) -> Node:
        from_start = []
        for factor in factors:
            node = self.rewritten[_untransposed(factor)]
            from_start.append(transpose(node) if isinstance(factor.op, Transpose) else node)
        for start, middle, _ in order.merges:
            left, right = from_start[start], from_start[middle]
            from_start[start] = matmul(left, right, root.origin, root.dtype)
        return from_start[0]


def integer_product_warnings(roots: Sequence[Node]) -> list[str]:
    """Where a real product takes an integer one, which is seldom what its author meant."""
    origins = {
        operand.origin: operand.dtype.name
        for node in all_nodes(roots)
        if isinstance(node.op, MatMul) and node.dtype.kind == "f"
        for operand in map(_untransposed, node.inputs)
        if isinstance(operand.op, MatMul | Power) and operand.dtype.kind in "iu"
    }
    return [
        f"{origin}: a product of {dtype} matrices feeds a real one. As in NumPy it may overflow "
        "silently, so it cannot be reordered. Convert its operands with .astype(float)."
        for origin, dtype in origins.items()
    ]


def _can_regroup(part: Node, whole: Node) -> bool:
    """Integers wrap and booleans saturate, so their products cannot move to another dtype."""
    return part.dtype == whole.dtype or part.dtype.kind == whole.dtype.kind == "f"


def _flops(product: Node) -> int:
    return 2 * product.shape[0] * product.inputs[0].shape[1] * product.shape[1]


def _untransposed(node: Node) -> Node:
    return node.inputs[0] if isinstance(node.op, Transpose) else node


def _lengths(factors: list[Node]) -> list[int]:
    return [factors[0].shape[0], *(factor.shape[1] for factor in factors)]


def _open(factors: list[Node], target: Node, parts: list[Node]) -> list[Node]:
    """Put `parts` in the place of `target`. Empty if they are not known, or too many."""
    if not parts:
        return []
    flipped = {part: transpose(part) for part in set(parts)}
    replacements = {target: parts, transpose(target): [flipped[part] for part in parts[::-1]]}
    opened: list[Node] = []
    for factor in factors:
        opened += replacements.get(factor, [factor])
        if len(opened) > MAX_OPENED_FACTORS:
            return []
    return opened
