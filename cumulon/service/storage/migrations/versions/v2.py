"""Each output's owner, and each cluster's cost for an hour."""

import sqlalchemy as sa
from alembic import op

from cumulon.service.storage.output_claims import keys_of, real_paths

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column(
        "clusters", sa.Column("hourly_cost", sa.Double, nullable=False, server_default="0")
    )
    claims = op.create_table(
        "output_claims",
        sa.Column("place", sa.String, primary_key=True),
        sa.Column("job_id", sa.Integer, sa.ForeignKey("jobs.id"), nullable=False),
    )
    done = sa.text("SELECT id, outputs FROM jobs WHERE state = 'done' ORDER BY finished")
    # An output belongs to the last job that wrote it.
    writers = {
        key: job
        for job, outputs in op.get_bind().execute(done.columns(id=sa.Integer, outputs=sa.JSON))
        for file in outputs.values()
        for path in real_paths(file)
        for key in keys_of(path)
    }
    op.bulk_insert(claims, [{"place": place, "job_id": job} for place, job in writers.items()])
