"""Recognises an index that is arithmetic on the counters of loops, and makes a window of it."""

from collections import Counter
from itertools import product

from cumulon.plans.ir.expression import Expression, all_expressions
from cumulon.plans.ir.leaves import Full
from cumulon.plans.operators.iterations import (
    ARITHMETIC,
    MAX_FORMULA_LENGTH,
    Formula,
    LoopCounter,
    Window,
    is_formula,
)
from cumulon.plans.operators.loops import COUNT
from cumulon.plans.operators.tilewise import Ufunc
from cumulon.tiles.errors import BadIndexError, from_numpy


def batch_window(number: Expression, size: int) -> Window | None:
    """None if only the nodes will know the batch's number."""
    start = _formula(number)
    return _window(number, (*start, size, "multiply"), size) if start else None


def has_moving_slice(key: object) -> bool:
    """Whether a slice of the key changes with a loop's iteration."""
    slices = (
        each for each in (key if isinstance(key, tuple) else [key]) if isinstance(each, slice)
    )
    parts = (_scalar(part) for each in slices for part in (each.start, each.stop, each.step))
    return any(part and part.scope for part in parts)


def index_window(item: object, length: int, origin: str) -> Window | None:
    """For one item of a key. None if it does not follow from counters alone."""
    window = None
    if isinstance(item, slice) and has_moving_slice(item):
        window = _slice_window(item, length, origin)
    elif (index := _scalar(item)) and (start := _formula(index)):
        window = _window(index, start, 1, (-length, length - 1))
    if window:
        _require_inside(window, length, origin)
    return window


def _require_inside(window: Window, length: int, origin: str) -> None:
    """The nodes check each iteration, but the usual mistake shows in the first or the last."""
    try:
        for iterations in product(*((1, loop.expected_iter) for loop in window.loops)):
            window.require_allowed(iterations, length)
    except IndexError as error:
        raise from_numpy(error, origin) from None


def _slice_window(item: slice, length: int, origin: str) -> Window:
    first, stop, step = map(_scalar, (item.start, item.stop, item.step))
    start, end = (_formula(expr) if expr else None for expr in (first, stop))
    if first and start and end and not step and item.step in (None, 1):
        terms = _terms(end)
        terms.subtract(_terms(start))
        size = terms.pop((), 0)
        is_fixed = 0 < size <= length and not any(terms.values())
        if is_fixed and (window := _window(first, start, size, (0, length - size))):
            return window
    raise BadIndexError(
        f"{origin}: a slice that changes in a loop must keep one length that fits the axis, and "
        "follow from the counter, as in X[i * 64 : (i + 1) * 64]. Or use cm.batch(X, i, 64)"
    )


def _scalar(item: object) -> Expression | None:
    expr = getattr(item, "node", None)
    return expr if isinstance(expr, Expression) and getattr(item, "shape", None) == () else None


def _window(
    index: Expression, start: Formula, size: int, allowed_starts: tuple[int, int] | None = None
) -> Window | None:
    if not (index.scope and is_formula(start, len(index.scope))):
        return None
    return Window(index.scope, start, size, allowed_starts)


def _formula(root: Expression) -> Formula | None:
    formulas: dict[Expression, Formula] = {}
    for expr in all_expressions([root]):
        op, formula = expr.op, list[int | str]()
        if expr.form != COUNT:
            return None
        if isinstance(op, LoopCounter):
            formula.append(op.describe())
        elif isinstance(op, Full):
            formula.append(int(op.value))
        elif isinstance(op, Ufunc) and op.name == "negative":
            formula += 0, *formulas[expr.inputs[0]], "subtract"
        elif isinstance(op, Ufunc) and op.name in ARITHMETIC:
            for argument in op.arguments([formulas[operand] for operand in expr.inputs]):
                formula += argument if isinstance(argument, tuple) else [int(argument)]
            formula.append(op.name)
        if not 0 < len(formula) <= MAX_FORMULA_LENGTH:
            return None
        formulas[expr] = tuple(formula)
    return formulas[root]


def _terms(formula: Formula) -> Counter[Formula]:
    """As a sum of multiples of counters, of () for 1, and of parts that are not linear."""
    stack: list[tuple[int, Counter[Formula]]] = []
    for at, item in enumerate(formula):
        if item not in ARITHMETIC:
            stack.append((at, Counter({(): item} if isinstance(item, int) else {(item,): 1})))
            continue
        (_, right), (start, left) = stack.pop(), stack.pop()
        if item == "multiply" and set(left) == {()}:
            left, right = right, left
        if item == "add":
            left.update(right)
        elif item == "subtract":
            left.subtract(right)
        elif item == "multiply" and set(right) == {()}:
            left = Counter({term: times * right[()] for term, times in left.items()})
        else:
            left = Counter([formula[start : at + 1]])
        stack.append((start, left))
    return stack[0][1]
