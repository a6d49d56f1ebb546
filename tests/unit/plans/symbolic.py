"""Evaluates a graph on matrices of SymPy symbols, by each operator's definition."""

import numpy as np
import sympy

from cumulon.plans.ir.expression import all_expressions
from cumulon.plans.ir.leaves import Generated, Input
from cumulon.plans.operators.products import Gram, MaskedProduct, MatMul, Power
from cumulon.plans.operators.reductions import Fold, is_sum
from cumulon.plans.operators.selections import Diagonal, Take
from cumulon.plans.operators.tilewise import AtEntries, Cast, Transpose, Ufunc

exactly = np.frompyfunc(lambda number: sympy.Rational(float(number)), 1, 1)
_FUNCTIONS = {
    "where": lambda condition, x, y: np.where(condition != 0, x, y),
    "not_equal": lambda x, y: exactly(x != y),
    "equal": lambda x, y: exactly(x == y),
    # Any function at all: nothing about it may be used.
    "tanh": np.frompyfunc(sympy.Function("f"), 1, 1),
}


def evaluate(roots):
    """Each entry of an input is a symbol of its own, but for a sparse matrix's absent ones."""
    values = {}
    for node in all_expressions(roots):
        values[node] = np.broadcast_to(
            _value(node, node.op, [values[operand] for operand in node.inputs]), node.shape
        )
    return [values[root] for root in roots]


def _value(node, op, operands):
    whole = tuple(slice(0, length) for length in node.shape)
    match op:
        case Input():
            present = op.source.read(whole)
            present = present if isinstance(present, np.ndarray) else present.toarray()
            return sympy.symarray(f"x{op.token[:6]}", node.shape) * exactly(present != 0)
        case Generated():
            return exactly(op.generate(node.shape, node.dtype, whole))
        case Transpose():
            return operands[0].T
        case Cast():
            return operands[0]
        case Ufunc():
            arguments = [x if np.ndim(x) else exactly(x) for x in op.arguments(operands)]
            return (_FUNCTIONS.get(op.name) or getattr(np, op.name))(*arguments)
        case AtEntries():
            return np.where(operands[0] != 0, _value(node, op.inner, operands[1:]), 0)
        case MatMul():
            return operands[0] @ operands[1]
        case Gram():
            return operands[0].T @ operands[0]
        case MaskedProduct():
            return np.where(operands[0] != 0, operands[1] @ operands[2], 0)
        case Power():
            return np.linalg.matrix_power(operands[0], op.exponent)
        case Take():
            return operands[0][list(op.rows)]
        case Diagonal():
            return operands[0].diagonal()
        case Fold("all"):
            return exactly((operands[0] != 0).all(axis=0))
    assert is_sum(node)
    return operands[0].sum(axis=0)
