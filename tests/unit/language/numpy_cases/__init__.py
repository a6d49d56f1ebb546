"""Calls of NumPy's functions, which `test_dispatch.py` makes on arrays and on lazy matrices.

Each module has `CASES`. A key starts with the function's name, and a value takes a `Draw`.
"""

import numpy as np
from scipy.sparse import csr_array

import cumulon as cm


class Draw:
    """The same seeded operands and options, whatever `wrap` makes of each array."""

    def __init__(self, seed, wrap):
        self.rng, self.wrap = np.random.default_rng(seed), wrap
        self.m, self.n, self.k = self.rng.permutation([4, 5, 7, 8])[:3].tolist()

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def array(self, *shape, kind="real"):
        """Of the kind "real", "single", "int", "bool" or "gaps". Nearly half of it is zeros."""
        values = self.rng.normal(size=shape or (self.m, self.n))
        values[self.rng.random(values.shape) < 0.4] = 0
        if kind == "gaps":
            values[self.rng.random(values.shape) < 0.15] = np.nan
        if kind == "int":
            return np.rint(3 * values).astype(int)
        return values.astype({"bool": bool, "single": np.float32}.get(kind, float))

    def matrix(self, *shape, kind="real"):
        """By default m x n."""
        return self.wrap(self.array(*shape, kind=kind))

    def numbers(self, *shape):
        return self.matrix(*shape, kind=self.pick("real", "int", "single"))

    def positions(self, length, *shape):
        return self.wrap(self.rng.integers(-length, length, shape))

    def definite(self):
        root = self.array(self.n, self.n)
        return self.wrap(root @ root.T + np.eye(self.n))

    def axis(self):
        return self.pick(None, 0, 1, -1)


def as_sparse(array):
    if array.ndim == 1:
        return cm.asarray(csr_array(array[None]))[0]
    return cm.asarray(csr_array(array) if array.ndim else array)


def as_placeholder(array):
    return cm.placeholder(array.shape, dtype=array.dtype)
