"""Reads Parquet and Arrow files."""

import math
from collections.abc import Iterator
from typing import IO, Any

import pyarrow
from pyarrow import ipc, parquet

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.commands.train.reading.rows import Row, check_size

BATCH_ROWS = 256


def arrow_rows(file: str, stream: IO[bytes], is_parquet: bool) -> Iterator[Row]:
    count = size = 0
    try:
        batches = parquet.ParquetFile(stream).iter_batches(BATCH_ROWS) if is_parquet else ipc.open_stream(stream)
        for batch in batches:
            check_size(file, size := size + batch.nbytes)
            for values in batch.to_pylist(maps_as_pydicts="strict"):
                count += 1
                yield Row(file, f"row {count}", {name: _as_written(value) for name, value in values.items()})
    except (pyarrow.ArrowException, UnicodeError, KeyError) as error:
        raise InvalidRequestError(f"Cannot read {file} after row {count}: {error}") from None


def _as_written(value: Any) -> Any:
    """Arrow gives each object the keys of all others in its column, as nulls. A tool call would train them."""
    if isinstance(value, dict):
        return {str(key): _as_written(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_written(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
