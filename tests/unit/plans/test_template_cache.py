"""A program that is written again is compiled once, and never taken for another."""

import gc
import weakref

import numpy as np
import pytest
import scipy.sparse

import cumulon as cm
from cumulon.plans.lowering import template_cache
from cumulon.plans.time_model.splitter import Splitter
from tests.support.simulated import SimulatedCluster

RNG = np.random.default_rng(0)


def descent(xp, a, b, rate=0.1, rows=(0, 2), steps=3, seed=0):
    def step(x):
        return x - rate * (a.T @ (a @ x - b)) + noise

    noise = cm.random.uniform(size=4, seed=seed)
    if xp is cm:
        return cm.iterate(step, 0 * b, steps).state[list(rows)]
    x, noise = 0 * b, noise.compute()
    for _ in range(steps):
        x = step(x)
    return x[list(rows)]


def check(**options):
    a, b = RNG.normal(size=(4, 4)), RNG.normal(size=4)
    found = descent(cm, cm.asarray(a), cm.asarray(b), **options).compute()
    np.testing.assert_allclose(found, descent(np, a, b, **options))


def test_new_data_is_neither_compiled_nor_laid_out_again(monkeypatch):
    check()
    monkeypatch.delattr(template_cache, "compile_graph")
    monkeypatch.delattr(Splitter, "fastest")
    check()


@pytest.mark.parametrize("change", [{"rate": 0.2}, {"rows": (3, 1)}, {"steps": 4}, {"seed": 1}])
def test_another_constant_is_another_program(change):
    check()
    check(**change)


def test_which_operands_are_the_same_matrix_counts():
    a, b = RNG.normal(size=(2, 3, 3))
    lazy = {id(each): cm.asarray(each) for each in (a, b)}
    for x, y, z in ((a, b, a), (a, b, b), (b, a, a), (a, a, a)):
        found = lazy[id(x)] @ lazy[id(y)] - lazy[id(z)]
        np.testing.assert_allclose(found.compute(), x @ y - z)


def test_long_index_lists_that_differ_in_one_place_are_told_apart():
    values, rows = RNG.normal(size=5000), RNG.permutation(5000)
    for middle in (1, 2):
        rows[2500] = middle
        np.testing.assert_array_equal(cm.asarray(values)[rows].compute(), values[rows])


def test_it_keeps_no_data_alive():
    matrix = cm.asarray(RNG.normal(size=(5, 5)))
    source = weakref.ref(matrix.node.op.source)
    assert (matrix @ matrix).compute().shape == (5, 5)
    del matrix
    gc.collect()
    assert source() is None


def test_long_index_lists_count_against_its_size(monkeypatch):
    monkeypatch.setattr(template_cache, "POSITIONS_AN_EXPRESSION", 1)
    template_cache.TEMPLATES.clear()
    for _ in range(5):
        assert cm.Program(y=cm.placeholder((8000, 2))[RNG.permutation(8000)]).template.jobs
    assert len(template_cache.TEMPLATES) == 2


def test_persisted_sparse_matrices_of_one_density_keep_their_own_estimates():
    column, cluster = np.outer(np.ones(50), np.arange(50) == 0), SimulatedCluster(1, 0)
    for dense in (np.eye(50), column):
        S = cm.asarray(scipy.sparse.csr_array(dense)).persist(cluster)
        product = cm.Program(G=S @ S.T).template.matrices[-1]
        assert product.density == pytest.approx((dense @ dense.T).mean(), rel=0.1)
