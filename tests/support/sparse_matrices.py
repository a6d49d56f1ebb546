"""Sparse matrices whose entries are spread very unevenly."""

from typing import Any

import numpy as np
import scipy.sparse


def zipf_matrix(n: int, entries: int, exponent: float = 1.0) -> Any:
    """Both the row and the column of each entry follow Zipf's law."""
    rng, chances = np.random.default_rng(0), np.arange(1.0, n + 1) ** -exponent
    rows, columns = rng.choice(n, (2, entries), p=chances / chances.sum())
    places = rng.permutation(n)[rows], columns
    return scipy.sparse.coo_array((np.ones(entries), places), (n, n)).tocsr()


def full_row_matrix(n: int) -> Any:
    return scipy.sparse.csr_array((np.ones(n), (np.zeros(n, int), np.arange(n))), (n, n))
