"""A cluster of the plain Dask commands, over TLS, that is not cumulon's to start or end."""

import json
import os
import signal
import subprocess
import threading
from contextlib import ExitStack

import distributed
import fsspec
import numpy as np
import psutil
import pytest

import cumulon as cm
from cumulon.api.run import run_with
from cumulon.cli.program_file import load_program
from cumulon.reports.text.progress import progress_to
from cumulon.runtime.backends.dask import software
from cumulon.runtime.backends.dask.client import open_client
from cumulon.runtime.backends.dask.connection import SchedulerConnection
from cumulon.runtime.backends.dask.plugins.messages import TenantConfig
from cumulon.runtime.backends.dask.transport.worker_client import WorkerClient
from cumulon.runtime.notices import NoticeSource
from cumulon.runtime.options import RunOptions, SaveOptions
from cumulon.runtime.scheduler.config import Timing
from tests.integration.runtime.test_faults import Meddler, W, X, row_by_row
from tests.support import preloaded
from tests.support.helpers import assert_close, hand_plan, same_bits, until, wait_for_exit
from tests.support.metadata_mock import MetadataMock
from tests.support.plain_dask import PlainDask
from tests.support.settings import pass_to_every
from tests.support.simulated import jobs_in

pytestmark = pytest.mark.filterwarnings("ignore:not used, for want of one role")


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with PlainDask(tmp_path_factory.mktemp("dask"), python=preloaded.python()) as dask:
        dask.worker("--no-nanny", "--name", "shop-Primary-worker-7f")
        # The nanny starts it again whenever it is killed.
        dask.nanny = dask.worker("--resources", "transient=1", "--name", "7")
        dask.worker("--no-nanny", "--name", "someone-elses")
        yield dask


@pytest.fixture(scope="module")
def client(dask):
    files = map(str, dask.tls.values())
    names = "tls_ca_file", "tls_client_cert", "tls_client_key"
    security = distributed.Security(**dict(zip(names, files, strict=True)))
    with ExitStack() as cleanup:
        yield open_client(dask.address, security, 60, cleanup)


@pytest.fixture
def cluster(dask, client):
    client.wait_for_workers(3)
    with cm.connect(dask.address, primary=1, transient=1, timeout=120, **dask.tls) as cluster:
        yield cluster


def traces_on(client):
    def traces(dask_worker):
        spilled = [name for name in os.listdir(dask_worker.local_directory) if "cumulon" in name]  # noqa: PTH208
        return [
            n for n in (*dask_worker.plugins, *dask_worker.handlers) if "cumulon" in n
        ] + spilled

    on_scheduler = client.run_on_scheduler(
        lambda dask_scheduler: [*dask_scheduler.plugins, *dask_scheduler.handlers]
    )
    on_workers = client.run(traces, on_error="ignore").values()
    return [name for name in on_scheduler if "cumulon" in name] + sum(on_workers, [])  # noqa: RUF017


@pytest.fixture
def blind(monkeypatch):
    """As if the nodes had other disks. `experiments.partition` really gives them some."""

    async def fails(*_):
        return False

    monkeypatch.setattr(WorkerClient, "passes", fails)


@pytest.mark.parametrize("is_direct", [True, False])
@pytest.mark.broad
def test_a_run_over_tls_goes_through_a_hit_and_the_worker_comes_back(cluster, is_direct):
    # The first job's tiles are needed at the end, and no cache copies them: the hit must cost some.
    first = cm.tanh(cm.asarray(X) @ (w := cm.asarray(W)))
    program = cm.Program(X=first + cm.iterate(lambda x: cm.tanh(x @ w), first, 8).state)
    plan = hand_plan(program, 6, lambda _: (4, 1, 1), transient=1)
    expected = cm.run(program, plan=plan)["X"]
    assert all(node.address.startswith("tls://127.0.0.1:") for node in cluster.nodes)
    assert [node.role for node in cluster.nodes] == ["primary", "transient"]
    cluster.connection.workers.is_direct = None if is_direct else False
    result = cm.run(program, cluster, plan=plan, hit_at=0.6, io_policy="write-home")
    assert same_bits(result["X"], expected)
    assert result.stats["hits"] == 1
    until(
        lambda: cluster.connection.workers.goes_straight_to(cluster.nodes[0].address) == is_direct
    )
    assert result.stats["tiles_recomputed"] > 0
    until(lambda: len(cluster.nodes) == 2)
    assert cm.run(program, cluster, plan=plan).stats["flops_on_transient"] > 0


