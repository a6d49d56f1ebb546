"""NumPy's usual ufuncs, lazy whatever they are given."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cumulon.language.matrix import Matrix, apply
from cumulon.language.origins import user_line
from cumulon.tiles.errors import BadTypeError


def _lazy(ufunc: np.ufunc) -> Callable[..., Matrix]:
    def function(*arguments: Any) -> Matrix:
        if len(arguments) != ufunc.nin:
            raise BadTypeError(
                f"{user_line()}: {ufunc.__name__} takes {ufunc.nin} arguments, not {len(arguments)}"
            )
        return apply(ufunc.__name__, arguments)

    function.__name__ = function.__qualname__ = ufunc.__name__
    function.__doc__ = f"numpy.{ufunc.__name__}, as a lazy matrix."
    return function


abs = _lazy(np.abs)
absolute = _lazy(np.absolute)
add = _lazy(np.add)
arccos = _lazy(np.arccos)
arccosh = _lazy(np.arccosh)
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
