"""Common algorithms as lazy programs, with the arguments of scikit-learn and NetworkX."""

from cumulon.algorithms._factors.als import ALSResult, Recommendations, als
from cumulon.algorithms._factors.nmf import NMFResult, nmf
from cumulon.algorithms._graphs.coloring import ColoringResult, greedy_color
from cumulon.algorithms._graphs.components import ComponentsResult, connected_components
from cumulon.algorithms._graphs.paths import ShortestPathsResult, shortest_paths
from cumulon.algorithms._graphs.triangles import TrianglesResult, triangles
from cumulon.algorithms._kmeans import KMeansResult, kmeans
from cumulon.algorithms._nearest_neighbors import NeighborsResult, nearest_neighbors
from cumulon.algorithms._pagerank import PageRankResult, pagerank
from cumulon.algorithms._partition.partition import partition
from cumulon.algorithms._pca import PCAResult, pca
from cumulon.algorithms._regression.logistic import LogisticResult, logistic_regression
from cumulon.algorithms._regression.ridge import RidgeResult, ridge
from cumulon.algorithms._rsvd import RSVDResult, rsvd

__all__ = [
    "ALSResult",
    "ColoringResult",
    "ComponentsResult",
    "KMeansResult",
    "LogisticResult",
    "NMFResult",
    "NeighborsResult",
    "PCAResult",
    "PageRankResult",
    "RSVDResult",
    "Recommendations",
    "RidgeResult",
    "ShortestPathsResult",
    "TrianglesResult",
    "als",
    "connected_components",
    "greedy_color",
    "kmeans",
    "logistic_regression",
    "nearest_neighbors",
    "nmf",
    "pagerank",
    "partition",
    "pca",
    "ridge",
    "rsvd",
    "shortest_paths",
    "triangles",
]
