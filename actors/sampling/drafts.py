"""The news of a sampling request that is under way, for somebody who has heard its beginning. No torch."""

import zlib
from array import array
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from pissa_serve.clients.schemas.sampling import Likeliest

Heard = tuple[int, ...]
"""How many tokens of each of a request's samples."""


class SampleDraft(NamedTuple):
    earlier: int
    """The checksum of the tokens that have been heard. After a crash they are drawn again, and rounding may differ."""
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[Likeliest]
    stop_reason: Literal["stop", "length"] | None


class Draft(NamedTuple):
    samples: dict[int, SampleDraft]
    """By number, those that have got further than was heard."""
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[Likeliest] | None = None
    cached_tokens: int = 0
    """These three only if nothing has been heard."""


class _Sample(Protocol):
    @property
    def tokens(self) -> list[int]: ...
    @property
    def logprobs(self) -> list[float]: ...
    @property
    def top_logprobs(self) -> list[Likeliest] | None: ...
    @property
    def stop_reason(self) -> Literal["stop", "length"] | None: ...


class Sampled(Protocol):
    """A request on the ranks, or its result."""

    @property
    def samples(self) -> Sequence[_Sample]: ...
    @property
    def prompt_logprobs(self) -> list[float | None] | None: ...
    @property
    def prompt_top_logprobs(self) -> list[Likeliest] | None: ...
    @property
    def cached_tokens(self) -> int: ...


def checksum(tokens: Sequence[int], earlier: int = 0) -> int:
    return zlib.crc32(array("i", tokens), earlier)


def draft(sampled: Sampled, heard: Heard, whole: bool = False) -> Draft:
    """With `whole` it has every sample, also one that has ended with nothing new."""
    samples = {
        number: SampleDraft(
            checksum(sample.tokens[:count]),
            sample.tokens[count:],
            sample.logprobs[count:],
            (sample.top_logprobs or [])[count:],
            sample.stop_reason,
        )
        for number, (sample, count) in enumerate(zip(sampled.samples, heard, strict=True))
        if whole or len(sample.tokens) > count
    }
    if any(heard):
        return Draft(samples)
    return Draft(samples, sampled.prompt_logprobs, sampled.prompt_top_logprobs, sampled.cached_tokens)
