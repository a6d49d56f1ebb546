"""Requests to a bucket are counted, and outlast its faults."""

import pickle

import numpy as np
import pytest

from cumulon.tiles.io.locations import locate
from cumulon.tiles.io.remote import s3
from cumulon.tiles.io.traffic import TrafficMeter
from tests.support.marks import slow
from tests.support.s3_proxy import FAULTS

CONTENT = np.random.default_rng(0).bytes(100_000)


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(s3, "pause_seconds", lambda _: 0)
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)


def test_the_meter_agrees_with_the_bucket_also_on_a_node(s3_proxy, no_pauses):
    file = pickle.loads(pickle.dumps(locate(f"{s3_proxy.new_bucket()}/a", None)))
    s3_proxy.inject("slow down", times=2)
    with (meter := TrafficMeter()).counting():
        file.filesystem.pipe_file(file.path, CONTENT)
        assert file.filesystem.cat_file(file.path) == CONTENT
        assert file.filesystem.cat_file(file.path, start=5, end=9) == CONTENT[5:9]
        assert [found.name for found in file.parent.files()] == ["a"]
    assert [request.kind for request in s3_proxy.requests] == [*["PUT"] * 3, "GET", "GET", "LIST"]
    assert meter.take() == s3_proxy.total() == (6, 100_004, 300_000, 2, 4)


def test_other_filesystems_are_counted_too():
    file = pickle.loads(pickle.dumps(locate("memory://counted/a", None)))
    with (meter := TrafficMeter()).counting():
        file.filesystem.pipe_file(file.path, CONTENT)
        assert file.filesystem.cat_file(file.path, start=5, end=9) == CONTENT[5:9]
        file.filesystem.rm_file(file.path)
    assert meter.take() == (3, 4, 100_000, 0, 0)


@pytest.mark.parametrize("action", sorted(FAULTS.keys() - {"hold"}))
def test_a_request_is_repeated_after_a_fault(action, s3_proxy, no_pauses):
    file = locate(f"{s3_proxy.new_bucket()}/a", {"config_kwargs": {"read_timeout": 0.2}})
    faults = [s3_proxy.inject(action, kind, times=2) for kind in ("PUT", "GET")]
    file.filesystem.pipe_file(file.path, CONTENT)
    assert file.filesystem.cat_file(file.path) == CONTENT
    assert [fault.hits for fault in faults] == [2, 2]


@slow
def test_an_upload_may_take_longer_than_the_read_time_out(s3_proxy):
    file = locate(f"{s3_proxy.new_bucket()}/a", {"config_kwargs": {"read_timeout": 3}})
    s3_proxy.bytes_per_second = 8e6
    file.filesystem.pipe_file(file.path, bytes(40_000_000))
    assert [request.status for request in s3_proxy.requests] == [200]


def test_a_large_write_is_one_request(s3_proxy):
    file = locate(f"{s3_proxy.new_bucket()}/a", None)
    file.filesystem.pipe_file(file.path, CONTENT, chunksize=1000)
    assert [request.kind for request in s3_proxy.requests] == ["PUT"]