def test_a_program_files_function_reaches_workers_that_lack_its_files(cluster, tmp_path):
    (tmp_path / "scaling.py").write_text("SCALE = 3\ndef scaled(rows): return SCALE * rows\n")
    (tmp_path / "main.py").write_text(
        "import os, cumulon as cm, scaling\n"
        "def marked(rows): return scaling.scaled(rows) + 0.5 * (os.getpid() != DRIVER)\n"
        "DRIVER = os.getpid()\n"
        "program = cm.Program(Y=cm.map_blocks(lambda rows: marked(rows), cm.arange(9)))\n"
    )
    result = cm.run(load_program(tmp_path / "main.py", []), cluster, tile=2)
    assert result["Y"].tolist() == [3 * row + 0.5 for row in range(9)]


def test_two_drivers_share_the_cluster_and_the_last_leaves_nothing(cluster, client):
    kept, results = cm.asarray(X).persist(cluster, tile=6), {}
    with pytest.warns(RuntimeWarning, match="for want of one role: worker someone-elses"):
        other = cm.connect(client)

    def run(n, on):
        results[n] = (cm.full((60, 60), float(n)) @ cm.ones((60, 60))).compute(on, 13)

    threads = [threading.Thread(target=run, args=pair) for pair in enumerate([cluster, other], 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [set(results[n].flat) for n in (1, 2)] == [{60}, {120}]
    other.close()
    assert same_bits((kept + 0).compute(), X)
    assert traces_on(client)
    cluster.close()
    until(lambda: not traces_on(client))
    assert client.submit(sum, [1, 2]).result() == 3


DRIVER = """
import sys
import cumulon as cm
from cumulon.api.run import run_with
from cumulon.runtime.options import RunOptions, SaveOptions
from cumulon.runtime.scheduler.config import Timing
ca, key = sys.argv[2:]
cluster = cm.connect(sys.argv[1], tls_ca_file=ca, tls_cert=ca, tls_key=key)
kept = cm.random.normal(size=(100, 100), seed=0).persist(cluster)
print(kept.node.op.source.run, flush=True)
sys.stdin.read()
"""


def test_a_driver_that_dies_leaves_no_tile_and_does_not_disturb_another(dask, cluster, client):
    def runs():
        def held(dask_worker):
            plugin = dask_worker.plugins.get("cumulon")
            return list(plugin.agent.runs) if plugin else []

        return {run for found in client.run(held).values() for run in found}

    kept = cm.asarray(X).persist(cluster, tile=6)
    arguments = dask.address, dask.tls["tls_cert"], dask.tls["tls_key"]
    command = [*preloaded.python(), "-c", DRIVER, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        run = driver.stdout.readline().decode().strip()
        assert run in runs()
        driver.kill()
    until(lambda: runs() == {kept.node.op.source.run})


@pytest.mark.parametrize("format", ["npy", "zarr", "parquet"])
def test_nodes_need_not_see_the_drivers_files(cluster, blind, tmp_path, format):
    np.save(tmp_path / "X.npy", X)
    cluster.connection.workers.is_direct = False
    program = cm.Program(Y=cm.load(tmp_path / "X.npy") @ W)
    result = cm.run(program, cluster, tile=7, out=tmp_path / "out", format=format)
    assert_close(result["Y"].compute(), X @ W)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [f"Y.{format}"]


def test_a_url_that_only_the_driver_can_read_passes_through_it(cluster):
    with fsspec.open("memory://attached/X.npy", "wb") as file:
        np.save(file, X)
    with pytest.warns(RuntimeWarning, match="nodes cannot read memory://attached/X.npy"):
        assert same_bits((cm.load("memory://attached/X.npy") + 0).compute(cluster), X)


@pytest.mark.filterwarnings("ignore:the nodes cannot write memory")
@pytest.mark.parametrize("is_url", [False, True])
@pytest.mark.usefixtures("long_jobs")
def test_a_work_directory_out_of_the_nodes_reach_gets_checkpoints(cluster, blind, tmp_path, is_url):
    always = Timing(checkpoint_seconds=0, checkpoint_share=1e9)
    program, plan, expected = row_by_row(10)
    workdir = "memory://work" if is_url else tmp_path

    def fail_late(done):
        if done > 0.75:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), progress_to(fail_late):
        run_with(
            program, cluster, RunOptions(plan, save=SaveOptions(workdir=workdir), timing=always)
        )
    files = fsspec.url_to_fs(str(workdir))[0]
    assert 0 < len(files.glob(f"{workdir}/cumulon-run/tiles/*.arrow")) <= 2 * 8
    result = cm.run(program, cluster, workdir=workdir, resume=True)
    assert same_bits(result["X"], expected)
    assert result.stats["tiles_written"] <= 4 * 8
    assert files.find(str(workdir)) == []


@pytest.mark.broad
@pytest.mark.usefixtures("long_jobs")
def test_a_frozen_worker_is_left_but_not_ended_and_is_taken_back(dask, client):
    program, plan, expected = row_by_row(5)
    with cm.connect(client, primary=1, transient=1, frozen_after=5, timeout=120) as cluster:
        victim, frozen = cluster.nodes[1], []

        def freeze(command):
            if jobs_in(command) and command.work.piece.output > 2 and not frozen:
                frozen.append(os.kill(victim.pid, signal.SIGSTOP))

        result = cm.run(program, Meddler(cluster, freeze), plan=plan)
        assert (result.stats["hits"], len(cluster.nodes)) == (1, 1)
        os.kill(victim.pid, signal.SIGCONT)
        until(lambda: victim in cluster.nodes)
        again = cm.run(program, cluster, plan=plan)
    assert same_bits(result["X"], expected) and same_bits(again["X"], expected)
    assert again.stats["flops_on_transient"] > 0


def test_the_command_runs_on_a_scheduler(dask, cluster, cli, tmp_path):
    (tmp_path / "p.py").write_text("import cumulon as cm\nprogram = cm.Program(Y=cm.ones(3) + 1)")
    done = cli("run", "p.py", "--scheduler", dask.address, *dask.tls_flags, "--out", "o", "--json")
    assert np.load(json.loads(done.out)["outputs"]["Y"]).tolist() == [2, 2, 2]
    for flags, status, message in [
        ([], 2, "needs TLS files"),
        ([*dask.tls_flags, "--primary-name", "steady"], 2, "has 0 primary workers"),
        ([*dask.tls_flags, "--memory-limit", "1GiB"], 2, "only for a local cluster"),
        ([*dask.tls_flags, "--tls-key", "none.pem"], 2, "TLS key none.pem does not exist"),
        ([*dask.tls_flags, "--tls-key", "p.py"], 2, "TLS files"),
    ]:
        refused = cli("run", "p.py", "--scheduler", dask.address, *flags)
        assert (refused.status, message in refused.err) == (status, True), refused.err


def test_other_software_is_reported_before_any_work(cluster, client):
    def pretend(**versions):
        from cumulon.runtime.backends.dask import software

        software.describe.cache_clear()
        software.describe().update(versions)

    node = [cluster.nodes[0].address]
    cluster.close()
    try:
        client.run(pretend, numpy="1.0", pyarrow=None, workers=node)
        with pytest.raises(
            ValueError, match=r"Primary-worker-7f: has numpy 1.0 wh.* lacks pyarrow"
        ):
            cm.connect(client)
        client.run_on_scheduler(pretend, cumulon="0.0.1")
        with pytest.raises(ValueError, match=r"the scheduler has cumulon 0\.0\.1 where the driver"):
            cm.connect(client)
    finally:
        client.run(pretend, workers=node)
        client.run_on_scheduler(pretend)
    until(lambda: not traces_on(client))


def test_a_late_worker_without_cumulon_is_named_and_left_alone(dask, cluster, client, tmp_path):
    (tmp_path / "cumulon.py").write_text("raise ModuleNotFoundError(\"No module named 'cumulon'\")")
    worker = dask.worker(
        "--no-nanny", "--name", "transient-bare", prefix=["env", f"PYTHONPATH={tmp_path}"]
    )
    until(lambda: any(refusal.fault for refusal in cluster.connection.membership.refusals))
    with pytest.warns(RuntimeWarning, match="transient-bare is not used: it cannot import cumulon"):
        assert (cm.ones(3) + 1).compute(cluster).sum() == 6
    assert client.submit(abs, -1, workers=["transient-bare"]).result() == 1
    worker.kill()


def test_ctrl_c_while_connecting_leaves_nothing(client, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(SchedulerConnection, "_receive", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cm.connect(client)
    until(lambda: not traces_on(client))


def test_a_worker_that_outlives_its_notice_is_used_again(client, cluster, monkeypatch):
    program, plan, expected = row_by_row(3)
    victim = cluster.nodes[1]
    pass_to_every(monkeypatch, NoticeSource, reprieve_seconds=0)
    with MetadataMock() as mock, cm.connect(client, notices="aws", notice_address=mock.address):
        mock.give_notice(0.1)
        until(lambda: victim not in cluster.nodes)
        mock.deadline = None
        until(lambda: victim in cluster.nodes)
        result = cm.run(program, cluster, plan=plan)
    assert same_bits(result["X"], expected) and result.stats["flops_on_transient"] > 0


@pytest.mark.usefixtures("long_jobs")
def test_a_sigterm_to_the_nanny_is_a_notice(dask, cluster):
    """It ends the fixture's transient worker, so it comes last."""
    program, plan, expected = row_by_row(12)
    worker, told = psutil.Process(cluster.nodes[1].pid), []

    def end_nanny(command):
        if jobs_in(command) and command.work.piece.output > 8 and not told:
            told.append(dask.nanny.terminate())
            until(lambda: cluster.connection.membership.noticed)

    result = cm.run(program, Meddler(cluster, end_nanny), plan=plan)
    wait_for_exit(worker)
    assert same_bits(result["X"], expected)
    assert (result.stats["notices"], result.stats["tiles_recomputed"]) == (1, 0)


@pytest.mark.parametrize(
    ("name", "resources", "role"),
    [
        ("primary-0", {}, "primary"),
        ("etl-TRANSIENT-worker-3", {}, "transient"),
        ("primary-0", {"transient": 1}, "transient"),
        ("primary-shop-transient-worker", {}, None),
        ("tcp://127.0.0.1:1", {"GPU": 1}, None),
    ],
)
def test_a_role_comes_from_a_resource_or_else_the_name_and_is_never_guessed(name, resources, role):
    assert TenantConfig(software.describe()).role_of(name, resources) == role


def test_a_scheduler_that_is_not_there_is_one_clear_error():
    address = os.environ["AWS_ENDPOINT_URL"].replace("http", "tcp")
    threads = set(threading.enumerate())
    with pytest.raises(cm.CumulonError, match=f"cannot reach a scheduler at {address}"):
        cm.connect(address, timeout=0.2)
    for nonsense in (8786, "", "ftp://127.0.0.1:1", "tcp://127.0.0.1:port"):
        with pytest.raises(cm.CumulonError, match="address"):
            cm.connect(nonsense, timeout=0.2)
    assert "IO loop" not in {thread.name for thread in set(threading.enumerate()) - threads}
