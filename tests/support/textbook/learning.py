import numpy as np
from scipy.special import expit


def alternating_least_squares(R, rank=3, reg=0.1, sweeps=4):
    rng = np.random.default_rng(0)
    V = rng.normal(size=(R.shape[1], rank))
    for _ in range(sweeps):
        U = np.linalg.solve(np.dot(V.T, V) + reg * np.eye(rank), np.dot(R, V).T).T
        V = np.linalg.solve(np.dot(U.T, U) + reg * np.eye(rank), np.dot(R.T, U).T).T
    scores = np.dot(U, V.T)
    scores[R > 0] = -np.inf
    return np.argsort(-scores, axis=1)[:, :3], U


def weighted_least_squares_by_user(R, rank=2, reg=0.1, alpha=10, sweeps=2):
    rng = np.random.default_rng(0)
    users, items = R.shape
    X, Y = rng.random((users, rank)), rng.random((items, rank))
    C, P = 1 + alpha * R, (R > 0).astype(float)
    for _ in range(sweeps):
        for u in range(users):
            X[u] = np.linalg.solve((Y.T * C[u]) @ Y + reg * np.eye(rank), (Y.T * C[u]) @ P[u])
        for i in range(items):
            weighted = X.T @ np.diag(C[:, i])
            Y[i] = np.linalg.solve(weighted @ X + reg * np.eye(rank), weighted @ P[:, i])
    return X @ Y.T, np.sum(C * (P - X @ Y.T) ** 2)


def softmax_in_mini_batches(X, y, classes=3, epochs=2, size=16, rate=0.5):
    rng = np.random.default_rng(0)
    W, b = np.zeros((X.shape[1], classes)), np.zeros(classes)
    for _ in range(epochs):
        order = rng.permutation(len(X))
        for start in range(0, len(X), size):
            batch = order[start : start + size]
            logits = X[batch].dot(W) + b
            logits -= np.max(logits, axis=1, keepdims=True)
            probabilities = np.exp(logits) / np.sum(np.exp(logits), axis=1, keepdims=True)
            probabilities[np.arange(len(batch)), y[batch]] -= 1
            W -= rate * X[batch].T.dot(probabilities) / len(batch)
            b -= rate * probabilities.mean(axis=0)
    return W, np.mean(np.argmax(X @ W + b, axis=1) == y)


def two_layer_network(X, y, hidden=4, steps=3, rate=0.1):
    rng = np.random.default_rng(0)
    W1, w2 = rng.normal(size=(X.shape[1], hidden)), rng.normal(size=hidden)
    target = np.where(y > 0, 1.0, 0.0)
    for _ in range(steps):
        h = np.maximum(0, X @ W1)
        p = expit(h @ w2).clip(1e-9, 1 - 1e-9)
        loss = -np.mean(target * np.log(p) + (1 - target) * np.log(1 - p))
        dh = np.outer(p - target, w2)
        dh[h <= 0] = 0
        w2 = w2 - rate * h.T @ (p - target) / len(X)
        W1 = W1 - rate * X.T @ dh / len(X)
    return W1, w2, loss


def gaussian_process(X, y, X_new, length=1.5, noise=0.1):
    def kernel(A, B):
        squares = np.sum(A**2, 1).reshape(-1, 1) + np.sum(B**2, 1) - 2 * np.dot(A, B.T)
        return np.exp(-0.5 * squares / length**2)

    K = kernel(X, X)
    K[np.diag_indices_from(K)] += noise
    L = np.linalg.cholesky(K)
    alpha = np.linalg.solve(L.T, np.linalg.solve(L, y))
    cross = kernel(X, X_new)
    v = np.linalg.solve(L, cross)
    variance = np.diag(kernel(X_new, X_new)) - np.einsum("ij,ij->j", v, v)
    likelihood = -0.5 * y.dot(alpha) - 0.5 * np.linalg.slogdet(K)[1]
    return cross.T @ alpha, np.sqrt(variance), likelihood


def nearest_neighbours(X, y, k=3):
    squares = np.einsum("ij,ij->i", X, X)
    distances = squares[:, None] + squares[None, :] - 2 * X @ X.T
    np.fill_diagonal(distances, np.inf)
    nearest = np.argsort(distances, axis=1)[:, :k]
    return nearest, np.sqrt(np.take_along_axis(distances, nearest, axis=1)), y[nearest].mean(axis=1)


def naive_bayes(X, y):
    scores = []
    for label in np.unique(y):
        rows = X[y == label]
        mean, variance = rows.mean(axis=0), rows.var(axis=0) + 1e-9
        densities = -0.5 * (np.log(2 * np.pi * variance) + (X - mean) ** 2 / variance)
        scores.append(np.log(len(rows) / len(X)) + densities.sum(axis=1))
    return np.argmax(np.column_stack(scores), axis=1), np.bincount(y) / len(y)


def k_means_by_broadcasting(X, k=3, steps=3):
    centres = X[:k].copy()
    for _ in range(steps):
        labels = np.linalg.norm(X[:, None, :] - centres[None, :, :], axis=2).argmin(axis=1)
        centres = np.array([X[labels == j].mean(axis=0) for j in range(k)])
    return centres, labels
