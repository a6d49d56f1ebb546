"""The rewrite that orders products by cost, and turns powers into products.

A chain is a tree of products and transposes whose inner results nothing else uses. Its factors
may be bracketed in any way. A factor that is itself a chain or a power may be opened up and join
the chain: that is how G @ (A @ A.T)^5 avoids forming A @ A.T.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cumulon.plans.ir.expression import Expression, all_expressions, count_uses
from cumulon.plans.operators.products import Power, is_free_product, matmul, power_by_squaring
from cumulon.plans.operators.tilewise import Transpose, transpose, untransposed
from cumulon.plans.rewrites.chains import MAX_EXACT_FACTORS, Bracketing, Span, bracket, is_cheaper
from cumulon.plans.rewrites.common import (
    Rewritten,
    as_regrouped,
    can_regroup,
    describe_factors,
    expression_flops,
    graph_flops,
    multiply_out,
    signed_ids,
    transpose_invariant_key,
)
from cumulon.plans.rewrites.sharing import share_transposed_products
from cumulon.tiles.units import format_flops, format_shape

MAX_OPENED_FACTORS = 10_000
MAX_OPENING_TRIALS = 8
MAX_POOLED_FACTORS = 6


@dataclass(frozen=True)
class _Chain:
    factors: list[Expression]
    """Expressions of the original graph, or their transposes. Empty if there would be too many."""
    flops: float
    """To compute the chain on its own, with every factor that it has opened."""
    written_flops: float


def order_products(roots: Sequence[Expression]) -> Rewritten:
    """Each chain decides for itself what to share, and others may not follow. So the whole graph
    is ordered with and without sharing, and priced."""
    chains = _Chains(roots)
    options = [_Ordering(chains, open_shared=True)]
    if options[0].opened_shared:
        options.insert(0, _Ordering(chains, open_shared=False))
    if chains.pooled:
        options.append(_Ordering(chains, open_shared=False, pool=True))
    results = [Rewritten(share_transposed_products(o.roots), o.notes.values()) for o in options]
    return min(results, key=lambda result: graph_flops(result.roots)) if results[1:] else results[0]


def expand_powers(roots: Sequence[Expression]) -> list[Expression]:
    """By squaring, leaving all else as written."""
    return _Ordering(_Chains(roots), reorder=False).roots


class _Chains:
    """The chains of a graph as written."""

    def __init__(self, roots: Sequence[Expression]) -> None:
        self.roots, self.exprs, self.uses = roots, all_expressions(roots), count_uses(roots)
        self._inner: set[Expression] = set()
        for expr in reversed(self.exprs):
            if is_free_product(expr) or expr in self._inner:
                self._inner.update(
                    operand
                    for operand in expr.inputs
                    if (is_free_product(operand) or isinstance(operand.op, Transpose))
                    and self.uses[operand] == 1
                    and can_regroup(operand, expr)
                )
        others = (n for n in self.exprs if not (is_free_product(n) or isinstance(n.op, Transpose)))
        needed_anyway = [*roots, *(operand for expr in others for operand in expr.inputs)]
        self.needed_anyway = set(map(untransposed, needed_anyway))
        self.written = {
            expr: self._flatten(expr)
            for expr in self.exprs
            if is_free_product(expr) and expr not in self._inner
        }
        self._numbers: dict[Expression, int] = {}
        self.pooled = self._pool()

    def shares(self, factors: list[Expression]) -> tuple[tuple[Span, float], ...]:
        spans = self._spans(factors)
        return tuple((span, self.pooled[key]) for span, key in spans if key in self.pooled)

    def _pool(self) -> dict[tuple[int, ...], float]:
        """For runs of factors that occur more than once, each occurrence's share of the cost."""
        counts: Counter[tuple[int, ...]] = Counter()
        free = set()
        for root, chain in self.written.items():
            ends: dict[tuple[int, ...], int] = {}
            for (start, stop), key in self._spans(chain.factors):
                if ends.get(key, 0) <= start:
                    counts[key] += 1
                    ends[key] = stop
                if stop - start == len(chain.factors) and root in self.needed_anyway:
                    free.add(key)
        return {key: 0 if key in free else 1 / n for key, n in counts.items() if n > 1}

    def _spans(self, factors: list[Expression]) -> Iterator[tuple[Span, tuple[int, ...]]]:
        if len(factors) <= MAX_EXACT_FACTORS:
            numbers = signed_ids(factors, self._numbers)
            for start in range(len(factors)):
                for stop in range(start + 2, min(start + MAX_POOLED_FACTORS, len(factors)) + 1):
                    yield (start, stop), transpose_invariant_key(numbers[start:stop])

    def _flatten(self, root: Expression) -> _Chain:
        factors, flops = [], 0.0
        stack = [(root, False)]
        while stack:
            expr, flipped = stack.pop()
            if expr is not root and expr not in self._inner:
                factors.append(transpose(expr) if flipped else expr)
            elif isinstance(expr.op, Transpose):
                stack.append((expr.inputs[0], not flipped))
            else:
                flops += expression_flops(expr)
                stack += [(operand, flipped) for operand in expr.inputs[:: 1 if flipped else -1]]
        return _Chain(factors, flops, flops)


