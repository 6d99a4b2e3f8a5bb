"""Score a token sequence with a real `GPTModel` on the job's layout."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.models.adapting import WholeFactors
from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.batch import pack
from pissa_serve.actors.models.logprobs import softmax_and_logprobs_
from pissa_serve.actors.models.megatron.process_groups import Groups
from pissa_serve.actors.models.megatron.stage import Stage
from pissa_serve.actors.models.megatron.weights import Weights
from pissa_serve.actors.models.pipeline import run_forward


def megatron_logprobs(
    architecture: Architecture,
    groups: Groups,
    weights: Weights,
    dtype: torch.dtype,
    tokens: Sequence[int],
    adapter: Callable[[Projection], tuple[Tensor, Tensor] | None] | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Each token's log-probability given those before it, the same on all ranks. One layer is held at a time.

    `adapter` gives a projection's whole (A, B), or None where it has no adapter. Every rank calls this.
    """
    place = groups.place
    stage = Stage(architecture, groups, weights, dtype, streamed=True)
    adapt = adapter and WholeFactors(adapter, scale)
    targets = torch.tensor(tokens[1:]).to(groups.device)
    batch = pack([(0, tokens[:-1])], owners=1, multiple=place.layout.tp, device=groups.device, adapt=adapt)
    logprobs = torch.empty(len(targets), device=groups.device)

    def finish(_index: int, hidden: Tensor) -> None:
        logits = stage.logits(hidden[: len(targets)], batch.owners.within(slice(0, len(targets))), adapt)
        logprobs.copy_(softmax_and_logprobs_(logits, targets, stage.vocabulary, groups.tp))

    run_forward(stage, [batch], finish)
    dist.broadcast(logprobs, src=place.layout.ranks - 1)
    return logprobs.cpu()
