"""Sums of float32 and float16 accumulate in float64, and are rounded once."""

import numpy as np
import pytest
import scipy.sparse as sp

import cumulon as cm
from tests.support.helpers import hand_plan, same_bits
from tests.support.simulated import SimulatedCluster


def assert_rounded_once(found, exact, dtype, roundings=1):
    assert found.dtype == dtype
    np.testing.assert_allclose(found, exact, rtol=0.51 * roundings * float(np.finfo(dtype).eps))


@pytest.mark.parametrize("tile", [None, 30_000, 10**6])
def test_a_million_equal_rows_have_their_own_mean_and_no_spread(tile):
    X = cm.asarray(np.full((10**6, 2), 100.1, "f4"))
    mean, std = cm.compute(X.mean(axis=0), X.std(axis=0), tile=tile)
    assert same_bits(mean, np.full(2, 100.1, "f4"))
    assert same_bits(std, np.zeros(2, "f4"))


def statistics(xp, X, axis):
    return {
        "sum": X.sum(axis),
        "mean": X.mean(axis),
        "column": X.mean(axis, keepdims=True),
        "var": X.var(axis),
        "std": X.std(axis, ddof=1),
        "nansum": xp.nansum(X, axis),
        "nanmean": xp.nanmean(X, axis),
        "norm": xp.linalg.norm(X, axis=axis),
        "norm3": xp.linalg.norm(X[:, 0], 3),
    }


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize(
    ("dtype", "centre", "spread"), [("f4", 1e7, 1), ("f4", 1e36, 1e30), ("f2", 1000, 1)]
)
def test_statistics_are_those_of_float64_at_any_split(dtype, centre, spread, axis):
    a = np.random.default_rng(0).normal(centre, spread, (900, 7)).astype(dtype)
    exact, lazy = statistics(np, a.astype(float), axis), statistics(cm, cm.asarray(a), axis)
    program = cm.Program(**lazy)
    plan = hand_plan(program, 250, lambda _: (1, 1, 3))
    together = cm.run(program, SimulatedCluster(1, 2), plan=plan)
    for name, value in exact.items():
        with np.errstate(over="ignore"):
            fits = np.isfinite(np.asarray(value).astype(dtype))
        for found in (together[name], lazy[name].compute(tile=400)):
            assert_rounded_once(found, np.where(fits, value, np.inf), dtype, 1.01)


@pytest.mark.parametrize(
    "expression",
    [
        lambda S, D, w: (2 * D * w[:, None]).sum(axis=0),
        lambda S, D, w: (-D / w[:, None]).mean(axis=0),
        lambda S, D, w: (S * w[:, None]).sum(),
        lambda S, D, w: (D @ D[:4] @ D[:4]).mean(axis=0),
        lambda S, D, w: (D.T @ D).sum(),
        lambda S, D, w: S.var(axis=0),
        lambda S, D, w: S.std(),
    ],
)
def test_so_are_sums_that_a_rewrite_turns_into_products_or_counts(expression):
    d, w = np.full((100_000, 4), 100.1, "f4"), np.full(100_000, 0.3, "f4")
    s = d * (np.arange(100_000) % 3 == 0)[:, None]
    lazy = expression(cm.asarray(sp.csr_array(s)), cm.asarray(d), cm.asarray(w))
    assert cm.Program(Y=lazy).template.rewrites
    exact = expression(*(array.astype(float) for array in (s, d, w)))
    assert_rounded_once(lazy.compute(), exact, "f4", 3)


def test_other_steps_see_the_rounded_value_and_a_file_gets_the_dtype(tmp_path):
    X = cm.asarray(np.random.default_rng(0).normal(size=(50, 3)).astype("f4"))
    mean = X.mean(axis=0)
    state = cm.iterate(lambda x: (X - x).mean(axis=0) + x, mean, 2).state
    result = cm.run(cm.Program(mean=mean, std=X.std(axis=0), Z=X * mean, x=state), out=tmp_path)
    saved = np.load(tmp_path / "mean.npy")
    assert same_bits(saved, mean.compute())
    assert same_bits(result["Z"].compute(), X.compute() * saved)
    assert np.load(tmp_path / "x.npy").dtype == np.float32


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("tile", [None, 1_500_000])
def test_the_error_of_a_float32_product_does_not_grow_with_its_length(storage, tile):
    rows, value = 1_500_000, float(np.float32(100.1))
    X = cm.asarray(storage(np.full((rows, 2), value, "f4")))
    gram, sums = cm.compute(X.T @ X, np.ones(rows, "f4") @ X, tile=tile)
    assert gram.dtype == sums.dtype == np.float32
    np.testing.assert_allclose(gram.diagonal(), rows * value**2, rtol=1e-4)
    np.testing.assert_allclose(sums, rows * value, rtol=1e-4)


@pytest.mark.parametrize("parts", [1, 300])
def test_many_small_float32_tiles_and_parts_are_added_in_float64(parts):
    # In float32, 2**24 + 1 is 2**24.
    x = np.r_[2**24, np.ones(300)].astype("f4")[None]
    total = cm.matmul(x, np.ones((301, 1), "f4"), split=(1, 1, parts)).compute(tile=1)
    assert_rounded_once(total, 2**24 + 300, "f4")
