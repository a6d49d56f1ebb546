"""What is recorded of a run, against the simulator's own clock and faults."""

import random

import numpy as np
import pytest

import cumulon as cm
from cumulon.runtime.monitor import Monitor
from cumulon.runtime.scheduler import timeline as limits
from cumulon.runtime.scheduler.timeline import Activity, NodeCount, Timeline
from tests.support.helpers import hand_plan
from tests.support.settings import job_by_job
from tests.support.simulated import SimulatedCluster
from tests.support.simulator import Fault

X = np.random.default_rng(0).normal(size=(24, 24)) / 5


def chain(steps=8, syncs=()):
    x = w = cm.asarray(X)
    for _ in range(steps):
        x = cm.tanh(x @ w)
    program = cm.Program(Y=x)
    return program, hand_plan(program, 4, lambda _: (6, 1, 1), syncs)


def accounted_seconds(timeline):
    return timeline.busy_seconds(*set(Activity) - {Activity.BACKGROUND_SYNC})


@pytest.mark.parametrize("in_batches", [False, True])
@pytest.mark.parametrize("primary", [0, 1])
def test_every_second_and_every_lost_node_is_accounted_for(primary, in_batches, monkeypatch):
    if not in_batches:
        job_by_job(monkeypatch)
    program = cm.Program(Y=cm.iterate(lambda x: cm.tanh(x @ X), cm.asarray(X), 6).state)
    calm = SimulatedCluster(primary, 3)
    cm.run(program, calm, tile=4)
    for seed in range(2):
        at = calm.events * (seed + 1) // 3
        faults = {at: [Fault("kill", "t0"), Fault("kill", "t1")], at + 9: [Fault("join", "t7")]}
        cluster = SimulatedCluster(primary, 3, seed=seed, faults=faults)
        result = cm.run(program, cluster, tile=4)
        timeline, stats = result._record.timeline, result.stats
        assert accounted_seconds(timeline) == pytest.approx(cluster.now()) == timeline.seconds
        assert sum(loss.hits for loss in timeline.losses) == stats["hits"] > 0
        assert sum(loss.nodes for loss in timeline.losses) == 2
        assert sum(loss.tiles_recomputed for loss in timeline.losses) == stats["tiles_recomputed"]
        assert timeline.node_counts[0] == (0, primary, 3, 0)
        assert timeline.node_counts[-1].total == len(cluster.nodes)
        redone_seconds = timeline.busy_seconds(Activity.RECOVERY, Activity.BATCH)
        assert redone_seconds > 0 or not stats["tiles_recomputed"]


def test_jobs_and_syncs_take_as_long_as_the_statistics_say(monkeypatch):
    job_by_job(monkeypatch)
    program, plan = chain(syncs=[3])
    result = cm.run(program, SimulatedCluster(1, 2), plan=plan)
    spans = result._record.timeline.spans
    jobs = {lane.jobs[0]: each for lane, (each, *_) in spans.items() if lane.jobs}
    assert [jobs[job["job"]].busy_seconds for job in result.stats["job_times"]] == pytest.approx(
        [job["seconds"] for job in result.stats["job_times"]], abs=1e-5
    )
    sync = spans[Activity.SYNC, range(0)][0]
    assert (sync.start, sync.stop) == (jobs[3].stop, jobs[4].start)


def test_the_expected_finish_is_near_the_real_one(monkeypatch):
    job_by_job(monkeypatch)
    observe, guesses = Monitor.observe, []

    def observe_and_guess(monitor, coordinator, now):
        observe(monitor, coordinator, now)
        if 0.3 < coordinator.progress < 0.7:
            guesses.append(now + monitor.status().seconds_left)

    monkeypatch.setattr(Monitor, "observe", observe_and_guess)
    program, plan = chain(12)
    cm.run(program, cluster := SimulatedCluster(1, 2), plan=plan)
    assert len(guesses) > 10 and guesses == pytest.approx([cluster.now()] * len(guesses), rel=0.25)


def test_it_stays_bounded_and_keeps_its_totals_and_its_deepest_dip():
    timeline, rng, steps = Timeline(job_count=10_000), random.Random(0), 20_000
    for step in range(steps):
        timeline.add_span(Activity.JOB, 1 + step % 10_000, step, step + 0.25)
        timeline.add_node_count(NodeCount(step, 1, 0 if step == 777 else rng.randint(5, 999), 0))
        timeline.add_loss(step)
        timeline.losses[-1].nodes += 2
    assert len(timeline.spans) == limits.MAX_JOB_LANES
    assert max(map(len, timeline.spans.values())) <= limits.MAX_SPANS
    assert len(timeline.node_counts) <= limits.MAX_NODE_COUNTS
    assert len(timeline.losses) <= limits.MAX_LOSSES
    assert timeline.busy_seconds(Activity.JOB) == steps / 4
    assert sum(loss.hits + loss.nodes for loss in timeline.losses) == 3 * steps
    assert (777, 1, 0, 0) in timeline.node_counts
    times = [count.at for count in timeline.node_counts]
    assert times == sorted(times) and (times[0], times[-1]) == (0, steps - 1)
