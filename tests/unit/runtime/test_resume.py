import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zarr

import cumulon as cm
from cumulon.api.run import run_with
from cumulon.runtime.durable.object_store import ObjectStore
from cumulon.runtime.options import RunOptions, SaveOptions
from cumulon.runtime.scheduler.config import Timing
from cumulon.tiles.errors import FileError
from cumulon.tiles.formats import versions
from cumulon.tiles.io.remote_folder import RemoteFolder
from cumulon.tiles.store.tile_store import TileKey
from tests.support.helpers import FIXTURES, same_bits
from tests.support.marks import slow_except
from tests.support.settings import pass_to_every
from tests.support.simulated import SimulatedCluster

A = np.arange(64.0).reshape(8, 8) % 7 + 1


def program(a=A, tolerance=1e-9):
    matrix = cm.asarray(a)
    loop = cm.iterate(
        lambda x: (y := matrix @ x) / y.max(),
        cm.eye(8),
        50,
        lambda old, new: abs(new - old).max() < tolerance,
    )
    return cm.Program(x=loop.state, n_iter=loop.n_iter)


@pytest.fixture(scope="module", autouse=True)
def short_batches():
    """Of a few iterations, so that this small program has checkpoints between them."""
    with pytest.MonkeyPatch.context() as patch:
        pass_to_every(patch, Timing, batch_seconds=0.03)
        yield


def interrupted(folder, events, job=None, resume=False):
    cluster = SimulatedCluster(1, 2)

    def next_event(next_event=cluster.next_event):
        if cluster.events >= events:
            raise KeyboardInterrupt
        return next_event()

    cluster.next_event = next_event
    with pytest.raises(KeyboardInterrupt):
        cm.run(job or program(), cluster, tile=3, workdir=folder, resume=resume)


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    cluster, workdir = SimulatedCluster(1, 2), tmp_path_factory.mktemp("calm")
    return cm.run(program(), cluster, tile=3, workdir=workdir), cluster.events


SHARES = np.linspace(0, 0.999, 10)


@pytest.mark.parametrize("share", slow_except(SHARES, *SHARES[[0, 5, 7]]))
def test_a_run_goes_on_from_any_moment_on_a_cluster_of_any_size(share, calm, tmp_path):
    expected, events = calm
    interrupted(tmp_path, int(share * events))
    size = [(1, 0), (3, 1), (2, 5)][int(share * 100) % 3]
    result = cm.run(program(), SimulatedCluster(*size), workdir=tmp_path, resume=True)
    assert all(same_bits(result[name], expected[name]) for name in expected)
    assert result.stats["tiles_written"] <= (1.25 - share) * expected.stats["tiles_written"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_work_directory_is_finished(version, calm, tmp_path):
    shutil.copytree(FIXTURES / f"workdir-v{version}", tmp_path / "work")
    interrupted(tmp_path / "work", 3, resume=True)
    result = cm.run(program(), workdir=tmp_path / "work", resume=True)
    np.testing.assert_allclose(result["x"], calm[0]["x"], rtol=1e-12)
    assert result["n_iter"] == calm[0]["n_iter"]
    assert result.stats["resumed"] and not calm[0].stats["resumed"]
    assert result.stats["tiles_written"] < calm[0].stats["tiles_written"] / 2


def test_a_version_1_work_directory_at_a_url_is_finished_and_leaves_nothing(calm):
    folder = RemoteFolder(url := "memory://version-1")
    for path in filter(Path.is_file, (stored := FIXTURES / "workdir-v1").rglob("*")):
        folder.write(path.relative_to(stored).as_posix(), path.read_bytes())
    folder.write("cumulon-run/run.lock", b"")
    result = cm.run(program(), workdir=url, resume=True)
    np.testing.assert_allclose(result["x"], calm[0]["x"], rtol=1e-12)
    assert result.stats["resumed"] and folder.listing() == {}


@pytest.mark.parametrize(
    ("job", "resume", "message"),
    [
        (program(), False, "unfinished run.*--resume"),
        (program(tolerance=1e-8), True, "another program"),
        (program(A[:, ::-1]), True, "other data in input 1"),
    ],
)
def test_the_work_of_another_run_is_refused_and_kept(job, resume, message, tmp_path):
    interrupted(tmp_path, 40)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match=message):
        cm.run(job, workdir=tmp_path, resume=resume)
    assert sorted(tmp_path.rglob("*")) == before


