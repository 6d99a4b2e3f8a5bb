"""Translates `target_prompt_logprobs` into pairs of a position and a token, and their scores back into its layout."""

import base64
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.http.tinker.bodies import TargetTensor
from pissa_serve.service.http.tinker.tensors import FLOAT32, INT64, pack


def read_targets(tensor: TargetTensor, prompt_tokens: int) -> list[tuple[int, int]]:
    (height, width), starts, columns = tensor.shape, tensor.sparse_crow_indices, tensor.sparse_col_indices
    if height != prompt_tokens - 1:
        raise InvalidRequestError(f"target_prompt_logprobs needs a row for each of {prompt_tokens - 1:,} positions.")
    if starts is None and columns is None:
        starts, columns = [row * width for row in range(height + 1)], [0] * len(tensor.data)
    counts = np.diff(starts or [0])
    whole = starts and len(counts) == height and starts[0] == 0 and starts[-1] == len(tensor.data) == len(columns or ())
    if not whole or (counts < 0).any() or not all(0 <= column < width for column in columns or ()):
        raise InvalidRequestError(f"The values of target_prompt_logprobs do not fit its shape {[height, width]}.")
    positions = np.arange(1, height + 1).repeat(counts).tolist()
    return [(position, token) for position, token in zip(positions, tensor.data, strict=True) if token >= 0]


def layout_of(tensor: TargetTensor) -> dict[str, Any]:
    """All that `write_targets` needs to know of the request. It is kept with that, so its arrays are compressed."""
    sparse = tensor.sparse_crow_indices is not None
    return {
        "shape": tensor.shape,
        "asked": _as_text((np.array(tensor.data) >= 0).tobytes()),
        "row_starts": _as_text(pack(tensor.sparse_crow_indices, INT64)) if sparse else None,
        "columns": _as_text(pack(tensor.sparse_col_indices or [], INT64)),
    }


def write_targets(logprobs: Sequence[float], layout: dict[str, Any]) -> dict[str, Any]:
    asked = np.frombuffer(_as_bytes(layout["asked"]), bool)
    values = np.zeros(len(asked), np.float32)
    values[asked] = logprobs
    tensor = {"dtype": FLOAT32, "shape": layout["shape"]}
    if layout["row_starts"] is None:
        return tensor | {"dense": values.tobytes()}
    indices = {name: _as_bytes(layout[name]) for name in ("row_starts", "columns")}
    return tensor | {"sparse_csr": {"values": values.tobytes(), **indices}}


def _as_text(array: bytes) -> str:
    return base64.b64encode(zlib.compress(array)).decode()


def _as_bytes(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))
