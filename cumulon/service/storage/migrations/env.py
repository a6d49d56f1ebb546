"""Alembic's entry point. `database` gives it the connection."""

from alembic import context

from cumulon.service.storage.tables import Row

context.configure(
    context.config.attributes["connection"], target_metadata=Row.metadata, render_as_batch=True
)
context.run_migrations()
