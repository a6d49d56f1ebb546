"""Decides what becomes of an infinity in a regrouped product.

Regrouping turns inf * a + inf * b into inf * (a + b), so its infinity may stand for NumPy's NaN.
That matters only if a later step could make the infinity finite. This changes no job's place or
number.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from cumulon.plans.ir.expression import Expression, all_expressions, post_order
from cumulon.plans.operators.loops import Loop, LoopResult
from cumulon.plans.operators.reductions import Reduction
from cumulon.plans.operators.tilewise import SPECIAL, AtEntries, Ufunc
from cumulon.plans.rewrites.common import RegroupedOrigin
from cumulon.tiles.kernels.elementwise import OnInfinity
from cumulon.tiles.kernels.graphs.semirings import COMBINERS, REDUCERS

# Each of these may give a finite number for infinity, and gives NaN for NaN.
_BOUND_INFINITY = {"tanh", "arctan", "arctan2", "exp", "exp2", "expm1", "logaddexp", "logaddexp2"}
_BOUND_INFINITY |= {"minimum", "maximum", "min", "max", "clip", "sign", "reciprocal", "heaviside"}
_BOUND_INFINITY |= {"scatter_minimum", "scatter_maximum", "scan_minimum", "scan_maximum"}
_BOUND_INFINITY |= {f"{reduce}_{combine}" for reduce in REDUCERS for combine in COMBINERS}
_DIVISIONS = {"divide", "floor_divide", "remainder", "fmod"}
_POWERS = {"power", "float_power"}
# These may give a finite number for both, but not the same one. So may any step from real numbers
# to booleans or integers, unless it asks only whether they are zero.
_DROP_NAN = {
    "fmin",
    "fmax",
    "nanmin",
    "nanmax",
    "hypot",
    "mapblocks",
    "sort",
    "topk",
    "digit_counts",
}
_TEST_FOR_ZERO = {"any", "all", "cast", "logical_and", "logical_or", "logical_xor", "logical_not"}


def infinity_policies(roots: Sequence[Expression]) -> dict[Expression, OnInfinity]:
    """For each regrouped product whose infinity cannot be passed on as it is."""
    if not (regrouped := _regrouped(roots)):
        return {}
    sources = _value_sources(roots)
    used = post_order(roots, sources.__getitem__)

    def feeding(operands: Callable[[Expression], Sequence[Expression]]) -> set[Expression]:
        ends = [operand for expr in used for operand in operands(expr) if operand.dtype.kind == "f"]
        # Past a test for being finite, NaN and infinity are alike.
        found = post_order(ends, lambda expr: () if _name(expr) == "isfinite" else sources[expr])
        return regrouped.intersection(found)

    policies = dict.fromkeys(feeding(_bounded_operands), OnInfinity.NAN)
    return policies | dict.fromkeys(feeding(_tested_operands), OnInfinity.FAIL)


def _regrouped(roots: Sequence[Expression]) -> set[Expression]:
    """Goes by identity, since the program may also hold an equal product as it was written."""
    seen: dict[int, Expression] = {}
    stack = list(roots)
    while stack:
        if id(expr := stack.pop()) not in seen:
            seen[id(expr)] = expr
            stack += expr.inputs
    real = (expr for expr in seen.values() if expr.dtype.kind == "f")
    return {expr for expr in real if isinstance(expr.origin, RegroupedOrigin)}


def _value_sources(roots: Sequence[Expression]) -> dict[Expression, list[Expression]]:
    """What each expression takes its values from. A loop's stop condition gives none."""
    sources: defaultdict[Expression, list[Expression]] = defaultdict(list)
    for expr in all_expressions(roots):
        if isinstance(expr.op, Loop):
            variables, initial, following, _ = expr.op.operands(expr)
            for variable, first, later in zip(variables, initial, following, strict=True):
                sources[variable] += first, later
        elif isinstance(expr.op, LoopResult):
            (loop,), slot = expr.inputs, expr.op.slot
            assert isinstance(loop.op, Loop)
            sources[expr] += loop.op.operands(loop).following[slot : slot + 1]
        else:
            sources[expr] += expr.inputs
    return sources


def _name(expr: Expression) -> str:
    op = expr.op.inner if isinstance(expr.op, AtEntries) else expr.op
    return op.signature().partition(" ")[0]


def _bounded_operands(expr: Expression) -> Sequence[Expression]:
    """Those whose infinity the step may make finite."""
    op, name = expr.op.inner if isinstance(expr.op, AtEntries) else expr.op, _name(expr)
    if isinstance(op, Ufunc) and name in _DIVISIONS:
        return expr.inputs[-1:] if op.constants[-1] is None else ()
    if isinstance(op, Ufunc) and name in _POWERS:
        exponent = op.constants[-1]
        return expr.inputs if exponent is None or float(exponent) < 0 else ()
    return expr.inputs if name in _BOUND_INFINITY or name.startswith(SPECIAL) else ()


def _tested_operands(expr: Expression) -> Sequence[Expression]:
    """Those whose NaN and infinity the step may turn into different finite numbers."""
    is_test = isinstance(expr.op, Ufunc | AtEntries | Reduction) and expr.dtype.kind != "f"
    treats_alike = _name(expr) in _TEST_FOR_ZERO or _name(expr) == "isfinite"
    return expr.inputs if _name(expr) in _DROP_NAN or (is_test and not treats_alike) else ()
