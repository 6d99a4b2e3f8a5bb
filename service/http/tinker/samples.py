"""Translates an `asample` body into a sampling request, and the result back."""

import math

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.schemas.sampling import SampleResult, SamplingRequest
from pissa_serve.service.http.tinker.bodies import SampleBody
from pissa_serve.service.http.tinker.messages import encode
from pissa_serve.service.http.tinker.tensors import FLOAT32, INT32, pack

_STOP_REASONS = {"stop": 0, "length": 1}


def read_sample(body: SampleBody, model: str, checkpoint: str | None) -> SamplingRequest:
    prompt = [token for chunk in body.prompt.chunks for token in chunk.tokens]
    if (last := body.prompt_logprobs_last_n) and not (body.prompt_logprobs and last < len(prompt)):
        raise InvalidRequestError(
            "prompt_logprobs_last_n needs prompt_logprobs, and must be below the prompt's length."
        )
    stop, top_k = body.sampling_params.stop, body.sampling_params.top_k
    settings = body.sampling_params.model_dump() | {
        "model": model,
        "checkpoint": checkpoint,
        "prompt": prompt,
        "num_samples": body.num_samples,
        "prompt_logprobs": bool(body.prompt_logprobs),
        "stop": [stop] if isinstance(stop, str) else stop or [],
        "ignore_eos": stop == [],
        "top_k": None if top_k == -1 else top_k,
    }
    return validated(SamplingRequest, settings)


def write_sample(result: SampleResult, last_n: int) -> bytes:
    """With `last_n` above zero, only so many of the prompt's scores are shown. The SDK turns NaN into None."""
    sequences = [
        {
            "stop_reason": _STOP_REASONS[sample.stop_reason],
            "tokens": pack(sample.tokens, INT32),
            "logprobs": pack(sample.logprobs, FLOAT32),
        }
        for sample in result.samples
    ]
    scores = [math.nan if score is None else score for score in result.prompt_logprobs or ()]
    shown = scores[-last_n:]
    padded = [math.nan] * (len(scores) - len(shown)) + shown
    return encode("SampleOutput", sequences=sequences, prompt_logprobs=pack(padded, FLOAT32))
