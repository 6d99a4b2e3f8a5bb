"""Translates an `asample` body into a sampling request, and the result back."""

import math
from collections.abc import Sequence
from typing import Any

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.schemas.sampling import Likeliest, SampleResult, SamplingRequest
from pissa_serve.service.http.tinker.bodies import SampleBody
from pissa_serve.service.http.tinker.messages import encode
from pissa_serve.service.http.tinker.targets import layout_of, read_targets, write_targets
from pissa_serve.service.http.tinker.tensors import FLOAT32, INT32, pack

_STOP_REASONS = {"stop": 0, "length": 1}
_NO_TOKEN = (0, -99999.0)
"""The SDK turns a position that has only these into None."""


def read_sample(body: SampleBody, model: str, weights: dict[str, Any]) -> SamplingRequest:
    prompt = [token for chunk in body.prompt.chunks for token in chunk.tokens]
    if (last := body.prompt_logprobs_last_n) and not (body.prompt_logprobs and last < len(prompt)):
        raise InvalidRequestError(
            "prompt_logprobs_last_n needs prompt_logprobs, and must be below the prompt's length."
        )
    stop, top_k, targets = body.sampling_params.stop, body.sampling_params.top_k, body.target_prompt_logprobs
    settings = body.sampling_params.model_dump() | {
        "model": model,
        **weights,
        "prompt": prompt,
        "num_samples": body.num_samples,
        "prompt_logprobs": bool(body.prompt_logprobs),
        "top_logprobs": body.topk_sample_logprobs or 0,
        "prompt_top_logprobs": body.topk_prompt_logprobs or 0,
        "prompt_targets": read_targets(targets, len(prompt)) if targets else (),
        "stop": [stop] if isinstance(stop, str) else stop or [],
        "ignore_eos": stop == [],
        "top_k": None if top_k == -1 else top_k,
    }
    return validated(SamplingRequest, settings)


def sample_note(body: SampleBody) -> dict[str, Any]:
    """What `write_sample` needs to know of the request."""
    targets = body.target_prompt_logprobs
    return {"last_n": body.prompt_logprobs_last_n or 0, "targets": targets and layout_of(targets)}


def write_sample(result: SampleResult, note: dict[str, Any]) -> bytes:
    """With `last_n` above zero, only so many of the prompt's scores are shown. The SDK turns NaN into None."""
    last_n, layout = note["last_n"], note.get("targets")
    sequences = [
        {
            "stop_reason": _STOP_REASONS[sample.stop_reason],
            "tokens": pack(sample.tokens, INT32),
            "logprobs": pack(sample.logprobs, FLOAT32),
            "top": _matrices(sample.top_logprobs or ()),
        }
        for sample in result.samples
    ]
    scores = [math.nan if score is None else score for score in result.prompt_logprobs or ()]
    shown = scores[-last_n:]
    padded = [math.nan] * (len(scores) - len(shown)) + shown
    top = _matrices(result.prompt_top_logprobs or (), last_n)
    return encode(
        "SampleOutput",
        sequences=sequences,
        prompt_logprobs=pack(padded, FLOAT32),
        prompt_top=top,
        cached=result.cached_tokens,
        targets=layout and write_targets(result.prompt_target_logprobs or (), layout),
    )


def _matrices(positions: Sequence[Likeliest], last_n: int = 0) -> dict[str, Any] | None:
    if not positions:
        return None
    k, shown = max(1, len(positions[-1])), positions[-last_n:]
    pairs = [_NO_TOKEN] * k * (len(positions) - len(shown))
    pairs += [pair for likeliest in shown for pair in likeliest or [_NO_TOKEN] * k]
    tokens, logprobs = zip(*pairs, strict=True)
    return {"tokens": pack(tokens, INT32), "logprobs": pack(logprobs, FLOAT32), "k": k, "length": len(positions)}
