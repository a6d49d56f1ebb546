"""Kernels on sparse tiles of every format, against NumPy on the same values."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import cumulon as cm
from cumulon.tiles import sparse
from cumulon.tiles.kernels import mixed_products
from cumulon.tiles.kernels.mixed_products import mixed_product
from cumulon.tiles.kernels.products import Multiplier
from cumulon.tiles.kernels.reductions import reduce_columns
from tests.support.helpers import same_bits
from tests.support.marks import seeds


def random_values(rng, shape, density, dtype="f8"):
    return (rng.integers(-9, 10, shape) * (rng.random(shape) < density)).astype(dtype)


def in_each_format(values):
    by_rows, by_columns = csr_array(values), csr_array(values.T)
    entries = by_rows.tocoo()
    entries.sum_duplicates()
    return by_rows, by_columns.T, entries, sparse.transposed(by_columns.tocoo())


@pytest.mark.parametrize("seed", seeds(60, quick=12))
def test_a_sum_of_products_with_one_sparse_side_is_numpys(seed):
    rng, dtype = np.random.default_rng(seed), np.dtype(["f8", "f4", "i8", "bool"][seed % 4])
    (rows, inner), width = rng.integers(1, 30, 2), rng.choice([1, 2, 9])
    a, b = random_values(rng, (rows, inner), 0.2, dtype), random_values(rng, (inner, width), 1)
    b = b.astype(dtype, order=rng.choice(["C", "F"]))
    tiles = [[a, *in_each_format(a)][at] for at in rng.permutation(5)]
    for is_left in (True, False):
        multiplier, total = Multiplier(dtype, (is_left, not is_left)), None
        for tile in tiles:
            total = multiplier.add_product(total, *((tile, b) if is_left else (b.T, tile.T)))
        total = total.total() if dtype.kind == "i" else total
        expected = (5 * (a @ b)).astype(dtype)
        np.testing.assert_array_equal(total, expected if is_left else expected.T, strict=True)


@pytest.mark.parametrize("length", [49, 64, 101])
def test_strips_change_no_bit_of_scipys_product(length, monkeypatch):
    monkeypatch.setattr(mixed_products, "STRIP_BYTES", 16 * 32 * 8)
    rng = np.random.default_rng(length)
    tile = csr_array(random_values(rng, (23, length), 0.4) / 7)
    assert len(mixed_products._strips(tile, 32 * 8)) == -(-length // 16)
    for left in (tile, tile.T):
        right = rng.normal(size=(left.shape[1], 32))
        assert same_bits(mixed_product(left, right), left @ right)


def test_a_reordered_dense_side_is_never_mistaken_for_the_next():
    tile, multiplier = csr_array(np.eye(6)), Multiplier(np.dtype(float), (True, False))
    total = None
    for value in (1.0, 2.0, 4.0):
        total = multiplier.add_product(total, tile, np.full((3, 6), value).T)
    assert np.array_equal(total, np.full((6, 3), 7))


def test_operands_that_do_not_fit_never_reach_scipys_loops():
    tile = csr_array(np.eye(3))
    for right, total in ((np.ones((2, 2)), None), (np.ones((3, 2)), np.zeros((2, 3)).T)):
        with pytest.raises(ValueError, match="cannot add the product"):
            mixed_product(tile, right, total)


@pytest.mark.parametrize("seed", seeds(60, quick=12))
def test_reduced_columns_count_absent_entries_as_zeros(seed):
    rng = np.random.default_rng(seed)
    values = random_values(rng, rng.integers(1, 60, 2), rng.choice([0.02, 0.2, 0.9]))
    values = abs(values) if seed % 2 else values
    if seed % 3:
        values[:, rng.integers(values.shape[1])] = rng.choice([-1, 1]) * (1 + rng.random())
    if not seed % 4:
        values.flat[rng.integers(values.size)] = np.nan
    ufuncs = np.add, np.minimum, np.maximum, np.fmin, np.fmax, np.logical_or, np.logical_and
    for ufunc in ufuncs:
        expected = ufunc.reduce(values)
        for tile in in_each_format(values):
            with np.errstate(invalid="ignore"):
                found = reduce_columns(ufunc, tile, expected.dtype)
            np.testing.assert_allclose(found, expected, rtol=1e-14, strict=True)


@pytest.mark.parametrize("seed", seeds(20, quick=2))
def test_tiles_with_short_rows_are_coo_and_every_operation_takes_them(seed, monkeypatch):
    monkeypatch.setattr(sparse, "MIN_LONG_ROWS", 4)
    rng = np.random.default_rng(seed)
    a, b, dense = (random_values(rng, (50, 50), density) for density in (0.1, 0.15, 1))
    for tile in (a[:20, :20], *in_each_format(a[:20, :20])):
        stored = sparse.compact(tile)
        assert (stored.format, stored.has_canonical_format) == ("coo", True)
        assert np.array_equal((stored.row, stored.col), a[:20, :20].nonzero())

    def formulas(A, B, D):
        products = A @ B, A.T @ A, A @ D, D[0] @ A, A * (D @ D)
        return *products, A * D[0], A * A.T, A + B, abs(A) * A, A.T, A[3:40, ::2], A.argmin(axis=0)

    lazy = formulas(cm.asarray(csr_array(a)), cm.asarray(csr_array(b)), cm.asarray(dense))
    result = cm.run(cm.Program(**{f"Y{n}": y for n, y in enumerate(lazy)}), tile=20)
    for n, expected in enumerate(formulas(a, b, dense)):
        assert np.array_equal(sparse.as_dense(result[f"Y{n}"]), expected), n
