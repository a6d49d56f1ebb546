"""`iterate`, a loop that is traced once and decides at run time when to stop, and `batch`."""

import dataclasses
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cumulon.language.functions import concat
from cumulon.language.matrix import Matrix, aligned, asarray
from cumulon.language.origins import user_line
from cumulon.language.semantics.counters import batch_window
from cumulon.language.semantics.labels import AxisLabels, Pending, known
from cumulon.language.semantics.views import OPEN_LOOPS
from cumulon.language.sources import arange, full
from cumulon.plans.ir.expression import Expression, LoopId, Scope, transform
from cumulon.plans.operators.iterations import LoopCounter
from cumulon.plans.operators.loops import COUNT, Loop, LoopResult, Variable
from cumulon.tiles.errors import BadTypeError, BadValueError, whole_number

DENSITY_ROUNDS = 3
"""A sparse state is priced at the density that it has after this many iterations."""


class Iterated(NamedTuple):
    """The result of `iterate`: the last state, the number of steps, and whether `until` held.

    Examples
    --------
    >>> print(cm.iterate(lambda x: 2 * x, 1, 3).state.compute())
    8
    """

    state: Any
    n_iter: Matrix
    converged: Matrix


def iterate(
    step: Callable[..., Any],
    state: Any,
    max_iter: int,
    until: Callable[[Any, Any], Any] | None = None,
    expected_iter: int | None = None,
    counter: bool = False,
    *,
    deadline_iter: int | None = None,
) -> Iterated:
    """Repeat `state = step(state)` until `until(old, new)` holds, at most `max_iter` times.

    Both functions are called only once, on lazy matrices. They cannot change a matrix from outside.

    Parameters
    ----------
    step : callable
        Gives the next state, with the same shapes and dtypes.
    state : array_like or tuple of them
        The first state.
    max_iter : int
        The run warns if it reaches this before `until` holds.
    until : callable, optional
        Gives one lazy boolean. Without it, the loop runs `max_iter` times.
    expected_iter : int, optional
        The iterations that cost estimates assume; by default `max_iter`.
    counter : bool
        Call `step(state, i)`, where `i` is the iteration's number: a lazy int64, from 0.
    deadline_iter : int, optional
        The iterations that a deadline allows for; by default `max_iter`. It is at least
        `expected_iter`. A loop that goes on for longer may be late.

    Returns
    -------
    state, n_iter, converged : Matrix
        A named tuple, whose state is grouped as the first one was.

    Examples
    --------
    >>> x, n_iter, _ = cm.iterate(lambda x: 2 * x, 1, 50, until=lambda old, new: new > 100)
    >>> print(*cm.compute(x, n_iter))
    128 7
    >>> print(cm.iterate(lambda total, i: total + i, 0, 5, counter=True).state.compute())
    10
    """
    origin = user_line()
    max_iter = whole_number(f"{origin}: max_iter", max_iter, 0)
    expected = max_iter
    if expected_iter is not None:
        expected = whole_number(
            f"{origin}: expected_iter", expected_iter, min(max_iter, 1), max_iter
        )
    if deadline_iter is not None:
        deadline_iter = whole_number(f"{origin}: deadline_iter", deadline_iter, expected, max_iter)
    if not callable(step) or not (until is None or callable(until)):
        raise BadTypeError(f"{origin}: step and until must be functions")
    initial = _matrices(state)
    if not max_iter:
        return Iterated(_copy_like(state, initial), full((), 0), full((), False))

    loops = (*OPEN_LOOPS.get(), LoopId(uuid.uuid4().hex, expected))
    old = [_variable(loops, slot, matrix) for slot, matrix in enumerate(initial)]
    opened = OPEN_LOOPS.set(loops)
    try:
        counts = [Matrix(Expression(LoopCounter(loops), (), *COUNT, origin), ())] if counter else []
        returned = _checked_state(step(_copy_like(state, old), *counts), initial, origin)
        new = [_in_order_of(*pair) for pair in zip(old, returned, strict=True)]
        conditions = (
            [] if until is None else [until(_copy_like(state, old), _copy_like(state, new))]
        )
    finally:
        OPEN_LOOPS.reset(opened)
    body = [matrix.node for matrix in (*old, *new)] + [
        _stop_condition(v, origin) for v in conditions
    ]
    body, slots = _with_stable_densities(body, len(old)), len(old)
    operands = (*body[:slots], *(matrix.node for matrix in initial), *body[slots:])
    op = Loop(loops, slots, max_iter, deadline_iter=deadline_iter)
    loop = Expression(op, operands, (1, 1), np.dtype(bool), origin)
    *final, n_iter, converged = (
        Matrix(
            Expression(LoopResult(slot), (loop,), like.node.shape, like.dtype, origin),
            like.shape,
            [known(labels) for labels in like.labels],
        )
        for slot, like in enumerate([*new, full((), 0, np.int64), full((), False)])
    )
    return Iterated(_copy_like(state, final), n_iter, converged)


