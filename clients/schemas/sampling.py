"""Sampling requests and their results."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from pissa_serve.clients.schemas.base import ADDED, Answer, GrownSchema, Location, Name, Seed, at_most
from pissa_serve.clients.schemas.training import MAX_SEQUENCE_TOKENS, PerToken, TokenId

StopString = Annotated[str, StringConstraints(min_length=1, max_length=256)]
MAX_TOP_LOGPROBS = 256
Likeliest = list[tuple[int, float]]
"""The likeliest tokens at one position and their log-probabilities, in falling order."""


class SampleRequest(GrownSchema):
    prompt: PerToken[TokenId]
    num_samples: int = Field(1, ge=1, le=1024)
    max_tokens: int | None = Field(
        None, ge=1, le=MAX_SEQUENCE_TOKENS, description="New tokens per sample. Default: as many as fit."
    )
    temperature: float = Field(1.0, ge=0, le=1000, description="0 takes the likeliest token.")
    top_k: int | None = Field(None, ge=1, le=2**31)
    top_p: float = Field(1.0, gt=0, le=1)
    seed: Seed | None = Field(None, description="Default: a fresh one.")
    stop: Annotated[tuple[TokenId | StopString, ...], Field(max_length=256), at_most(256)] = Field(
        (), description="Token ids and strings that end a sample, which then includes them."
    )
    ignore_eos: bool = Field(False, description="Go on past the model's end-of-sequence tokens.")
    prompt_logprobs: bool = False
    top_logprobs: Annotated[int, ADDED] = Field(
        0, ge=0, le=MAX_TOP_LOGPROBS, description="Give so many of the likeliest tokens at each sampled position."
    )
    prompt_top_logprobs: Annotated[int, ADDED] = Field(
        0, ge=0, le=MAX_TOP_LOGPROBS, description="The same at each position of the prompt."
    )


class SamplingRequest(SampleRequest):
    model: Location = Field(description="The pool's model.")
    checkpoint: Name | None = Field(None, description="The id of a checkpoint of an adapter. Default: the bare base.")


class Sample(Answer):
    tokens: list[int]
    logprobs: list[float] = Field(description="Under the model itself, before temperature, top-k and top-p.")
    stop_reason: Literal["stop", "length"]
    top_logprobs: list[Likeliest] | None = Field(None, description="For each token, pairs of an id and its logprob.")


class SampleResult(Answer):
    samples: list[Sample]
    prompt_logprobs: list[float | None] | None = Field(None, description="The first token has none.")
    prompt_top_logprobs: list[Likeliest] | None = Field(None, description="The first token's list is empty.")
    cached_tokens: int = Field(0, description="How much of the prompt an earlier request had computed.")
