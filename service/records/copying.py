"""Copies all records from one database to another with the same schema, of either kind."""

from collections.abc import Iterator, Sequence

from sqlalchemy import Connection, LargeBinary, RowMapping, Table, func, inspect, literal, select, table, true

from pissa_serve.service.records.database import Database
from pissa_serve.service.records.schema import METADATA

BATCH_ROWS, SMALL_BYTES = 1000, 2**16
_PASSING = ("holds", "probes")


def copy_records(source: Database, target: Database) -> None:
    """As they are at one moment, and all or nothing."""
    with source.engine.connect() as reading, target.connection() as writing:
        if source.is_sqlite:
            reading.exec_driver_sql("BEGIN")  # its driver would begin one only for a write
        else:
            reading.execution_options(isolation_level="REPEATABLE READ")
        for each in METADATA.sorted_tables:
            for rows in () if each.name in _PASSING else _batches(reading, each):
                writing.execute(each.insert(), [dict(row) for row in rows])
            if each.autoincrement_column is not None and not target.is_sqlite:
                counter = func.pg_get_serial_sequence(each.name, each.autoincrement_column.name)
                writing.execute(select(func.setval(counter, func.max(each.autoincrement_column))))


def is_empty(database: Database) -> bool:
    """Whatever its schema's version."""
    with database.connection() as connection:
        names = set(inspect(connection).get_table_names()) & METADATA.tables.keys()
        return not any(connection.scalar(select(true()).select_from(table(name)).limit(1)) for name in names)


def _batches(connection: Connection, each: Table) -> Iterator[Sequence[RowMapping]]:
    """A large row goes alone, since a batch may take hundreds of megabytes."""
    blobs = (func.coalesce(func.length(column), 0) for column in each.columns if isinstance(column.type, LargeBinary))
    size = sum(blobs, literal(0))
    for rule, count in ((size <= SMALL_BYTES, BATCH_ROWS), (size > SMALL_BYTES, 1)):
        yield from (
            connection.execute(each.select().where(rule).execution_options(yield_per=count)).mappings().partitions()
        )
