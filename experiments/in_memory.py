"""A PCA of a file that fills 70% of its node's memory, which must neither spill nor overrun."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import cumulon as cm
from experiments._support.common import experiment
from experiments._support.disk_use import sampling_disks
from tests.support.processes import peak_resident_mib

COLUMNS, LIMIT_MIB, DATA_SHARE = 1000, 4096, 0.7
MIB = 2**20


@experiment
def main(quick: bool) -> dict[str, Any]:
    """`pca` of a random .npy of 1,000 columns, on one node of 4 GiB with two slots. The variances
    are checked against NumPy's."""
    rows = 5000 if quick else round(DATA_SHARE * LIMIT_MIB * MIB / 8 / COLUMNS)
    with TemporaryDirectory() as folder:
        cm.run(cm.Program(X=cm.random.normal(size=(rows, COLUMNS), seed=0)), out=folder)
        found = cm.algorithms.pca(cm.load(path := Path(folder, "X.npy")), 10)
        with cm.LocalCluster(memory_limit=LIMIT_MIB * MIB, threads=2) as cluster:
            pid = cluster.nodes[0].pid
            with sampling_disks(cluster.scratch_folder, [pid]) as disk_bytes:
                result = cm.run(cm.Program(variances=found.explained_variance), cluster)
            peak_mib = peak_resident_mib(pid)
        X = np.load(path, "r")
        mean = X.mean(axis=0)
        covariance = (X.T @ X - rows * np.outer(mean, mean)) / (rows - 1)
    expected = np.linalg.eigvalsh(covariance)[::-1][:10]
    return {
        "kind": "measured",
        "data_mib": rows * COLUMNS * 8 // MIB,
        "peak_mib": peak_mib,
        "disk_mib": max(disk_bytes) // MIB,
        "seconds": round(result.stats["seconds"], 1),
        "relative_error": float(abs(result["variances"] / expected - 1).max()),
    }


if __name__ == "__main__":
    main()
