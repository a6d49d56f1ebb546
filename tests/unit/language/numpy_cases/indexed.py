"""Takes, assignments, scatters, scans and reshapes."""

import numpy as np


def changed(change, kind="real"):
    def case(d):
        X = d.matrix(kind=kind)
        change(d, X)
        return X

    return case


def assigned(key, value):
    def change(d, X):
        X[key(d, X)] = value(d, X)

    return changed(change)


def at(ufunc, kind):
    def change(d, X):
        ufunc.at(X, d.positions(d.m, 9), d.matrix(9, d.n, kind=kind))
        ufunc.at(X, (d.positions(d.m, 9), d.positions(d.n, 9)), d.matrix(9, kind=kind))
        ufunc.at(X[0], d.positions(d.n, 2, 4), True)

    return changed(change, kind)


def updated_under_masks(d, X):
    Y = d.matrix()
    X[X > 0] += 1
    X[Y != 0] = np.sqrt(abs(Y[Y != 0])) - X[Y != 0]
    X[Y[:, 0] > 0] *= d.matrix(d.n)
    X[1:, Y[0] < 0] = 2


def shifted_diagonal(d):
    K = d.matrix(d.n, d.n)
    K[np.diag_indices_from(K)] += d.pick(0.5, d.matrix(d.n))
    return K


def one_in_each_line(d, X):
    X[np.arange(d.m), d.positions(d.n, d.m)] -= 1
    X[d.positions(d.m, d.n), np.arange(d.n)] = d.matrix(d.n)


def scan(function, kind):
    return lambda d: [function(d.matrix(kind=kind), axis) for axis in (None, 0, 1)]


CASES = {
    "getitem rows": lambda d: d.numbers()[d.positions(d.m, d.k)],
    "getitem columns": lambda d: d.matrix()[1:, d.positions(d.n, d.k)],
    "getitem scalar": lambda d: (
        d.matrix()[d.positions(d.m, 1)[0]],
        d.matrix()[:, d.positions(d.n, 1)[0]],
    ),
    "getitem matrix": lambda d: d.numbers(d.m)[d.positions(d.m, d.n, d.k)],
    "getitem pairs": lambda d: d.matrix()[d.positions(d.m, d.k, 2), d.positions(d.n, 2)],
    "getitem block": lambda d: d.matrix()[d.positions(d.m, d.k, 1), d.positions(d.n, 5)],
    "getitem each row": lambda d: d.matrix()[np.arange(d.m), d.positions(d.n, d.m)],
    "setitem slice": assigned(lambda d, X: np.s_[1:3, ::2], lambda d, X: d.matrix(2, 1)),
    "setitem rows": assigned(lambda d, X: d.positions(d.m, 9), lambda d, X: d.matrix(9, d.n)),
    "setitem columns": assigned(lambda d, X: (..., d.positions(d.n, 3)), lambda d, X: 7),
    "setitem pairs": assigned(
        lambda d, X: (d.positions(d.m, 5, 4), d.positions(d.n, 4)), lambda d, X: d.numbers(5, 4)
    ),
    "setitem masks": changed(updated_under_masks),
    "setitem diagonal": shifted_diagonal,
    "setitem each line": changed(one_in_each_line),
    "add.at": at(np.add, "int"),
    "subtract.at": at(np.subtract, "real"),
    "multiply.at": at(np.multiply, "int"),
    "minimum.at": at(np.minimum, "gaps"),
    "maximum.at": at(np.maximum, "int"),
    "logical_and.at": at(np.logical_and, "bool"),
    "logical_or.at": at(np.logical_or, "bool"),
    "logical_xor.at": at(np.logical_xor, "bool"),
    "take": lambda d: np.take(d.matrix(), d.positions(4, d.k), d.axis()),
    "take modes": lambda d: [
        np.take(d.matrix(), d.positions(99, d.k), 1, mode=mode) for mode in ("wrap", "clip")
    ],
    "take_along_axis": lambda d: (
        np.take_along_axis(d.numbers(), d.positions(d.n, d.m, d.k), 1),
        np.take_along_axis(d.matrix(), d.positions(d.m, d.k, d.n), 0),
    ),
    "put_along_axis": changed(
        lambda d, X: np.put_along_axis(X, d.positions(d.n, d.m, 2), d.matrix(d.m, 2), 1)
    ),
    "fill_diagonal": changed(
        lambda d, X: (np.fill_diagonal(X, 3), np.fill_diagonal(X[1:].T, d.matrix(2)))
    ),
    "repeat": lambda d: (np.repeat(d.matrix(), 2, d.axis()), d.matrix(1, d.n).repeat(4, 0)),
    "tile": lambda d: (np.tile(d.matrix(), 2), np.tile(d.matrix(d.n), (3, 2))),
    "bincount": lambda d: [
        np.bincount(d.wrap(d.rng.integers(d.m, size=9)), weights, minlength=d.m)
        for weights in (None, d.matrix(9))
    ],
    "cumsum": scan(np.cumsum, "single"),
    "cumsum int": scan(np.cumsum, "int"),
    "cumprod": scan(np.cumprod, "gaps"),
    "prod": lambda d: [np.prod(d.numbers() + shift, d.axis()) for shift in (0, True)],
    "reshape": lambda d: (d.numbers().reshape(d.n, -1), d.matrix(d.m * d.n).reshape(d.m, d.n)),
    "ravel": lambda d: (np.ravel(d.matrix()), d.matrix().T.flatten()),
}
