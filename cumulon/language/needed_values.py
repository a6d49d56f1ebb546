"""Computes a value that Python cannot go on without, as for `if`, and keeps it.

The matrices that the program still holds and that the value is made from are kept too. So a loop
that tests its state in each round computes each round once.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from typing import Any

from cumulon.language.origins import user_line
from cumulon.language.semantics.views import live_expressions, replace_in_live_views
from cumulon.plans.ir.expression import Expression, all_expressions
from cumulon.plans.ir.leaves import Generated, Input, Leaf, loaded_paths
from cumulon.plans.operators.tilewise import TileWise, Transpose, untransposed
from cumulon.tiles.errors import BadTypeError, TooLargeError
from cumulon.tiles.sources import ArraySource
from cumulon.tiles.sparse import whole_sparse

MAX_KEPT_BYTES = 2**28
"""Of what one request keeps beside its own value."""
_IS_PLANNING = ContextVar("is planning", default=False)


class Need(Enum):
    """What asks for a value, and the lazy way to write it."""

    TRUTH = (
        "a condition, as in `if` or `while`,",
        "Choose with cm.where, or loop with cm.iterate(..., until=)",
    )
    NUMBER = "a Python number", "Go on with the lazy scalar, or make it an output"
    SHAPE = (
        "a shape that depends on data",
        "Keep the shape with cm.where(mask, values, 0), or store the entries with cm.sparse",
    )
    BINS = "the length of bincount", "Give the number of bins as minlength"
    ARRAY = (
        "changing a NumPy array in place",
        "Wrap that array in cm.asarray, or write x = x + y for x += y",
    )


@contextmanager
def planning() -> Iterator[None]:
    """While a program is built only to be priced. What it computed now would be in no price."""
    token = _IS_PLANNING.set(True)
    try:
        yield
    finally:
        _IS_PLANNING.reset(token)


def needed_values(expression: Expression, need: Need) -> Any:
    """With two dimensions, and sparse if the expression is. Do not change them."""
    from cumulon.language.evaluation import compute_small, lacks_data

    subject, advice = need.value
    if _is_in_memory(expression):
        return _array_of(expression)
    if _IS_PLANNING.get() or lacks_data(expression):
        when = "inside the step of cm.iterate" if expression.scope else "when planning"
        raise BadTypeError(
            f"{user_line()}: {subject} needs values, which a lazy matrix does not have {when}. "
            f"{advice}"
        )
    wanted = [untransposed(expression)]
    companions = _worth_keeping(wanted[0])
    # Nobody has asked for the companions, so they must not make the request fail.
    with suppress(TooLargeError, OverflowError):
        if companions:
            arrays = compute_small(wanted, subject, advice, companions)
            return _keep(expression, wanted + companions, arrays)
    return _keep(expression, wanted, compute_small(wanted, subject, advice))


def cheap_values(expression: Expression) -> Any:
    """As `needed_values`, for a caller that can do without: None unless they are in memory or take
    a moment. Nothing is kept, so the program is the same either way, and so is its price."""
    if _is_in_memory(expression):
        return _array_of(expression)
    from cumulon.language.evaluation import compute_if_cheap

    return compute_if_cheap(expression)


def _is_in_memory(expr: Expression) -> bool:
    op = untransposed(expr).op
    return isinstance(op, Input) and isinstance(op.source, ArraySource)


def _array_of(expr: Expression) -> Any:
    if isinstance(expr.op, Transpose):
        return _array_of(expr.inputs[0]).T
    assert isinstance(expr.op, Input) and isinstance(expr.op.source, ArraySource)
    return expr.op.source.array.reshape(expr.shape)


def _worth_keeping(root: Expression) -> list[Expression]:
    """The live matrices on the way to `root`, and those that a few real steps make of them. The
    latter would otherwise hold on to the kept values of every round."""
    needed, live = set(all_expressions([root])), list(map(untransposed, live_expressions()))
    made = {expr for expr in needed if not isinstance(expr.op, Leaf)}
    at_hand = set(needed)
    for expr in all_expressions(live):
        is_step = isinstance(expr.op, TileWise | Transpose) and expr.dtype.kind == "f"
        is_source = _is_in_memory(expr) or isinstance(expr.op, Generated)
        if not expr.scope and (is_source or (is_step and at_hand.issuperset(expr.inputs))):
            at_hand.add(expr)
            if not made.isdisjoint(expr.inputs):
                made.add(expr)
    # The order of a set would change the graph from one process to the next.
    chosen = [expr for expr in dict.fromkeys(live) if expr in made and expr != root]
    chosen = sorted((e for e in chosen if not e.scope), key=lambda expr: expr.nbytes)
    while sum(expr.nbytes for expr in chosen) > MAX_KEPT_BYTES:
        chosen.pop()
    return chosen


def _keep(asked: Expression, computed: Sequence[Expression], arrays: Sequence[Any]) -> Any:
    leaves = {}
    for expr, array in zip(computed, arrays, strict=True):
        source = ArraySource(whole_sparse(array) if expr.is_sparse else array)
        leaf = Input(None, source, made_from=tuple(loaded_paths([expr])))
        leaves[expr] = Expression(leaf, (), expr.shape, expr.dtype, expr.origin)
    replace_in_live_views(leaves)
    return arrays[0] if asked in leaves else arrays[0].T
