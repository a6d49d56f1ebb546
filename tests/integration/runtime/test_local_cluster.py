import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from distributed import Client
from threadpoolctl import threadpool_info

import cumulon as cm
from cumulon.runtime.backends.dask.session import DaskSession
from cumulon.runtime.backends.dask.transport.private_sockets import Access
from cumulon.runtime.protocol import Compute, Delivered
from tests.support.helpers import WAIT_HERE, assert_close, wait_for_exit
from tests.support.marks import slow
from tests.support.recovery_oracle import Witness

pytestmark = pytest.mark.real_nodes


@pytest.fixture(scope="module")
def cluster():
    with cm.LocalCluster(primary=2, transient=1) as cluster:
        yield cluster


def cluster_processes():
    """Those of all local clusters. Their parents are the fork servers."""
    return {each for server in psutil.Process().children() for each in server.children()}


def runs_on(cluster):
    counts = cluster.connection.client.run(
        lambda dask_worker: len(dask_worker.plugins["cumulon"].agent.runs)
    )
    return sum(counts.values())


def test_each_node_is_a_process_that_listens_only_in_a_private_folder(cluster):
    assert [node.role for node in cluster.nodes] == ["primary", "primary", "transient"]
    children = psutil.Process().children(recursive=True)
    assert {node.pid for node in cluster.nodes} < {child.pid for child in children}
    assert [each for child in children for each in child.net_connections("inet")] == []
    access = cluster.connection.client.security
    assert len(list(access.folder.glob("*.sock"))) == 4
    assert access.folder.stat().st_mode & 0o077 == 0
    for child in children:
        assert access.secret not in f"{child.cmdline()} {child.environ()}"


@pytest.mark.parametrize("knows_the_folder", [False, True])
def test_a_dask_client_without_the_secret_cannot_connect(cluster, knows_the_folder):
    ours = cluster.connection.client
    guess = Access(ours.security.folder, "0" * 64) if knows_the_folder else None
    for address in (ours.scheduler.address, cluster.nodes[0].address):
        with pytest.raises(OSError):
            Client(address, security=guess, set_as_default=False)
    assert (cm.ones(3) + 1).sum().compute(cluster) == 6


