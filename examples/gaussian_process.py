"""Predicts by a Gaussian process, whose kernel matrix may be larger than any node's memory.

The last column of the training file is the target.

    cumulon run examples/gaussian_process.py --set train=train.npy --set test=test.npy --out fit
"""

import numpy as np

import cumulon as cm


def kernel(A, B, length):
    squares = np.sum(A**2, axis=1)[:, None] + np.sum(B**2, axis=1) - 2 * A @ B.T
    return np.exp(-0.5 * squares / length**2)


def predict(X, y, X_new, length, noise):
    K = kernel(X, X, length)
    K[np.diag_indices_from(K)] += noise
    L = np.linalg.cholesky(K)
    weights = np.linalg.solve(L.T, np.linalg.solve(L, y))
    cross = kernel(X, X_new, length)
    explained = np.sum(np.linalg.solve(L, cross) ** 2, axis=0)
    return cross.T @ weights, np.sqrt(np.maximum(1 - explained, 0))


def program(train: str, test: str, length: float = 1.0, noise: float = 0.1) -> cm.Program:
    table = cm.load(train)
    mean, std = predict(table[:, :-1], table[:, -1], cm.load(test), length, noise)
    return cm.Program(mean=mean, std=std)
