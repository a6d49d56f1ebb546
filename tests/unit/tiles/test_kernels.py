import numpy as np
import pytest

from cumulon.tiles.grid import Tiling
from cumulon.tiles.kernels.merge import merge_in_order
from cumulon.tiles.kernels.products import Multiplier
from cumulon.tiles.kernels.reductions import locate_extremes, reduce_columns
from cumulon.tiles.sparse import in_standard_layout
from tests.support.helpers import same_bits


def test_a_product_has_the_same_bits_whether_or_not_its_operands_are_one_buffer():
    a = np.random.default_rng(0).normal(size=(301, 517))
    multiplier = Multiplier(a.dtype)
    local, fetched = (multiplier.add_product(None, a, b.T) for b in (a, a.copy()))
    assert same_bits(local, fetched)


def test_partial_sums_are_added_by_index_and_left_alone():
    parts = [np.array([[value]]) for value in (1e16, 1.0, -1e16, 1.0)]
    assert merge_in_order(parts).item() == ((1e16 + 1.0) - 1e16) + 1.0
    assert parts[0].item() == 1e16


def test_cuts_cover_each_axis():
    assert Tiling.fixed([0, 3, 6, 7], 3).cuts == {
        0: (0, 0),
        3: (0, 3),
        6: (0, 3, 6),
        7: (0, 3, 6, 7),
    }
    assert Tiling.balanced([3, 9], 3).cuts == {3: (0, 3), 9: (0, 2, 4, 6, 9)}


@pytest.mark.parametrize("inner", [0, 1, 4096])
def test_a_product_of_booleans_is_numpys(inner):
    a, b = np.random.default_rng(inner).random((2, 5, inner)) < 0.02
    assert same_bits(Multiplier(a.dtype).add_product(None, a, b.T), a @ b.T)


@pytest.mark.parametrize("short", [1, 2, 7, 31, 32, 64, 65, 128, 129])
@pytest.mark.parametrize("dtype", ["f8", "f4", "i2", "bool"])
def test_reductions_along_and_across_short_rows_are_numpys(short, dtype):
    rng = np.random.default_rng(short)
    rows = rng.integers(-9, 10, (40_001 // short, short)).astype(dtype)
    if rows.dtype.kind == "f":
        rows.flat[rng.integers(rows.size, size=3)] = np.nan, np.inf, np.nan
    for tile in (rows, rows.T):
        assert same_bits(in_standard_layout(tile), tile.copy())
        for ufunc, wide in ((np.add, "f8"), (np.minimum, dtype), (np.logical_or, "bool")):
            found = reduce_columns(ufunc, tile, np.dtype(wide))
            np.testing.assert_array_equal(found, ufunc.reduce(tile, 0, wide), strict=True)
        for ufunc, locate in ((np.minimum, np.argmin), (np.maximum, np.argmax)):
            best, places = locate_extremes(ufunc, tile)
            np.testing.assert_array_equal(best, ufunc.reduce(tile, 0), strict=True)
            np.testing.assert_array_equal(places, locate(tile, 0), strict=True)
