"""Users, jobs, clusters and attempts."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def _table(name: str, *columns: Any) -> None:
    op.create_table(name, sa.Column("id", sa.Integer, primary_key=True), *columns)


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def _link(name: str, table: str) -> sa.Column[Any]:
    return sa.Column(name, sa.Integer, sa.ForeignKey(f"{table}.id"), nullable=False)


def upgrade() -> None:
    _table(
        "users",
        sa.Column("name", sa.String, nullable=False, unique=True),
        sa.Column("token_hash", sa.String, unique=True),
    )
    _table(
        "jobs",
        _link("user_id", "users"),
        *_required(sa.String, "key", "name", "priority", "state", "out"),
        *_required(sa.JSON, "graph", "estimates", "outputs", "warnings"),
        *_required(sa.Double, "submitted", "promised"),
        *_optional(sa.Double, "deadline", "finished"),
        *_optional(sa.String, "format", "error"),
        sa.UniqueConstraint("user_id", "key"),
    )
    _table(
        "clusters",
        *_required(sa.String, "priority"),
        *_required(sa.JSON, "handle"),
        *_required(sa.Double, "launched", "seen", "cost"),
        *_required(sa.Boolean, "has_ended"),
    )
    _table(
        "attempts",
        _link("job_id", "jobs"),
        _link("cluster_id", "clusters"),
        *_required(sa.Integer, "nodes"),
        *_required(sa.Double, "started"),
        *_optional(sa.Double, "ended"),
        *_optional(sa.String, "outcome"),
        *_required(sa.String, "machine"),
        *_required(sa.Boolean, "is_typical"),
    )
    indexed = {"jobs": ["state"], "clusters": ["has_ended"], "attempts": ["job_id", "cluster_id"]}
    for table, columns in indexed.items():
        for column in columns:
            op.create_index(f"ix_{table}_{column}", table, [column])
