import numpy as np
from scipy import linalg, sparse

import cumulon as cm
from cumulon.plans.lowering.jobs import Job
from cumulon.plans.lowering.template import LoopEnd, LoopStart

STORAGES = [np.asarray, sparse.csr_array]
DENSE, SPARSE = STORAGES


def computed(result, **options):
    return result._make(cm.compute(*result, **options))


def program_of(result):
    return cm.Program(**result._asdict())


def treat_as_wide(monkeypatch):
    for module in ("_common.passes", "_kmeans_rows"):
        monkeypatch.setattr(f"cumulon.algorithms.{module}.MAX_NARROW_COLUMNS", 0)


def dense(array):
    return array.toarray() if sparse.issparse(array) else array


def counts(rows, columns, seed=0):
    """Small whole numbers, most of them zero."""
    rng = np.random.default_rng(seed)
    return rng.integers(1, 6, (rows, columns)) * (rng.random((rows, columns)) < 0.2)


def blobs(rows, columns, clusters, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(rows) % clusters
    return 8 * rng.normal(size=(clusters, columns))[labels] + rng.normal(size=(rows, columns))


def linear_targets(X, seed=1):
    rng = np.random.default_rng(seed)
    return (X - X.mean(axis=0)) @ rng.normal(size=X.shape[1]) + 2 * rng.normal(size=len(X)) + 1


def jobs_in_loops(result):
    """For each loop, in the order that they end, its jobs outside any inner loop."""
    running, ended = [0], []
    for instruction in program_of(result).template.script:
        match instruction:
            case Job():
                running[-1] += 1
            case LoopStart():
                running.append(0)
            case LoopEnd():
                ended.append(running.pop())
    return ended


def noise(*shape, seed=0):
    """Normal, and in steps of 2**-10, so that sums and powers of two times them are exact."""
    return np.round(1024 * np.random.default_rng(seed).normal(size=shape)) / 1024


def almost_equal_columns(shape, groups, size, scale):
    """X, whose groups of huge columns differ by about 1; and a rotation that undoes the cancelling.

    The second result is exactly X @ rotation.T, the same problem for an L2 penalty.
    """
    parts = np.round(8 * noise(*shape)) / 8
    parts[:, : groups * size : size] *= scale
    mixing = linalg.block_diag(*[linalg.hadamard(size)] * groups, np.eye(shape[1] - groups * size))
    lengths = np.linalg.norm(mixing, axis=1)
    return parts @ mixing, parts * lengths, mixing / lengths[:, None]


def centred(X):
    """Without the rounding of a large mean."""
    moved = X - X[0]
    return moved - moved.mean(axis=0)
