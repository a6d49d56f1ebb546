"""Compiles a program once, however often it is written again for other data of the same form."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from cachetools import LRUCache

from cumulon.plans.ir.expression import Expression, all_expressions
from cumulon.plans.ir.leaves import Input
from cumulon.plans.ir.thresholds import DEFAULT_THRESHOLDS, Thresholds
from cumulon.plans.lowering.compiler import compile_graph
from cumulon.plans.lowering.estimates import SOURCE_SKETCHES
from cumulon.plans.lowering.template import Template
from cumulon.plans.operators.selections import Take
from cumulon.plans.operators.user_function import MapBlocks
from cumulon.plans.rewrites.triangles import takes_panels
from cumulon.tiles.formats.graph_parts.sources import PartitionedGraph
from cumulon.tiles.sources import ArraySource

MAX_KEPT_EXPRESSIONS = 20_000
POSITIONS_AN_EXPRESSION = 128
"""A template keeps the positions that its program picks, and so many take an expression's room."""

TEMPLATES: LRUCache[bytes, tuple[Template, list[int], int]] = LRUCache(
    MAX_KEPT_EXPRESSIONS, getsizeof=lambda kept: kept[2]
)
"""Each without its inputs, so that it holds no data; their places in the graph; and its size."""
_LOCK = threading.Lock()


def compile_cached(
    outputs: Mapping[str, Expression],
    rewrite: bool,
    densities: Sequence[float | None],
    thresholds: Thresholds = DEFAULT_THRESHOLDS,
) -> Template:
    """As `compile_graph`, with the template's `for_small_nodes`."""
    exprs = all_expressions(list(outputs.values()))
    template = _cached(exprs, outputs, rewrite, densities, thresholds)
    small = thresholds.for_small_nodes()
    if any(takes_panels(expr, small) and not takes_panels(expr, thresholds) for expr in exprs):
        again = partial(compile_cached, outputs, rewrite, densities, small)
        return replace(template, for_small_nodes=again)
    return template


def _cached(
    exprs: list[Expression],
    outputs: Mapping[str, Expression],
    rewrite: bool,
    densities: Sequence[float | None],
    thresholds: Thresholds,
) -> Template:
    leaves = [expr for expr in exprs if isinstance(expr.op, Input)]
    size = len(exprs) + sum(map(_positions, exprs)) // POSITIONS_AN_EXPRESSION
    if densities or size > MAX_KEPT_EXPRESSIONS or any(map(_entries_matter, leaves)):
        return compile_graph(outputs, rewrite, densities, thresholds)
    inputs = [expr.op for expr in leaves if isinstance(expr.op, Input)]
    key = _key(exprs, outputs, (rewrite, thresholds))
    with _LOCK:
        kept = TEMPLATES.get(key)
    if kept:
        return replace(kept[0], inputs=tuple(inputs[at] for at in kept[1]))
    template = replace(compile_graph(outputs, rewrite, densities, thresholds), cache_key=key)
    places = {leaf: at for at, leaf in enumerate(inputs)}
    bare = replace(template, inputs=())
    with _LOCK:
        TEMPLATES[key] = bare, [places[leaf] for leaf in template.inputs], size
    return template


def _positions(expr: Expression) -> int:
    if isinstance(expr.op, MapBlocks):
        return len(expr.op.pickled) // 8
    return len(expr.op.rows) if isinstance(expr.op, Take) and not expr.op.is_slice else 0


def _entries_matter(leaf: Expression) -> bool:
    """The compiler looks at where the entries of a sparse array or a graph in parts lie."""
    source = getattr(leaf.op, "source", None)
    return leaf.is_sparse and isinstance(source, ArraySource | PartitionedGraph)


def _kind_of(leaf: Input, is_sparse: bool) -> object:
    """The compiler knows how a persisted sparse matrix is filled, so it stands only for itself."""
    has_sketch = is_sparse and leaf.source in SOURCE_SKETCHES
    return leaf.name, leaf.assumed_density, type(leaf.source), has_sketch and leaf.token


def _key(exprs: list[Expression], outputs: Mapping[str, Expression], options: object) -> bytes:
    """All that makes expressions equal, and their lines, but not which inputs or loops they are."""
    numbers = {expr: number for number, expr in enumerate(exprs)}
    parts: list[object] = [options, [(name, numbers[root]) for name, root in outputs.items()]]
    tokens: dict[str, None] = {}
    for expr in exprs:
        op = expr.op
        tokens |= {loop.token: None for loop in getattr(op, "loops", ())}
        what = _kind_of(op, expr.is_sparse) if isinstance(op, Input) else op
        operands = [numbers[operand] for operand in expr.inputs]
        parts.append((what, operands, expr.shape, expr.dtype.str, expr.density, expr.origin))
    text = repr(parts)
    for number, token in enumerate(tokens):
        text = text.replace(f"LoopId(token={token!r},", f"LoopId({number},")
    return hashlib.blake2b(text.encode()).digest()