def test_a_cluster_starts_in_a_temporary_folder_with_a_long_path(tmp_path, monkeypatch):
    (folder := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    with cm.LocalCluster() as cluster:
        assert (cm.ones(3) + 1).sum().compute(cluster) == 6


def test_blas_has_one_thread_on_every_node(cluster):
    libraries = cluster.connection.client.run(threadpool_info).values()
    assert {library["num_threads"] for found in libraries for library in found} == {1}


def test_a_later_cluster_reuses_the_fork_server_with_the_current_settings(tmp_path, monkeypatch):
    def settings():
        variables = [os.environ.get(name) for name in ("EARLIER", "LATER", "TMPDIR")]
        return os.getppid(), os.getcwd(), variables, tempfile.gettempdir()  # noqa: PTH109

    monkeypatch.setenv("EARLIER", "yes")
    with cm.LocalCluster() as first:
        monkeypatch.delenv("EARLIER")
        monkeypatch.setenv("LATER", "yes")
        monkeypatch.chdir(tmp_path)
        with cm.LocalCluster() as second:
            (found,) = second.connection.client.run(settings).values()
            folder = str(second.connection.client.security.folder)
        server = psutil.Process(first.nodes[0].pid).ppid()
        assert found == (server, str(tmp_path), [None, "yes", folder], folder)
        assert cm.ones(3).sum().compute(first) == 3


def test_a_closed_cluster_leaves_no_process_behind():
    script = "import cumulon, psutil; cumulon.LocalCluster(1, 1).close(); "
    script += "print(psutil.Process().children(recursive=True))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_settings_that_a_fork_would_inherit_get_a_new_fork_server(monkeypatch):
    def settings():
        with cm.LocalCluster() as cluster:
            found = cluster.connection.client.run(
                lambda: (os.umask(0), dask.config.get("colour", None))
            )
        return found.popitem()[1]

    umask, _ = settings()
    monkeypatch.setenv("DASK_COLOUR", "red")
    assert settings() == (umask, "red")
    os.umask(umask ^ 0o001)
    try:
        assert settings() == (umask ^ 0o001, "red")
    finally:
        os.umask(umask)


def test_a_cluster_works_and_grows_after_its_fork_server_is_killed():
    with cm.LocalCluster() as cluster:
        worker = psutil.Process(cluster.nodes[0].pid)
        (server := worker.parent()).kill()
        wait_for_exit(server)
        cluster.add(transient=1)
        assert len(cluster.nodes) == 2
        assert (cm.ones(3) + 1).sum().compute(cluster) == 6
    wait_for_exit(worker)


def test_a_fork_server_that_dies_while_starting_is_one_clear_error(tmp_path, monkeypatch):
    (tmp_path / "distributed.py").write_text("raise ImportError('a broken Dask')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(cm.CumulonError, match="while starting: ImportError: a broken Dask"):
        cm.LocalCluster()


def test_a_worker_that_dies_while_starting_is_one_clear_error(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "cwd", lambda: tmp_path / "gone")
    with pytest.raises(cm.CumulonError, match=r"while starting: FileNotFoundError.*gone"):
        cluster.add(transient=1)
    monkeypatch.undo()
    assert (cm.ones(3) + 1).sum().compute(cluster) == 6


def test_tiles_reach_the_driver_only_as_outputs(cluster, monkeypatch):
    events = []
    next_event = DaskSession.next_event

    def noting_next_event(session):
        events.append(next_event(session))
        return events[-1]

    monkeypatch.setattr(DaskSession, "next_event", noting_next_event)
    A = cm.random.normal(size=(300, 300), seed=1)
    result = cm.run(cm.Program(C=A @ A @ A @ A.T), cluster, tile=100)
    assert result.stats["bytes_to_primary"] > 0
    assert sum(e.rows.nbytes for e in events if isinstance(e, Delivered)) == 300 * 300 * 8
    assert max(len(pickle.dumps(e)) for e in events if not isinstance(e, Delivered)) < 1000
    assert runs_on(cluster) == 0


def test_large_and_empty_tiles_arrive_whole(cluster):
    a = np.random.default_rng(0).normal(size=(1201, 1000))
    large, empty, flat = cm.compute(a, a[:0], a[:, :0], cluster=cluster, tile=2000)
    assert np.array_equal(large, a)
    assert (empty.shape, flat.shape) == ((0, 1000), (1201, 0))


def test_a_persisted_matrix_serves_later_runs_at_any_tile_until_unpersisted(cluster):
    a = np.random.default_rng(0).normal(size=(90, 70))
    A = (cm.asarray(a) * 2).persist(cluster, tile=32)
    assert_close((A.T @ A).compute(), 4 * a.T @ a)
    for tile in (7, 32, 64, 100):
        assert_close((A + 1).compute(cluster=cluster, tile=tile), 2 * a + 1)
    assert runs_on(cluster) > 0
    A.unpersist()
    assert runs_on(cluster) == 0
    with pytest.raises(cm.CumulonError, match="was unpersisted"):
        A.compute()


def test_a_task_that_raises_fails_the_run_once_with_the_users_line(cluster):
    powers = cm.asarray([[2, 2]]) ** cm.asarray([[1, -1]])
    line = sys._getframe().f_lineno - 1
    with pytest.raises(ValueError, match=f"test_local_cluster.py:{line}: .*negative") as caught:
        powers.compute(cluster=cluster)
    assert isinstance(caught.value, cm.CumulonError)
    assert runs_on(cluster) == 0


def test_two_runs_can_share_a_cluster(cluster):
    results = {}

    def run(n):
        results[n] = (cm.full((60, 60), float(n)) @ cm.ones((60, 60))).compute(cluster, 13)

    threads = [threading.Thread(target=run, args=[n]) for n in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [set(results[n].flat) for n in (1, 2)] == [{60}, {120}]


def test_a_dead_scheduler_is_one_error_and_not_a_hang(caplog):
    logging.getLogger("distributed.client").addHandler(caplog.handler)
    before = cluster_processes()
    with cm.LocalCluster() as cluster:
        started = cluster_processes() - before
        (scheduler,) = (child for child in started if child.pid != cluster.nodes[0].pid)

        class KillScheduler(Witness):
            def send(self, command):
                if isinstance(command.work, Compute):
                    scheduler.kill()
                    # Commands go straight to the nodes, and this one would end the run.
                    return
                super().send(command)

        with pytest.raises(cm.CumulonError, match="scheduler is gone"):
            (cm.ones((9, 9)) + 1).compute(KillScheduler(cluster, None))
    logging.getLogger("distributed.client").removeHandler(caplog.handler)
    assert caplog.text == ""
    assert not any(child.is_running() for child in started)
    with pytest.raises(cm.CumulonError, match="closed"):
        cm.ones(3).compute(cluster)


@pytest.mark.parametrize("step", ["_spawn_workers", "_join"])
def test_a_cluster_that_is_closed_while_it_grows_says_so_and_leaves_no_process(step, monkeypatch):
    before = cluster_processes()
    cluster = cm.LocalCluster()
    go_on = getattr(cluster, step)
    monkeypatch.setattr(cluster, step, lambda *what: cluster.close() or go_on(*what))
    with pytest.raises(cm.CumulonError, match="the cluster is closed"):
        cluster.add(transient=1)
    assert cluster_processes() <= before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"primary": 0}, "needs at least one transient node"),
        ({"primary": -1}, "primary must be at least 0"),
        ({"transient": 1.5}, "whole number"),
        ({"transient": 10**6}, "do not fit"),
        ({"memory_limit": "lots"}, "not a size"),
        ({"threads": 0}, "threads must be at least 1"),
    ],
)
def test_nonsense_is_refused_before_any_process_starts(options, message):
    with pytest.raises(cm.CumulonError, match=message):
        cm.LocalCluster(**options)


