"""The queue's one web page. It has no script, and escapes all that users wrote."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from cumulon.reports.html import html_template
from cumulon.service.storage.records import total_cost
from cumulon.service.storage.tables import Attempt, Cluster, Job
from cumulon.service.web import views

SHOWN_SECONDS, MAX_CLUSTERS = 86_400, 40
TICKS = 5


def render(session: Session, prices: str, now: float) -> str:
    by_user = sorted(views.costs_by_user(session, now).items(), key=lambda pair: -pair[1])
    total = total_cost(session)
    return html_template("cumulon.service.web", "page").render(
        jobs=views.describe_jobs(session, views.recent_jobs(session), now),
        by_user=by_user,
        unused=max(total - sum(cost for _, cost in by_user), 0),
        total=total,
        prices=prices,
        now=views.iso_time(now),
        **_timeline(session, now),
    )


def _timeline(session: Session, now: float) -> dict[str, Any]:
    recent = select(Cluster).where(Cluster.seen > now - SHOWN_SECONDS).order_by(Cluster.id.desc())
    clusters = list(session.scalars(recent.limit(MAX_CLUSTERS)))[::-1]
    ends = {cluster.id: cluster.seen if cluster.has_ended else now for cluster in clusters}
    first = max(min((cluster.launched for cluster in clusters), default=now), now - SHOWN_SECONDS)
    seconds = max(max(ends.values(), default=now) - first, 1)

    def span(start: float, end: float) -> dict[str, float]:
        left, right = (100 * max(at - first, 0) / seconds for at in (start, end))
        return {"left": round(left, 3), "width": round(max(right - left, 0.2), 3)}

    rows: dict[int, dict[str, Any]] = {
        c.id: {"cluster": c, "lanes": [], "bars": []} | span(c.launched, ends[c.id])
        for c in clusters
    }
    attempts = select(Attempt, Job.name).join(Job).where(Attempt.cluster_id.in_(rows))
    for attempt, name in session.execute(attempts.order_by(Attempt.started)):
        row, end = rows[attempt.cluster_id], attempt.ended or now
        lanes = row["lanes"]
        lane = next((at for at, free in enumerate(lanes) if free <= attempt.started), len(lanes))
        lanes[lane : lane + 1] = [end]
        row["bars"].append(
            {"attempt": attempt, "name": name, "lane": lane} | span(attempt.started, end)
        )
    times = (datetime.fromtimestamp(first + seconds * at / (TICKS - 1), UTC) for at in range(TICKS))
    return {"rows": list(rows.values()), "ticks": [f"{time:%H:%M:%S}" for time in times]}
