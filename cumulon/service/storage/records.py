"""Reads and writes the queue's jobs, clusters and attempts. Each method is one transaction."""

import math
import threading
from collections.abc import Iterable
from typing import Any

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from cumulon.service.scheduling.duration_model import MAX_RUNS
from cumulon.service.scheduling.estimates import Estimate
from cumulon.service.storage.database import Sessions
from cumulon.service.storage.output_claims import OutputFile, claim
from cumulon.service.storage.tables import UNFINISHED, Attempt, Cluster, Job, OutputVersion
from cumulon.tiles.units import SECONDS_PER_HOUR

INTERRUPTED = "interrupted"
MAX_ERROR_LENGTH = 2000


class Records:
    def __init__(self, sessions: Sessions) -> None:
        self.sessions, self._claiming = sessions, threading.Lock()

    def job(self, row_id: int) -> Job | None:
        with self.sessions() as session:
            return session.get(Job, row_id)

    def job_by_key(self, user: int, key: str) -> Job | None:
        with self.sessions() as session:
            return session.scalar(select(Job).filter_by(user_id=user, key=key))

    def graph_of(self, job: int) -> dict[str, Any]:
        with self.sessions() as session:
            return session.get_one(Job, job).graph

    def unfinished_count(self, user: int) -> int:
        with self.sessions() as session:
            own = select(func.count(Job.id)).where(Job.user_id == user, Job.state.in_(UNFINISHED))
            return session.scalar(own) or 0

    def add_job(self, job: Job, output_files: list[OutputFile]) -> None:
        with self._claiming, self.sessions.begin() as session:
            session.add(job)
            session.flush()
            session.refresh(job, ["user"])
            claim(session, output_files, job)

    def claim_outputs(self, job: Job, output_files: list[OutputFile]) -> None:
        with self._claiming, self.sessions.begin() as session:
            claim(session, output_files, job)

    def add_versions(self, user: int, versions: Iterable[str | None]) -> None:
        with self._claiming, self.sessions.begin() as session:
            for version in set(filter(None, versions)):
                session.merge(OutputVersion(version=version, user_id=user))

    def has_written(self, user: int, version: str | None) -> bool:
        with self.sessions() as session:
            return bool(version and session.get(OutputVersion, (version, user)))

    def hold(self, job: int, cause: str) -> None:
        """Records why a job cannot start. It stays queued for the next server."""
        with self.sessions.begin() as session:
            _update_unfinished(session, job, error=cause)

    def total_cost(self) -> float:
        with self.sessions() as session:
            return total_cost(session)

    def add_cluster(self, priority: str, handle: dict[str, Any], now: float, **values: Any) -> int:
        cluster = Cluster(priority=priority, handle=handle, launched=now, seen=now, **values)
        with self.sessions.begin() as session:
            session.add(cluster)
        return cluster.id

    def charge_unseen_time(self, row_id: int, now: float, max_seconds: float = math.inf) -> None:
        """Charges a cluster for the time since its server died."""
        with self.sessions.begin() as session:
            cluster = session.get_one(Cluster, row_id)
            seconds = min(max(now - cluster.seen, 0), max_seconds)
            cluster.seen += seconds
            cluster.cost += cluster.hourly_cost * seconds / SECONDS_PER_HOUR

    def update_cluster(self, row_id: int, **values: Any) -> None:
        with self.sessions.begin() as session:
            session.execute(update(Cluster).filter_by(id=row_id).values(values))

    def begin_attempt(self, attempt: Attempt) -> None:
        with self.sessions.begin() as session:
            session.add(attempt)
            _update_unfinished(session, attempt.job_id, state="running")

    def end_attempt(self, attempt: Attempt, now: float, outcome: str, **results: Any) -> None:
        with self.sessions.begin() as session:
            if outcome == INTERRUPTED:
                is_updated = _update_unfinished(session, attempt.job_id, state="queued")
            else:
                is_updated = _finish(session, attempt.job_id, now, outcome, **results)
            if not is_updated:
                outcome = session.get_one(Job, attempt.job_id).state
            attempt.ended, attempt.outcome = now, outcome
            session.merge(attempt)

    def finish(self, job: int, now: float, state: str, **results: Any) -> bool:
        """Returns False if the job had finished already."""
        with self.sessions.begin() as session:
            return _finish(session, job, now, state, **results)

    def recover(self) -> tuple[list[Job], list[Cluster]]:
        """Queues the last server's unfinished jobs again. Returns them and its open clusters."""
        with self.sessions.begin() as session:
            for attempt in session.scalars(select(Attempt).filter_by(ended=None)):
                seen = session.get_one(Cluster, attempt.cluster_id).seen
                attempt.ended, attempt.outcome = max(seen, attempt.started), INTERRUPTED
            unfinished = update(Job).where(Job.state.in_(UNFINISHED))
            session.execute(unfinished.values(state="queued", error=None))
            jobs = session.scalars(select(Job).filter_by(state="queued").order_by(Job.id))
            return list(jobs), list(session.scalars(select(Cluster).filter_by(has_ended=False)))

    def typical_runs(self, machine: str) -> list[tuple[Estimate, float]]:
        """The estimates and real seconds of recent undisturbed runs, oldest first."""
        query = select(Job.estimates, Attempt.nodes, Attempt.ended - Attempt.started).join(Attempt)
        query = query.where(Attempt.is_typical, Attempt.machine == machine)
        with self.sessions() as session:
            rows = session.execute(query.order_by(Attempt.id.desc()).limit(MAX_RUNS)).all()
        return [
            (estimates[str(nodes)], seconds or 1e-3) for estimates, nodes, seconds in rows[::-1]
        ]


def total_cost(session: Session) -> float:
    return session.scalar(select(func.sum(Cluster.cost))) or 0.0


def _finish(session: Session, job: int, now: float, state: str, **results: Any) -> bool:
    if error := results.get("error"):
        # PostgreSQL takes no NUL, and no database a lone surrogate.
        results["error"] = (
            error.replace("\0", "").encode(errors="replace").decode()[:MAX_ERROR_LENGTH]
        )
    results.setdefault("error", None)
    # The graph may hold megabytes of inputs.
    return _update_unfinished(session, job, state=state, finished=now, graph={}, **results)


def _update_unfinished(session: Session, job: int, **values: Any) -> bool:
    """Returns False, and changes nothing, if the job has finished."""
    statement = update(Job).where(Job.id == job, Job.state.in_(UNFINISHED)).values(values)
    return session.scalar(statement.returning(Job.id)) is not None
