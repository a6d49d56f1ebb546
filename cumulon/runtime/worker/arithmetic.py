"""The facts about a node that decide the last bits of what it computes."""

import math
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import threadpoolctl
import xxhash
from numpy.lib.introspect import opt_func_info

from cumulon.tiles.kernels.blas_threads import one_blas_thread

PROBE_SHAPE = 48, 1100
"""Longer than two of BLAS's blocks, and too large for its kernels for small products."""


@cache
def describe_arithmetic() -> str:
    """Nodes with the same versions of the packages and the same description give the same bits."""
    loops = (each for function in opt_func_info().values() for each in function.values())
    targets = sorted({loop["current"] for loop in loops if "baseline" not in loop["current"]})
    return (
        f"{platform.machine()}, {_blas()}, NumPy's loops for {' '.join(targets) or 'any CPU'}, "
        f"{' '.join(platform.libc_ver()).strip() or 'an unknown libm'}, probe {_probe()}"
    )


@cache
def processor_name() -> str:
    """Linux names the model of an x86, and numbers that of an ARM."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith(("model name", "CPU part")):
                return line.partition(":")[2].strip()
    return platform.machine()


def _blas() -> str:
    found = [each for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"]
    # SciPy's own copy is loaded only by nodes that have needed it.
    own = [each for each in found if Path(each["filepath"]).parent.name.startswith("numpy")]
    names = {
        f"{each['internal_api']} {each['version']} for {each.get('architecture', processor_name())}"
        for each in own or found
    }
    return " and ".join(sorted(names)) or f"BLAS for {processor_name()}"


def _probe() -> str:
    """A checksum of some results. It shows what no name does: the block sizes that BLAS takes from
    the caches, and the variant that libm chose."""
    values = np.arange(1, math.prod(PROBE_SHAPE) + 1) * 0.6180339887498949 % 1 * 8
    few, checksum = values[:20_000], xxhash.xxh32()
    with one_blas_thread():
        for dtype in (np.float64, np.float32):
            left = values.astype(dtype).reshape(PROBE_SHAPE)
            checksum.update(np.matmul(left, left[::-1].T.copy()).tobytes())
            for function in (np.exp, np.log, np.tanh, np.sin):
                checksum.update(function(few.astype(dtype)).tobytes())
    checksum.update(np.fromiter(map(math.exp, few.tolist()), float).tobytes())
    return checksum.hexdigest()
