"""NumPy's usual ufuncs, lazy whatever they are given."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cumulon.language.matrix import Matrix, apply
from cumulon.language.origins import user_line
from cumulon.tiles.errors import BadTypeError

_DOCSTRING = """Apply `numpy.{name}` to each element, lazily.

Parameters
----------
{parameters}

Returns
-------
Matrix

Examples
--------
>>> cm.{name}({arguments}).compute()
{result!r}
"""
_PARAMETERS = {
    1: "x : array_like\n    The values.",
    2: "x1, x2 : array_like\n    The operands, which broadcast together.",
}


def _lazy(ufunc: np.ufunc, example: tuple[float, ...] = (0.25, 0.5)) -> Callable[..., Matrix]:
    def function(*arguments: Any) -> Matrix:
        if len(arguments) != ufunc.nin:
            raise BadTypeError(
                f"{user_line()}: {ufunc.__name__} takes {ufunc.nin} arguments, not {len(arguments)}"
            )
        return apply(ufunc.__name__, arguments)

    function.__name__ = function.__qualname__ = ufunc.__name__
    operands = [list(example), 2][: ufunc.nin]
    function.__doc__ = _DOCSTRING.format(
        name=ufunc.__name__,
        parameters=_PARAMETERS[ufunc.nin],
        arguments=", ".join(map(str, operands)),
        result=ufunc(*operands),
    )
    return function


abs = _lazy(np.abs, (-1, 2))
absolute = _lazy(np.absolute, (-1, 2))
add = _lazy(np.add)
arccos = _lazy(np.arccos)
arccosh = _lazy(np.arccosh, (1.0, 2.0))
arcsin = _lazy(np.arcsin)
arcsinh = _lazy(np.arcsinh)
arctan = _lazy(np.arctan)
arctan2 = _lazy(np.arctan2)
arctanh = _lazy(np.arctanh)
cbrt = _lazy(np.cbrt)
ceil = _lazy(np.ceil)
cos = _lazy(np.cos)
cosh = _lazy(np.cosh)
divide = _lazy(np.divide)
exp = _lazy(np.exp)
exp2 = _lazy(np.exp2)
expm1 = _lazy(np.expm1)
floor = _lazy(np.floor)
fmax = _lazy(np.fmax)
fmin = _lazy(np.fmin)
hypot = _lazy(np.hypot)
isfinite = _lazy(np.isfinite)
isinf = _lazy(np.isinf)
isnan = _lazy(np.isnan)
log = _lazy(np.log)
log1p = _lazy(np.log1p)
log2 = _lazy(np.log2)
log10 = _lazy(np.log10)
logaddexp = _lazy(np.logaddexp)
logical_and = _lazy(np.logical_and)
logical_not = _lazy(np.logical_not)
logical_or = _lazy(np.logical_or)
logical_xor = _lazy(np.logical_xor)
maximum = _lazy(np.maximum)
minimum = _lazy(np.minimum)
multiply = _lazy(np.multiply)
negative = _lazy(np.negative)
power = _lazy(np.power)
reciprocal = _lazy(np.reciprocal)
rint = _lazy(np.rint)
sign = _lazy(np.sign)
sin = _lazy(np.sin)
sinh = _lazy(np.sinh)
sqrt = _lazy(np.sqrt)
square = _lazy(np.square)
subtract = _lazy(np.subtract)
tan = _lazy(np.tan)
tanh = _lazy(np.tanh)
trunc = _lazy(np.trunc)
