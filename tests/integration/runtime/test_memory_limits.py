"""Sparse tasks that outgrow their estimates, and persisted matrices that are dropped."""

import gc
import sys
import threading
import tracemalloc
from concurrent.futures import Future

import numpy as np
import pytest
import scipy.sparse as sp

import cumulon as cm
from cumulon.runtime.host import local_machine
from cumulon.runtime.worker.prefetch import MAX_UNSIZED_READS, Prefetcher
from cumulon.tiles.kernels.sparse_products import sparse_product
from cumulon.tiles.memory_limit import OverLimitError, memory_limit
from tests.support.helpers import assert_close, hand_plan, until
from tests.support.processes import peak_resident_mib
from tests.support.simulated import SimulatedCluster, jobs_in
from tests.unit.plans.test_estimates import full_row, zipf

pytestmark = pytest.mark.real_nodes

MIB = 2**20


def nodes_with(task_mib, transient=0, **options):
    """Their stores keep nothing in memory, so that a task's is all that is measured."""
    cluster = SimulatedCluster(1, transient, **{"store_bytes": 0} | options)
    cluster.machine = local_machine(1, 2 * task_mib * MIB)
    return cluster


def run_measured(program, cluster, **options):
    tracemalloc.start()
    try:
        return cm.run(program, cluster, **options), tracemalloc.get_traced_memory()[1] / MIB
    finally:
        tracemalloc.stop()


def one_task_plan(build, S, tile, transient=0):
    """Made for a matrix with as many entries, spread evenly."""
    program = build(cm.placeholder(S.shape, S.nnz / np.prod(S.shape)))
    return hand_plan(program, tile, lambda _: (1, 1, 1), transient=transient)


def largest_root(S):
    return cm.Program(y=cm.sqrt(S.T @ S).max())


def was_cut_finer(result):
    return result.stats["restarts"] > 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.broad
def test_one_full_row_stays_within_a_real_nodes_limit():
    S = full_row(8000)
    with cm.LocalCluster(memory_limit="512MiB") as cluster:
        assert cm.run(largest_root(cm.asarray(S)), cluster)["y"] == 1
        assert peak_resident_mib(cluster.nodes[0].pid) <= 512


@pytest.mark.parametrize(
    "build",
    [
        lambda S: cm.Program(y=cm.sqrt(S.T @ S).sum(axis=0)),
        lambda S: cm.Program(y=cm.tanh(P := S.T @ (S * 2)).sum(axis=1) + P.max(axis=0)),
        lambda S: cm.Program(y=cm.tanh(S[[0] * 1500]).sum(axis=0)),
    ],
    ids=["gram", "product", "repeated rows"],
)
@pytest.mark.broad
def test_a_task_that_outgrows_its_memory_is_split_with_the_same_bits(build):
    S = (full_row(1500) + zipf(1500, 3000)).tocsr()
    S.data = np.random.default_rng(0).uniform(size=S.nnz)
    plan, program = one_task_plan(build, S, 250), build(cm.asarray(S))
    roomy, roomy_mib = run_measured(program, nodes_with(1000), plan=plan)
    tight, tight_mib = run_measured(program, nodes_with(5), plan=plan)
    assert np.array_equal(tight["y"], roomy["y"])
    assert not was_cut_finer(tight)
    assert tight_mib < 11 < roomy_mib


def test_a_placeholders_plan_with_one_tile_too_large_stays_within_the_limit():
    plan = one_task_plan(largest_root, S := full_row(1500), 1500)
    result, peak_mib = run_measured(largest_root(cm.asarray(S)), nodes_with(8), plan=plan)
    assert (result["y"], was_cut_finer(result)) == (1, True)
    # The driver's memory is measured too. The one tile would take 26 MiB.
    assert peak_mib < 22


def test_a_tile_that_is_too_large_is_cut_alike_through_a_hit(tmp_path):
    S = sp.block_diag([np.random.default_rng(0).uniform(size=(3, 900)), sp.eye_array(600)], "csr")
    program = cm.Program(S=2 * (lazy := cm.asarray(S)), G=lazy.T @ lazy)
    calm = cm.run(program, nodes_with(6, 2), tile=1500, workdir=tmp_path)
    hit = cm.run(program, nodes_with(6, 2), tile=1500, hit_at=0.1)
    assert was_cut_finer(calm)
    assert hit.stats["hits"] == 1
    assert_close(calm["G"].toarray(), (S.T @ S).toarray())
    assert (calm["G"] != hit["G"]).nnz == (calm["S"] != 2 * S).nnz == 0


