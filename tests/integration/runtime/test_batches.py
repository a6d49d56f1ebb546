"""Loops that run on real worker processes without the driver, which are killed and stopped."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from distributed import Client, Scheduler, Security, SpecCluster, Worker

import cumulon as cm
from cumulon.runtime.backends.dask.transport.frames import frames_of, read_mail, write_frames
from cumulon.runtime.protocol import Batch
from tests.support.helpers import assert_close, hand_plan, same_bits
from tests.support.marks import slow
from tests.support.recovery_oracle import Witness
from tests.unit.language.test_batches import descend, descended

RNG = np.random.default_rng(0)
S = scipy.sparse.random_array((600, 600), density=0.02, rng=RNG, format="csr")
X = RNG.normal(size=(600, 200))
STEPS = 12


def job():
    """Its sums travel in small messages, and its tiles in large ones."""
    s = cm.asarray(S)
    loop = cm.iterate(lambda x: (y := s @ x + x) / abs(y).max(), X, STEPS)
    program = cm.Program(X=loop.state)
    return program, hand_plan(program, 200, lambda _: (3, 1, 3))


@pytest.fixture(scope="module")
def expected():
    program, plan = job()
    found, x = cm.run(program, plan=plan)["X"], X
    for _ in range(STEPS):
        x = (y := S @ x + x) / abs(y).max()
    np.testing.assert_allclose(found, x, atol=1e-12)
    return found


class Striker(Witness):
    """Signals a transient node just before the first batch's last part goes out. The others have
    begun by then, and none can finish."""

    def __init__(self, cluster, number):
        super().__init__(cluster, lambda _: set())
        self._number, self._parts = number, 0

    def send(self, command):
        self._parts += isinstance(command.work, Batch)
        if isinstance(command.work, Batch) and self._parts == len(self.nodes):
            victim = next(node for node in self.nodes if node.role == "transient")
            os.kill(victim.pid, self._number)
        super().send(command)


def test_two_runs_share_the_nodes_without_waiting_for_each_other(refilled, expected):
    cluster = refilled(2)
    with ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(cm.run, program, cluster, plan=plan) for program, plan in (job(), job())
        ]
    for result in (run.result() for run in runs):
        assert same_bits(result["X"], expected)
        assert result.stats["batches"] == 1 and result.stats["flops_on_transient"] > 0


def test_a_node_is_killed_in_a_loop(refilled, expected):
    program, plan = job()
    result = cm.run(program, Striker(refilled(2), signal.SIGKILL), plan=plan)
    assert same_bits(result["X"], expected)
    assert (result.stats["hits"], result.stats["batches"]) == (1, 1)


def test_mini_batches_match_numpy_through_a_kill(refilled, tmp_path):
    np.save(tmp_path / "X.npy", X)
    rows, y = cm.load(tmp_path / "X.npy") / 20, X[:, 0]
    program = cm.Program(w=descend(rows, y, 40, 128))
    plan = hand_plan(program, 50, lambda _: (3, 1, 1))
    result = cm.run(program, Striker(refilled(2), signal.SIGKILL), plan=plan)
    assert_close(result["w"], descended(X / 20, y, steps=40, size=128))
    assert same_bits(result["w"], cm.run(program, plan=plan)["w"])
    assert result.stats["hits"] == 1 and result.stats["batches"]


@slow
def test_a_node_freezes_in_a_loop(expected):
    program, plan = job()
    with cm.LocalCluster(primary=1, transient=2, frozen_after=2) as cluster:
        result = cm.run(program, Striker(cluster, signal.SIGSTOP), plan=plan)
    assert same_bits(result["X"], expected) and result.stats["hits"] == 1


def test_tiles_stream_over_tls(expected):
    security = Security.temporary()
    options = {"protocol": "tls", "host": "127.0.0.1", "security": security}
    worker = {"cls": Worker, "options": {"nthreads": 1, **options}}
    scheduler = {"cls": Scheduler, "options": {"dashboard_address": "127.0.0.1:0", **options}}
    with (
        SpecCluster({"primary": worker, "transient": worker}, scheduler, security=security) as dask,
        Client(dask) as client,
        cm.connect(client) as cluster,
    ):
        program, plan = job()
        result = cm.run(program, cluster, plan=plan)
    assert same_bits(result["X"], expected) and result.stats["bytes_to_transient"] > X.nbytes


def test_tiles_stream_over_a_transport_with_no_socket():
    tiles, queue = [(1, X), (2, X[:1]), (3, S)], asyncio.Queue()
    comm = SimpleNamespace(write=queue.put, read=queue.get)

    async def round_trip():
        await write_frames(comm, frames_of(tiles))
        return await read_mail(comm)

    (_, large), (_, small), (_, sparse) = asyncio.run(round_trip())
    assert same_bits(large, X) and same_bits(small, X[:1]) and not (sparse != S).nnz
