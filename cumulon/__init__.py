"""Large matrix programs on spot machines, at a known cost and risk."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from cumulon import algorithms
from cumulon.language import linalg, random
from cumulon.language.functions import (
    clip,
    concat,
    diag,
    matmul,
    nanmax,
    nanmean,
    nanmin,
    nansum,
    trace,
    where,
)
from cumulon.language.loading import load
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.program import Program
from cumulon.language.sources import arange, eye, full, ones, placeholder, zeros
from cumulon.language.ufuncs import (
    abs,
    absolute,
    add,
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    cbrt,
    ceil,
    cos,
    cosh,
    divide,
    exp,
    exp2,
    expm1,
    floor,
    fmax,
    fmin,
    hypot,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    power,
    reciprocal,
    rint,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
)
from cumulon.tiles.errors import CumulonError

if TYPE_CHECKING:
    from cumulon.api.backtest import Backtest, backtest
    from cumulon.api.calibrate import calibrate
    from cumulon.api.compute import compute
    from cumulon.api.explain import explain
    from cumulon.api.optimize import Advice, optimize
    from cumulon.api.result import Result
    from cumulon.api.run import run
    from cumulon.cloud.aws.ec2_cluster import EC2Cluster
    from cumulon.optimizer.billing import Billing
    from cumulon.optimizer.markets.paths import Market, PricePaths
    from cumulon.plans.plan import Plan
    from cumulon.plans.resources import Machine
    from cumulon.runtime.autoscale.replay import Replay
    from cumulon.runtime.backends.dask.attached import connect
    from cumulon.runtime.backends.dask.local_cluster import LocalCluster

__all__ = [
    "Advice",
    "Backtest",
    "Billing",
    "CumulonError",
    "EC2Cluster",
    "LocalCluster",
    "Machine",
    "Market",
    "Matrix",
    "Plan",
    "PricePaths",
    "Program",
    "Replay",
    "Result",
    "abs",
    "absolute",
    "add",
    "algorithms",
    "arange",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "asarray",
    "backtest",
    "calibrate",
    "cbrt",
    "ceil",
    "clip",
    "compute",
    "concat",
    "connect",
    "cos",
    "cosh",
    "diag",
    "divide",
    "exp",
    "exp2",
    "explain",
    "expm1",
    "eye",
    "floor",
    "fmax",
    "fmin",
    "full",
    "hypot",
    "isfinite",
    "isinf",
    "isnan",
    "iterate",
    "linalg",
    "load",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "maximum",
    "minimum",
    "multiply",
    "nanmax",
    "nanmean",
    "nanmin",
    "nansum",
    "negative",
    "ones",
    "optimize",
    "placeholder",
    "power",
    "random",
    "reciprocal",
    "rint",
    "run",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "trace",
    "trunc",
    "where",
    "zeros",
]

# Loaded at first use, so that `import cumulon` is quick and pulls in no Dask or matplotlib.
_HOMES = {
    "Advice": "api.optimize",
    "Backtest": "api.backtest",
    "Billing": "optimizer.billing",
    "EC2Cluster": "cloud.aws.ec2_cluster",
    "LocalCluster": "runtime.backends.dask.local_cluster",
    "Machine": "plans.resources",
    "Market": "optimizer.markets.paths",
    "Plan": "plans.plan",
    "PricePaths": "optimizer.markets.paths",
    "Replay": "runtime.autoscale.replay",
    "Result": "api.result",
    "backtest": "api.backtest",
    "calibrate": "api.calibrate",
    "compute": "api.compute",
    "connect": "runtime.backends.dask.attached",
    "explain": "api.explain",
    "optimize": "api.optimize",
    "run": "api.run",
}

# So that `from cumulon.linalg import matrix_power` works as it does for NumPy.
sys.modules.update({"cumulon.linalg": linalg, "cumulon.random": random})

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'cumulon' has no attribute {name!r}")
        return getattr(importlib.import_module(f"cumulon.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
