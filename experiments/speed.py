"""A large multiply in cumulon beside NumPy, on the same cores."""

import statistics
import time
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import cumulon as cm
from experiments.common import experiment, hardware


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Time a 6144 x 6144 multiply: medians of alternating runs, start-up excluded.

    The inputs are resident: in this process for NumPy, on the primary node alone for cumulon.
    cumulon's time includes compiling, moving tiles and bringing the result back as one array.
    """
    size, repeats = (768, 1) if quick else (6144, 5)
    left, right = np.random.default_rng(0).normal(size=(2, size, size))
    seconds: dict[str, list[float]] = {"numpy": [], "cumulon": []}
    with cm.LocalCluster(primary=1, transient=1) as cluster:
        cores = sum(node.slots for node in cluster.nodes)
        A, B = (cm.asarray(matrix).persist(cluster) for matrix in (left, right))
        for _ in range(repeats):
            with threadpool_limits(cores):
                started = time.perf_counter()
                expected = left @ right
                seconds["numpy"].append(round(time.perf_counter() - started, 3))
            started = time.perf_counter()
            result = cm.run(cm.Program(C=A @ B), cluster)
            seconds["cumulon"].append(round(time.perf_counter() - started, 3))
            error = np.linalg.norm(result["C"] - expected) / np.linalg.norm(expected)
            del expected, result
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    return {
        "kind": "measured",
        "hardware": hardware(),
        "size": size,
        "numpy_seconds": medians["numpy"],
        "cumulon_seconds": medians["cumulon"],
        "ratio": medians["cumulon"] / medians["numpy"],
        "relative_error": float(error),
        "runs": seconds,
    }


if __name__ == "__main__":
    main()
