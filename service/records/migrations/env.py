"""Alembic runs this file, on the connection that `Database.migrate` hands it."""

from alembic import context

from pissa_serve.service.records.team_tables import ShareRow  # noqa: F401
from pissa_serve.service.records.tinker_tables import SessionRow  # with these two, the metadata has every table

context.configure(
    connection=context.config.attributes["connection"], target_metadata=SessionRow.metadata, render_as_batch=True
)
with context.begin_transaction():
    context.run_migrations()
