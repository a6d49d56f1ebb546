"""Files that a run could lose without naming them as an input or an output."""

import fsspec
import numpy as np
import pytest
import scipy.sparse

import cumulon as cm
from tests.support.simulated import SimulatedCluster

A = np.arange(6.0).reshape(3, 2)


def test_the_file_behind_a_persisted_matrix_is_an_input(tmp_path):
    (sales := tmp_path / "sales.csv").write_text(text := "shop,units\na,1\nb,2\n")
    cluster = SimulatedCluster(1, 0)
    units = cm.load(sales, columns=["units"]).persist(cluster)
    for kept in (units, (units + 1).persist(cluster)):
        with pytest.raises(OSError, match=r"own input.*--overwrite"):
            cm.run(cm.Program(sales=kept * 2), cluster, out=tmp_path, format="csv")
    assert sales.read_text() == text


@pytest.mark.parametrize("is_local", [True, False])
def test_an_archive_of_other_arrays_is_not_removed_as_a_stale_output(is_local, tmp_path):
    out = tmp_path if is_local else f"memory://{tmp_path.name}"
    with fsspec.open(archive := f"{out}/Z.npz", "wb") as file:
        np.savez(file, train=A, test=2 * A)
    with pytest.raises(OSError, match=r"Z\.npy: .*Z\.npz.*'train'.*--overwrite"):
        cm.run(cm.Program(Z=A), out=out)
    assert np.array_equal(cm.load(archive, array="test").compute(), 2 * A)
    cm.run(cm.Program(Z=A), out=out, overwrite=True)
    with pytest.raises(FileNotFoundError):
        cm.load(archive)


@pytest.mark.parametrize(
    "older", [A, scipy.sparse.csr_array(A), scipy.sparse.coo_array(([1.0], ([5], [0])), (10**7, 1))]
)
def test_every_form_of_an_older_npz_output_is_removed(older, tmp_path):
    cm.run(cm.Program(Z=older), out=tmp_path, format="npz")
    cm.run(cm.Program(Z=A), out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["Z.npy"]