def test_a_run_that_was_cut_finer_resumes_with_its_finer_tiles(tmp_path):
    program, cluster = largest_root(cm.asarray(full_row(1200))), nodes_with(6)
    send = cluster.send

    def stop_at_the_last_job(command):
        if program.template.jobs[-1] in jobs_in(command):
            raise KeyboardInterrupt
        send(command)

    cluster.send = stop_at_the_last_job
    with pytest.raises(KeyboardInterrupt):
        cm.run(program, cluster, tile=1200, workdir=tmp_path)
    result = cm.run(program, nodes_with(6), workdir=tmp_path, resume=True)
    assert (result["y"], result.stats["resumed"], was_cut_finer(result)) == (1, True, False)


def test_zeros_that_turn_into_nan_stay_within_the_limit():
    quotient = cm.asarray(sp.eye_array(1800)) / cm.zeros((1, 1800))
    program = cm.Program(Q=quotient, n=cm.isnan(quotient).sum())
    result = cm.run(program, nodes_with(30), tile=1800)
    assert (result["n"], was_cut_finer(result)) == (1800 * 1799, True)


def test_an_input_with_a_dense_corner_is_loaded_in_smaller_tiles():
    S = sp.block_diag([np.ones((600, 600)), sp.eye_array(1500)], "csr")
    result = cm.run(cm.Program(y=cm.asarray(S).sum()), nodes_with(6), tile=2200)
    assert (result["y"], was_cut_finer(result)) == (S.sum(), True)


def test_entries_too_crowded_for_any_tile_are_a_clear_error():
    with pytest.raises(MemoryError, match=r"test_memory_limits.py:\d+.*Use more memory"):
        cm.run(largest_root(cm.asarray(full_row(600))), nodes_with(0.3), tile=600)


def test_a_product_is_refused_by_its_entries_and_not_by_its_flops():
    band = sp.diags_array(np.ones(41), offsets=range(-20, 21), shape=(3000, 3000), format="csr")
    expected = band @ band
    with memory_limit(25 * expected.nnz):
        assert (sparse_product(band, band) != expected).nnz == 0
    with memory_limit(12 * expected.nnz), pytest.raises(OverLimitError):
        sparse_product(band, band)


def test_only_a_few_tiles_are_fetched_ahead_of_their_use():
    started, ahead = [], Prefetcher(limit_bytes=2500)

    def start():
        started.append(Future())
        return started[-1:]

    takes = [ahead.add(start) for _ in range(20)]
    assert len(started) == MAX_UNSIZED_READS
    for fetch in started:
        fetch.set_result(np.zeros(1000, np.uint8))
    assert (takes[0](), len(started)) == (started[:1], MAX_UNSIZED_READS)
    takes[1]()
    assert len(started) > MAX_UNSIZED_READS
    assert takes[-1]() == started[-1:]


def held_runs(cluster):
    return set(cluster.agents["p0"].runs)


def test_a_persisted_matrix_is_freed_when_nothing_uses_it():
    cluster = SimulatedCluster(1, 0)
    kept, other = (cm.full((4, 4), value).persist(cluster) for value in (2.0, 3.0))
    runs, later = held_runs(cluster), kept + 1
    del kept
    gc.collect()
    assert (later.sum().compute(), held_runs(cluster)) == (48, runs)
    del later
    gc.collect()
    until(lambda: len(held_runs(cluster)) == 1)
    assert other.sum().compute() == 48


def test_a_matrix_may_be_dropped_on_any_thread_and_under_the_clusters_lock():
    cluster = SimulatedCluster(1, 0)
    box = [cm.ones((4, 4)).persist(cluster)]

    def drop():
        with cluster.agents["p0"]._lock:
            box.clear()
            gc.collect()

    (thread := threading.Thread(target=drop, daemon=True)).start()
    until(lambda: not (thread.is_alive() or held_runs(cluster)))


def test_a_loop_that_persists_each_step_keeps_only_the_last_few():
    cluster = SimulatedCluster(1, 0)
    x = cm.zeros((4, 4))
    for _ in range(5):
        x = (x + 1).persist(cluster)
    until(lambda: len(held_runs(cluster)) <= 2)
    assert x.sum().compute() == 80
