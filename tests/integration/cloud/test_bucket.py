"""Work directories, outputs and inputs in a bucket that several runs use."""

import io
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import fsspec
import numpy as np
import pytest
import scipy.sparse
import zarr

import cumulon as cm
from cumulon.tiles.io.lease import Lease
from cumulon.tiles.io.remote_folder import RemoteFolder
from tests.support.helpers import FIXTURES, same_bits
from tests.support.settings import job_by_job, pass_to_every
from tests.support.simulated import SimulatedCluster

NAMES = count()
A = np.arange(6.0).reshape(3, 2)


@pytest.fixture
def bucket(aws, monkeypatch):
    pass_to_every(monkeypatch, Lease, renew_seconds=0.2, expiry_seconds=1000)
    aws.client("s3").create_bucket(Bucket=(name := f"shared-{next(NAMES)}"))
    return f"s3://{name}"


def files_in(url):
    return sorted(RemoteFolder(url).listing())


def program(seed):
    return six_steps(cm.tanh(cm.random.normal(size=(4, 4), seed=seed)))


def six_steps(W):
    """Each step ends in a verdict, so the run has events at which to stop."""
    loop = cm.iterate(lambda s: (s[0] @ W, s[1] + 1), (cm.eye(4), 0), 9, lambda _, s: s[1] == 6)
    return cm.Program(Y=loop.state[0])


def interrupted(job, workdir, meanwhile=lambda: None):
    cluster = SimulatedCluster(1, 0)

    def next_event(next_event=cluster.next_event):
        if cluster.events == 6:
            meanwhile()
            raise KeyboardInterrupt
        return next_event()

    cluster.next_event = next_event
    with pytest.MonkeyPatch.context() as patch:
        job_by_job(patch)
        cm.run(job, cluster, tile=2, workdir=workdir, resume=True)


def test_a_second_run_is_refused_a_work_directory_that_is_in_use(bucket):
    def start_others():
        for seed, resume in ((2, False), (1, True)):
            with pytest.raises(OSError, match="in use by another run"):
                cm.run(program(seed), workdir=bucket, resume=resume)

    with pytest.raises(KeyboardInterrupt):
        interrupted(program(1), bucket, start_others)
    with pytest.raises(ValueError, match="another program"):
        cm.run(program(2), workdir=bucket, resume=True)
    result = cm.run(program(1), workdir=bucket, resume=True)
    calm = cm.run(program(1), tile=2)
    assert same_bits(result["Y"], calm["Y"])
    assert result.stats["tiles_written"] < calm.stats["tiles_written"]
    assert files_in(bucket) == []


def test_a_run_that_lost_its_lease_stores_nothing_over_its_successors_work(bucket, monkeypatch):
    pass_to_every(monkeypatch, Lease, renew_seconds=1000, expiry_seconds=0)
    stored = []

    def take_over():
        RemoteFolder(bucket).remove("cumulon-run/run.json")
        with pytest.raises(KeyboardInterrupt):
            interrupted(program(2), bucket)
        stored.extend(files_in(bucket))

    with pytest.raises(KeyboardInterrupt):
        interrupted(program(1), bucket, take_over)
    assert files_in(bucket) == stored
    result = cm.run(program(2), workdir=bucket, resume=True)
    assert same_bits(result["Y"], cm.run(program(2), tile=2)["Y"])


def test_one_holder_at_a_time_gets_a_lease_and_a_dead_ones_is_taken(bucket):
    folder, inside, most = RemoteFolder(bucket), [], []
    folder.write("7", b"killed 0.0\n")

    def hold(_):
        with (held := Lease(folder)).held(waits=True):
            inside.append(held)
            held.require_held()
            most.append(len(inside))
            inside.remove(held)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(hold, range(6)))
    assert (most, files_in(bucket)) == ([1] * 6, [])


def save(url, value, is_sparse=False):
    filled = np.full((2, 2), value)
    return cm.run(
        cm.Program(U=filled, V=scipy.sparse.csr_array(filled) if is_sparse else filled), out=url
    )


def as_others_see(url):
    folder, found = RemoteFolder(url), {}
    for name in (name for name in folder.listing() if name[0] != "."):
        read = np.load if name.endswith("npy") else scipy.sparse.load_npz
        found[name] = read(io.BytesIO(folder.read(name))).max()
    return found


def test_a_version_1_journal_is_finished(bucket):
    source = FIXTURES / "remote-commit-v1"
    for path in filter(Path.is_file, source.rglob("*")):
        RemoteFolder(bucket).write(path.relative_to(source).as_posix(), path.read_bytes())
    assert cm.load(f"{bucket}/V.npy").max().compute() == 2
    assert files_in(bucket) == ["U.npy", "V.npy"]


@pytest.mark.broad
def test_runs_that_overlap_in_one_folder_leave_one_runs_outputs(bucket):
    def run(value):
        result = save(bucket, value)
        try:
            return result["V"].max().compute()
        except (ValueError, OSError) as error:
            assert "has changed" in str(error) or "does not exist" in str(error)
            return value

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(run, range(3))) == [0, 1, 2]
    assert files_in(bucket) == ["U.npy", "V.npy"]
    assert len(set(as_others_see(bucket).values())) == 1


def test_only_an_older_output_is_replaced_and_never_an_input(bucket):
    for value in (A, A[:1]):
        result = cm.run(cm.Program(Y=value), out=bucket, format="parquet")
    assert np.array_equal(result["Y"].compute(), A[:1])
    alias = bucket.replace("s3:", "s3a:")
    for name, out in (("Y", bucket), ("Z", f"{alias}/Y.parquet/more")):
        with pytest.raises(OSError, match="own input"):
            cm.run(cm.Program(**{name: result["Y"] + 1}), out=out, format="parquet")
    RemoteFolder(bucket).write("Y.parquet/notes.txt", b"mine")
    with pytest.raises(OSError, match=r"holds notes\.txt"):
        cm.run(cm.Program(Y=A), out=bucket, format="parquet")
    cm.run(cm.Program(Y=A), out=bucket, format="parquet", overwrite=True)
    assert files_in(bucket) == ["Y.parquet/_cumulon.json", "Y.parquet/part-00000.parquet"]


def test_a_zarr_store_is_known_by_its_tags_wherever_it_is(bucket, tmp_path):
    s3 = fsspec.filesystem("s3")
    for name, value in (("jan", 1.0), ("feb", 2.0), ("moved", 1.0)):
        zarr.create_array(tmp_path / name, data=np.full((4, 4), value))
        s3.put(str(tmp_path / name), f"{bucket}/{name}.zarr", recursive=True)

    def job(name):
        return six_steps(cm.load(f"{bucket}/{name}.zarr"))

    with pytest.raises(KeyboardInterrupt):
        interrupted(job("jan"), tmp_path / "work")
    with pytest.raises(ValueError, match="other data"):
        cm.run(job("feb"), workdir=tmp_path / "work", resume=True)
    result = cm.run(moved := job("moved"), workdir=tmp_path / "work", resume=True)
    assert result.stats["resumed"] and (result["Y"] == 4**5).all()
    s3.cp_file(f"{bucket}/feb.zarr/c/0/0", f"{bucket}/moved.zarr/c/0/0")
    with pytest.raises(ValueError, match="has changed"):
        cm.run(moved)
