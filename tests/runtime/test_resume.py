import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import cumulon as cm
from cumulon.runtime.tile_files import tile_file, tile_files
from cumulon.tiles.spilling import write_tile
from cumulon.tiles.store import TileKey
from tests.runtime.simulated import SimulatedCluster
from tests.support import FIXTURES, same_bits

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


def interrupted(folder, events, job=None):
    cluster = SimulatedCluster(1, 2)

    def next_event(next_event=cluster.next_event):
        if cluster.events == events:
            raise KeyboardInterrupt
        return next_event()

    cluster.next_event = next_event
    with pytest.raises(KeyboardInterrupt):
        cm.run(job or program(), cluster, tile=3, workdir=folder)


@pytest.fixture(scope="module")
def calm():
    cluster = SimulatedCluster(1, 2)
    return cm.run(program(), cluster, tile=3), cluster.events


@pytest.mark.parametrize("share", np.linspace(0, 0.999, 10))
def test_a_run_goes_on_from_any_moment_on_a_cluster_of_any_size(share, calm, tmp_path):
    expected, events = calm
    interrupted(tmp_path, int(share * events))
    size = [(1, 0), (3, 1), (2, 5)][int(share * 100) % 3]
    result = cm.run(program(), SimulatedCluster(*size), workdir=tmp_path, resume=True)
    assert all(same_bits(result[name], expected[name]) for name in expected)
    assert result.stats["tiles_written"] <= (1.25 - share) * expected.stats["tiles_written"]
    assert list(tmp_path.iterdir()) == []


def test_a_version_1_work_directory_is_finished(calm, tmp_path):
    shutil.copytree(FIXTURES / "workdir-v1", tmp_path / "work")
    result = cm.run(program(), workdir=tmp_path / "work", resume=True)
    np.testing.assert_allclose(result["x"], calm[0]["x"], rtol=1e-12)
    assert result["n_iter"] == calm[0]["n_iter"]
    assert result.stats["resumed"] and not calm[0].stats["resumed"]
    assert result.stats["tiles_written"] < calm[0].stats["tiles_written"] / 2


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


@pytest.mark.parametrize("bit", range(0, 96, 17))
def test_a_damaged_verdict_is_worked_out_again(bit, calm, tmp_path):
    interrupted(tmp_path, calm[1] // 2)
    marks = bytearray((journal := tmp_path / "cumulon-run" / "verdicts.txt").read_bytes())
    marks[bit // 8] ^= 1 << bit % 8
    journal.write_bytes(marks)
    result = cm.run(program(), workdir=tmp_path, resume=True)
    assert all(same_bits(result[name], calm[0][name]) for name in result)


def test_a_full_disk_at_a_verdict_is_a_clear_error(tmp_path, monkeypatch):
    def fsync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(cm.CumulonError, match="If the disk is full"):
        cm.run(program(), workdir=tmp_path)


def test_a_refused_call_leaves_no_unfinished_run(tmp_path):
    with pytest.raises(ValueError, match="transient node to kill"):
        cm.run(program(), workdir=tmp_path, hit_at=0.5)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_in_use_or_with_other_files_is_refused(tmp_path):
    cluster = SimulatedCluster(1, 0)
    cluster.send = lambda _: cm.run(program(), workdir=tmp_path / "busy", resume=True)
    with pytest.raises(OSError, match="in use by another run"):
        cm.run(program(), cluster, workdir=tmp_path / "busy")
    (tmp_path / "cumulon-run" / "notes").mkdir(parents=True)
    with pytest.raises(OSError, match="other files"):
        cm.run(program(), workdir=tmp_path)
    with pytest.raises(ValueError, match="needs the work directory"):
        cm.run(program(), resume=True)


def test_tile_files_are_listed_while_another_node_drops_a_matrix(tmp_path, monkeypatch):
    kept, dropped = TileKey(1, 0, 0, 0), TileKey(2, 0, 0, 0)
    for key in kept, dropped:
        write_tile(A, tile_file(tmp_path, key))

    def scan_too_late(folder, scan=os.scandir):
        if Path(folder).name == "2":
            tile_file(tmp_path, dropped).unlink()
            Path(folder).rmdir()
        return scan(folder)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_too_late)
        assert dict(tile_files(tmp_path)) == {kept: tile_file(tmp_path, kept)}
