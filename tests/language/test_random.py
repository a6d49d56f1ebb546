import numpy as np
import pytest
from scipy import stats

import cumulon as cm
from tests.runtime.simulated import SimulatedCluster
from tests.support import same_bits


@pytest.mark.parametrize("draw", [cm.random.uniform, cm.random.normal])
def test_an_element_depends_only_on_seed_shape_and_position(draw):
    first = draw(size=(10, 6), seed=7).compute(tile=10)
    for tile in (1, 2, 3):
        assert same_bits(draw(size=(10, 6), seed=7).compute(tile=tile), first)
        assert same_bits(draw(size=(10, 6), seed=7).T.compute(tile=tile), first.T)
    program = cm.Program(R=draw(size=(10, 6), seed=7))
    assert same_bits(cm.run(program, SimulatedCluster(1, 2), tile=2, hit_at=0.5)["R"], first)
    assert not np.isin(draw(size=(10, 6), seed=8).compute(), first).any()


def test_without_a_seed_each_matrix_is_new_but_stays_itself():
    a, b = cm.random.normal(size=5), cm.random.normal(size=5)
    assert same_bits(a.compute(), a.compute())
    assert not np.isin(a.compute(), b.compute()).any()


def test_the_distributions_are_the_named_ones():
    normal = cm.random.normal(3, 2, (300, 300), seed=0).compute(tile=64)
    uniform = cm.random.uniform(-1, 4, (300, 300), seed=0).compute(tile=64)
    assert stats.kstest(normal.ravel(), stats.norm(3, 2).cdf).pvalue > 0.01
    assert stats.kstest(uniform.ravel(), stats.uniform(-1, 5).cdf).pvalue > 0.01
    assert abs(np.corrcoef(normal.ravel(), uniform.ravel())[0, 1]) < 0.02
