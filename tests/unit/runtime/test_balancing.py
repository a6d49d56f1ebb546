import numpy as np
import pytest
from scipy.sparse import csr_array

import cumulon as cm
from cumulon.runtime.scheduler.tasks import balancer
from tests.support.simulated import SimulatedCluster


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_skewed_sparse_matrix_is_shared_out_by_its_entries(is_transposed, monkeypatch):
    rng, tile = np.random.default_rng(0), 50
    dense = rng.random((3200, 50)) * (rng.random((3200, 50)) < 0.002)
    dense[:400] = rng.random((400, 50)) * (rng.random((400, 50)) < 0.5)
    entries = np.count_nonzero(dense.reshape(-1, tile * 50), axis=1)
    A = cm.asarray(csr_array(dense.T)).T if is_transposed else cm.asarray(csr_array(dense))
    program, loads, balanced = cm.Program(Y=A @ cm.ones((50, 40))), [], balancer.Balancer.balanced

    def noting(*arguments):
        blocks = balanced(*arguments)
        loads.append(max(sum(entries[row] for row, _ in block.tiles) for block in blocks))
        return blocks

    monkeypatch.setattr(balancer.Balancer, "balanced", noting)
    by_entries = cm.run(program, SimulatedCluster(1, 3), tile=tile)["Y"]
    monkeypatch.setattr(balancer, "HEAVY_RATIO", np.inf)
    by_rows = cm.run(program, SimulatedCluster(1, 3), tile=tile)["Y"]
    assert loads[0] < entries.sum() / 4 < 0.9 * entries.sum() < loads[1]
    np.testing.assert_array_equal(by_entries, by_rows)
    np.testing.assert_allclose(by_entries, dense @ np.ones((50, 40)))