class _Ordering:
    def __init__(
        self, graph: _Chains, open_shared: bool = False, pool: bool = False, reorder: bool = True
    ) -> None:
        self.opened_shared = False
        self.notes: dict[Expression, str] = {}
        self._graph, self._open_shared, self._pool = graph, open_shared, pool
        self._rewritten: dict[Expression, Expression] = {}
        self._chains: dict[Expression, _Chain] = {}
        for expr in graph.exprs:
            if isinstance(expr.op, Power):
                self._square(expr, expr.op.exponent)
            else:
                operands = (self._rewritten[operand] for operand in expr.inputs)
                self._rewritten[expr] = expr.with_inputs(operands)
            if reorder and expr in graph.written:
                self._order_chain(expr)
            elif reorder and expr in self._chains:
                self._multiply_power_out(expr)
        self.roots = [self._rewritten[root] for root in graph.roots]

    def _square(self, expr: Expression, exponent: int) -> None:
        """Compute a power by squaring, and keep its factors for a chain that may open it."""
        base = expr.inputs[0]
        repeated = _Chain([base], 0, 0)
        if base in self._chains and self._graph.uses[base] == 1:
            repeated = self._chains[base]
        products: list[Expression] = []

        def times(left: Expression, right: Expression) -> Expression:
            products.append(matmul(left, right, expr.origin))
            return products[-1]

        result = power_by_squaring(self._rewritten[base], exponent, times)
        flops = sum(map(expression_flops, products), 0.0)
        fits = len(repeated.factors) * exponent <= MAX_OPENED_FACTORS
        factors = repeated.factors * exponent if fits else []
        self._chains[expr] = _Chain(factors, flops + repeated.flops, flops + repeated.written_flops)
        self._rewritten[expr] = result

    def _multiply_power_out(self, expr: Expression) -> None:
        """Squaring is not the cheapest for a sparse base, or for one of low rank."""
        squared = self._chains[expr]
        if 2 < len(squared.factors) <= MAX_EXACT_FACTORS:
            order = self._bracket(squared.factors)
            if is_cheaper(order.flops, squared.flops):
                self._adopt(
                    expr, _Chain(squared.factors, order.flops, squared.written_flops), order
                )

    def _order_chain(self, root: Expression) -> None:
        written = self._chains[root] = self._graph.written[root]
        factors, flops, written_flops = written.factors, written.flops, written.flops
        best = self._bracket(factors)
        for candidate, share in self._openable(root, factors)[:MAX_OPENING_TRIALS]:
            chain = self._chains[candidate]
            if not (opened := _open(factors, candidate, chain.factors)):
                continue
            trial = self._bracket(opened)
            if is_cheaper(trial.flops, best.flops + share * chain.flops):
                factors, best = opened, trial
                flops += share * chain.flops
                written_flops += share * chain.written_flops
                self.opened_shared |= 0 < share < 1
                if share:
                    self.notes.pop(candidate, None)
        if is_cheaper(best.flops, flops) and (len(factors) > 2 or factors != written.factors):
            self._adopt(root, _Chain(factors, best.flops, written_flops), best)

    def _bracket(self, factors: list[Expression]) -> Bracketing:
        return bracket(describe_factors(factors), self._graph.shares(factors) if self._pool else ())

    def _adopt(self, root: Expression, chain: _Chain, order: Bracketing) -> None:
        operands = []
        for factor in chain.factors:
            expr = self._rewritten[untransposed(factor)]
            operands.append(transpose(expr) if isinstance(factor.op, Transpose) else expr)
        ordered = multiply_out(operands, order, root)
        if ordered != self._rewritten[root]:
            self.notes[root] = (
                f"{root.origin}: reordered a {format_shape(root.shape)} product of {len(operands)} "
                f"factors, from {format_flops(chain.written_flops)} to {format_flops(chain.flops)}"
            )
            self._rewritten[root] = as_regrouped(ordered)
        self._chains[root] = chain

    def _openable(
        self, root: Expression, factors: list[Expression]
    ) -> list[tuple[Expression, float]]:
        """Factors that are products, costliest first, and the share of each that opening saves."""
        found = []
        here, uses = Counter(factors), self._graph.uses
        for expr in dict.fromkeys(map(untransposed, factors)):
            if expr in self._chains and can_regroup(expr, root):
                flipped = transpose(expr)
                share = (here[expr] + here[flipped]) / (uses[expr] + max(uses[flipped] - 1, 0))
                if expr in self._graph.needed_anyway or (share < 1 and not self._open_shared):
                    share = 0
                found.append((expr, share))
        return sorted(found, key=lambda pair: -self._chains[pair[0]].flops)


def _open(
    factors: list[Expression], target: Expression, parts: list[Expression]
) -> list[Expression]:
    """Put `parts` in the place of `target`. Empty if they are not known, or too many."""
    if not parts:
        return []
    flipped = {part: transpose(part) for part in set(parts)}
    replacements = {target: parts, transpose(target): [flipped[part] for part in parts[::-1]]}
    opened: list[Expression] = []
    for factor in factors:
        opened += replacements.get(factor, [factor])
        if len(opened) > MAX_OPENED_FACTORS:
            return []
    return opened
