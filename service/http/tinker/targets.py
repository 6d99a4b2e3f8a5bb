"""Translates `target_prompt_logprobs` into pairs of a position and a token, and their scores back into its layout."""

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
    """All that `write_targets` needs to know of the request."""
    return {
        "shape": tensor.shape,
        "asked": np.packbits(np.array(tensor.data) >= 0).tobytes().hex(),
        "size": len(tensor.data),
        "starts": tensor.sparse_crow_indices,
        "columns": tensor.sparse_col_indices,
    }


def write_targets(logprobs: Sequence[float], layout: dict[str, Any]) -> dict[str, Any]:
    asked = np.unpackbits(np.frombuffer(bytes.fromhex(layout["asked"]), np.uint8), count=layout["size"])
    values = np.zeros(layout["size"], np.float32)
    values[asked == 1] = logprobs
    tensor = {"dtype": FLOAT32, "shape": layout["shape"]}
    if layout["starts"] is None:
        return tensor | {"dense": values.tobytes()}
    indices = {"row_starts": pack(layout["starts"], INT64), "columns": pack(layout["columns"] or [], INT64)}
    return tensor | {"sparse_csr": {"values": values.tobytes(), **indices}}
