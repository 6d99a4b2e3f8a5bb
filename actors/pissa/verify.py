"""Compare the residual and adapter, as they were written, with the source."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from pissa_serve.actors.pissa.plan import InitPlan
from pissa_serve.clients.errors import VerificationError
from pissa_serve.clients.schemas.base import DType
from pissa_serve.clients.schemas.manifest import Nf4Verification, Verification

TOKENS = 128
FP32_LIMIT = 1e-4
NOISE_MULTIPLE = 4
"""Two 16-bit runs differ by about 1.5 times the noise of one, and the rounded residual adds a little."""
PLAIN_NF4_MULTIPLE = 2
"""QPiSSA's error is usually below plain NF4's, but on one short text either may be the luckier."""

TEXTS = (
    "The ferry leaves the harbour at seven, and on a clear morning you can see the lighthouse long before the island "
    "itself. Most passengers stay below with their coffee. The crossing takes 95 minutes and costs 12.50 for an adult, "
    "or half of that for a child. In winter there is only one boat a day, so the baker, the doctor and the post all "
    "arrive together. Question: if the ferry is twenty minutes late, when does it reach the island? Answer: at five to "
    "nine.\n\ndef arrival(start, minutes):\n    return start + timedelta(minutes=minutes)\n",
    "Water expands when it freezes, which is why ice floats and why pipes burst in January. A lake therefore freezes "
    "from the top down, and the fish pass the winter in the denser water at the bottom, where it stays near 4 degrees. "
    "Most other liquids behave the opposite way. To try this at home, fill a plastic bottle to the brim, mark the "
    "level and leave it in the freezer overnight. By morning the volume will have grown by about nine per cent.\n\n"
    "for hour in range(24):\n    print(hour, temperature[hour])\n",
)

Probe = Callable[[list[int], DType], Tensor]
"""The log-probability of each next token."""


@dataclass(frozen=True)
class Nf4Probes:
    intended: Probe
    """The source plus the error that quantizing its residual must bring. What was written differs by rounding alone."""
    plain: Probe
    """The source in plain NF4."""


def verify(
    plan: InitPlan,
    source: Probe,
    written: Probe,
    verifier: Literal["megatron", "transformers"],
    nf4: Nf4Probes | None = None,
) -> Verification:
    """Collective where the probes are. Raises VerificationError above the limit."""
    # Rounding can flip a router's near-tie and send a token to another expert. A real fault shows on any text.
    for attempt in range(2 if plan.routed else 1):
        tokens = _tokens(plan, attempt)
        expected = source(tokens, plan.dtype)
        found = written(tokens, plan.dtype)
        errors = (found - expected).abs()
        noise = None if plan.dtype == "float32" else float((expected - source(tokens, "float32")).abs().mean())
        if not expected.isfinite().all():
            raise VerificationError(f"The source itself gives NaN or infinite log-probabilities in {plan.dtype}.")
        limit, quantized = max(FP32_LIMIT, NOISE_MULTIPLE * (noise or 0)), None
        if nf4:
            quantized = Nf4Verification(
                plain_error=float((nf4.plain(tokens, plan.dtype) - expected).abs().mean()),
                unexplained_error=float((nf4.intended(tokens, plan.dtype) - found).abs().mean()),
                unexplained_limit=limit,
            )
            limit += PLAIN_NF4_MULTIPLE * quantized.plain_error
        result = Verification(
            verifier=verifier,
            dtype=plan.dtype,
            tokens=len(errors),
            mean_error=float(errors.mean()),
            max_error=float(errors.max()),
            noise=noise,
            limit=limit,
            nf4=quantized,
        )
        if (fault := _fault(result, "Residual + adapter" if plan.residual else "The adapted model")) is None:
            return result
    raise VerificationError(f"{fault} Nothing was published.")


def _fault(result: Verification, subject: str) -> str | None:
    """A NaN is above every limit."""
    if result.nf4 and not result.nf4.unexplained_error <= result.nf4.unexplained_limit:
        return (
            f"{subject} differs by {result.nf4.unexplained_error:.2g} in mean log-probability from what quantizing "
            f"should have made of the source, and the limit in {result.dtype} is {result.nf4.unexplained_limit:.2g}."
        )
    if result.mean_error <= result.limit:
        return None
    differs = f"{subject} differs from the source by {result.mean_error:.2g} in mean log-probability"
    if result.nf4:
        return f"{differs}, and plain NF4 by only {result.nf4.plain_error:.2g}. The limit is {result.limit:.2g}."
    return f"{differs}, and the limit in {result.dtype} is {result.limit:.2g}."


def _tokens(plan: InitPlan, attempt: int) -> list[int]:
    """Real text where the tokenizer allows: on random ids, a trained model's rounding noise is far larger."""
    config = plan.source.config.get("text_config") or plan.source.config
    count = min(TOKENS, config.get("max_position_embeddings") or config.get("n_positions") or TOKENS)
    vocabulary = plan.architecture.vocab_size if plan.architecture else config.get("vocab_size") or TOKENS
    tokens: list[int] = []
    if "tokenizer.json" in plan.source.side_files:
        from tokenizers import Tokenizer

        saved = plan.source.files.read("tokenizer.json")
        with suppress(Exception):  # the library raises nothing narrower
            tokenizer = Tokenizer.from_str(saved.decode("utf-8-sig"))
            tokenizer.no_padding()
            tokens = tokenizer.encode(TEXTS[attempt]).ids[:count]
    if len(tokens) < count // 2 or max(tokens, default=0) >= vocabulary:
        return random.Random(attempt).choices(range(vocabulary), k=count)
    return tokens
