"""The estimated entries of `S.T @ S` over SciPy's true count, for made-up and real matrices."""

import warnings
from typing import Any

import scipy.sparse

import cumulon as cm
from experiments._support.common import SHARED_DATA, experiment
from tests.support.sparse_matrices import full_row_matrix, zipf_matrix

MATRICES = SHARED_DATA / "matrices"
REAL = {
    "Wiki-Vote.txt": "edges",
    "agaricus.txt.train": "svmlight",
    "reuters.mtx": None,
    "Franz6_id1959_aug.mtx": None,
    "bcspwr10.mtx": None,
    "cryg2500.mtx": None,
    "bcsstk13.mtx": None,
}


def _ratios(S: cm.Matrix) -> dict[str, float]:
    pattern, gram = S.compute().astype(bool), S.T @ S
    true_density = (pattern.T @ pattern).nnz / gram.size
    densities = {
        "from_counts": cm.Program(G=gram).template.matrices[-1].density,
        "if_even": gram.node.density,
    }
    return {name: float(f"{each / true_density:.3g}") for name, each in densities.items()}


@experiment
def main(quick: bool) -> dict[str, Any]:
    """For comparison, each ratio is also given for an estimate that assumes uniform sparsity."""
    n = 1000 if quick else 20_000
    made_up = {
        "zipf": zipf_matrix(n, 5 * n),
        "uniform": scipy.sparse.random_array((n, n), density=4 / n, rng=0),
        "full_row": full_row_matrix(n // 4),
        "full_column": full_row_matrix(n // 4).T,
    }
    ratios = {name: _ratios(cm.asarray(matrix)) for name, matrix in made_up.items()}
    for name, format in REAL.items() if not quick and MATRICES.is_dir() else ():
        with warnings.catch_warnings(action="ignore"):
            ratios[name] = _ratios(cm.load(MATRICES / name, format))
    return {"kind": "counted", "size": n, "ratios": ratios}


if __name__ == "__main__":
    main()
