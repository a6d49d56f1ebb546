"""Factorisations in blocks: against NumPy, and the same bits on any number of cores."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg

import cumulon as cm
from cumulon.plans.resources import ClusterSize
from cumulon.runtime.host import local_machine
from cumulon.runtime.preparation import choose_layout
from cumulon.runtime.worker.compute_task import ComputeTask
from cumulon.tiles.cores import using_cores
from cumulon.tiles.kernels import blocked_factors, lapack, products, solvers
from tests.support.helpers import same_bits
from tests.support.simulated import SimulatedCluster

rng = np.random.default_rng(0)


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (blocked_factors, solvers):
        monkeypatch.setattr(module, "MIN_BLOCKED_SIDE", 1)
    monkeypatch.setattr(blocked_factors, "BLOCK_SIDE", 16)
    monkeypatch.setattr(blocked_factors, "DIRECT_SIDE", 3)


def positive_definite(side):
    a = rng.normal(size=(side, side))
    return a @ a.T + np.eye(side)


def on_any_cores(kernel, *arrays):
    results = []
    for cores in (1, 2, 5):
        with using_cores(cores):
            results.append(kernel(*(array.copy() for array in arrays)))
    assert all(same_bits(each, results[0]) for each in results)
    return results[0]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("side", [1, 2, 16, 17, 75])
def test_factors_match_numpy(side, dtype):
    a, b = (rng.normal(size=(side, n)).astype(dtype) for n in (side, 20))
    # Cholesky must not read above the diagonal.
    lower = np.where(np.tri(side), positive_definite(side), np.nan).astype(dtype)
    for found, expected in [
        (on_any_cores(solvers.solve, a, b), np.linalg.solve(a, b)),
        (on_any_cores(solvers.solve, a), np.linalg.inv(a)),
        (on_any_cores(blocked_factors.cholesky, lower), np.linalg.cholesky(lower)),
    ]:
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-10)


@pytest.mark.usefixtures("small_blocks")
def test_the_pivots_are_lapacks():
    a = rng.normal(size=(75, 75))
    found = [start + pivots - 1 for start, pivots in blocked_factors.LU.of(a).pivots.items()]
    assert np.concat(found).tolist() == scipy.linalg.lu_factor(a)[1].tolist()


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("row", [0, 40, 74])
def test_a_fault_in_any_block_is_an_error(row):
    zero, dependent, indefinite = (positive_definite(75) for _ in range(3))
    zero[:, row], dependent[row], indefinite[row, row] = 0, dependent[1] + dependent[2] / 3, -1
    with using_cores(3):
        for a in (zero, dependent):
            with pytest.raises(np.linalg.LinAlgError, match="Singular matrix"):
                solvers.solve(a, np.ones((75, 1)))
        with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
            blocked_factors.cholesky(indefinite)


@pytest.mark.usefixtures("small_blocks")
def test_units_and_nan_are_treated_as_in_a_small_matrix():
    a, x, units = rng.normal(size=(40, 40)), rng.normal(size=(40, 1)), np.logspace(-60, 60, 40)
    found = solvers.solve(a * units[:, None] * units[::-1], a @ x * units[:, None])
    np.testing.assert_allclose(found * units[::-1, None], x, rtol=1e-8)
    a[20, 3] = np.nan
    assert np.isnan(solvers.solve(a, x)).any()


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


@pytest.mark.parametrize("side", [20, 400])
@pytest.mark.parametrize(("shared", "expected"), [(0, 2), (1, 2), (5, 5), (16, 6)])
def test_only_a_factorisation_borrows_cores(shared, expected, side, monkeypatch):
    cluster, cores, run = SimulatedCluster(1, 2, slots=2), {}, ComputeTask.run

    def note(task, address):
        cores[task._piece.job.on_primary] = task._piece.cores
        return run(task, address)

    monkeypatch.setattr(ComputeTask, "run", note)
    cluster.shared_cores, a = shared, cm.asarray(positive_definite(side))
    cm.linalg.cholesky(a @ a).compute(cluster)
    assert cores == {False: 1, True: expected}


def test_the_time_model_counts_the_slots_of_a_large_factorisation():
    def speedup(routine, side):
        template = cm.Program(Y=routine(cm.placeholder((side, side)))).template
        one, four = (
            choose_layout(template, local_machine(slots, 2**40), ClusterSize(1, 0), None, None)
            for slots in (1, 4)
        )
        return one.seconds / four.seconds

    assert 3.5 < speedup(cm.linalg.cholesky, 20_000) <= 4
    assert speedup(cm.linalg.cholesky, 500) == pytest.approx(1)
    assert speedup(lambda a: cm.linalg.eigh(a)[0], 20_000) == pytest.approx(1, abs=0.01)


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
