"""Real worker processes, really killed."""

import os
import signal

import numpy as np
import pytest

import cumulon as cm
from cumulon.api.run import run_with
from cumulon.runtime.options import RunOptions
from cumulon.runtime.protocol import Finished, Sync
from cumulon.runtime.scheduler.config import Timing
from cumulon.runtime.scheduler.tasks import placement
from tests.support.helpers import hand_plan, relative_error, same_bits
from tests.support.marks import slow
from tests.support.recovery_oracle import Witness
from tests.support.simulated import jobs_in

rng = np.random.default_rng(0)
X, W = rng.normal(size=(333, 101)), rng.normal(size=(101, 101)) / 10


def steps(x, w, noise):
    """Row by row at first, then with partial sums, a broadcast and fused element-wise steps."""
    for _ in range(3):
        x = np.tanh(x @ w)
    gram = x.T @ x
    y = (x + noise) @ gram / 100
    return (y @ w.T) @ (y.T @ x)


NOISE = cm.random.normal(size=101, seed=3)
PROGRAM = cm.Program(Y=steps(cm.asarray(X), cm.asarray(W), NOISE), rewrite=False)
PLAN = hand_plan(PROGRAM, 37, lambda job: (3, 1, 1) if job.number <= 3 else (2, 2, 3), syncs=[3])
LAYOUT = PLAN.layout(PROGRAM.template)


def stores_of(cluster):
    def held(run, dask_worker):
        return [
            tuple(key) for key in dask_worker.plugins["cumulon"].agent.runs[run].store.tile_keys()
        ]

    def look(run):
        alive = [node.address for node in cluster.nodes]
        answers = cluster.connection.client.run(held, run, workers=alive)
        return {tuple(key) for keys in answers.values() for key in keys}

    return look


def run_plan(cluster, hit_at=None):
    """No task runs twice: the oracle counts each, and on a busy computer any may straggle."""
    timing = Timing(straggler_seconds=float("inf"))
    return run_with(PROGRAM, cluster, RunOptions(PLAN, hit_at=hit_at, timing=timing))


@pytest.fixture(scope="module")
def calm(refilled):
    result = run_plan(refilled(2))
    assert relative_error(result["Y"], steps(X, W, NOISE.compute())) < 1e-12
    assert (result.stats["hits"], result.stats["tiles_recomputed"]) == (0, 0)
    assert result.stats["syncs"] == [3]
    return result


def run_and_check(witness, calm, **options):
    result = run_plan(witness, **options)
    assert same_bits(result["Y"], calm["Y"])
    assert result.stats["hits"] == 1
    repairs = witness.check_repairs(LAYOUT)
    assert result.stats["tiles_recomputed"] == len(repairs & witness.finished_before)
    return result.stats, repairs


# The plan's tasks, and one for each sync.
TASKS = sum(split.tasks for split in PLAN.splits) + 2
JOB_ENDS = [3 / TASKS, 6 / TASKS]


@pytest.mark.parametrize("hit_at", [0, *JOB_ENDS, slow(0.35), slow(0.55), slow(0.8)])
def test_a_hit_redoes_exactly_the_deficient_tiles_and_changes_no_bit(hit_at, calm, refilled):
    cluster = refilled(2)
    stats, _ = run_and_check(Witness(cluster, stores_of(cluster)), calm, hit_at=hit_at)
    assert [node.role for node in cluster.nodes] == ["primary"]
    # These come just as a job ends whose tiles only transient nodes hold.
    if hit_at in JOB_ENDS:
        assert stats["tiles_recomputed"] > 0


class HitInsideSync(Witness):
    """Lets the sync's first task finish, and kills the transient nodes before its second."""

    first = second = None

    def send(self, command):
        if isinstance(command.work, Sync) and self.second is None:
            if self.first is not None:
                self.second = command
                return
            self.first = command
            self.copied = list(command.work.reads)
        super().send(command)

    def next_event(self):
        event = super().next_event()
        if self.first and getattr(event, "attempt", None) == self.first.attempt:
            self.kill_transient_nodes()
            super().send(self.second)
        return event


def test_a_hit_inside_a_sync_spares_the_lost_tiles_behind_what_was_copied(
    calm, refilled, monkeypatch
):
    monkeypatch.setattr(placement, "BATCH_BYTES", X.nbytes / 3 + 1)
    witness = HitInsideSync(cluster := refilled(2), stores_of(cluster))
    stats, repairs = run_and_check(witness, calm)
    lost = witness.finished_before - witness.held
    assert stats["tiles_lost"] == len(lost)
    assert 0 < stats["tiles_recomputed"] < stats["tiles_lost"]
    assert lost - repairs
    assert all(tuple(key) in witness.held for key in witness.copied)


class KillOne(Witness):
    """Kills one node from outside, as the first task of job 5 finishes."""

    victim = None

    def send(self, command):
        if [job.number for job in jobs_in(command)] == [5]:
            self.armed = True
        super().send(command)

    def next_event(self):
        event = super().next_event()
        if getattr(self, "armed", False) and self.victim and isinstance(event, Finished):
            os.kill(self.victim.pid, signal.SIGKILL)
            self.victim = None
        return event


@pytest.mark.parametrize("role", ["transient", "primary"])
def test_the_runtime_finds_out_by_itself_when_one_node_is_killed(role, calm):
    with cm.LocalCluster(primary=2, transient=2, threads=2) as cluster:
        witness = KillOne(cluster, stores_of(cluster))
        witness.victim = next(node for node in cluster.nodes if node.role == role)
        result = run_plan(witness)
        witness.check_repairs(LAYOUT)
        assert len(cluster.nodes) == 3
    assert result.stats["hits"] == 1
    assert same_bits(result["Y"], calm["Y"])


def test_a_drill_at_the_very_end_still_counts_and_the_cluster_goes_on(calm):
    with cm.LocalCluster(primary=1, transient=1) as cluster:
        late = run_plan(cluster, hit_at=1)
        after = run_plan(cluster)
        with pytest.raises(cm.CumulonError, match="living transient node"):
            run_plan(cluster, hit_at=0.5)
    assert (late.stats["hits"], after.stats["hits"]) == (1, 0)
    assert same_bits(late["Y"], calm["Y"])
    assert same_bits(after["Y"], calm["Y"])
