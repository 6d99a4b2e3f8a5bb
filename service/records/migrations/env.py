"""Alembic runs this file, on the connection that `Database.migrate` hands it."""

from alembic import context

from pissa_serve.service.records.schema import METADATA

context.configure(connection=context.config.attributes["connection"], target_metadata=METADATA, render_as_batch=True)
with context.begin_transaction():
    context.run_migrations()
