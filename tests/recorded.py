"""Puts a recorded database where a server will find it."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa
from alembic import command, config

from pissa_serve.service.records import database as databases

FIXTURES = Path(__file__).with_name("fixtures")


def facts(version):
    return json.loads((FIXTURES / f"v{version}/facts.json").read_text())


def load_records(settings, version, store=None, *statements):
    """With a `store`, as if the recording's had been there. The statements are then run on the dump."""
    dump = (FIXTURES / f"v{version}/pissa.sql").read_text("utf-8")
    settings.data_dir.mkdir(exist_ok=True)
    with closing(sqlite3.connect(settings.data_dir / "pissa.db")) as recorded:
        recorded.executescript(dump.replace(f"s3://pissa-v{version}/store", str(store)) if store else dump)
        recorded.executescript(";".join(statements))
    if settings.database_url is not None:
        _move_to_postgresql(settings, f"{version:04}")


def _move_to_postgresql(settings, revision):
    """The dump is SQLite's, so PostgreSQL gets that version's tables and a copy of each row."""
    source, target = sa.create_engine(f"sqlite:///{settings.data_dir}/pissa.db"), databases.Database(settings).engine
    options, tables = config.Config(), sa.MetaData()
    options.set_main_option("script_location", databases._MIGRATIONS)
    with source.connect() as reading, target.begin() as writing:
        options.attributes["connection"] = writing
        command.upgrade(options, revision)
        tables.reflect(reading, only=lambda name, _: name != "alembic_version")
        for table in tables.sorted_tables:
            for row in reading.execute(table.select()).mappings():
                writing.execute(table.insert().values({name: _as_stored(value) for name, value in row.items()}))
            if table.primary_key.columns.keys() == ["number"]:
                sequence = sa.func.pg_get_serial_sequence(table.name, "number")
                writing.execute(sa.select(sa.func.setval(sequence, sa.func.max(table.c.number))))
    source.dispose()
    target.dispose()
    (settings.data_dir / "pissa.db").unlink()


def _as_stored(value):
    if isinstance(value, datetime):
        return value.replace(tzinfo=UTC)
    return sa.null() if value is None else value  # a JSON column would take None for JSON's null
