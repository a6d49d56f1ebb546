"""The four I/O policies, primaries that only store, paced nodes and job times."""

from dataclasses import replace

import numpy as np
import pytest

import cumulon as cm
from cumulon.plans.physical.store_policy import IO_POLICIES
from tests.support.helpers import hand_plan, same_bits
from tests.support.marks import slow
from tests.support.simulated import SimulatedCluster
from tests.unit.optimizer.support import COMPUTE_ONLY

rng = np.random.default_rng(0)
B, A = rng.normal(size=(2, 24, 24))
PROGRAM = cm.Program(Y=cm.asarray(B) @ (LAZY_A := cm.asarray(A)) @ LAZY_A @ LAZY_A, rewrite=False)
PLAN = hand_plan(PROGRAM, 6, lambda _: (4, 2, 1), primary=2, transient=4)


def moved(io_policy):
    plan = replace(PLAN, io_policy=io_policy, storage_primaries=True)
    stats = cm.run(PROGRAM, SimulatedCluster(2, 4), plan=plan).stats
    assert stats["flops_on_primary"] == 0
    return stats["bytes_to_transient"] / A.nbytes, stats["bytes_to_primary"] / A.nbytes


def test_each_policy_moves_the_matrices_that_it_should():
    """A job reads its left side twice and A four times."""
    assert list(map(moved, IO_POLICIES)) == [(2, 1), (2 + 3 * 4, 1), (4, 3), (3 * 6, 3)]


@pytest.mark.parametrize("io_policy", IO_POLICIES)
@pytest.mark.parametrize("only_store", [False, True])
@pytest.mark.parametrize("hit_at", [slow(0.3), 0.6, slow(0.9)])
def test_every_policy_gives_the_same_bits_through_a_hit(io_policy, only_store, hit_at):
    plan = replace(PLAN, io_policy=io_policy, storage_primaries=only_store)
    result = cm.run(PROGRAM, SimulatedCluster(2, 4), plan=plan, hit_at=hit_at)
    assert same_bits(result["Y"], cm.run(PROGRAM, plan=PLAN)["Y"])
    assert result.stats["hits"] == 1
    if not plan.policy.writes_home:
        assert result.stats["tiles_lost"] == 0


def test_paced_nodes_take_at_least_the_profiles_time_under_every_policy():
    slow = replace(COMPUTE_ONLY, slots=1, flops_per_second=2 * 24**3 / 0.2)
    with cm.LocalCluster(primary=1, transient=1, pace=slow) as cluster:
        for io_policy in IO_POLICIES:
            result = cm.run(PROGRAM, cluster, plan=PLAN, io_policy=io_policy)
            np.testing.assert_allclose(result["Y"], B @ A @ A @ A)
            for job in result.stats["job_times"]:
                assert job["seconds"] >= job["predicted_seconds"] == pytest.approx(0.1)


def test_job_times_cover_the_iterations_that_were_run_and_name_their_profile():
    loop = cm.iterate(lambda x: cm.tanh(x @ A), B, 9, lambda _, new: new.max() < 2, expected_iter=5)
    program = cm.Program(X=loop.state)
    advice = cm.optimize(
        program, machine="c1.medium", market="ec2-2014", primary=1, max_transient=1
    )
    cluster = SimulatedCluster(1, 0, slots=2)
    stats = cm.run(program, cluster, plan=advice.plan).stats
    assert stats["profile"] == {"name": "c1.medium", "kind": "estimated"}
    predicted = sum(job["predicted_seconds"] for job in stats["job_times"])
    assert predicted == pytest.approx(3600 * advice.baseline.hours / 5, rel=1e-4)
    assert 0 < sum(job["seconds"] for job in stats["job_times"]) < cluster.now()
