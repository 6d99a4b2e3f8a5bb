"""What the sampler is told to do, and the checks that need no rank. No torch."""

from dataclasses import dataclass
from typing import Protocol

from pissa_serve.actors.models.vocabulary import check_ids
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.sampling import SampleRequest


class SamplerSettings(Protocol):
    @property
    def max_sequence_tokens(self) -> int: ...
    @property
    def micro_batch_tokens(self) -> int: ...
    @property
    def cache_tokens(self) -> int: ...
    @property
    def mixing(self) -> bool: ...


@dataclass(frozen=True)
class SampleWork:
    id: str
    sampler: str | None
    """A frozen adapter, or None for the bare base."""
    request: SampleRequest
    seed: int
    """The request's own, or the one drawn for it."""


def sample_length(request: SampleRequest, vocab_size: int, settings: SamplerSettings) -> int:
    """Check a request and give the most tokens that each of its samples can reach, prompt included."""
    check_ids("The prompt", request.prompt, vocab_size)
    check_ids("The stop list", [each for each in request.stop if isinstance(each, int)], vocab_size)
    room = min(settings.max_sequence_tokens, settings.cache_tokens // request.num_samples)
    length = len(request.prompt) + (request.max_tokens or 1)
    if length > room:
        raise InvalidRequestError(
            f"The prompt and its continuation need {length:,} tokens for each of {request.num_samples} samples. This "
            f"pool takes {settings.max_sequence_tokens:,} for one and {settings.cache_tokens:,} for all together."
        )
    return length if request.max_tokens else room
