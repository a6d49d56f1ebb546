"""Products in BLAS: on blocks of any layout, in place, and on one thread."""

import subprocess
import sys

import numpy as np
import pytest

import cumulon as cm
from cumulon.tiles.kernels import lapack, products

rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    "shape", [(5, 7, 3), (1, 7, 3), (5, 1, 3), (5, 7, 1), (1, 1, 1), (5, 0, 3)]
)
@pytest.mark.parametrize("orders", ["CCC", "FFF", "CFC", "FCC", "CCF"])
def test_a_product_is_added_to_a_block_in_any_order(shape, orders):
    rows, inner, columns = shape
    whole, left, right = (np.array(rng.normal(size=(9, 9)), order=order) for order in orders)
    left, right, expected = left[1 : 1 + rows, :inner], right[:inner, :columns], whole.copy()
    expected[:rows, 2 : 2 + columns] -= left @ right
    lapack.add_product(whole[:rows, 2 : 2 + columns], left, right, -1)
    np.testing.assert_allclose(whole, expected)


def test_blas_gets_no_array_that_it_would_misread():
    a = np.ones((4, 4))
    for left in (np.ones((8, 8))[::2, ::2], a[::-1], a.astype(np.float32), a[:3]):
        with pytest.raises(ValueError, match=r"aligned columns|cannot add"):
            lapack.add_product(a.copy(), left, a)


def test_scipys_blas_is_limited_even_if_it_loads_during_a_run():
    script = """
import threadpoolctl
from cumulon.tiles.kernels import blas_threads, lapack
threads = lambda: {each["num_threads"] for each in threadpoolctl.threadpool_info()}
before = threads()
with blas_threads.one_blas_thread():
    with lapack.one_thread_a_call():
        assert threads() == {1}
assert threads() == before
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("transposes", [False, True])
def test_products_of_large_tiles_are_added_in_blas(dtype, transposes, monkeypatch):
    calls, add = [], lapack.add_product
    monkeypatch.setattr(lapack, "add_product", lambda *arrays: calls.append(add(*arrays)))
    monkeypatch.setattr(products, "MIN_BLAS_TOTAL", 1)
    a, b = rng.normal(size=(2, 25, 25)).astype(dtype)
    left = cm.asarray(a.T.copy()).T if transposes else cm.asarray(a)
    found = (left @ b).compute(tile=12)
    np.testing.assert_allclose(found, a @ b, atol=100 * np.finfo(dtype).eps)
    assert calls
    # A long sum in float32 keeps its pairwise order, and mixed dtypes their casts.
    calls.clear()
    long = cm.ones((2, 20_000), dtype=np.float32) * 0.1
    (long @ (long.T + 1)).compute(tile=4000)
    np.testing.assert_allclose((cm.asarray(a > 0) @ b).compute(tile=12), (a > 0) @ b, atol=1e-4)
    assert not calls


def test_a_large_tile_times_a_thin_one_gives_a_tile_in_row_order():
    a, thin = rng.normal(size=(1024, 1100)), rng.normal(size=(1100, 3))
    multiplier = products.Multiplier(a.dtype)
    total = multiplier.add_product(multiplier.add_product(None, a, thin), a.T.copy().T, thin)
    assert total.flags.c_contiguous
    np.testing.assert_allclose(total, 2 * a @ thin, atol=1e-10)
