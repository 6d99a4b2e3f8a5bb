"""All the tables together. Each enters the metadata when its module is imported."""

from pissa_serve.service.records import tables, team_tables, tinker_tables  # noqa: F401

METADATA = tables.Base.metadata
