"""What the queue writes down. Each method is one transaction, which a crash cannot halve."""

import math
import threading
from typing import Any

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from cumulon.service.scheduling.duration_model import MAX_RUNS
from cumulon.service.scheduling.estimates import Estimate
from cumulon.service.storage.database import Sessions
from cumulon.service.storage.output_claims import Place, claim
from cumulon.service.storage.tables import UNFINISHED, Attempt, Cluster, Job
from cumulon.tiles.units import SECONDS_PER_HOUR

INTERRUPTED = "interrupted"
MAX_ERROR_LENGTH = 2000


class Records:
    def __init__(self, sessions: Sessions) -> None:
        self.sessions, self._claiming = sessions, threading.Lock()

    def job(self, number: int) -> Job | None:
        with self.sessions() as session:
            return session.get(Job, number)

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

    def add_job(self, job: Job, places: list[Place]) -> None:
        with self._claiming, self.sessions.begin() as session:
            session.add(job)
            session.flush()
            session.refresh(job, ["user"])
            claim(session, places, job)

    def claim_outputs(self, job: Job, places: list[Place]) -> None:
        with self._claiming, self.sessions.begin() as session:
            claim(session, places, job)

    def hold(self, job: int, cause: str) -> None:
        """It stays queued, for the next server."""
        with self.sessions.begin() as session:
            _move(session, job, error=cause)

    def total_cost(self) -> float:
        with self.sessions() as session:
            return total_cost(session)

    def add_cluster(self, priority: str, handle: dict[str, Any], now: float, **values: Any) -> int:
        cluster = Cluster(priority=priority, handle=handle, launched=now, seen=now, **values)
        with self.sessions.begin() as session:
            session.add(cluster)
        return cluster.id

    def charge_unseen_time(self, number: int, now: float, most_seconds: float = math.inf) -> None:
        """Of a cluster whose server has died."""
        with self.sessions.begin() as session:
            cluster = session.get_one(Cluster, number)
            seconds = min(max(now - cluster.seen, 0), most_seconds)
            cluster.seen += seconds
            cluster.cost += cluster.hourly_cost * seconds / SECONDS_PER_HOUR

    def note_cluster(self, number: int, **values: Any) -> None:
        with self.sessions.begin() as session:
            session.execute(update(Cluster).filter_by(id=number).values(values))

    def begin_attempt(self, attempt: Attempt) -> None:
        with self.sessions.begin() as session:
            session.add(attempt)
            _move(session, attempt.job_id, state="running")

    def end_attempt(self, attempt: Attempt, now: float, outcome: str, **results: Any) -> None:
        with self.sessions.begin() as session:
            if outcome == INTERRUPTED:
                is_moved = _move(session, attempt.job_id, state="queued")
            else:
                is_moved = _finish(session, attempt.job_id, now, outcome, **results)
            if not is_moved:
                outcome = session.get_one(Job, attempt.job_id).state
            attempt.ended, attempt.outcome = now, outcome
            session.merge(attempt)

    def finish(self, job: int, now: float, state: str, **results: Any) -> bool:
        """False if it had finished already."""
        with self.sessions.begin() as session:
            return _finish(session, job, now, state, **results)

    def recover(self) -> tuple[list[Job], list[Cluster]]:
        """What the last server left: its jobs, which are queued again, and its clusters."""
        with self.sessions.begin() as session:
            for attempt in session.scalars(select(Attempt).filter_by(ended=None)):
                seen = session.get_one(Cluster, attempt.cluster_id).seen
                attempt.ended, attempt.outcome = max(seen, attempt.started), INTERRUPTED
            unfinished = update(Job).where(Job.state.in_(UNFINISHED))
            session.execute(unfinished.values(state="queued", error=None))
            jobs = session.scalars(select(Job).filter_by(state="queued").order_by(Job.id))
            return list(jobs), list(session.scalars(select(Cluster).filter_by(has_ended=False)))

    def typical_runs(self, machine: str) -> list[tuple[Estimate, float]]:
        """Oldest first."""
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
    return _move(session, job, state=state, finished=now, graph={}, **results)


def _move(session: Session, job: int, **values: Any) -> bool:
    """A finished job never changes again."""
    moving = update(Job).where(Job.id == job, Job.state.in_(UNFINISHED)).values(values)
    return session.scalar(moving.returning(Job.id)) is not None