def over_file(path):
    X = cm.load(path)
    return cm.Program(Y=cm.tanh(X @ X.T / 99) @ X)


def save_as_from_a_tar(path, array):
    if path.suffix == ".zarr":
        zarr.create_array(path, data=array, chunks=(4, 4), compressors=None)
    else:
        np.save(path, array)
    for each in (path, *path.rglob("*")):
        os.utime(each, (1e9, 1e9))
    return path


def test_a_version_1_work_directory_knows_its_file(tmp_path):
    shutil.copytree(FIXTURES / "workdir-v1-file", work := tmp_path / "work")
    np.save(tmp_path / "later.npy", A)
    with pytest.raises(ValueError, match="other data"):
        cm.run(over_file(tmp_path / "later.npy"), workdir=work, resume=True)
    job = over_file(save_as_from_a_tar(tmp_path / "A.npy", A))
    result = cm.run(job, workdir=work, resume=True)
    np.testing.assert_allclose(result["Y"], np.tanh(A @ A.T / 99) @ A)
    assert result.stats["tiles_written"] < cm.run(job, tile=3).stats["tiles_written"]


@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize("suffix", ["npy", "zarr"])
def test_an_input_is_known_by_its_contents_and_may_move(suffix, is_sampled, tmp_path, monkeypatch):
    if is_sampled:
        monkeypatch.setattr(versions, "THOROUGH", versions.Sampling(4, 16))
    jan = save_as_from_a_tar(tmp_path / f"jan.{suffix}", np.ones((8, 8)))
    feb = save_as_from_a_tar(tmp_path / f"feb.{suffix}", np.full((8, 8), 2.0))
    interrupted(work := tmp_path / "work", 5, over_file(jan))
    with pytest.raises(ValueError, match="other data in input 1"):
        cm.run(over_file(feb), workdir=work, resume=True)
    moved = jan.rename(tmp_path / f"moved.{suffix}")
    if not is_sampled:
        os.utime(moved)
    result = cm.run(over_file(moved), workdir=work, resume=True)
    assert result.stats["resumed"]
    np.testing.assert_allclose(result["Y"], np.full((8, 8), 8 * np.tanh(8 / 99)))


def test_a_file_that_is_swapped_for_one_of_its_size_and_time_has_changed(tmp_path):
    job = over_file(save_as_from_a_tar(tmp_path / "A.npy", A))
    save_as_from_a_tar(tmp_path / "A.npy", -A)
    with pytest.raises(ValueError, match="has changed"):
        cm.run(job)


def test_tiles_from_a_store_that_changed_in_mid_run_are_not_resumed(tmp_path):
    store, cluster = save_as_from_a_tar(tmp_path / "A.zarr", A), SimulatedCluster(1, 0)
    content = (chunk := store / "c" / "0" / "0").read_bytes()

    def send(command, send=cluster.send):
        chunk.write_bytes(bytes(len(content)))
        send(command)

    cluster.send = send
    with pytest.raises(ValueError, match="has changed"):
        cm.run(over_file(store), cluster, workdir=tmp_path / "work")
    chunk.write_bytes(content)
    result = cm.run(over_file(store), workdir=tmp_path / "work", resume=True)
    np.testing.assert_allclose(result["Y"], np.tanh(A @ A.T / 99) @ A)


