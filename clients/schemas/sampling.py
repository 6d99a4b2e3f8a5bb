"""Sampling requests and their results."""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from pissa_serve.clients.schemas.base import ADDED, Answer, GrownSchema, Location, Name, Schema, Seed, at_most
from pissa_serve.clients.schemas.training import MAX_SEQUENCE_TOKENS, PerToken, TokenId

StopString = Annotated[str, StringConstraints(min_length=1, max_length=256)]
MAX_TOP_LOGPROBS = 256
Likeliest = list[tuple[int, float]]
"""The likeliest tokens at one position and their log-probabilities, in falling order."""
MAX_TARGETS = 2**18
PromptTargets = Annotated[
    tuple[tuple[Annotated[int, Field(ge=1, le=MAX_SEQUENCE_TOKENS)], TokenId], ...],
    Field(max_length=MAX_TARGETS, fail_fast=True),
    at_most(MAX_TARGETS),
]
IN_FLIGHT = "<in flight>"
"""The name under which an adapter's sampler checkpoints replace each other, and can be used before they are stored."""


class InFlight(Schema):
    """An adapter's newest weights that were saved as `IN_FLIGHT`."""

    adapter: Name
    seq: int = Field(0, ge=0, lt=2**63, description="The number of such a save. The weights are no older than that.")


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
    prompt_targets: Annotated[PromptTargets, ADDED] = Field(
        (), description="Pairs of a position in the prompt, from 1, and a token to score in that place."
    )
    routing: Annotated[bool, ADDED] = Field(False, description="Give the experts that each token visited.")


class SamplingRequest(SampleRequest):
    model: Location = Field(description="The pool's model.")
    checkpoint: Name | None = Field(None, description="The id of a checkpoint of an adapter. Default: the bare base.")
    in_flight: Annotated[InFlight | None, ADDED] = Field(None, description="In the place of `checkpoint`.")

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.checkpoint and self.in_flight:
            raise ValueError("give either checkpoint or in_flight")
        return self


class Sample(Answer):
    tokens: list[int]
    logprobs: list[float] = Field(description="Under the model itself, before temperature, top-k and top-p.")
    stop_reason: Literal["stop", "length"]
    top_logprobs: list[Likeliest] | None = Field(None, description="For each token, pairs of an id and its logprob.")
    routing: str | None = Field(None, description="Of all tokens but the last. It follows the prompt's.", repr=False)


class SampleResult(Answer):
    samples: list[Sample]
    prompt_logprobs: list[float | None] | None = Field(None, description="The first token has none.")
    prompt_top_logprobs: list[Likeliest] | None = Field(None, description="The first token's list is empty.")
    cached_tokens: int = Field(0, description="How much of the prompt an earlier request had computed.")
    prompt_target_logprobs: list[float] | None = Field(None, description="For each of `prompt_targets`.")
    prompt_routing: str | None = Field(None, description="With a sample's behind it, a Datum's `routing`.", repr=False)
