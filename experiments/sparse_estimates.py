"""The estimated entries of `S.T @ S` over SciPy's true count, for made-up and real matrices."""

import warnings
from typing import Any

import numpy as np
import scipy.sparse

import cumulon as cm
from experiments._support.common import SHARED_DATA, experiment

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


def zipf_matrix(n: int, entries: int, exponent: float = 1.0) -> Any:
    """Both the row and the column of each entry follow Zipf's law."""
    rng, chances = np.random.default_rng(0), np.arange(1.0, n + 1) ** -exponent
    rows, columns = rng.choice(n, (2, entries), p=chances / chances.sum())
    places = rng.permutation(n)[rows], columns
    return scipy.sparse.coo_array((np.ones(entries), places), (n, n)).tocsr()


def full_row_matrix(n: int) -> Any:
    return scipy.sparse.csr_array((np.ones(n), (np.zeros(n, int), np.arange(n))), (n, n))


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
    """Beside each ratio is the one that taking the entries as evenly spread would give."""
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