def batch(a: Any, i: Any, size: int) -> Matrix:
    """Rows `i * size` to `(i + 1) * size`, going round at the end.

    Parameters
    ----------
    a : array_like
        A matrix or a vector.
    i : int or Matrix
        The batch's number. If it is a counter of `iterate`, or arithmetic on counters, only the
        batch's tiles are read. Any other lazy integer costs a pass over `a`.
    size : int
        The rows of a batch; at most those of `a`.

    Returns
    -------
    Matrix
        A copy, without row ids.

    Examples
    --------
    >>> cm.batch(cm.arange(5), 1, 3).compute()
    array([3, 4, 0])
    >>> step = lambda total, i: total + cm.batch(cm.arange(6), i, 2)
    >>> cm.iterate(step, cm.zeros(2, int), 3, counter=True).state.compute()
    array([6, 9])
    """
    origin, a = user_line(), asarray(a)
    if not a.ndim:
        raise BadValueError(f"{origin}: a scalar has no rows to make a batch of")
    length, labels = len(a), (None, *a.labels[1:])
    size = whole_number(f"{origin}: the size of a batch of {length:,} rows", size, 1, length)
    if not isinstance(i, Matrix):
        start = whole_number(f"{origin}: the batch's number", i, -(2**63)) * size % length
        rows, past_end = a.drop_labels()[start : start + size], start + size - length
        expr = (concat([rows, a.drop_labels()[:past_end]]) if past_end > 0 else rows).node
    elif i.shape or i.dtype.kind not in "iu":
        raise BadTypeError(
            f"{origin}: the batch's number must be one integer, not {i.dtype} of shape {i.shape}"
        )
    elif window := batch_window(i.node, size):
        expr = window.of(a.node, origin, axis=2 - a.ndim)
    else:
        expr = a.drop_labels()[(i.astype(np.int64) % length * size + arange(size)) % length].node
    return Matrix(expr, (size, *a.shape[1:]), labels)


def _variable(loops: Scope, slot: int, initial: Matrix) -> Matrix:
    leaf = Variable(loops, slot, initial.node.density)
    expr = Expression(leaf, (), initial.node.shape, initial.dtype, user_line())
    return Matrix(expr, initial.shape, [labels or Pending() for labels in initial.labels])


def _in_order_of(old: Matrix, new: Matrix) -> Matrix:
    """The next iteration takes the new state to have the ids of the old."""
    labels: list[AxisLabels] = []
    for axis, leading in enumerate(old.labels):
        new, shared = aligned(new, axis, leading)
        labels.append(shared)
    return Matrix(new.node, new.shape, labels)


def _is_group(state: Any) -> bool:
    has_matrix = isinstance(state, list) and any(isinstance(item, Matrix) for item in state)
    return has_matrix or isinstance(state, tuple)


def _matrices(state: Any) -> list[Matrix]:
    return [asarray(item) for item in (state if _is_group(state) else [state])]


def _copy_like(state: Any, matrices: list[Matrix]) -> Any:
    """Copies, which `+=` may change, grouped as `state` is."""
    copies = [matrix.copy() for matrix in matrices]
    return getattr(type(state), "_make", tuple)(copies) if _is_group(state) else copies[0]


def _checked_state(returned: Any, initial: list[Matrix], origin: str) -> list[Matrix]:
    if returned is None:
        raise BadTypeError(f"{origin}: the step returned None instead of the new state")
    new = _matrices(returned)
    if len(new) != len(initial):
        raise BadValueError(
            f"{origin}: the state has {len(initial)} matrices, but the step returned {len(new)}"
        )
    for slot, (before, after) in enumerate(zip(initial, new, strict=True)):
        name = f"{origin}: the step turns state" + (f"[{slot}]" if len(initial) > 1 else "")
        if after.shape != before.shape:
            raise BadValueError(f"{name} from shape {before.shape} into {after.shape}")
        if after.dtype != before.dtype:
            raise BadTypeError(
                f"{name} from {before.dtype} into {after.dtype}. Start from {after.dtype}, or "
                "convert the result with .astype"
            )
    return new


def _stop_condition(value: Any, origin: str) -> Expression:
    condition = asarray(value)
    if condition.shape or condition.dtype.kind != "b":
        raise BadTypeError(
            f"{origin}: until must give one boolean, not {condition.dtype} of shape "
            f"{condition.shape}. Compare a norm, or use .all()"
        )
    return condition.node


def _with_stable_densities(body: list[Expression], slots: int) -> list[Expression]:
    """`body` starts with the variables and their next values. A state stays sparse only if the step
    keeps it so, and one matrix turning dense may make another dense."""
    for turn in range(slots + DENSITY_ROUNDS):
        changed = {}
        for variable, following in zip(body[:slots], body[slots:], strict=False):
            now, then = variable.density, following.density
            if now is not None and (then is None or (then > now and turn < DENSITY_ROUNDS)):
                assert isinstance(variable.op, Variable)
                op = dataclasses.replace(variable.op, assumed_density=then)
                changed[variable] = dataclasses.replace(variable, op=op)
        if not changed:
            break
        body = transform(body, changed.get)
    return body
