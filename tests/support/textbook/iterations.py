import numpy as np


def connected_components(A):
    n = len(A)
    labels = np.arange(n)
    while True:
        smallest = np.minimum(labels, np.where(A + A.T > 0, labels, n).min(axis=1))
        if np.array_equal(smallest, labels):
            return labels, len(np.unique(labels))
        labels = smallest


def all_shortest_paths(A):
    D = np.where(A > 0, A, np.inf)
    np.fill_diagonal(D, 0)
    for k in range(len(D)):
        D = np.minimum(D, D[:, k, np.newaxis] + D[np.newaxis, k, :])
    return D, np.isfinite(D).sum()


def page_rank(A, damping=0.85):
    n = A.shape[0]
    P = np.nan_to_num(A / A.sum(axis=1, keepdims=True), nan=1 / n)
    rank = np.full(n, 1 / n)
    for _ in range(200):
        previous, rank = rank, damping * rank @ P + (1 - damping) / n
        if np.allclose(rank, previous, atol=1e-4):
            break
    return rank, np.argpartition(-rank, 0)[0]


def conjugate_gradients(X, y):
    A, b = X.T @ X + np.identity(X.shape[1]), X.T @ y
    x = np.zeros_like(b)
    r = b - A.dot(x)
    p, old = r.copy(), np.inner(r, r)
    while np.sqrt(old) > 1e-9:
        Ap = A.dot(p)
        alpha = old / np.vdot(p, Ap)
        x += alpha * p
        r -= alpha * Ap
        new = np.inner(r, r)
        p, old = r + new / old * p, new
    return x, round(float(np.linalg.norm(x)), 6)


def heat_equation(start, steps=4):
    u = start.copy()
    u[0, :], u[-1, :] = 100, 0
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u, np.abs(np.diff(u, axis=0)).max()
