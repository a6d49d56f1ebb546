"""Sorts and quantiles. Zeros are frequent, so most lines have ties."""

import numpy as np

_SLICES = np.s_[:2], np.s_[1:3], np.s_[-2:], np.s_[::-1], np.s_[:-3:-1], -1, [2, 0]


def operand(d):
    return d.matrix(kind=d.pick("gaps", "int", "single", "bool"))


def sliced(function):
    def case(d):
        X = operand(d)
        rows, columns = (function(X, axis, kind="stable") for axis in (0, 1))
        return rows[d.pick(*_SLICES)], columns[:, d.pick(*_SLICES)], columns[1, ::-1][:2]

    return case


def quantile(function, top, kinds):
    def case(d):
        X, method = d.matrix(kind=d.pick(*kinds)), d.pick("linear", "lower", "nearest", "midpoint")
        several = function(X, [0.3 * top, top, 0], d.pick(0, 1), method=method)
        return several, function(X, 0.6 * top, d.pick(0, 1), keepdims=True), function(X[0], 0.1)

    return case


def median(function, kinds):
    def case(d):
        X = d.matrix(kind=d.pick(*kinds))
        return function(X, 0), function(X, 1, keepdims=d.pick(False, True)), function(X[:, 0])

    return case


def partitioned_positions(d):
    x = d.wrap(d.rng.permutation(d.m))
    return np.sort(np.argpartition(x, 2)[:2]), x.argpartition(-1)[-1]


def taken(d):
    X, Y = d.matrix(kind="gaps"), d.matrix()
    order, x = np.argsort(-X, stable=True)[:, 1:3], X[0]
    return *(np.take_along_axis(each, order, 1) for each in (X, -X, Y)), x[np.argsort(x)]


CASES = {
    "sort": lambda d: (np.sort(operand(d), d.pick(0, -1)), np.sort(d.numbers(d.n))),
    "sort sliced": sliced(np.sort),
    "argsort": lambda d: np.argsort(operand(d), d.pick(0, -1), stable=True),
    "argsort sliced": sliced(np.argsort),
    "argsort negated": lambda d: np.argsort(-d.matrix(kind="gaps"), stable=True)[:, :3],
    "argsort taken": taken,
    "partition": lambda d: np.partition(d.numbers(), 2, axis=0)[2],
    "argpartition": partitioned_positions,
    "median": median(np.median, ["gaps", "int", "single"]),
    "median of all": lambda d: (np.median(d.numbers()), np.sort(d.numbers(), axis=None)),
    "nanmedian": median(np.nanmedian, ["gaps"]),
    "nanquantile": quantile(np.nanquantile, 1, ["gaps"]),
    "nanpercentile": quantile(np.nanpercentile, 100, ["gaps", "int"]),
    "quantile": quantile(np.quantile, 1, ["gaps", "int", "single"]),
    "percentile": quantile(np.percentile, 100, ["real", "int"]),
}
