"""What reading an input is predicted to cost, against the requests that a bucket counts."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import zarr

import cumulon as cm
from cumulon.optimizer.catalog.presets import C1_MEDIUM, PRESETS
from cumulon.plans.physical import input_access
from cumulon.plans.physical.layout import Layout, Split
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.physical.tilings import candidate_tilings
from cumulon.plans.resources import BucketSpeed, ClusterSize
from cumulon.plans.time_model.splitter import Splitter
from cumulon.tiles.grid import Tiling
from tests.support.marks import slow
from tests.unit.tiles.loading import source_of, streamed

STREAM_BYTES = 2**21
X = np.random.default_rng(0).random((2**14, 32))


def layout_of(result, edge, split):
    template = cm.Program(Y=result).template
    return Layout(template, Tiling.fixed(template.lengths, edge), (Split(*split),))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("c.npy", np.save),
        slow("f.npy", lambda path, x: np.save(path, np.asfortranarray(x))),
        slow(
            "small.parquet", lambda path, x: pd.DataFrame(x).to_parquet(path, row_group_size=1000)
        ),
        slow(
            "large.parquet", lambda path, x: pd.DataFrame(x).to_parquet(path, row_group_size=2**13)
        ),
        ("a.zarr", lambda path, x: zarr.create_array(path, data=x, chunks=(3000, 16))),
        slow(
            "s.zarr",
            lambda p, x: zarr.create_array(p, data=x, chunks=(512, 32), shards=(2**13, 32)),
        ),
    ],
)
def test_requests_and_bytes_are_predicted(name, write, s3_proxy, tmp_path):
    write(tmp_path / name, X)
    matrix = cm.load(f"{s3_proxy.new_bucket(tmp_path)}/{name}")
    layout = layout_of(matrix.T @ matrix, 1024, (1, 1, 2))
    s3_proxy.reset()
    for part in np.split(np.arange(16), 2):
        list(streamed(matrix, [layout.grid(0).region(row, 0) for row in part], STREAM_BYTES))
    requests, nbytes = input_access.streaming_cost(layout, 0, STREAM_BYTES)
    assert nbytes == pytest.approx(s3_proxy.total().bytes_read, rel=0.1)
    assert requests == pytest.approx(s3_proxy.total().requests, rel=0.1, abs=2)


@pytest.mark.parametrize(
    ("shape", "split", "room_bytes", "is_streamed"),
    [
        ((10**7, 1000), (1, 1, 8), 1e15, True),
        ((10**7, 8000), (2, 2, 2), 1e15, False),
        ((10**7, 8000), (2, 2, 2), 0, True),
        ((4000, 10**6), (1, 1, 16), 1e15, False),
        ((4000, 10**8), (1, 1, 16), 1e15, True),
    ],
)
def test_an_input_is_loaded_if_it_is_read_again_or_in_small_pieces(
    shape, split, room_bytes, is_streamed
):
    A = cm.placeholder(shape)
    layout = layout_of(A.T @ A if shape[0] > shape[1] else A @ A.T, 4000, split)
    assert bool(input_access.streamed_inputs(layout, room_bytes)) == is_streamed


@pytest.mark.slow
def test_each_task_starts_at_a_row_group_if_that_spares_reading_one_twice(s3_proxy, tmp_path):
    pd.DataFrame(np.tile(X, (4, 1))[:64_000]).to_parquet(tmp_path / "a.pq", row_group_size=2**14)
    matrix = cm.load(f"{s3_proxy.new_bucket(tmp_path)}/a.pq")
    template = cm.Program(Y=matrix.T @ matrix).template
    slow_link = replace(C1_MEDIUM.with_slots(1), bucket=BucketSpeed(1e6))
    splitter = Splitter(template, slow_link, policy=StorePolicy(store="bucket"))
    timed = splitter.fastest(candidate_tilings(template, 2), ClusterSize(0, 2))
    assert timed.streamed and timed.layout.splits == ((1, 1, 2),)
    assert (
        input_access.streaming_cost(timed.layout, 0).bytes_read < (tmp_path / "a.pq").stat().st_size
    )


@pytest.mark.parametrize("order", ["C", slow("F")])
def test_a_wide_file_is_loaded_in_a_few_large_requests(order, s3_proxy, tmp_path):
    values = np.random.default_rng(0).random((300, 4096)).copy(order)
    np.save(tmp_path / "a.npy", values)
    matrix = cm.load(f"{s3_proxy.new_bucket(tmp_path)}/a.npy")
    grid, rng = Tiling.fixed(values.shape, 100).grid(values.shape), np.random.default_rng(0)
    for wanted in (np.ones(grid.counts, bool), rng.random(grid.counts) < 0.5):
        s3_proxy.reset()
        groups = input_access.load_groups(source_of(matrix), grid, wanted, 64)
        assert sorted(list(at) for group in groups for at in group) == np.argwhere(wanted).tolist()
        for group in groups:
            for region, tile in streamed(matrix, [grid.region(*at) for at in group]):
                assert np.array_equal(tile, values[region])
        assert 3 <= len(groups) <= s3_proxy.total().requests <= 10
        assert s3_proxy.total().bytes_read <= values.nbytes


@pytest.mark.parametrize(("columns", "is_streamed"), [(2000, True), (100_000, False)])
def test_a_slow_disk_takes_only_an_input_whose_stream_would_pass_through_it(columns, is_streamed):
    A = cm.placeholder((10**10 // columns, columns))
    step = cm.iterate(lambda W: (A @ W).max(axis=0) * W, cm.ones((columns, 64)), 9)
    template, machine = cm.Program(W=step.state).template, PRESETS["c7i.2xlarge"]
    splitter = Splitter(template, machine, policy=StorePolicy(store="bucket"))
    layout = splitter.fastest([Tiling.balanced(template.lengths, 4096)], ClusterSize(0, 1)).layout
    assert bool(splitter.streamed(layout, ClusterSize(0, 1))) == is_streamed
    assert (input_access.spool_bytes(layout, 0, machine) == 0) == is_streamed
