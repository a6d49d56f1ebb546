"""Each output's owner, and each cluster's cost for an hour."""

from contextlib import suppress

import sqlalchemy as sa
from alembic import op

from cumulon.service.storage.output_claims import keys_of, real_paths
from cumulon.service.storage.output_versions import current_version, last_modified
from cumulon.tiles.errors import CumulonError

revision = "2"
down_revision = "1"

CLOCK_SKEW_SECONDS = 2.0


def upgrade() -> None:
    op.add_column(
        "clusters", sa.Column("hourly_cost", sa.Double, nullable=False, server_default="0")
    )
    claims = op.create_table(
        "output_claims",
        sa.Column("place", sa.String, primary_key=True),
        sa.Column("job_id", sa.Integer, sa.ForeignKey("jobs.id"), nullable=False),
    )
    versions = op.create_table(
        "output_versions",
        sa.Column("version", sa.String, primary_key=True),
        sa.Column("user_id", sa.Integer, sa.ForeignKey("users.id"), primary_key=True),
    )
    done = sa.text(
        "SELECT id, user_id, submitted, finished, outputs FROM jobs WHERE state = 'done' "
        "ORDER BY finished"
    )
    jobs = op.get_bind().execute(done.columns(outputs=sa.JSON)).all()
    # An output belongs to the last job that wrote it.
    writers = {
        key: job.id
        for job in jobs
        for file in job.outputs.values()
        for path in real_paths(file)
        for key in keys_of(path)
    }
    op.bulk_insert(claims, [{"place": place, "job_id": job} for place, job in writers.items()])
    # No versions were recorded, so a file is taken for the job's if it dates from the job's time.
    last_writers = {file: job for job in jobs for file in job.outputs.values()}
    written = {}
    for file, job in last_writers.items():
        with suppress(CumulonError):
            modified = last_modified(file) or 0
            if job.submitted - CLOCK_SKEW_SECONDS <= modified <= job.finished + CLOCK_SKEW_SECONDS:
                written[current_version(file)] = job.user_id
    op.bulk_insert(versions, [{"version": v, "user_id": user} for v, user in written.items()])
