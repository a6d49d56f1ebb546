import numpy as np
import pytest

from cumulon.tiles.grid import Tiling
from cumulon.tiles.kernels.merge import merge_in_order
from cumulon.tiles.kernels.products import Multiplier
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
