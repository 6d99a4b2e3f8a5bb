"""Translates a `forward_backward` body into columns and a loss, and the result back."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from pissa_serve.clients.errors import InvalidRequestError, TooLargeError
from pissa_serve.clients.schemas.columns import FLOAT_COLUMNS, ID_COLUMNS, Columns, Scores
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.schemas.training import MAX_SEQUENCE_TOKENS, Loss, LossName
from pissa_serve.service.http.tinker.messages import decode, encode
from pissa_serve.service.http.tinker.tensors import FLOAT32, INT32, INT64, pack, read_tensor, unpack

MAX_DATUMS = 2**14
MAX_TARGETS = 2**21
MAX_CHUNKS = 2**17
"""All three are for one request. The SDK splits a call into requests far below them."""

_SETTINGS = {"clip_low_threshold": "clip_low", "clip_high_threshold": "clip_high", "beta": "beta"}
_INPUTS = {"target_tokens": "targets", "weights": "weights", "logprobs": "logprobs", "advantages": "advantages"}
_MASK = "sequence_ratio_mask"
_LOSSES = [name for name in get_args(LossName) if name != "dpo"]
"""Tinker has no such loss, and its SDK could cut a call between the two datums of a pair."""


Arrays = dict[str, NDArray[Any]]
"""One sequence, by column."""


@dataclass(frozen=True)
class TinkerPass:
    """A datum with K targets at each position becomes K sequences, whose losses add up to the same sum.

    Their tokens are equal, so the base computes them once.
    """

    columns: Columns
    loss: Loss
    widths: list[int]
    """For each of Tinker's datums its K, or 0 where its targets are a vector."""


def read_pass(request: Any) -> TinkerPass:
    sequences: list[Arrays] = []
    loss, widths = _loss(request), []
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
            widths.append(targets.shape[1] if targets.ndim == 2 else 0)
            _check_count(len(sequences) + (widths[-1] or 1))
            _check_values(tokens, inputs, loss)
            inputs = _without_mask(inputs, loss)
            for k in range(widths[-1] or 1):
                values = {name: array[:, k] if array.ndim == 2 else array for name, array in inputs.items()}
                sequences.append({"tokens": tokens, **values})
        except (InvalidRequestError, TooLargeError) as error:
            raise type(error)(f"Datum {index}: {error}") from None
    return TinkerPass(_columns(sequences), loss, widths)


def write_pass(scores: Scores, widths: Sequence[int]) -> bytes:
    logprobs, offsets = unpack(scores.logprobs, FLOAT32), unpack(scores.offsets, INT32)
    # A datum's K sequences lie end to end, and Tinker wants K values at each position.
    firsts = offsets[[0, *itertools.accumulate(width or 1 for width in widths)]].tolist()
    spans, records = itertools.pairwise(firsts), []
    for width, group in itertools.groupby(widths):
        pieces = [logprobs[slice(*next(spans))].reshape(width or 1, -1).T.tobytes() for _ in group]
        batch = {
            "data": b"".join(pieces),
            "offsets": pack([0, *itertools.accumulate(map(len, pieces))], INT64),
            "dtype": FLOAT32,
            "trailing_shape": [width] if width else [],
        }
        records.append({"fields": [{"key": "logprobs", "value": batch}], "num_datums": len(pieces)})
    metrics = [{"key": "loss:sum", "value": scores.loss}]
    return encode("PassOutput", output_type="ArrayRecord", records=records, metrics=metrics)


def _check_count(datums: int) -> None:
    if datums > MAX_DATUMS:
        raise TooLargeError(f"A request may have {MAX_DATUMS:,} datums. Each column of 2-D targets counts as one.")


def _check_values(tokens: NDArray[Any], inputs: Arrays, loss: Loss) -> None:
    targets = inputs["targets"]
    if len(tokens) != len(targets):
        raise InvalidRequestError(f"There are {len(tokens)} tokens but {len(targets)} targets.")
    if not 0 < len(tokens) <= MAX_SEQUENCE_TOKENS:
        raise InvalidRequestError(f"It has {len(tokens):,} tokens, not 1 to {MAX_SEQUENCE_TOKENS:,}.")
    for name, array in inputs.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InvalidRequestError(f"Every value of {name} must be finite.")
    if targets.min() < 0 or targets.max() >= 2**31 or (targets.dtype.kind == "f" and (targets % 1).any()):
        raise InvalidRequestError("Every target must be a token's id: a whole number from 0.")
    for name in ("logprobs", "advantages"):
        if (name in inputs) == (loss.name == "cross_entropy"):
            raise InvalidRequestError(f"the loss {loss.name} {'does not use' if name in inputs else 'needs'} {name}.")


def _without_mask(inputs: Arrays, loss: Loss) -> Arrays:
    """Our gspo takes its ratio over the tokens that have a weight, and Tinker's over those of a mask."""
    if (_MASK in inputs) != (loss.name == "gspo"):
        raise InvalidRequestError(f"the loss {loss.name} {'does not use' if _MASK in inputs else 'needs'} {_MASK}.")
    if (mask := inputs.get(_MASK)) is None:
        return inputs
    weights = inputs.get("weights", np.ones_like(mask))
    if mask.ndim != 1 or not np.isin(mask, (0, 1)).all():
        raise InvalidRequestError(f"{_MASK} must be a vector of zeros and ones.")
    if (weights * inputs["advantages"])[mask == 0].any() or not weights[mask == 1].all():
        raise InvalidRequestError(f"{_MASK} must hold every token with an advantage, and none with a weight of 0.")
    return {name: array for name, array in inputs.items() if name != _MASK} | {"weights": weights * mask}


def _columns(sequences: list[Arrays]) -> Columns:
    if not sequences:
        raise InvalidRequestError("The batch is empty.")
    columns = {"offsets": pack([0, *itertools.accumulate(len(each["tokens"]) for each in sequences)], INT32)}
    for name in (*ID_COLUMNS, *FLOAT_COLUMNS):
        if any(name in each for each in sequences):  # only weights can be in some and not in others
            arrays = [each[name] if name in each else np.ones(len(each["tokens"]), np.float32) for each in sequences]
            columns[name] = pack(np.concatenate(arrays), INT32 if name in ID_COLUMNS else FLOAT32)
    return Columns(**columns)


def _loss(request: Any) -> Loss:
    if request.loss_fn not in _LOSSES:
        raise InvalidRequestError(
            f"The loss {request.loss_fn[:100]!r} is not supported. Set loss_fn to one of {', '.join(_LOSSES)}."
        )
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
    return np.concatenate(texts) if texts else np.zeros(0, np.int32)


def _inputs(datum: Any, max_elements: int) -> dict[str, Any]:
    """Provenance spans are left aside: they describe the data, and no supported loss depends on them."""
    if datum.head_loss_fn_inputs:
        raise InvalidRequestError("head_loss_fn_inputs is not supported.")
    entries = _entries("Entry", datum.inputs, _INPUTS | {_MASK: _MASK}, "loss_fn_inputs")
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
