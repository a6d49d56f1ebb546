"""Whole runs over inputs in a bucket, judged by the requests that it counts."""

import sys

import numpy as np
import pytest

import cumulon as cm
from experiments import streaming
from tests.support.marks import slow

MIB = 2**20


@pytest.mark.parametrize("shape", [(300, 4096), slow((4096, 300))])
def test_a_npy_takes_few_requests_whatever_its_tiles(shape, s3_proxy, tmp_path):
    np.save(tmp_path / "X.npy", values := np.random.default_rng(0).random(shape))
    X = cm.load(f"{s3_proxy.new_bucket(tmp_path)}/X.npy")
    np.testing.assert_allclose(X.sum(axis=0).compute(tile=256), values.sum(axis=0))
    assert s3_proxy.total("GET").requests <= values.nbytes / (4 * MIB) + 20
    assert s3_proxy.total("GET").bytes_read <= 1.1 * values.nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="memory and disk are read from /proc")
@pytest.mark.slow
@pytest.mark.parametrize("name", streaming.CASES)
def test_one_pass_on_spot_nodes_reads_its_input_once(name):
    figures = streaming.measure(streaming.CASES[name], nbytes := 64 * MIB, [0.03])
    assert figures["relative_error"] < 1e-13
    assert figures["memory_mib"] < 512 and figures["disk_mib"] < 256
    assert 0.9 < figures["read_ratio"] <= 1.1
    assert "npy" not in name or figures["gets"] <= nbytes / (4 * MIB) + 20
