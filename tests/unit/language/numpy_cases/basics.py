"""Sums, products, shapes, tests and ufuncs."""

import numpy as np
from scipy import special


def reduction(name, kind="real", **options):
    function = getattr(np, name)
    return lambda d: function(
        d.matrix(kind=kind), d.axis(), keepdims=d.pick(False, True), **options
    )


def einsum(subscripts):
    def case(d):
        lengths, kind = {"i": d.m, "j": d.n, "k": d.k, ".": d.m}, d.pick("real", "int")
        letters = subscripts.split("->")[0].replace("...", ".").split(",")
        operands = (d.matrix(*map(lengths.get, each), kind=kind) for each in letters)
        return np.einsum(subscripts, *operands)

    return case


def into(function):
    def case(d):
        out = d.matrix()
        view = out[1:]
        assert function(d, out) is out
        return out, view

    return case


def compared(function, **options):
    def case(d):
        first = d.array(kind="gaps")
        first[0, 0] = np.inf
        second = first + d.pick(0, 1e-9, 1e-3) * d.array()
        return function(d.wrap(first), d.wrap(second), equal_nan=d.pick(False, True), **options)

    return case


_EINSUMS = "ij,jk", "ij,ij->i", "ij,kj->ki", "ii", "ii->i", "ij->ji", "i,j", "ij,j,kj->ik"
_EINSUMS += "ij,jk,ik->i", "ij,ji", "ij,k->k", "i,ij,j", "...j,j", "ij,i->ji", "ij,jk->"

