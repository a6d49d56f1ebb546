"""Graphs with locality, whose ids do not show it."""

import numpy as np
import scipy.sparse as sp


def shuffled_mesh(side: int, reach: int = 1, seed: int = 0) -> sp.csr_array:
    """Each cell of a square has a weighted edge to every other that is within `reach` of it."""
    rng = np.random.default_rng(seed)
    band = sp.diags_array(
        [1.0] * (2 * reach + 1), offsets=range(-reach, reach + 1), shape=(side,) * 2
    )
    mesh, ids = sp.kron(band, band, "coo"), rng.permutation(side * side).astype(np.int32)
    is_edge = (mesh.row != mesh.col) & (mesh.data != 0)
    ends = ids[mesh.row[is_edge]], ids[mesh.col[is_edge]]
    return sp.csr_array((rng.integers(1, 10, len(ends[0])) / 4, ends), mesh.shape)
