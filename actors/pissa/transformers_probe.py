"""Score a token sequence with transformers, for models that have no Megatron family."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.models.transformers.classes import causal_class
from pissa_serve.actors.models.transformers.discovery import experts_are_transposed
from pissa_serve.clients.errors import VerificationError


@torch.no_grad()
def transformers_logprobs(
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    dtype: torch.dtype,
    tokens: Sequence[int],
    projections: Iterable[Projection] = (),
    adapter: Callable[[Projection], tuple[Tensor, Tensor] | None] | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Each token's log-probability given those before it. One rank calls this, with the whole checkpoint in memory.

    Adapters act as they do in PEFT: beside a linear module, and merged into fused experts, which changes `tensors`.
    """
    model_class, parsed = causal_class(config)
    model = model_class.from_pretrained(
        None, config=parsed, state_dict=dict(tensors), dtype=dtype, use_kernels=False
    ).eval()
    uncalled = set()

    def add_adapter(name: str, a: Tensor, b: Tensor, _module: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
        uncalled.discard(name)
        return (output + scale * (args[0].float() @ a.T @ b.T)).to(output.dtype)

    for projection in projections:
        if adapter is None or (factors := adapter(projection)) is None:
            continue
        a, b = (factor.float() for factor in factors)
        if projection.expert is not None:
            _expert_weight(model, projection).add_(b @ a, alpha=scale)
            continue
        model.get_submodule(projection.name).register_forward_hook(
            functools.partial(add_adapter, projection.name, a, b)
        )
        if "expert" not in projection.name:  # no token need have chosen it
            uncalled.add(projection.name)
    ids = torch.tensor(tokens)
    logits: Tensor = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
    if uncalled:
        raise VerificationError(
            f"The model never calls {min(uncalled)} on text, so an adapter there cannot stand in for part of its "
            "weight. Leave it out of the targets."
        )
    return logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def _expert_weight(model: Any, projection: Projection) -> Tensor:
    """A view [out, in] of one expert's projection within the model's 3-D parameter."""
    module = model.get_submodule(projection.name.rsplit(".", 2)[0])
    whole = hasattr(module, projection.target)
    weight: Tensor = getattr(module, projection.target if whole else "gate_up_proj")[projection.expert]
    if experts_are_transposed(module):
        weight = weight.T
    return weight if whole else weight.chunk(2)[projection.target == "up_proj"]
