"""What a run's report needs besides its statistics. It holds no program and no data."""

import heapq
from datetime import datetime
from typing import Any, Literal, NamedTuple

from cumulon.plans.lowering.template import Template
from cumulon.plans.plan import Forecast
from cumulon.plans.resources import ClusterSize
from cumulon.reports.job_list import job_formula
from cumulon.runtime.scheduler.timeline import Timeline

MAX_LISTED_JOBS = 16

Venue = Literal["local", "attached", "replay", "rented"]


class JobRecord(NamedTuple):
    number: int
    formula: str
    origin: str
    predicted_seconds: float
    seconds: float


class RunRecord(NamedTuple):
    ended: datetime
    venue: Venue
    size: ClusterSize
    outputs: list[str]
    timeline: Timeline
    jobs: list[JobRecord]
    forecast: Forecast | None
    planned_size: ClusterSize | None
    """None without a plan."""
    is_as_planned: bool
    """Whether it had the plan's nodes, bid and store."""
    deadline_hours: float | None
    had_earlier_run: bool
    """On the same rented cluster, whose bill includes it."""
    replay_items: dict[str, float] | None


class Stop(NamedTuple):
    """Why a run did not finish, and what it left."""

    error: str | None
    """None if it was interrupted."""
    share_done: float | None
    """None if it had not begun."""
    kept: str
    """What was kept. It leads to `command`, if there is one."""
    command: str | None
    is_resumable: bool
    fate_of_nodes: str | None


def slowest_jobs(template: Template, job_times: list[dict[str, Any]]) -> list[JobRecord]:
    """In the program's order."""
    records = []
    for times in heapq.nlargest(MAX_LISTED_JOBS, job_times, key=lambda each: each["seconds"]):
        job = template.jobs[times["job"] - 1]
        output = template.matrices[job.output]
        formula = f"{output.name} = {job_formula(template, job)}"
        seconds = times["predicted_seconds"], times["seconds"]
        records.append(JobRecord(job.number, formula, output.origin, *seconds))
    return sorted(records)
