"""Determinants, ranks, norms and the other small routines of `numpy.linalg`."""

import numpy as np


def low_rank(d):
    return d.wrap(d.array(d.m, 2, kind="int") @ d.array(2, d.n, kind="int"))


def square(d):
    return d.wrap((d.array(d.n, d.n) + np.eye(d.n)[::-1]).astype(d.pick(float, np.float32)))


def rebuilt(u, s, vh):
    return (u * s) @ vh


CASES = {
    "linalg.slogdet": lambda d: np.linalg.slogdet(square(d)),
    "linalg.slogdet of a singular matrix": lambda d: np.linalg.slogdet(d.matrix(d.n, d.n) * 0),
    "linalg.det": lambda d: np.linalg.det(square(d)),
    "linalg.pinv": lambda d: (np.linalg.pinv(d.numbers()), np.linalg.pinv(low_rank(d), 1e-9)),
    "linalg.pinv of one triangle": lambda d: np.linalg.pinv(
        d.matrix(d.n, d.n), hermitian=True, rtol=d.pick(None, 0.3)
    ),
    "linalg.eigvalsh": lambda d: np.linalg.eigvalsh(d.numbers(d.n, d.n), d.pick("L", "U")),
    "linalg.svd of a square": lambda d: rebuilt(*np.linalg.svd(d.matrix(d.n, d.n))),
    "linalg.qr complete": lambda d: np.matmul(*np.linalg.qr(d.matrix(3, d.n), "complete")),
    "linalg.svdvals": lambda d: np.linalg.svdvals(d.numbers()),
    "linalg.matrix_rank": lambda d: (
        np.linalg.matrix_rank(low_rank(d)),
        np.linalg.matrix_rank(d.numbers(), **d.pick({"tol": 1.1}, {"rtol": 0.4})),
        np.linalg.matrix_rank(d.matrix(d.n)),
    ),
    "linalg.cond": lambda d: np.linalg.cond(d.definite(), d.pick(None, 2, -2)),
    "linalg.multi_dot": lambda d: np.linalg.multi_dot(
        [d.matrix(*d.pick([d.m], [2, d.m])), d.numbers(), d.array(d.n, d.k), d.matrix(d.k)]
    ),
    "linalg.vector_norm": lambda d: np.linalg.vector_norm(
        d.numbers(), axis=d.axis(), keepdims=d.pick(False, True), ord=d.pick(0, 1, 2, 3, np.inf)
    ),
    "linalg.matrix_norm": lambda d: np.linalg.matrix_norm(d.numbers(), ord=d.pick("fro", 1, 2)),
}
