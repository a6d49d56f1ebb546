"""Factorisations in blocks: against NumPy, and the same bits on any number of cores."""

import numpy as np
import pytest
import scipy.linalg

import cumulon as cm
from cumulon.plans.resources import ClusterSize
from cumulon.runtime.host import local_machine
from cumulon.runtime.preparation import choose_layout
from cumulon.runtime.worker.compute_task import ComputeTask
from cumulon.tiles.cores import using_cores
from cumulon.tiles.kernels import blocked_factors, solvers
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
@pytest.mark.parametrize("side", [1, 16, 17, 40, 75])
def test_a_determinant_is_numpys(side):
    a = rng.normal(size=(side, side))
    assert blocked_factors.slogdet(a.copy()) == pytest.approx(tuple(np.linalg.slogdet(a)))
    a[:, -1] = 0
    assert blocked_factors.slogdet(a) == (0, -np.inf)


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

    assert 3.5 < speedup(cm.linalg.inv, 20_000) <= 4
    assert speedup(cm.linalg.cholesky, 500) == pytest.approx(1)
    assert speedup(lambda a: cm.linalg.eigh(a)[0], 20_000) == pytest.approx(1, abs=0.01)
