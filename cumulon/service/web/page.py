"""The queue's web page. It escapes all that users wrote, and runs only its own script."""

import base64
import hashlib
import math
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from importlib import resources
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from cumulon.reports.html import html_template
from cumulon.service.storage.records import total_cost
from cumulon.service.storage.tables import UNFINISHED, Attempt, Cluster, Job, User
from cumulon.service.storage.users import may_cancel
from cumulon.service.web import views
from cumulon.tiles.io.locations import without_credentials
from cumulon.tiles.units import format_seconds

SHOWN_SECONDS, MAX_CLUSTERS = 86_400, 40
TICKS, LEAST_BAR_PERCENT = 3, 0.5

_SCRIPT = resources.files(__package__).joinpath("refresh.js").read_text(encoding="utf-8")
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{_SCRIPT_HASH}'; "
        "img-src data:; connect-src 'self'; form-action 'self'; base-uri 'none'"
    ),
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-store",
}


def render(
    session: Session, user: User, proof_for: Callable[[int], str], prices: str, now: float
) -> str:
    """`proof_for` gives what a form must send to cancel that job."""
    by_user = sorted(views.costs_by_user(session, now).items(), key=lambda pair: -pair[1])
    total, rows = total_cost(session), views.recent_jobs(session)
    jobs = [
        job
        | {
            "out": without_credentials(row.out),
            "late": _lateness(row, row.promised, now),
            "past_deadline": _lateness(row, row.deadline, now),
            "proof": proof_for(row.id) if may_cancel(user, row.user.name) else None,
        }
        for row, job in zip(rows, views.describe_jobs(session, rows, now), strict=True)
    ]
    living = select(Cluster.id).where(~Cluster.has_ended)
    return html_template("cumulon.service.web", "page").render(
        user=user.name,
        unfinished=[job for job in jobs if job["state"] in UNFINISHED],
        finished=[job for job in jobs if job["state"] not in UNFINISHED],
        most_finished=views.MAX_FINISHED_SHOWN,
        states=Counter(job["state"] for job in jobs),
        by_user=by_user,
        unsettled_users=views.users_on_living_clusters(session),
        living_clusters=len(session.scalars(living).all()),
        unused=max(total - sum(cost for _, cost in by_user), 0),
        total=total,
        prices=prices,
        now=views.iso_time(now),
        script=_SCRIPT,
        **_timeline(session, now),
    )


def render_refusal(status: int, message: str) -> str:
    return html_template("cumulon.service.web", "refusal").render(status=status, message=message)


def _lateness(job: Job, due: float | None, now: float) -> str | None:
    """By the whole seconds that the page shows. A job that was given up is never late."""
    if due is None or job.state not in ("done", *UNFINISHED):
        return None
    seconds = math.floor(job.finished or now) - math.floor(due)
    return format_seconds(seconds) if seconds > 0 else None


def _timeline(session: Session, now: float) -> dict[str, Any]:
    recent = select(Cluster).where(Cluster.seen > now - SHOWN_SECONDS).order_by(Cluster.id.desc())
    clusters = list(session.scalars(recent.limit(MAX_CLUSTERS)))[::-1]
    ends = {cluster.id: cluster.seen if cluster.has_ended else now for cluster in clusters}
    first = max(min((cluster.launched for cluster in clusters), default=now), now - SHOWN_SECONDS)
    seconds = max(max(ends.values(), default=now) - first, 1)

    def span(start: float, end: float) -> dict[str, float]:
        left, right = (100 * max(at - first, 0) / seconds for at in (start, end))
        width = max(min(right, 100) - left, LEAST_BAR_PERCENT)
        return {"left": round(min(left, 100 - width), 3), "width": round(width, 3)}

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
