"""Another run's commit or lease may come between any two steps of this one."""

from pathlib import Path

import numpy as np
from fsspec.implementations.memory import MemoryFileSystem

import cumulon as cm
from cumulon.tiles.io.remote_folder import RemoteFolder


def save(out, value):
    filled = cm.full((2, 2), value)
    return cm.run(cm.Program(U=filled, V=filled), out=out, format="zarr")


def test_a_lease_that_is_given_back_just_after_we_asked_for_it(monkeypatch, tmp_path):
    refusals = [OSError("a precondition did not hold")]

    def pipe_file(self, path, value, mode="overwrite", pipe_file=MemoryFileSystem.pipe_file):
        if mode == "create" and refusals:
            raise refusals.pop()
        pipe_file(self, path, value, mode)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", pipe_file)
    assert np.all(save(f"memory://{tmp_path.name}", 2)["U"].compute() == 2)
    assert not refusals


def test_a_remote_output_that_is_being_replaced_is_not_taken_for_foreign(monkeypatch, tmp_path):
    save(out := f"memory://{tmp_path.name}", 1)
    missed = ["U.zarr/zarr.json"]

    def files_at(self, name, files_at=RemoteFolder.files_at):
        return sorted({*files_at(self, name)} - {missed.pop() if missed else None})

    monkeypatch.setattr(RemoteFolder, "files_at", files_at)
    assert np.all(save(out, 2)["U"].compute() == 2)


def test_a_local_output_that_is_being_replaced_fails_no_other_run(monkeypatch, tmp_path):
    save(tmp_path, 1)
    errors = [FileNotFoundError(2, "No such file or directory")]

    def read_bytes(path, read_bytes=Path.read_bytes):
        if path.name == "zarr.json" and errors:
            raise errors.pop()
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    assert np.all(save(tmp_path, 2)["U"].compute() == 2)
    assert not errors