# No __main__ guard, on purpose.
SCRIPT = f"""{WAIT_HERE}
import contextlib, os, pathlib, signal, sys, threading, time
import numpy as np
import cumulon as cm
from cumulon.runtime.backends.dask import client, session
from cumulon.tiles.store.tile_file import write_tile

def spill():
    write_tile(np.ones((2, 2)), pathlib.Path(os.environ["TMPDIR"], "spilt", "0.arrow"))

def spill_for_ever():
    while True:
        with contextlib.suppress(cm.CumulonError):
            spill()

def start_spilling():
    spill()
    for _ in range(4):
        threading.Thread(target=spill_for_ever, daemon=True).start()

def block_the_loop():
    pathlib.Path(f"stuck-{{os.getpid()}}").touch()
    threading.Event().wait()

if sys.argv[1] == "starting":
    client.open_client = lambda *arguments, **options: wait_here()
if sys.argv[1] == "running":
    session.DaskSession.next_event = wait_here
cluster = cm.LocalCluster(primary=1, transient=1)
cm.run(cm.Program(Y=cm.ones((500, 500)) @ cm.ones((500, 500))), cluster, out="out")
if sys.argv[1] == "spilling":
    cluster.connection.client.run(start_spilling)
if sys.argv[1] == "stopped":
    os.kill(cluster.nodes[1].pid, signal.SIGSTOP)
if sys.argv[1] == "stuck":
    threading.Thread(target=cluster.connection.client.run, args=[block_the_loop]).start()
    while not any(pathlib.Path().glob("stuck-*")):
        time.sleep(0.02)
wait_here()
"""


@pytest.mark.parametrize(
    ("moment", "ending"),
    [
        slow("starting", signal.SIGINT),
        ("running", signal.SIGINT),
        ("starting", signal.SIGKILL),
        slow("spilling", signal.SIGKILL),
        slow("stuck", signal.SIGKILL),
        ("stopped", signal.SIGKILL),
        ("after the fork server", signal.SIGKILL),
        ("done", None),
    ],
)
@pytest.mark.broad
def test_no_process_or_file_is_left_however_the_driver_ends(moment, ending, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, "script.py", moment],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell that runs the tests in the background has SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as driver:
        assert driver.stdout.readline() == "here\n"
        children = psutil.Process(driver.pid).children(recursive=True)
        assert len(children) == 4
        if moment == "after the fork server":
            children[0].kill()
            wait_for_exit(children[0])
        if ending:
            os.killpg(driver.pid, ending)
            driver.wait()
    for child in children:
        wait_for_exit(child)
    assert list(scratch.iterdir()) == []
    saved = [path.name for path in tmp_path.glob("out/*")]
    assert saved == ([] if moment in ("starting", "running") else ["Y.npy"])
