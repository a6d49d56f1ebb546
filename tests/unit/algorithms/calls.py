"""Each algorithm and solver, as a function of a square matrix and two-valued labels."""

import cumulon as cm
from cumulon.algorithms import als, kmeans, logistic_regression, nmf, pagerank, pca, ridge, rsvd

CALLS = {
    "rsvd": lambda X, y: rsvd(X, 3, n_iter=2, random_state=0),
    "pca": lambda X, y: pca(X, 3, iterated_power=2, random_state=0),
    "ridge": lambda X, y: ridge(X, y, expected_iter=3),
    "logistic": lambda X, y: logistic_regression(X, y, C=0.01, tol=0.1, expected_iter=2),
    "kmeans": lambda X, y: kmeans(X, 2, tol=1, random_state=0, expected_iter=2),
    "nmf": lambda X, y: nmf(X, 3, init="random", max_iter=3, random_state=0),
    "pagerank": lambda X, y: pagerank(X, tol=1e-3, expected_iter=3),
}
GRAPH_CALLS = {
    "shortest paths": lambda X, y: cm.algorithms.shortest_paths(X, [0, 5], expected_iter=3),
    "components": lambda X, y: cm.algorithms.connected_components(X, expected_iter=2),
    "colouring": lambda X, y: cm.algorithms.greedy_color(X[:40, :40], 0, expected_iter=8),
    "triangles": lambda X, y: cm.algorithms.triangles(X),
}
VARIANTS = {
    "randomized pca": lambda X, y: pca(X, 3, svd_solver="randomized", random_state=0),
    "ridge by cg": lambda X, y: ridge(X, y, 300, tol=1e-3, solver="sparse_cg", expected_iter=3),
    "logistic by cg": lambda X, y: logistic_regression(
        X, y, C=0.01, tol=0.1, solver="newton-cg", expected_iter=1
    ),
    "kmeans from two starts": lambda X, y: kmeans(
        X, 2, init="random", n_init=2, tol=1, random_state=0, expected_iter=2
    ),
    "weighted logistic": lambda X, y: logistic_regression(
        X, y, sample_weight=cm.arange(len(y)), C=0.01, tol=0.1, expected_iter=2
    ),
    "multinomial": lambda X, y: logistic_regression(
        X, cm.arange(len(y)) % 3, classes=3, C=0.01, tol=0.5, expected_iter=1
    ),
    "als": lambda X, y: als(X, 2, tol=0, max_iter=2, random_state=0),
    "masked nmf": lambda X, y: nmf(X, 3, mask=X, max_iter=4, random_state=0),
    "nmf from an svd, with checks": lambda X, y: nmf(
        X, 3, tol=0.5, random_state=0, expected_iter=10
    ),
}
