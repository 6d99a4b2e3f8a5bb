"""A sampling request under way, as every rank follows it. No torch."""

import bisect
import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pissa_serve.actors.kernels.pages import blocks_for
from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.actors.sampling.prefixes import Owner
from pissa_serve.clients.errors import InvalidRequestError, PissaError
from pissa_serve.clients.schemas.sampling import Likeliest, Sample, SampleRequest, SampleResult


@dataclass(eq=False)
class Held:
    """Some tokens' room in the cache."""

    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    cached: int = 0
    """How many of the tokens have their keys and values there."""
    state: int = 0
    """While it has blocks, the number of its recurrent state, if the model has any."""


@dataclass(eq=False)
class Continuation:
    """One sample. It runs while it holds blocks, and otherwise waits for them."""

    number: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[Likeliest] = field(default_factory=list)
    routing: bytearray = field(default_factory=bytearray)
    held: Held = field(default_factory=Held)
    stopped: bool = False
    done: bool = False

    @property
    def stop_reason(self) -> Literal["stop", "length"] | None:
        return None if not self.done else "stop" if self.stopped else "length"


class Generation:
    def __init__(
        self, work: SampleWork, length: int, replica: int, stops: Callable[[SampleRequest, Sequence[int]], bool]
    ) -> None:
        """`length` is the most that a sample may reach, with the prompt. Only `replica` fills its cache."""
        self.work, self.request, self.replica, self._stops = work, work.request, replica, stops
        self.max_tokens = length - len(work.request.prompt)
        self.prompt = Held()
        self.samples = [Continuation(number) for number in range(work.request.num_samples)]
        self.prompt_logprobs: list[float | None] | None = [None] if work.request.prompt_logprobs else None
        self.prompt_top_logprobs: list[Likeliest] | None = [[]] if work.request.prompt_top_logprobs else None
        self.targets = sorted(set(work.request.prompt_targets))
        self.target_logprobs: dict[tuple[int, int], float] = {}
        self.prompt_routing = bytearray()
        self.piece_tokens = len(work.request.prompt)
        """The most of its prompt that one pass computes."""
        self.owner: Owner | None = None
        """Set if it may use and leave prefixes."""
        self.cached_tokens = 0
        self.error: PissaError | None = None

    @property
    def fresh(self) -> bool:
        """Whether it has no tokens yet. The prompt's last pass gives every sample its first."""
        return not self.samples[0].tokens

    @property
    def piece(self) -> range:
        """The positions of the prompt that are computed next. After a pause among its samples, that is all of them."""
        start, length = self.prompt.cached, len(self.request.prompt)
        return range(start, min(length, start + self.piece_tokens)) if self.fresh else range(length)

    @property
    def predicted(self) -> list[int]:
        """The tokens of the prompt that follow those of `piece`."""
        return self.request.prompt[self.piece.start + 1 : self.piece.stop + 1]

    @property
    def scores_prompt(self) -> bool:
        return self.request.prompt_logprobs or self.request.prompt_top_logprobs > 0

    @property
    def piece_targets(self) -> list[tuple[int, int]]:
        """Those of `targets` that `piece` predicts."""
        first, stop = (bisect.bisect(self.targets, (position + 1,)) for position in (self.piece.start, self.piece.stop))
        return self.targets[first:stop]

    @property
    def reusable(self) -> list[int]:
        """The start of the prompt whose rows it need not see. The last row gives the samples their first tokens."""
        if self.scores_prompt or self.request.routing:
            return []
        return self.request.prompt[: self.targets[0][0] - 1 if self.targets else -1]

    @property
    def unfinished(self) -> list[Continuation]:
        return [] if self.error else [sample for sample in self.samples if not sample.done]

    @property
    def running(self) -> list[Continuation]:
        return [sample for sample in self.unfinished if sample.held.blocks]

    @property
    def most_blocks(self) -> int:
        """What it would hold if all its samples ran to their full length together, less their states."""
        return blocks_for(len(self.request.prompt)) + len(self.samples) * blocks_for(self.max_tokens)

    def take(self, sample: Continuation, token: int, logprob: float, likeliest: Likeliest | None = None) -> None:
        if not math.isfinite(logprob):
            self.error = InvalidRequestError("The adapter's logits are not finite.")
            return
        sample.tokens.append(token)
        sample.logprobs.append(logprob)
        if likeliest:
            sample.top_logprobs.append(likeliest)
        sample.stopped = self._stops(self.request, sample.tokens)
        sample.done = sample.stopped or len(sample.tokens) == self.max_tokens

    def score(self, rows: Sequence[tuple[int, float, Likeliest]]) -> None:
        """Those of `predicted`. A prompt that was paused midway is scored again."""
        if self.prompt_logprobs:
            self.prompt_logprobs[self.piece.start + 1 :] = [logprob for _, logprob, _ in rows]
        if self.prompt_top_logprobs:
            self.prompt_top_logprobs[self.piece.start + 1 :] = [likeliest for _, _, likeliest in rows]

    def route(self, routing: bytes) -> None:
        """That of `piece`."""
        self.prompt_routing[self.piece.start * (len(routing) // len(self.piece)) :] = routing

    def outcome(self) -> SampleResult | PissaError:
        """Once nothing is unfinished."""
        if self.error:
            return self.error
        samples = [
            Sample(
                tokens=each.tokens,
                logprobs=each.logprobs,
                stop_reason="stop" if each.stopped else "length",
                top_logprobs=each.top_logprobs or None,
                routing=each.routing.hex() if self.request.routing else None,
            )
            for each in self.samples
        ]
        return SampleResult(
            samples=samples,
            prompt_logprobs=self.prompt_logprobs,
            prompt_top_logprobs=self.prompt_top_logprobs,
            cached_tokens=self.cached_tokens,
            prompt_target_logprobs=[self.target_logprobs[pair] for pair in self.request.prompt_targets] or None,
            prompt_routing=self.prompt_routing.hex() or None,
        )
