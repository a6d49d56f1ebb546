"""Trains a classifier in mini-batches, as one loop that reads only a batch in each step.

The rows should be in random order, and the labels run from 0.

    cumulon run examples/softmax_regression.py --set features=X.npy --set labels=y.npy --out model
"""

import numpy as np

import cumulon as cm


def gradient(W, X, y):
    logits = X @ W
    probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    probabilities[np.arange(len(X)), y] -= 1
    return X.T @ probabilities / len(X)


def program(
    features: str,
    labels: str,
    classes: int = 10,
    epochs: int = 3,
    size: int = 1024,
    rate: float = 0.1,
) -> cm.Program:
    X, y = cm.load(features), cm.load(labels)

    def step(W, i):
        return W - rate * gradient(W, cm.batch(X, i, size), cm.batch(y, i, size))

    start = np.zeros((X.shape[1], classes))
    W = cm.iterate(step, start, epochs * len(X) // size, counter=True).state
    return cm.Program(weights=W, accuracy=np.mean(np.argmax(X @ W, axis=1) == y))
