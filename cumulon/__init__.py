"""Large matrix programs on spot machines, at a known cost and risk."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from cumulon.language import linalg, random
from cumulon.language.loading import load
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.program import Program
from cumulon.language.sources import eye, full, ones, placeholder, zeros
from cumulon.tiles.errors import CumulonError

if TYPE_CHECKING:
    from cumulon.advice import Advice, optimize
    from cumulon.explaining import explain
    from cumulon.optimizer.billing import Billing
    from cumulon.optimizer.machines import Machine
    from cumulon.optimizer.markets.paths import Market, PricePaths
    from cumulon.plans.plan import Plan
    from cumulon.running import Result, compute, run
    from cumulon.runtime.local_cluster import LocalCluster

__all__ = [
    "Advice",
    "Billing",
    "CumulonError",
    "LocalCluster",
    "Machine",
    "Market",
    "Matrix",
    "Plan",
    "PricePaths",
    "Program",
    "Result",
    "asarray",
    "compute",
    "explain",
    "eye",
    "full",
    "linalg",
    "load",
    "ones",
    "optimize",
    "placeholder",
    "random",
    "run",
    "zeros",
]

# Loaded at first use, so that `import cumulon` is quick and pulls in no Dask or matplotlib.
_HOMES = {
    "Advice": "advice",
    "Billing": "optimizer.billing",
    "LocalCluster": "runtime.local_cluster",
    "Machine": "optimizer.machines",
    "Market": "optimizer.markets.paths",
    "Plan": "plans.plan",
    "PricePaths": "optimizer.markets.paths",
    "Result": "running",
    "compute": "running",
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
