"""NumPy arrays and torch tensors as a column's bytes, without importing either or making a Python number of a value."""

from collections.abc import Sequence
from typing import Any

from pissa_serve.clients.errors import InvalidRequestError

MAX_FLOAT32 = 3.4028234663852886e38


def read_lengths(lengths: Any) -> list[int]:
    values = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    if not isinstance(values, Sequence) or not all(type(value) is int and value > 0 for value in values):
        raise InvalidRequestError("lengths must hold one whole number above zero for each sequence.")
    return list(values)


def read_column(name: str, values: Any, lengths: list[int] | None, ids: bool) -> tuple[bytes, list[int]]:
    """The column, and the lengths of its sequences. `values` is flat, a matrix, or a list of rows."""
    whole = values if isinstance(values, list | tuple) else _as_numpy(name, values)
    if getattr(whole, "ndim", None) == 1:
        if lengths is not None and sum(lengths) != len(whole):
            raise InvalidRequestError(f"The lengths add up to {sum(lengths):,}, but there are {len(whole):,} {name}.")
        return _as_bytes(name, whole, ids), lengths or [len(whole)]
    rows = [_as_numpy(name, row) for row in whole]
    if any(row.ndim != 1 for row in rows):
        raise InvalidRequestError(f"{name} must be flat, or have one row for each sequence.")
    if lengths is not None:
        if len(rows) != len(lengths) or any(len(row) < length for row, length in zip(rows, lengths, strict=True)):
            raise InvalidRequestError(f"{name} must have a row for each of the lengths, and at least that long.")
        rows = [row[:length] for row, length in zip(rows, lengths, strict=True)]
    return b"".join(_as_bytes(name, row, ids) for row in rows), [len(row) for row in rows]


def _as_numpy(name: str, values: Any) -> Any:
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        values = (tensor.float() if tensor.is_floating_point() else tensor).numpy()  # NumPy has no bfloat16
    if not hasattr(values, "astype") or not values.ndim:
        raise InvalidRequestError(f"{name} must be a NumPy array, a torch tensor or a list of them. For lists: Datum.")
    return values


def _as_bytes(name: str, values: Any, ids: bool) -> bytes:
    """The range is checked here, since a cast would wrap around or overflow in silence."""
    if not len(values):
        raise InvalidRequestError(f"{name} has an empty sequence.")
    if values.dtype.kind not in ("iu" if ids else "biuf"):
        raise InvalidRequestError(f"{name} must hold {'integers' if ids else 'real numbers'}, not {values.dtype}.")
    low, high = float(values.min()), float(values.max())
    if ids and not 0 <= low <= high < 2**31:
        raise InvalidRequestError(f"{name} holds {low if low < 0 else high:.0f}, which is not a token id.")
    if not -MAX_FLOAT32 <= low <= high <= MAX_FLOAT32:
        raise InvalidRequestError(f"{name} holds a value that is not finite in float32.")
    column: bytes = values.astype("<i4" if ids else "<f4", copy=False).tobytes()
    return column
