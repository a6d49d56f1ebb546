"""A store that is down for a while, or refuses to write."""

import asyncio
import math
import socket
from contextlib import suppress
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest

import cumulon as cm
from cumulon.runtime.backends.dask.file_access import FileAccessProbe
from cumulon.runtime.durable.object_store import ObjectStore
from cumulon.runtime.durable.outage import is_outage
from cumulon.runtime.protocol import Compute, Restore, Sync, Write
from cumulon.runtime.scheduler.config import Timing
from cumulon.runtime.scheduler.saving.checkpoints import CheckpointClock
from cumulon.tiles.errors import FileError
from cumulon.tiles.io.remote import s3
from cumulon.tiles.io.remote_folder import RemoteFolder
from tests.unit.runtime.test_bucket_store import Watched, X, chain, expected_chain, turnover


def down_at_first(kind, seconds):
    def look(cluster, work):
        if isinstance(work, kind) and not cluster.down_until:
            cluster.down_until = cluster.now() + seconds

    return Watched(0, 2, faults={40: turnover(0)}, look=look)


@pytest.mark.parametrize("kind", [Sync, Restore, Write])
def test_a_run_waits_for_a_store_that_is_down(kind, tmp_path):
    (program, plan), cluster = chain(X), down_at_first(kind, 60)
    with pytest.warns(RuntimeWarning, match="the store is down. The run tries again"):
        result = cm.run(program, cluster, plan=plan, out=tmp_path / "out")
    np.testing.assert_allclose(result["Y"].compute(), expected_chain())
    assert cluster.count(kind) < 150 and cluster.count(Compute) < 150


def test_a_store_that_stays_down_fails_the_run_which_can_be_resumed(tmp_path):
    (program, plan), cluster = chain(X), down_at_first(Restore, math.inf)
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="The run gave up"):
        cm.run(program, cluster, plan=plan, workdir=tmp_path)
    assert 300 < cluster.now() < 330
    result = cm.run(program, Watched(0, 2), workdir=tmp_path, resume=True)
    np.testing.assert_allclose(result["Y"], expected_chain())


def test_a_checkpoint_that_failed_is_not_done_and_is_repeated():
    clock = CheckpointClock(Timing(), is_periodic=False)
    clock.begin(0, {3})
    clock.repeat_at(2)
    clock.end(1)
    assert clock.is_pending and not clock.is_due(1.5) and clock.is_due(2)
    clock.begin(2, {3})
    clock.end(3)
    assert not (clock.is_pending or clock.is_due(1e9))


def test_a_finished_run_keeps_its_results_if_the_store_cannot_be_cleared(tmp_path, monkeypatch):
    def refuse(*_):
        raise FileError("cannot remove: Access Denied")

    def look(cluster, _):
        monkeypatch.setattr(RemoteFolder, "remove", refuse)

    program, plan = chain(X, 2)
    with pytest.warns(RuntimeWarning, match=r"Access Denied. The run is done.*cumulon-run"):
        result = cm.run(program, Watched(0, 2, look=look), plan=plan, workdir=tmp_path)
    np.testing.assert_allclose(result["Y"], expected_chain(2))


def error_of_writing(url):
    with pytest.raises(FileError) as caught:
        RemoteFolder(url).write("pack", b"1")
    return caught.value


@pytest.mark.slow
def test_a_busy_or_silent_store_is_told_from_one_that_refuses(s3_proxy, tmp_path, monkeypatch):
    once = {"retries": {"mode": "standard", "total_max_attempts": 1}}
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": once})
    monkeypatch.setattr(s3.MeteredS3, "retries", 1)
    (tmp_path / "file").touch()
    with s3_proxy.as_aws():
        for action in ("slow down", "error"):
            s3_proxy.inject(action, "PUT", "pack")
            assert is_outage(error_of_writing(s3_proxy.new_bucket()))
        assert not is_outage(error_of_writing("s3://no-such-bucket"))
    assert not is_outage(error_of_writing(f"file://{tmp_path}/file"))
    with socket.socket() as unanswered, s3_proxy.as_aws(), monkeypatch.context() as patch:
        unanswered.bind(("127.0.0.1", 0))
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        assert is_outage(error_of_writing("s3://bucket"))


def test_a_node_that_is_asked_during_an_outage_is_asked_again(tmp_path, monkeypatch):
    async def passes(_, check):
        with suppress(FileError):
            check()
            return True
        return False

    def refuse(*_):
        raise FileError("the store is down")

    async def ask_twice():
        probe = FileAccessProbe(SimpleNamespace(passes=passes), asyncio.to_thread)
        store = ObjectStore(RemoteFolder(f"file://{tmp_path}"), "run")
        with monkeypatch.context() as patch, pytest.raises(FileError):
            patch.setattr(RemoteFolder, "read", refuse)
            await probe.reaches("node", store)
        return await probe.reaches("node", store)

    assert asyncio.run(ask_twice())
