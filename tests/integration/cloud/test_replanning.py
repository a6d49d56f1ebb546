"""A run on the mock cloud, whose nodes are far faster than its plan believes."""

import json
from dataclasses import replace

import numpy as np
import pytest

from cumulon.optimizer.catalog.aws import aws_offer
from cumulon.plans.provisioning import AvailabilityHazards, Provisioning
from cumulon.runtime.autoscale import speed_check
from tests.support.helpers import same_bits
from tests.support.settings import check_at_every_event, job_by_job


@pytest.mark.slow
def test_a_cloud_run_plans_again_and_saves_its_speed(aws, job, cli, monkeypatch):
    check_at_every_event(monkeypatch)
    job_by_job(monkeypatch)
    monkeypatch.setattr(speed_check, "MIN_SECONDS", 0)
    monkeypatch.setattr(speed_check, "MIN_TASK_SECONDS", 0)
    # Tasks this small spend about three quarters of their time waiting for tiles.
    monkeypatch.setattr(speed_check, "MIN_SHARE", 0.02)
    believed = replace(job.plan.profiles[0], flops_per_second=10.0, elements_per_second=10.0)
    market = Provisioning(AvailabilityHazards((0.0, 1.0), (0.1, 0.1), (1.0, 1.0)), 0.1, 0.05)
    replace(job.plan, profiles=(believed,), provisioning=market).save("plan.json")
    done = cli(*job.command, "--out", "out", "--yes", "--json")
    assert (done.status, aws.living) == (0, []), done.err
    assert same_bits(np.load("out/Y.npy"), job.expected)
    assert json.loads(done.out)["replans"][0]["slowdown"] < 0.1
    assert "so the rest was planned again" in " ".join(done.err.split())
    saved = aws_offer(None).machines[believed.name]
    assert saved.description.startswith("Measured on") and saved.elements_per_second > 1000
