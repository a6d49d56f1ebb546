"""Finds the pairs of rows whose embeddings point nearly the same way.

The result is a sparse matrix with the cosine of each pair. The other cosines are never stored.

    cumulon run examples/near_duplicates.py --set path=vectors.npy --out pairs
"""

import numpy as np

import cumulon as cm


def similar_pairs(vectors, threshold):
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = np.triu(unit @ unit.T, k=1)
    return np.where(cosines > threshold, cosines, 0)


def program(path: str, threshold: float = 0.95, pairs_per_row: float = 1.0) -> cm.Program:
    vectors = cm.load(path)
    density = min(pairs_per_row / len(vectors), 1)
    return cm.Program(pairs=cm.sparse(similar_pairs(vectors, threshold), density=density))
