"""Real worker processes with no primary node, and a bucket as the durable store."""

import json
from pathlib import Path

import numpy as np
import pytest

import cumulon as cm
from cumulon.reports.text.progress import progress_to
from cumulon.tiles.io.remote_folder import RemoteFolder
from tests.support.bucket_run import calm_and_harmed
from tests.support.chaos_driver import plan_for, program
from tests.support.helpers import same_bits


@pytest.mark.broad
def test_a_run_between_buckets_outlives_its_driver_and_all_its_workers(s3_proxy):
    found = calm_and_harmed(s3_proxy, 2**13)
    assert found["driver_was_killed"] and found["losses_of_all_workers"] == 3
    assert found["same_bits"] and found["largest_error"] < 1e-12
    assert found["share_through_driver"] < 0.01 and found["files_left"] == []


def test_a_store_that_throttles_and_breaks_off_does_no_harm_and_its_traffic_is_counted(s3_proxy):
    job, url = program(), s3_proxy.new_bucket()
    calm = cm.run(job, plan=(plan := plan_for(job)))
    with cm.LocalCluster(primary=0, transient=2, threads=1) as cluster:
        s3_proxy.reset()
        stats = cm.run(job, cluster, plan=plan, workdir=url).stats
        counted = s3_proxy.total()
        assert stats["store_requests"] == pytest.approx(counted.requests, rel=0.1)
        assert stats["bytes_to_store"] == pytest.approx(counted.bytes_written, rel=0.1)

        actions = "slow down", "error", "cut request", "cut response"
        faults = [s3_proxy.inject(action, "PUT", "arrow") for action in actions]
        faults.append(s3_proxy.inject("cut response", "GET", "arrow"))
        result = cm.run(job, cluster, plan=plan, workdir=url, hit_at=0.9)
        assert len(cluster.nodes) == 2
    assert all(same_bits(result[name], calm[name]) for name in calm)
    assert result.stats["hits"] == 1 and all(fault.hits for fault in faults[:-1])
    assert RemoteFolder(url).listing() == {}


def test_a_write_that_arrives_after_its_node_was_lost_does_no_harm(s3_proxy):
    job, url = program(), s3_proxy.new_bucket()
    calm = cm.run(job, plan=(plan := plan_for(job)))
    late = s3_proxy.inject("hold", "PUT", "arrow")
    with cm.LocalCluster(primary=0, transient=2, threads=1) as cluster:

        def kill_the_writer(_):
            if late.reached.is_set() and not killed:
                killed.append(cluster.kill_transient_nodes())

        killed = []
        with progress_to(kill_the_writer):
            result = cm.run(job, cluster, plan=plan, workdir=url)
    assert all(same_bits(result[name], calm[name]) for name in calm)
    late.release()
    assert len(RemoteFolder(url).listing()) == 1
    other = cm.run(cm.Program(Y=cm.ones(3) * 2), workdir=url, resume=True)
    assert other["Y"].tolist() == [2, 2, 2] and RemoteFolder(url).listing() == {}


def test_a_run_with_no_work_directory_keeps_its_packs_in_the_clusters_own_folder():
    seen, job = set(), program()
    with cm.LocalCluster(primary=0, transient=1) as cluster:
        folder = cluster.scratch_folder
        with progress_to(lambda _: seen.update(folder.glob("cumulon-work-*/*.arrow"))):
            cm.run(job, cluster, plan=plan_for(job))
        assert seen and not list(folder.glob("cumulon-work-*"))


def test_the_command_needs_no_primary_node(cli, tmp_path):
    np.save("A.npy", A := np.arange(400.0).reshape(20, 20) / 4000)
    source = (
        "import cumulon as cm\nA = cm.load('A.npy')\nprogram = cm.Program(Y=cm.tanh(A @ A) @ A)"
    )
    (tmp_path / "p.py").write_text(source)
    flags = "--primary 0 --transient 2 --tile 5 --hit-at 0.5 --out out --json"
    stats = json.loads(cli("run", "p.py", *flags.split()).out)
    np.testing.assert_allclose(np.load("out/Y.npy"), np.tanh(A @ A) @ A)
    assert (stats["hits"], stats["flops_on_primary"], stats["bytes_through_driver"] < 9999) == (
        1,
        0,
        1,
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["A.npy", "out", "p.py"]


@pytest.mark.slow
def test_the_command_says_where_interrupted_work_is_and_what_it_cost_the_bucket(cli, s3_proxy):
    source = "import cumulon as cm\nY = cm.iterate(cm.tanh, cm.ones((9, 9)), 300).state\n"
    Path("p.py").write_text(source + "program = cm.Program(Y=Y)")
    url = s3_proxy.new_bucket()
    command = "run", "p.py", "--primary", 0, "--out", f"{url}/out", "--resume"

    def interrupt_once_saved(_):
        if any(key.endswith(".arrow") for key in s3_proxy.keys_in(url)):
            raise KeyboardInterrupt

    with progress_to(interrupt_once_saved):
        stopped = cli(*command)
    assert stopped.status == 130 and f"kept in {url}/out.cumulon-work. Go on with" in stopped.err
    summary = " ".join(cli(*command).out.split())
    assert "requests to URLs" in summary and "primary store" not in summary
    assert s3_proxy.keys_in(url) == ["out/Y.npy"]
