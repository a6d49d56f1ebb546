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
    from cumulon.advice import Advice, optimize
    from cumulon.backtesting import Backtest, backtest
    from cumulon.calibration import calibrate
    from cumulon.cloud.ec2_cluster import EC2Cluster
    from cumulon.computing import compute
    from cumulon.explaining import explain
    from cumulon.optimizer.billing import Billing
    from cumulon.optimizer.markets.paths import Market, PricePaths
    from cumulon.plans.machine import Machine
    from cumulon.plans.plan import Plan
    from cumulon.result import Result
    from cumulon.running import run
    from cumulon.runtime.on_dask.attached import connect
    from cumulon.runtime.on_dask.local_cluster import LocalCluster
    from cumulon.runtime.replay import Replay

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
    "Advice": "advice",
    "Backtest": "backtesting",
    "Billing": "optimizer.billing",
    "EC2Cluster": "cloud.ec2_cluster",
    "LocalCluster": "runtime.on_dask.local_cluster",
    "Machine": "plans.machine",
    "Market": "optimizer.markets.paths",
    "Plan": "plans.plan",
    "PricePaths": "optimizer.markets.paths",
    "Replay": "runtime.replay",
    "Result": "result",
    "backtest": "backtesting",
    "calibrate": "calibration",
    "compute": "computing",
    "connect": "runtime.on_dask.attached",
    "explain": "explaining",
    "optimize": "advice",
    "run": "running",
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
