"""Holds a node that came from elsewhere to the rules that the language would have built it by."""

from itertools import accumulate
from typing import Any

import numpy as np

from cumulon.language.graph_values import DTYPES
from cumulon.plans.graph import Node, Operator, Scope
from cumulon.plans.leaves import Arange, Eye, Full, Leaf, Random
from cumulon.plans.operators import factorizations
from cumulon.plans.operators.guards import Guard
from cumulon.plans.operators.loops import Loop, LoopResult, Variable
from cumulon.plans.operators.products import MatMul, Power
from cumulon.plans.operators.reductions import REDUCTIONS, Fold, Locate
from cumulon.plans.operators.selections import Diagonal, Stack, Take
from cumulon.plans.operators.tilewise import Cast, Transpose, Ufunc
from cumulon.tiles.grid import Shape

MAX_EXPONENT, MAX_ITERATIONS, MAX_LOOP_DEPTH = 10_000, 1_000_000, 8

_VERDICT = (1, 1), DTYPES["bool"]
_BANDED: dict[type[Operator], tuple[int, ...]] = {
    factorizations.Solve: (2,),
    factorizations.Inverse: (1,),
    factorizations.Cholesky: (1,),
    factorizations.Eigh: (1,),
    factorizations.Svd: (1,),
    factorizations.BandR: (1, 2),
    factorizations.BandQ: (1, 2),
    factorizations.LeastSquares: (2,),
    Guard: (2,),
}
"""With their numbers of operands. LAPACK checks their shapes, when they run."""
OPERATORS: dict[str, type[Operator]] = {
    kind.__name__: kind
    for kinds in (
        (Full, Eye, Arange, Random, Ufunc, Cast, Transpose, MatMul, Power, Fold, Locate),
        (Take, Stack, Diagonal, Variable, Loop, LoopResult),
        _BANDED,
    )
    for kind in kinds
}
"""All that the language builds, but for inputs."""


def is_well_formed(
    op: Operator, inputs: tuple[Node, ...], shape: Shape, dtype: np.dtype[Any]
) -> bool:
    shapes, result = [node.shape for node in inputs], (shape, dtype)
    if isinstance(op, Leaf):
        return not inputs and _is_leaf(op, shape, dtype)
    if not inputs or any(isinstance(n.op, Loop) != isinstance(op, LoopResult) for n in inputs):
        return False
    (rows, columns), first = shapes[0], inputs[0]
    match op, shapes:
        case Ufunc(name, constants), _ if _is_call(name, constants, len(inputs)):
            return _facts(op.of(inputs, "")) == result
        case Cast(name), [_]:
            return name in DTYPES and result == (first.shape, DTYPES[name])
        case Transpose(), [_]:
            return result == ((columns, rows), first.dtype)
        case MatMul(split), [_, (inner, width)]:
            return columns == inner and shape == (rows, width) and min(split or [1]) > 0
        case Power(exponent), [_]:
            return rows == columns and result == _facts(first) and 2 <= exponent <= MAX_EXPONENT
        case Fold(name) | Locate(name), [_]:
            is_known = name in REDUCTIONS and name.startswith("arg") == isinstance(op, Locate)
            return is_known and shape == (1, columns)
        case Take(rows=taken), [_]:
            ends = (*taken[:1], *taken[-1:]) if isinstance(taken, range) else taken
            is_inside = all(0 <= row < rows for row in ends)
            return is_inside and result == ((len(taken), columns), first.dtype)
        case Stack(offsets), _:
            heights, widths = zip(*shapes, strict=True)
            is_tight = offsets == (0, *accumulate(heights)) and set(widths) == {columns}
            return is_tight and shape == (offsets[-1], columns)
        case Diagonal(), [_]:
            return rows == columns and result == ((1, columns), first.dtype)
        case Loop(), _:
            return _is_loop(op, inputs) and result == _VERDICT
        case LoopResult(slot), [_] if isinstance(first.op, Loop):
            counts = [((1, 1), DTYPES["int64"]), _VERDICT]
            return (
                slot >= 0
                and result == [*map(_facts, first.inputs[: first.op.slots]), *counts][slot]
            )
        case factorizations.Banded(bands=bands), _:
            return len(inputs) in _BANDED[type(op)] and 1 <= bands <= max(rows, 1)
    return False


def _facts(node: Node) -> tuple[Shape, np.dtype[Any]]:
    return node.shape, node.dtype


def _is_leaf(op: Leaf, shape: Shape, dtype: np.dtype[Any]) -> bool:
    match op:
        case Random(distribution, seed):
            return distribution in ("normal", "uniform") and seed >= 0 and dtype == np.float64
        case Variable(loops, slot, density):
            return _is_scope(loops) and slot >= 0 and 0 <= (density or 0) <= 1
    return shape[0] == 1 or not isinstance(op, Arange)


def _is_call(name: str, constants: tuple[Any, ...], operands: int) -> bool:
    """The kernel looks the name up in NumPy, which also has functions that read files."""
    if not all(isinstance(value, int | float | np.generic | None) for value in constants):
        return False
    function = vars(np).get(name)
    is_ufunc = isinstance(function, np.ufunc) and function.nout == 1 and not function.signature
    arguments = function.nin if function and is_ufunc else {"where": 3, "clip": 3}.get(name)
    return len(constants) == arguments and sum(value is None for value in constants) == operands


def _is_scope(loops: Scope) -> bool:
    iterations = (1 <= loop.expected_iter <= MAX_ITERATIONS for loop in loops)
    return 0 < len(loops) <= MAX_LOOP_DEPTH and all(iterations)


def _is_loop(op: Loop, inputs: tuple[Node, ...]) -> bool:
    slots = op.slots
    if not (_is_scope(op.loops) and op.loops[-1].expected_iter <= op.max_iter <= MAX_ITERATIONS):
        return False
    for slot, variable in enumerate(inputs[:slots]):
        is_own = isinstance(variable.op, Variable) and (variable.scope, variable.op.slot) == (
            op.loops,
            slot,
        )
        if not is_own or len(set(map(_facts, inputs[slot : 3 * slots : slots]))) > 1:
            return False
    verdicts = list(map(_facts, inputs[3 * slots :]))
    return 0 <= 3 * slots <= len(inputs) and verdicts in ([], [_VERDICT])
