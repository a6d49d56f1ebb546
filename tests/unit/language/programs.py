"""Seeded random programs over every operator, each beside what NumPy makes of it.

Values are small whole numbers, so most results are exact in any order of summation. Only those go
into comparisons and other steps that a rounding error could tip over.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

import cumulon as cm

DTYPES = ["float64"] * 6 + ["float32", "float32", "int64", "int32", "uint8", "bool"]
LARGEST = 2**20
UNARY = ["negative", "abs", "square", "sign", "isnan", "logical_not", "floor", "tanh", "sqrt"]
BINARY = ["add", "subtract", "multiply"] * 3 + ["divide", "maximum", "minimum", "fmax", "less"]
BINARY += ["not_equal", "equal", "bitwise_and", "bitwise_or", "floor_divide", "logical_and"]
REDUCTIONS = ["sum"] * 4 + ["mean", "min", "max", "argmin", "argmax", "std", "var", "any", "all"]
REDUCTIONS += ["nansum", "nanmean", "nanmin", "nanmax"]
SMOOTH = {"negative", "abs", "square", "tanh", "add", "subtract", "multiply", "maximum", "minimum"}
SMOOTH |= {"sum", "mean", "min", "max", "var"}


class Value(NamedTuple):
    lazy: Any
    array: Any
    error: float = 0
    """A bound on the rounding error; 0 if there is none."""


class Skip(Exception):
    pass


class Programs:
    def __init__(self, rng, finite=True, lengths=(0, 1, 2, 5, 5, 7, 7, 11, 11)):
        self.rng, self.finite = rng, finite
        self.lengths = [int(n) for n in rng.choice(lengths, 3)]
        self.pool = [self.source(tuple(self.lengths[:2]))]

    def program(self, operations, kind=cm.Program, **options):
        moves = [self.product] * 4 + [self.binary] * 4 + [self.reduction] * 3 + [self.index] * 2
        moves += [self.unary, self.transposed, self.where, self.concat, self.diagonal, self.gram]
        moves += [self.cast, self.power, self.loop, self.linear_algebra, self.clip]
        while len(self.pool) <= operations:
            value = self.pool[-1] if self.rng.random() < 0.6 else self.pick(self.pool)
            try:
                with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                    self.pool.append(self.pick(moves)(value))
            except Skip:
                continue
        picks = {"last": self.pool[-1], "other": self.pick(self.pool), "more": self.pick(self.pool)}
        return kind(**{name: value.lazy for name, value in picks.items()}, **options), picks

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def source(self, shape):
        rng, kind, dtype = self.rng, self.rng.integers(10), np.dtype(self.pick(DTYPES))
        if kind == 0 and len(shape) == 2:
            k = int(self.pick([0, 0, 1, -2]))
            return Value(cm.eye(*shape, k, dtype), np.eye(*shape, k, dtype))
        if kind == 0 and len(shape) == 1:
            return Value(cm.arange(-2, shape[0] - 2), np.arange(-2, shape[0] - 2))
        if kind == 1:
            return Value(cm.full(shape, 2, dtype), np.full(shape, 2, dtype))
        array = np.asarray(rng.integers(-3, 4, shape)).astype(dtype)
        if dtype.kind == "f" and not self.finite:
            odd = rng.choice([np.nan, np.inf, -np.inf], shape)
            array = np.where(rng.random(shape) < 0.06, odd, array).astype(dtype)
        if kind < 6 and len(shape) == 2:
            array[rng.random(shape) > self.pick([0, 0.1, 0.3, 0.3, 0.9])] = 0
            return Value(cm.asarray(scipy.sparse.coo_array(array)), array)
        return Value(cm.asarray(array), array)

    def partner(self, shape):
        found = [value for value in self.pool if value.array.shape == shape]
        return self.pick(found) if found and self.rng.random() < 0.6 else self.source(shape)

    def broadcast_partner(self, value):
        shape = tuple(n if self.rng.random() < 0.7 else 1 for n in value.array.shape)
        return self.partner(shape[self.rng.integers(2) :])

    def both(self, lazy, eager, operands, smooth=False):
        """Apply a step both ways. What NumPy refuses, cumulon must refuse with the same type."""
        error = max(value.error for value in operands)
        if error and not (smooth and self.finite):
            raise Skip
        try:
            array = np.asarray(eager(*(value.array for value in operands)))
        except (TypeError, ValueError, OverflowError) as refusal:
            built_in = next(
                t for t in (TypeError, ValueError, OverflowError) if isinstance(refusal, t)
            )
            try:
                lazy(*(value.lazy for value in operands))
            except cm.CumulonError as ours:
                assert isinstance(ours, built_in)
                raise Skip from None
            raise
        result = lazy(*(value.lazy for value in operands))
        assert (result.shape, result.dtype) == (array.shape, array.dtype)
        arrays = [array, *(value.array for value in operands)]
        scale = max(np.abs(a[np.isfinite(a)].astype(float)).max(initial=1) for a in arrays)
        if scale > LARGEST or array.dtype == np.float16:
            raise Skip
        if array.dtype.kind in "iu" and has_wrapped(eager, operands, array):
            raise Skip
        if self.finite and not np.isfinite(array).all():
            raise Skip
        if array.dtype.kind == "f":
            # Zero has no sign in a sparse matrix, nor a dependable one in a sum.
            array = np.asarray(array + 0)
            finite = array[np.isfinite(array)]
            if error or smooth == "rounds" or (finite != finite.round()).any():
                error = 30 * scale * (error + np.finfo(array.dtype).eps)
        if error > 1e-2 * scale:
            raise Skip
        return Value(result, array, error)

    def unary(self, value):
        name = self.pick(UNARY)
        return self.both(getattr(cm, name), getattr(np, name), [value], name in SMOOTH)

    def cast(self, value):
        dtype = self.pick(
            ["float64", "float32", "bool"] if value.array.dtype.kind == "f" else DTYPES
        )
        if dtype == "uint8" and (value.array != value.array.astype(dtype)).any():
            raise Skip
        return self.both(lambda a: a.astype(dtype), lambda a: a.astype(dtype), [value])

    def transposed(self, value):
        return Value(value.lazy.T, value.array.T, value.error)

    def binary(self, value):
        name, order = self.pick(BINARY), self.pick([1, -1])
        ufunc = getattr(np, name)
        if "divide" in name:
            # Adding zero makes the divisor's zeros positive.
            other = self.broadcast_partner(value)
            return self.both(
                lambda a, b: ufunc(a, b + 0), lambda a, b: ufunc(a, b + 0), [value, other][::order]
            )
        if self.rng.random() < 0.3:
            number = self.pick([0, 2, -1, 0.5, True])

            def step(a):
                return ufunc(*[a, number][::order])

            return self.both(step, step, [value], name in SMOOTH)
        operands = [value, self.broadcast_partner(value)][::order]
        eager = absent_aware_multiply(operands) if name == "multiply" else ufunc
        return self.both(ufunc, eager, operands, name in SMOOTH)

    def where(self, value):
        condition, other = self.broadcast_partner(value), self.broadcast_partner(value)
        if self.rng.random() < 0.5:
            return self.both(cm.where, np.where, [condition, value, other])
        order = self.pick([1, -1])
        return self.both(
            lambda c, a: cm.where(c, *[a, 0][::order]),
            lambda c, a: np.where(c, *[a, 0][::order]),
            [condition, value],
        )

    def clip(self, value):
        bounds = self.pick([(0, 2), (1, None), (None, 1), (1, 2.5)])
        return self.both(
            lambda a: cm.clip(a, *bounds), lambda a: np.clip(a, *bounds), [value], True
        )

    def product(self, value):
        if not value.array.ndim:
            raise Skip
        order, kept = self.pick([1, -1]), 1 + (self.rng.random() < 0.8)
        inner = value.array.shape[-1 if order == 1 else 0]
        other = self.partner((inner, self.pick(self.lengths))[:kept][::order])
        return self.multiply(*[value, other][::order])

    def gram(self, value):
        if not value.array.ndim:
            raise Skip
        return self.multiply(self.transposed(value), value)

    def multiply(self, left, right):
        times = absent_aware_multiply([left, right])

        def eager(a, b):
            if self.finite or np.result_type(a, b).kind != "f":
                return a @ b
            return times(a[(..., None)[: b.ndim]], b).sum(axis=-b.ndim)

        return self.both(np.matmul, eager, [left, right], smooth=True)

    def power(self, value):
        if not self.finite or value.array.ndim != 2:
            raise Skip
        square, n = self.gram(value), int(self.rng.integers(4))
        return self.both(
            lambda a: cm.linalg.matrix_power(a, n), lambda a: np.linalg.matrix_power(a, n), [square]
        )

    def reduction(self, value):
        name, axis = self.pick(REDUCTIONS), self.pick([None, *range(-1, value.array.ndim)])
        options = {"axis": axis if value.array.ndim else None, "keepdims": self.pick([True, False])}
        lazy = getattr(cm if name.startswith("nan") else np, name)
        rounds = name in ("std", "var") and "rounds"
        if rounds and value.error:
            raise Skip
        return self.both(
            lambda a: lazy(a, **options),
            lambda a: getattr(np, name)(a, **options),
            [value],
            rounds or name in SMOOTH,
        )

    def index(self, value):
        rng, key, has_array = self.rng, [], False
        for n in value.array.shape:
            kind = rng.integers(6)
            if kind == 0 and n:
                key.append(int(rng.integers(-n, n)))
            elif kind == 1 and not has_array:
                rows = rng.integers(-n, n, self.pick(self.lengths)) if n else np.arange(0)
                key.append(self.pick([rows, rng.random(n) < 0.6]))
                has_array = True
            elif kind < 4:
                ends = (self.pick([None, int(rng.integers(-n - 1, n + 2))]) for _ in range(2))
                key.append(slice(*ends, self.pick([None, None, 2, -1, -3])))
            else:
                key.append(slice(None))
        if value.array[tuple(key)].ndim < 2 and rng.random() < 0.5:
            key.insert(self.pick([0, len(key)]), None)
        return self.both(lambda a: a[tuple(key)], lambda a: a[tuple(key)], [value], smooth=True)

    def concat(self, value):
        if not value.array.ndim:
            raise Skip
        axis, shape = int(self.rng.integers(value.array.ndim)), list(value.array.shape)
        shape[axis] = self.pick(self.lengths)
        parts = [value, self.partner(tuple(shape)), value][: self.pick([2, 3])]
        return self.both(
            lambda *a: cm.concat(a, axis), lambda *a: np.concat(a, axis), parts, smooth=True
        )

    def diagonal(self, value):
        name, k = self.pick(["diag", "trace"]), self.pick([0, 0, 0, 1, -2])
        return self.both(
            lambda a: getattr(cm, name)(a, k), lambda a: getattr(np, name)(a, k), [value], True
        )

    def loop(self, value):
        other, count = self.partner(value.array.shape), int(self.rng.integers(1, 5))
        if value.array.dtype != other.array.dtype or not value.array.size:
            raise Skip
        limit = self.pick([2, 1000])

        def step(state):
            a, b = state
            return np.maximum(a, b) + a.max(), a

        def until(_, new):
            return (new[0] > limit).any()

        def eager(*state):
            for _ in range(count):
                if until(state, state := step(state)):
                    break
            return state[0] + state[1]

        def lazy(*state):
            (a, b), _, _ = cm.iterate(step, state, count, until)
            return a + b

        return self.both(lazy, eager, [value, other])

    def linear_algebra(self, value):
        if value.array.ndim != 2 or not np.isfinite(value.array).all() or not value.array.size:
            raise Skip
        routine = self.pick(
            [
                lambda xp, a, g: xp.linalg.solve(g, a.T),
                lambda xp, a, g: xp.linalg.inv(g),
                lambda xp, a, g: xp.linalg.cholesky(g),
                lambda xp, a, g: xp.linalg.eigh(g)[0],
                lambda xp, a, g: xp.linalg.svd(a, full_matrices=False)[1],
                lambda xp, a, g: xp.linalg.norm(a, 1),
                lambda xp, a, g: xp.linalg.norm(a, axis=0),
                lambda xp, a, g: abs(xp.linalg.qr(xp.concat([a, g]))[0]),
                lambda xp, a, g: xp.linalg.lstsq(xp.concat([g, a]).T, a.T)[0],
            ]
        )

        def solved(xp):
            def function(a):
                a = xp.tanh(a.astype(float))
                return routine(xp, a, a.T @ a + 100 * xp.eye(a.shape[1]))

            return function

        return self.both(solved(cm), solved(np), [value], smooth="rounds")._replace(
            error=1e-9 + 1e3 * value.error
        )


def has_wrapped(eager, operands, result):
    """Or has divided by zero. cumulon raises there, which test_integers.py checks."""
    wide = [v.array.astype(int) if v.array.dtype.kind in "iu" else v.array for v in operands]
    try:
        with np.errstate(divide="raise"):
            return (eager(*wide) != result).any()
    except FloatingPointError:
        return True


def absent_aware_multiply(operands):
    """SciPy's rule: an absent entry times NaN or infinity is zero."""

    def times(*arrays):
        product = np.asarray(arrays[0] * arrays[1])
        for array, value in zip(arrays, operands, strict=True):
            if value.lazy.node.is_sparse:
                product = np.where(array == 0, product.dtype.type(0), product)
        return product

    return times


def dense(result):
    return result.toarray() if scipy.sparse.issparse(result) else np.asarray(result)


def assert_agrees(result, expected):
    for name, value in expected.items():
        actual = dense(result[name])
        assert scipy.sparse.issparse(result[name]) == (
            value.lazy.node.is_sparse and actual.ndim == 2
        )
        assert (actual.shape, actual.dtype) == (value.array.shape, value.array.dtype)
        if actual.dtype.kind == "f":
            # A rewrite may divide before it sums, where NumPy's result happened to be whole.
            slack = (
                100
                * np.finfo(actual.dtype).eps
                * np.abs(np.nan_to_num(actual, posinf=0, neginf=0)).max(initial=1)
            )
            np.testing.assert_allclose(actual, value.array, rtol=0, atol=value.error + slack)
        else:
            np.testing.assert_array_equal(actual, value.array)
