"""Reduces a tall table of embeddings by PCA, and groups its rows by k-means.

The path may be a .npy file, or a Parquet or Zarr folder, also in a bucket.

    cumulon run examples/embeddings.py --set path=vectors.npy --set groups=20 --out groups
"""

import cumulon as cm


def program(path: str, dimensions: int = 16, groups: int = 8) -> cm.Program:
    vectors = cm.load(path)
    pca = cm.algorithms.pca(vectors, dimensions, random_state=0)
    reduced = (vectors - pca.mean) @ pca.components.T
    found = cm.algorithms.kmeans(reduced, groups, random_state=0, expected_iter=20)
    return cm.Program(
        labels=found.labels,
        centres=found.cluster_centers @ pca.components + pca.mean,
        variance_kept=pca.explained_variance_ratio.sum(),
    )
