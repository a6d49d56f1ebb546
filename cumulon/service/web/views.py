"""What users see of the records: jobs as JSON, and each one's share of its clusters' cost."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from cumulon.service.storage.tables import UNFINISHED, Attempt, Cluster, Job, User

MAX_FINISHED_SHOWN = 100


def recent_jobs(session: Session) -> list[Job]:
    """All unfinished jobs, and the newest of the others."""
    newest, is_open = select(Job).order_by(Job.id.desc()), Job.state.in_(UNFINISHED)
    finished = newest.where(~is_open).limit(MAX_FINISHED_SHOWN)
    return [*session.scalars(newest.where(is_open)), *session.scalars(finished)]


def describe_jobs(session: Session, jobs: Sequence[Job], now: float) -> list[dict[str, Any]]:
    numbers = [job.id for job in jobs]
    costs = Counter[int]()
    costs.update(dict(session.execute(_costs(Job.id, now).where(Job.id.in_(numbers))).all()))
    unsettled = select(Attempt.job_id).join(Cluster).where(~Cluster.has_ended)
    on_living_clusters = set(session.scalars(unsettled.where(Attempt.job_id.in_(numbers))))
    return [
        {
            "id": job.id,
            "name": job.name,
            "user": job.user.name,
            "priority": job.priority,
            "state": job.state,
            "submitted": iso_time(job.submitted),
            "promised_finish": iso_time(job.promised),
            "deadline": iso_time(job.deadline),
            "finished": iso_time(job.finished),
            "cost": float(costs[job.id]),
            "cost_is_final": job.state not in UNFINISHED and job.id not in on_living_clusters,
            "outputs": job.outputs,
            "warnings": job.warnings,
            "error": job.error,
        }
        for job in jobs
    ]


def costs_by_user(session: Session, now: float) -> dict[str, float]:
    return dict(session.execute(_costs(User.name, now)).all())


def users_on_living_clusters(session: Session) -> set[str]:
    """Their costs may still change."""
    names = select(User.name).distinct().join(Job).join(Attempt).join(Cluster)
    return set(session.scalars(names.where(~Cluster.has_ended)))


def iso_time(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def _costs(owner: Any, now: float) -> Select[Any, float]:
    """A cluster's cost, with its boots and idle time, is shared by the node-seconds used on it."""
    used = Attempt.nodes * (func.coalesce(Attempt.ended, now) - Attempt.started) + 1e-6
    totals = (
        select(Attempt.cluster_id, func.sum(used).label("used"))
        .group_by(Attempt.cluster_id)
        .subquery()
    )
    return (
        select(owner, func.sum(Cluster.cost * used / totals.c.used))
        .select_from(Attempt)
        .join(Cluster)
        .join(totals, totals.c.cluster_id == Attempt.cluster_id)
        .join(Job, Job.id == Attempt.job_id)
        .join(User)
        .group_by(owner)
    )
