"""Translates a `forward_backward` body into datums and a loss, and the result back."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from pissa_serve.clients.errors import InvalidRequestError, TooLargeError
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.schemas.training import Datum, Loss, LossName, PassResult
from pissa_serve.service.http.tinker.messages import decode, encode
from pissa_serve.service.http.tinker.tensors import FLOAT32, INT32, INT64, pack, read_tensor, unpack

MAX_DATUMS = 2**14
MAX_TARGETS = 2**21
MAX_CHUNKS = 2**17
"""All three are for one request. The SDK splits a call into requests far below them."""

_SETTINGS = {"clip_low_threshold": "clip_low", "clip_high_threshold": "clip_high", "beta": "beta"}
_INPUTS = {"target_tokens": "targets", "weights": "weights", "logprobs": "logprobs", "advantages": "advantages"}


@dataclass(frozen=True)
class Pass:
    """A datum with K targets at each position becomes K datums, whose losses add up to the same sum."""

    data: list[Datum]
    loss: Loss
    columns: list[int]
    """For each of Tinker's datums its K, or 0 where its targets are a vector."""


def read_pass(request: Any) -> Pass:
    data: list[Datum] = []
    loss, columns = _loss(request), []
    targets_left, chunks_left = MAX_TARGETS, MAX_CHUNKS
    _check_count(len(request.data))
    for index, encoded in enumerate(request.data):
        try:
            datum = decode("Datum", encoded)
            if (chunks_left := chunks_left - len(datum.chunks)) < 0:
                raise TooLargeError(f"A request may have {MAX_CHUNKS:,} chunks.")
            tokens, inputs = _tokens(datum), _inputs(datum, targets_left)
            targets = inputs["targets"]
            targets_left -= targets.size
            columns.append(targets.shape[1] if targets.ndim == 2 else 0)
            _check_count(len(data) + (columns[-1] or 1))
            for column in range(columns[-1] or 1):
                values = {name: array[:, column] if array.ndim == 2 else array for name, array in inputs.items()}
                data.append(validated(Datum, {"tokens": tokens, **values}))
        except (InvalidRequestError, TooLargeError) as error:
            raise type(error)(f"Datum {index}: {error}") from None
    return Pass(data, loss, columns)


def write_pass(result: PassResult, columns: Sequence[int]) -> bytes:
    rows, records = iter(result.logprobs), []
    for width, group in itertools.groupby(columns):
        pieces = [pack(np.transpose([next(rows) for _ in range(width or 1)]), FLOAT32) for _ in group]
        batch = {
            "data": b"".join(pieces),
            "offsets": pack([0, *itertools.accumulate(map(len, pieces))], INT64),
            "dtype": FLOAT32,
            "trailing_shape": [width] if width else [],
        }
        records.append({"fields": [{"key": "logprobs", "value": batch}], "num_datums": len(pieces)})
    metrics = [{"key": "loss:sum", "value": result.loss}]
    return encode("PassOutput", output_type="ArrayRecord", records=records, metrics=metrics)


def _check_count(datums: int) -> None:
    if datums > MAX_DATUMS:
        raise TooLargeError(f"A request may have {MAX_DATUMS:,} datums. Each column of 2-D targets counts as one.")


def _loss(request: Any) -> Loss:
    if request.loss_fn not in (names := get_args(LossName)):
        raise InvalidRequestError(f"The loss {request.loss_fn[:100]!r} is not supported. Use {', '.join(names)}.")
    if request.head_losses:
        raise InvalidRequestError("head_losses is not supported.")
    config = _entries("NumberEntry", request.numbers, _SETTINGS, "loss_fn_config")
    for key, encoded in _entries("Entry", request.config, _SETTINGS, "loss_fn_config").items():
        value = decode("ConfigValue", encoded)
        if value.text:
            raise InvalidRequestError(f"The loss's setting {key} must be a number.")
        config[key] = value.number
    return validated(Loss, {"name": request.loss_fn, **config})


def _tokens(datum: Any) -> Any:
    texts = []
    for encoded in datum.chunks:
        chunk = decode("Chunk", encoded)
        if others := {field.name for field, _ in chunk.ListFields()} - {"encoded_text"}:
            raise InvalidRequestError(f"Chunks of the type {min(others)} are not supported, only encoded_text.")
        texts.append(unpack(decode("Text", chunk.encoded_text).tokens, INT32))
    return np.concatenate(texts) if texts else []


def _inputs(datum: Any, max_elements: int) -> dict[str, Any]:
    """Provenance spans are left aside: they describe the data, and no supported loss depends on them."""
    if datum.head_loss_fn_inputs:
        raise InvalidRequestError("head_loss_fn_inputs is not supported.")
    entries = _entries("Entry", datum.inputs, _INPUTS, "loss_fn_inputs")
    inputs = {name: read_tensor(encoded, max_elements) for name, encoded in entries.items()}
    if "targets" not in inputs:
        raise InvalidRequestError("target_tokens is required.")
    for name, array in inputs.items():
        if array.shape != (expected := inputs["targets"].shape):
            raise InvalidRequestError(f"{name} has the shape {list(array.shape)}, and target_tokens {list(expected)}.")
    return inputs


def _entries(message: str, encoded: Sequence[bytes], names: dict[str, str], what: str) -> dict[str, Any]:
    """A protobuf map, under this project's names for its keys."""
    entries = {}
    for entry in (decode(message, each) for each in encoded):
        if entry.key not in names:
            raise InvalidRequestError(f"{entry.key[:100]!r} in {what} is not supported. Known: {', '.join(names)}.")
        if names[entry.key] in entries:
            raise InvalidRequestError(f"{what} has {entry.key} twice.")
        entries[names[entry.key]] = entry.value
    return entries
