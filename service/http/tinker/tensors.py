"""Tinker's tensors: raw little-endian arrays, dense or in compressed sparse rows."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pissa_serve.clients.errors import InvalidRequestError, TooLargeError
from pissa_serve.service.http.tinker.messages import decode

FLOAT32, INT64, INT32 = 1, 2, 3
_DTYPES = {FLOAT32: "<f4", INT64: "<i8", INT32: "<i4"}


def unpack(raw: bytes, dtype: int) -> NDArray[Any]:
    if dtype not in _DTYPES:
        raise InvalidRequestError(f"The tensor type {dtype} is not supported. Send float32, int64 or int32.")
    if len(raw) % np.dtype(_DTYPES[dtype]).itemsize:
        raise InvalidRequestError("An array ends in the middle of a number.")
    return np.frombuffer(raw, _DTYPES[dtype])


def pack(values: Any, dtype: int) -> bytes:
    return np.asarray(values, _DTYPES[dtype]).tobytes()


def read_tensor(encoded: bytes, max_elements: int) -> NDArray[Any]:
    """A vector or matrix. The limit is checked first, since a few sparse bytes can describe any size."""
    tensor = decode("Tensor", encoded)
    if len(tensor.shape) > 2 or min(tensor.shape, default=1) < 1:
        raise InvalidRequestError(f"A tensor must be a vector or a matrix, and not empty: {tensor.shape[:8]}.")
    shape = tuple(tensor.shape) or unpack(tensor.dense, tensor.dtype).shape
    if math.prod(shape) > max_elements:
        raise TooLargeError(f"A tensor of the shape {list(shape)} exceeds the {max_elements:,} values left.")
    if tensor.sparse_csr:
        if tensor.dense or len(shape) != 2:
            raise InvalidRequestError("A sparse tensor must be a matrix, without dense values.")
        return _densified(decode("Csr", tensor.sparse_csr), tensor.dtype, *shape)
    values = unpack(tensor.dense, tensor.dtype)
    if values.size != math.prod(shape):
        raise InvalidRequestError(f"A tensor of the shape {list(shape)} has {values.size:,} values.")
    return values.reshape(shape)


def _densified(csr: Any, dtype: int, height: int, width: int) -> NDArray[Any]:
    values, starts, columns = unpack(csr.values, dtype), unpack(csr.row_starts, INT64), unpack(csr.columns, INT64)
    if not (
        len(starts) == height + 1
        and starts[0] == 0
        and starts[-1] == len(values) == len(columns)
        and (starts[:-1] <= starts[1:]).all()
        and ((columns >= 0) & (columns < width)).all()
    ):
        raise InvalidRequestError(f"A sparse tensor's indices do not fit its values and its shape {[height, width]}.")
    places = np.repeat(np.arange(height), np.diff(starts)) * width + columns
    if len(np.unique(places)) < len(places):
        raise InvalidRequestError("A sparse tensor gives the same entry twice.")
    dense = np.zeros(height * width, values.dtype)
    dense[places] = values
    return dense.reshape(height, width)