@pytest.mark.parametrize("origin", ["another run", "another position", "another matrix"])
def test_a_tile_file_from_elsewhere_is_a_lost_tile(origin, calm, tmp_path):
    interrupted(work := tmp_path / "work", calm[1] // 3)
    interrupted(tmp_path / "other", calm[1] // 3, program(A[::-1]))
    ours, others = (sorted(each.rglob("*.arrow")) for each in (work, tmp_path / "other"))
    sources = {"another run": others, "another position": ours[1:], "another matrix": ours[::-1]}
    for path, content in zip(ours, [path.read_bytes() for path in sources[origin]], strict=False):
        path.write_bytes(content)
    result = cm.run(program(), workdir=work, resume=True)
    assert all(same_bits(result[name], calm[0][name]) for name in result)


def test_a_late_tile_of_a_finished_run_does_not_block_the_next(calm, tmp_path):
    folder = RemoteFolder(f"file://{tmp_path}/cumulon-run/tiles")
    ObjectStore(folder, "finished").put_all([(TileKey(1, 0, 0, 0), A)])
    assert same_bits(cm.run(program(), tile=3, workdir=tmp_path)["x"], calm[0]["x"])
    assert list(tmp_path.iterdir()) == []


def test_the_command_resumes_unless_the_file_has_changed(cli, tmp_path):
    source = (
        "import cumulon as cm\nA = cm.load('A.npy')\nprogram = cm.Program(Y=cm.tanh(A @ A) @ A)"
    )
    (tmp_path / "p.py").write_text(source)
    np.save("A.npy", A / 99)
    exec(source, namespace := {})
    for folder in ("first", "second", "third"):
        interrupted(tmp_path / folder, 5, namespace["program"])
    done = cli("run", "p.py", "--workdir", "first", "--resume", "--out", "out", "--json")
    assert json.loads(done.out)["tiles_written"] < 18
    np.testing.assert_allclose(np.load("out/Y.npy"), np.tanh(A @ A / 99**2) @ A / 99)
    told = [cli("run", "p.py", "--workdir", "third", "--resume").out for _ in range(2)]
    assert ["went on from the work directory" in each for each in told] == [True, False]
    np.save("A.npy", A.astype(float))
    refused = cli("run", "p.py", "--workdir", "second", "--resume")
    assert (refused.status, "other data" in refused.err) == (2, True)


def test_the_users_own_files_and_outputs_in_the_work_directory_are_left_alone(calm, tmp_path):
    for name in ("run.json", "run.lock", "verdicts.txt"):
        (tmp_path / name).write_text("mine")
    result = cm.run(program(), tile=3, workdir=tmp_path, out=tmp_path / "tiles")
    assert same_bits(np.load(result.stats["outputs"]["x"]), calm[0]["x"])
    assert [path.read_text() for path in tmp_path.glob("*.*")] == ["mine"] * 3


def test_a_work_directory_that_stays_unwritable_is_a_clear_error(tmp_path, monkeypatch):
    def write(folder, name, content, write=RemoteFolder.write):
        if name.endswith(".arrow"):
            raise FileError("cannot write: No space left on device")
        write(folder, name, content)

    monkeypatch.setattr(RemoteFolder, "write", write)
    options = RunOptions(tile=3, save=SaveOptions(workdir=tmp_path))
    warns = pytest.warns(RuntimeWarning, match="No space left on device. The run tries again")
    with warns, pytest.raises(cm.CumulonError, match="No space left"):
        timing = Timing(store_outage_seconds=1)
        run_with(program(), SimulatedCluster(1, 2), replace(options, timing=timing))


def test_a_refused_call_leaves_no_unfinished_run(tmp_path):
    with pytest.raises(ValueError, match="transient node to kill"):
        cm.run(program(), workdir=tmp_path, hit_at=0.5)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_in_use_or_with_other_files_is_refused(tmp_path):
    cluster = SimulatedCluster(1, 0)
    cluster.send = lambda _: cm.run(program(), workdir=tmp_path / "busy", resume=True)
    with pytest.raises(OSError, match="in use by another run"):
        cm.run(program(), cluster, workdir=tmp_path / "busy")
    (tmp_path / "cumulon-run").mkdir()
    (tmp_path / "cumulon-run" / "notes").touch()
    with pytest.raises(OSError, match="other files"):
        cm.run(program(), workdir=tmp_path)
    with pytest.raises(ValueError, match="needs the work directory"):
        cm.run(program(), resume=True)
