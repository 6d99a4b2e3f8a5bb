"""What the sampler is told to do, and the checks that need no rank. No torch."""

from dataclasses import dataclass

from pissa_serve.actors.distributed.refusals import NoRoomError
from pissa_serve.actors.models.routing import RoutingShape, required
from pissa_serve.actors.models.vocabulary import check_ids
from pissa_serve.clients.errors import InvalidRequestError, TooLargeError
from pissa_serve.clients.schemas.sampling import SampleRequest

MAX_LIKELIEST = 2**21
"""The most alternatives that one result may hold: every rank keeps them as Python objects."""
TOKENS_OF_A_TARGET = 4
"""In a queue. A pair of numbers takes that much more memory than a token."""
MAX_ROUTING_BYTES = 2**26


@dataclass(frozen=True)
class SamplerSettings:
    max_sequence_tokens: int
    micro_batch_tokens: int
    cache_tokens: int
    mixing: bool


@dataclass(frozen=True)
class SampleWork:
    id: str
    sampler: str | None
    """A frozen adapter, or None for the bare base."""
    request: SampleRequest
    seed: int
    """The request's own, or the one drawn for it."""
    tenant: str | None = None
    """Whose requests it may share prefixes with. None: with none."""


def sample_length(request: SampleRequest, vocab_size: int, max_sequence_tokens: int, cache_tokens: int | None) -> int:
    """Check a request and give the most tokens that each of its samples can reach, prompt included.

    The cache need only hold one sample: those that it has no room for wait their turn. A request without a limit
    gets as many tokens as fit for all its samples together.
    """
    check_ids("The prompt", request.prompt, vocab_size)
    check_ids("The stop list", [each for each in request.stop if isinstance(each, int)], vocab_size)
    check_ids("prompt_targets", [token for _, token in request.prompt_targets], vocab_size)
    if (last := max((position for position, _ in request.prompt_targets), default=0)) >= len(request.prompt):
        raise InvalidRequestError(f"prompt_targets has the position {last:,}, which is beyond the prompt's end.")
    length = len(request.prompt) + (request.max_tokens or 1)
    limits = {"max_sequence_tokens": max_sequence_tokens, "cache_tokens": cache_tokens or max_sequence_tokens}
    for setting, limit in limits.items():
        if length > limit:
            raise NoRoomError(
                f"The prompt and its continuation need {length:,} tokens. This pool takes {limit:,} ({setting})."
            )
    if not request.max_tokens:
        fitting = (cache_tokens - len(request.prompt)) // request.num_samples if cache_tokens else max_sequence_tokens
        length = min(max_sequence_tokens, len(request.prompt) + max(1, fitting))
    _check_likeliest(request, vocab_size, length - len(request.prompt))
    return length


def check_wanted_routing(request: SampleRequest, length: int, shape: RoutingShape | None) -> None:
    """`length` is the request's `sample_length`."""
    tokens = len(request.prompt) + request.num_samples * (length - len(request.prompt))
    if request.routing and tokens > (most := MAX_ROUTING_BYTES // required(shape).token_bytes):
        raise TooLargeError(
            f"The request could reach {tokens:,} tokens, and a result holds the routing of {most:,}. "
            "Ask for fewer samples, or set a lower max_tokens."
        )


def _check_likeliest(request: SampleRequest, vocab_size: int, new_tokens: int) -> None:
    if max(request.top_logprobs, request.prompt_top_logprobs) > vocab_size:
        raise InvalidRequestError(f"top_logprobs cannot be more than the model's {vocab_size:,} tokens.")
    count = len(request.prompt) * request.prompt_top_logprobs + request.num_samples * new_tokens * request.top_logprobs
    if count > MAX_LIKELIEST:
        raise TooLargeError(
            f"top_logprobs could give {count:,} alternatives, and a result holds {MAX_LIKELIEST:,}. "
            "Ask for fewer, or set a lower max_tokens."
        )
