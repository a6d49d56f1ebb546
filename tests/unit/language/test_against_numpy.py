"""Random programs over all operators agree with NumPy in value, shape and dtype."""

import numpy as np
import pytest

import cumulon as cm
from cumulon.tiles import sparse
from cumulon.tiles.kernels import elementwise
from tests.support.eager import EagerProgram
from tests.support.helpers import hand_plan, same_bits
from tests.support.simulated import SimulatedCluster
from tests.unit.language.programs import Programs, assert_agrees, dense

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def any_tile_format(monkeypatch, seed):
    monkeypatch.setattr(sparse, "MAX_SPARSE_DENSITY", [0.2, 0.5, 1][seed % 3])
    monkeypatch.setattr(elementwise, "STRIP_ELEMENTS", [8, 2**24][seed % 2])


@pytest.mark.parametrize("seed", range(100))
def test_with_every_rewrite_at_any_size(seed, small_qr_bands):
    rng = np.random.default_rng(seed)
    program, expected = Programs(rng).program(10, EagerProgram)
    assert_agrees(cm.run(program, tile=[None, 1, 2, 3, 4, 6][rng.integers(6)]), expected)


@pytest.mark.parametrize("seed", range(100))
def test_with_nan_and_infinity(seed):
    rng = np.random.default_rng([1, seed])
    program, expected = Programs(rng, finite=False).program(10, rewrite=False)
    assert_agrees(cm.run(program, tile=[None, 1, 2, 3, 4, 6][rng.integers(6)]), expected)


@pytest.mark.parametrize("seed", range(70))
def test_with_any_split_and_the_same_bits_through_hits(seed, small_qr_bands):
    rng = np.random.default_rng([2, seed])
    program, expected = Programs(rng, lengths=(1, 5, 7, 11)).program(10, EagerProgram)
    syncs = [job.number for job in program.template.jobs if rng.random() < 0.2]
    plan = hand_plan(program, int(rng.integers(2, 5)), lambda _: rng.integers(1, 4, 3), syncs, 2, 2)
    calm_cluster = SimulatedCluster(2, 2, seed=seed)
    calm = cm.run(program, calm_cluster, plan=plan)
    assert_agrees(calm, expected)
    moments = rng.integers(calm_cluster.events, size=3)
    losses = dict(zip(moments, [["t0"], ["t1"], ["p0"]], strict=True))
    result = cm.run(program, SimulatedCluster(2, 2, seed=seed, losses=losses), plan=plan)
    assert all(same_bits(dense(result[name]), dense(calm[name])) for name in calm)
