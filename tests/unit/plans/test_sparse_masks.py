"""A product of sparse matrices under a sparse mask."""

import numpy as np
import pytest
from scipy import sparse

import cumulon as cm
from cumulon.plans.operators.products import MaskedSparseProduct
from cumulon.tiles.kernels import masked_sparse
from cumulon.tiles.sparse import as_dense


def drawn(shape, density, seed, dtype=float):
    rng = np.random.default_rng(seed)
    values = rng.integers(-9, 10, shape) * (rng.random(shape) < density)
    # A corner that is full makes dense tiles.
    values[:6, :6] = 3
    return sparse.csr_array(values.astype(dtype))


def is_masked(program):
    gathers = (gather.op for job in program.template.jobs for gather in job.gathers)
    return any(isinstance(op, MaskedSparseProduct) for op in gathers)


@pytest.mark.parametrize("dtype", [float, np.float32, np.int64])
@pytest.mark.parametrize("tile", [None, 23])
def test_it_has_scipys_values(dtype, tile, monkeypatch):
    monkeypatch.setattr(masked_sparse, "CHUNK_LOOKUPS", 7)
    shapes = (70, 80), (70, 50), (80, 50)
    M, A, B = (drawn(shape, 0.04, seed, dtype) for seed, shape in enumerate(shapes))
    m, a, b = map(cm.asarray, (M, A, B))
    for lazy, expected in (
        (m * (a @ b.T), M * (A @ B.T)),
        (cm.where(m, a @ b.T, 0), (M != 0) * (A @ B.T)),
    ):
        program = cm.Program(Y=lazy)
        assert is_masked(program)
        found = cm.run(program, tile=tile)["Y"]
        assert found.dtype == dtype and np.array_equal(as_dense(found), expected.toarray())


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, sparse.csc_array, sparse.coo_array])
def test_absent_entries_cancel_infinity_in_any_format(form):
    left, right = np.array([[np.inf, 2], [0, 0]]), np.array([[0, 1.0], [3, 0]])
    tiles = [form(each) for each in (np.ones((2, 2)), left, right)]
    found = masked_sparse.add_masked_sparse_product(None, tiles, left.dtype)
    assert found.toarray().tolist() == [[6, np.inf], [0, 0]]


def test_an_integer_overflows_only_under_the_mask():
    A = sparse.csr_array(([2**40, 1], ([0, 1], [0, 1])), shape=(70, 70))
    elsewhere, there = (sparse.csr_array(([1], ([at], [at])), shape=A.shape) for at in (1, 0))
    assert (cm.asarray(elsewhere) * (cm.asarray(A) @ A)).sum().compute() == 1
    with pytest.raises(OverflowError):
        (cm.asarray(there) * (cm.asarray(A) @ A)).compute()


def test_a_hub_whose_whole_product_would_take_a_terabyte():
    n = 300_000
    spokes = sparse.coo_array((np.ones(n - 1), (np.zeros(n - 1, int), np.arange(1, n))), (n, n))
    rim = sparse.coo_array(([1.0], ([1], [2])), (n, n))
    G = cm.asarray((spokes + rim + (spokes + rim).T).tocsr())
    assert (G * (G @ G)).sum().compute() == 6


def test_a_product_that_is_needed_whole_or_is_far_sparser_than_its_mask_stays():
    M, A = cm.placeholder((9000, 9000), 0.01), cm.placeholder((9000, 9000), 1e-5)
    assert not is_masked(cm.Program(Y=M * (A @ A)))
    assert not is_masked(cm.Program(Y=A * (M @ M), Z=M @ M))
    assert is_masked(cm.Program(Y=A * (M @ M)))