CASES = {
    **{name: reduction(name) for name in ("sum", "mean", "min", "max", "amax", "argmin", "argmax")},
    **{name: reduction(name, "bool") for name in ("any", "all")},
    **{name: reduction(name, "int") for name in ("count_nonzero", "ptp", "average")},
    **{name: reduction(name, ddof=1) for name in ("var", "std")},
    **{name: reduction(name, "gaps") for name in ("nansum", "nanmean", "nanmin", "nanmax")},
    **{name: reduction(name, "gaps", ddof=1) for name in ("nanvar", "nanstd")},
    **{f"einsum {subscripts}": einsum(subscripts) for subscripts in _EINSUMS},
    "average with weights": lambda d: np.average(d.numbers(), 0, abs(d.matrix(d.m)) + 1),
    "cov": lambda d: np.cov(d.numbers(), rowvar=d.pick(False, True), bias=d.pick(False, True)),
    "cov of vectors": lambda d: (np.cov(d.numbers(d.m), d.matrix(d.m)), np.cov(d.matrix(d.m))),
    "corrcoef": lambda d: np.corrcoef(d.matrix() + np.eye(d.m, d.n), rowvar=d.m < d.n),
    "diff": lambda d: np.diff(d.matrix(kind=d.pick("int", "bool")), d.pick(1, 2), d.pick(0, 1)),
    "where": lambda d: np.where(d.matrix(kind="bool"), d.numbers(d.n), d.pick(0, 2.5)),
    "clip": lambda d: (np.clip(d.numbers(), -1, 1), d.matrix().clip(0), d.matrix().clip(max=0.5)),
    "round": lambda d: (np.round(d.numbers(), d.pick(0, 2)), (d.numbers() * 5).round(-1)),
    "nan_to_num": lambda d: np.nan_to_num(
        d.matrix(kind="gaps") / d.array(), neginf=d.pick(None, 3)
    ),
    "isclose": compared(np.isclose),
    "allclose": compared(np.allclose, atol=1e-7),
    "array_equal": compared(np.array_equal),
    "array_equal of other shapes": lambda d: np.array_equal(d.matrix(), d.matrix(d.n)),
    "matmul": lambda d: np.matmul(d.numbers(), d.numbers(d.n, d.k)),
    "dot": lambda d: (np.dot(d.array(d.k, d.m), d.numbers()), d.matrix(d.m).dot(d.matrix(d.m))),
    "dot with a scalar": lambda d: np.dot(d.matrix(), 3),
    "inner": lambda d: np.inner(d.numbers(), d.matrix(d.k, d.n)),
    "vdot": lambda d: np.vdot(d.numbers(), d.numbers()),
    "vecdot": lambda d: (
        np.vecdot(d.numbers(), d.matrix(d.n)),
        np.vecdot(*[d.matrix()] * 2, axis=0),
    ),
    "outer": lambda d: np.outer(d.numbers(d.m), d.numbers(d.n, 1)),
    "diag": lambda d: (np.diag(d.numbers(), d.pick(-1, 0, 2)), np.diag(d.matrix(d.m))),
    "diagonal": lambda d: d.numbers().diagonal(d.pick(-1, 0, 2)),
    "trace": lambda d: np.trace(d.numbers(), d.pick(0, 1)),
    "triu": lambda d: (np.triu(d.matrix(kind="gaps"), d.pick(-2, 0, 1)), np.triu(d.numbers(d.m))),
    "tril": lambda d: np.tril(d.matrix(kind=d.pick("bool", "int")), d.pick(-2, 0, 1)),
    "transpose": lambda d: (np.transpose(d.matrix()), d.matrix().transpose(d.pick((0, 1), (1, 0)))),
    "matrix_transpose": lambda d: d.matrix().mT,
    "squeeze": lambda d: (np.squeeze(d.matrix(d.m, 1)), d.matrix(1, 1).squeeze(0)),
    "expand_dims": lambda d: np.expand_dims(d.matrix(d.m), d.pick(0, 1, -1)),
    "atleast_1d": lambda d: np.atleast_1d(d.matrix().sum(), d.matrix()),
    "atleast_2d": lambda d: np.atleast_2d(d.matrix(d.m)),
    "broadcast_to": lambda d: np.broadcast_to(d.numbers(*d.pick([d.n], [d.m, 1])), (d.m, d.n)),
    "flip": lambda d: np.flip(d.matrix(), d.axis()),
    "flipud": lambda d: np.flipud(d.numbers()),
    "fliplr": lambda d: np.fliplr(d.numbers()),
    "hsplit": lambda d: np.hsplit(d.matrix(), [1, 3]) + np.hsplit(d.matrix(6), 2),
    "vsplit": lambda d: np.vsplit(d.matrix(), [2]),
    "delete": lambda d: np.delete(d.numbers(), d.pick(1, [0, -1], np.s_[::2]), d.axis()),
    "block": lambda d: (
        np.block([[d.numbers(), d.array(d.m, 1)], [d.matrix(d.n), 1]]),
        np.block([d.numbers(d.m), 2]),
    ),
    "select": lambda d: np.select([d.matrix() > 0, d.matrix(d.n) < 0], [2, d.numbers()], -1),
    "roll": lambda d: (
        np.roll(d.matrix(), d.pick(-9, 0, 2), d.pick(0, 1)),
        np.roll(d.matrix(5), 1),
    ),
    "array_split": lambda d: np.array_split(d.matrix(), 3, d.pick(0, 1)),
    "split": lambda d: np.split(d.matrix(), [1, 3], d.pick(0, 1)),
    "reshape": lambda d: (np.reshape(d.matrix(d.m), (-1, 1)), np.ravel(d.matrix(1, d.m))),
    "astype": lambda d: (np.astype(d.matrix(kind="int"), np.float32), np.copy(d.matrix())),
    "concat": lambda d: np.concat([d.numbers(), d.array(2, d.n)]),
    "concatenate": lambda d: np.concatenate((d.numbers(), d.numbers()), d.pick(0, 1), dtype=float),
    "append": lambda d: np.append(d.numbers(d.m), 3),
    "stack": lambda d: np.stack([d.numbers(d.m), d.numbers(d.m)], d.pick(0, 1, -1)),
    "vstack": lambda d: np.vstack([d.numbers(), d.numbers(d.n)]),
    "hstack": lambda d: (np.hstack([d.numbers(), d.matrix()]), np.hstack([d.matrix(d.m), 1])),
    "column_stack": lambda d: np.column_stack([d.numbers(d.m), d.numbers()]),
    "zeros_like": lambda d: np.zeros_like(d.numbers(), d.pick(None, bool)),
    "ones_like": lambda d: np.ones_like(d.numbers(), shape=d.pick(None, 3)),
    "empty_like": lambda d: np.empty_like(d.matrix(kind="int")) * 0,
    "full_like": lambda d: (np.full_like(d.numbers(), 2), np.full_like(d.matrix(), d.matrix(d.n))),
    "add.reduce": lambda d: (np.add.reduce(d.numbers()), np.maximum.reduce(d.matrix(), 1)),
    "subtract.outer": lambda d: np.subtract.outer(d.numbers(d.m), d.array(d.n)),
    "multiply with a dtype": lambda d: np.multiply(d.matrix(kind="int"), 3, dtype=np.float32),
    "divide into": into(lambda d, out: np.divide(1, B := d.matrix(), out=out, where=B != 0)),
    "clip into": into(lambda d, out: np.clip(out, 0, 1, out=out)),
    "nan_to_num in place": into(lambda d, out: np.nan_to_num(np.log(out, out), copy=False)),
    "special.expit": lambda d: special.expit(d.numbers()),
    "special.erf": lambda d: (special.erf(d.matrix()), special.gammaln(d.matrix() ** 2 + 1)),
    "special.xlogy": lambda d: special.xlogy(abs(d.matrix()), d.matrix(d.n) ** 2 + 1),
    "special.stdtr": lambda d: special.stdtr(5, d.matrix()),
    "linalg.norm": lambda d: np.linalg.norm(d.numbers(), d.pick(None, 1, np.inf), d.axis()),
    "linalg.solve": lambda d: np.linalg.solve(d.definite(), d.matrix(d.n)),
    "linalg.inv": lambda d: np.linalg.inv(d.definite()),
    "linalg.cholesky": lambda d: np.linalg.cholesky(d.definite()),
    "linalg.matrix_power": lambda d: np.linalg.matrix_power(d.definite(), 3),
    "linalg.eigh": lambda d: np.linalg.eigh(d.definite()).eigenvalues,
    "linalg.svd": lambda d: np.linalg.svd(d.matrix(), compute_uv=False),
    "linalg.qr": lambda d: abs(np.linalg.qr(d.definite()).R),
    "linalg.lstsq": lambda d: np.linalg.lstsq(d.definite(), d.matrix(d.n), rcond=None)[0],
}
