"""The queue's database. A change here needs a migration. Times are seconds of the epoch."""

from typing import Any

from sqlalchemy import JSON, Double, ForeignKey, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

UNFINISHED = "queued", "running"


class Row(DeclarativeBase):
    type_annotation_map = {float: Double, dict[str, Any]: JSON}  # noqa: RUF012


class User(Row):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    token_hash: Mapped[str | None] = mapped_column(unique=True)
    """None once the user is removed. Their jobs and costs stay."""


class Job(Row):
    __tablename__ = "jobs"
    __table_args__ = (UniqueConstraint("user_id", "key"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"))
    key: Mapped[str]
    """The client's idempotency key: a request that is sent again gives the same job."""
    name: Mapped[str]
    priority: Mapped[str]
    state: Mapped[str] = mapped_column(index=True)
    graph: Mapped[dict[str, Any]] = mapped_column(deferred=True)
    estimates: Mapped[dict[str, Any]]
    """The estimated seconds for each number of nodes."""
    out: Mapped[str]
    format: Mapped[str | None]
    submitted: Mapped[float]
    deadline: Mapped[float | None]
    promised: Mapped[float]
    finished: Mapped[float | None]
    outputs: Mapped[dict[str, Any]] = mapped_column(default=dict)
    warnings: Mapped[list[str]] = mapped_column(JSON, default=list)
    error: Mapped[str | None]
    user: Mapped[User] = relationship(lazy="joined")


class Cluster(Row):
    __tablename__ = "clusters"
    id: Mapped[int] = mapped_column(primary_key=True)
    priority: Mapped[str]
    handle: Mapped[dict[str, Any]]
    """Identifies its machines, so that the next server can end them."""
    launched: Mapped[float]
    seen: Mapped[float]
    has_ended: Mapped[bool] = mapped_column(default=False, index=True)
    cost: Mapped[float] = mapped_column(default=0.0)
    hourly_cost: Mapped[float] = mapped_column(server_default="0")
    """An upper bound from `seen` on. It prices the time that a crashed server did not see."""


class OutputClaim(Row):
    __tablename__ = "output_claims"
    place: Mapped[str] = mapped_column(primary_key=True)
    """A hash of the output's path, with or without its extension."""
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"))
    """The last job that was to write there."""


class OutputVersion(Row):
    """A file as one of the user's jobs wrote it. Their later jobs may replace just that."""

    __tablename__ = "output_versions"
    version: Mapped[str] = mapped_column(primary_key=True)
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"), primary_key=True)


class Attempt(Row):
    __tablename__ = "attempts"
    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), index=True)
    cluster_id: Mapped[int] = mapped_column(ForeignKey("clusters.id"), index=True)
    nodes: Mapped[int]
    started: Mapped[float]
    ended: Mapped[float | None]
    outcome: Mapped[str | None]
    """A job's last state, or "interrupted"."""
    machine: Mapped[str]
    is_typical: Mapped[bool] = mapped_column(default=False)
    """It ran from its beginning to its end, with no hit, so the model may learn from it."""
