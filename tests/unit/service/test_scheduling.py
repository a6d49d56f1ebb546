"""The static schedules, the queue's scheduler and the duration model, with no cluster."""

from dataclasses import replace

import numpy as np
import pytest

import cumulon as cm
from cumulon.service.scheduling.cluster_state import QueuedJob
from cumulon.service.scheduling.config import Config
from cumulon.service.scheduling.duration_model import DurationModel
from cumulon.service.scheduling.scheduler import (
    AddNodes,
    DeadlineError,
    EndCluster,
    RemoveNodes,
    Scheduler,
    StartJob,
)
from cumulon.service.scheduling.static import SCHEDULES

CONFIG = Config.usual(boot_seconds=60, max_nodes=4, max_clusters=2)
SLACK = CONFIG.heartbeat_seconds


@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.parametrize("seed", range(10))
def test_nodes_are_held_at_the_first_time_that_enough_are_free(kind, seed):
    rng = np.random.default_rng(seed)
    free_from = rng.choice([0, 0, 5], 7)
    schedule, busy = SCHEDULES[kind]([1] * 7, free_from), np.arange(400) < free_from[:, None]
    for count, seconds in rng.integers(1, [8, 12], (25, 2)).tolist():
        nodes, start = schedule.hold(count, seconds, 2)
        free = [(~busy[:, at : at + seconds].any(axis=1)).sum() for at in range(2, 380)]
        assert (start, len(set(nodes))) == (2 + np.argmax(np.array(free) >= count), count)
        assert not busy[nodes, int(start) : int(start) + seconds].any()
        busy[nodes, int(start) : int(start) + seconds] = True


def queued_job(job, priority="normal", seconds=100):
    return QueuedJob(job, priority, {1: seconds, 2: seconds / 2, 4: seconds / 4}, margin=1)


def boot(scheduler, now):
    """Launches at `now`, and returns what starts when the nodes are up."""
    grows = scheduler.advance(now)
    for grow in grows:
        names = [f"{grow.request_id}.{n}" for n in range(grow.nodes)]
        scheduler.nodes_arrived(grow.cluster_id, grow.request_id, names, now + 60)
    return grows, scheduler.advance(now + 60)


def test_a_cluster_starts_at_its_timeout_or_when_packed_and_the_top_priority_shares_none():
    low = replace(CONFIG.low, limit=250, timeout_seconds=500)
    scheduler = Scheduler(replace(CONFIG, low=low, normal=replace(CONFIG.normal, limit=2)))
    assert scheduler.submit(queued_job(1), 0) == 20 + 60 + 100 + SLACK
    assert scheduler.advance(19) == []
    scheduler.submit(queued_job(2), 19)
    assert list(map(type, scheduler.advance(19))) == [AddNodes]
    for job, priority in enumerate(["normal", "low", "low", "low", "high", "high"], 3):
        scheduler.submit(queued_job(job, priority), 19)
    packed = [[each.id for each in cluster.jobs] for cluster in scheduler.clusters.values()]
    assert packed == [[1, 2], [3], [4, 5], [6], [7], [8]]
    assert [len(scheduler.advance(now)) for now in (19, 39, 518, 519)] == [2, 1, 0, 2]


def test_a_deadline_gets_haste_and_nodes_or_is_refused():
    scheduler = Scheduler(CONFIG)
    with pytest.raises(DeadlineError, match="soonest that can be promised is in 88 s"):
        scheduler.submit(queued_job(1, "low"), 0, deadline=80)
    assert not scheduler.clusters
    assert scheduler.submit(queued_job(2, "low"), 0, deadline=90) == 60 + 25 + SLACK
    (grow,), (start,) = boot(scheduler, 0)
    assert (grow.nodes, len(start.nodes)) == (4, 4)


def test_a_job_that_ends_early_lets_the_next_start_and_an_idle_cluster_shrinks_and_ends():
    scheduler = Scheduler(replace(CONFIG, max_nodes=2))
    for job in (1, 2, 3):
        scheduler.submit(QueuedJob(job, "normal", {1: 100}, 1), 0)
    _, (first, second) = boot(scheduler, 20)
    scheduler.remove(second.job_id)
    assert scheduler.advance(90) == [StartJob(first.cluster_id, 3, second.nodes)]
    scheduler.remove(1)
    scheduler.remove(3)
    assert scheduler.advance(100) == [RemoveNodes(first.cluster_id, second.nodes)]
    assert scheduler.advance(100 + CONFIG.idle_seconds) == [EndCluster(first.cluster_id)]


def test_after_a_hit_the_job_is_scheduled_again_and_its_node_replaced():
    scheduler = Scheduler(CONFIG)
    scheduler.submit(queued_job(1), 0)
    _, (start,) = boot(scheduler, 20)
    scheduler.heartbeat(start.cluster_id, [], 90)
    scheduler.job_interrupted(1, 90)
    (grow,), (again,) = boot(scheduler, 90)
    assert (grow.cluster_id, again.job_id) == (start.cluster_id, 1)
    scheduler.cluster_lost(start.cluster_id, 160)
    assert scheduler.advance(160) == []
    scheduler.job_interrupted(1, 160)
    assert boot(scheduler, 180)[1][0].cluster_id != start.cluster_id


def test_a_long_job_leaves_nodes_of_its_bands_only_cluster_to_short_ones():
    scheduler = Scheduler(Config.usual(boot_seconds=60, max_nodes=4, max_clusters=1))
    scheduler.submit(queued_job(1, seconds=50_000), 0)
    assert scheduler.submit(queued_job(2), 0) < 200


def always_three(load):
    return 3


def test_the_autoscaler_and_the_bands_are_the_operators(tmp_path):
    path = tmp_path / "q.toml"
    path.write_text(
        f'\ufeffAutoscaler = "{__name__}:always_three"\r\n[Normal]\r\ntimeout-seconds = "0"'
    )
    scheduler = Scheduler(CONFIG.overridden_by(path))
    scheduler.submit(queued_job(1), 0)
    assert scheduler.advance(0)[0].nodes == 3
    for text, message in [
        ("[normal]\nsize = 1", "unknown key 'size'"),
        ("max_nodes = 0", "max_nodes"),
        ('autoscaler = "magic"', "module:function"),
    ]:
        path.write_text(text)
        with pytest.raises(cm.CumulonError, match=message):
            Scheduler(CONFIG.overridden_by(path))


def test_the_model_learns_each_parts_factor_in_spite_of_disturbed_runs():
    rng, model = np.random.default_rng(0), DurationModel()
    factors = {"products": 3.0, "elements": 0.7, "start": 8.0}
    estimates = [dict(zip(factors, rng.lognormal(0, 1, 3), strict=True)) for _ in range(60)]
    truth = [sum(factors[name] * part for name, part in each.items()) for each in estimates]
    noise = rng.lognormal(0, 0.03, 60) * np.where(np.arange(60) % 10, 1, 3)
    model.learn(*zip(estimates[:40], (truth * noise)[:40], strict=True))
    np.testing.assert_allclose(list(map(model.seconds, estimates[40:])), truth[40:], rtol=0.1)
    assert 2 < model.margin <= 3
