"""Which of a model's matrices transformers can load in 4 bits. It asks an empty model, and so imports torch."""

import re
from collections.abc import Sequence

from pissa_serve.actors.formats.nf4_layout import Nf4Layout
from pissa_serve.actors.formats.projection import HEAD, Projection
from pissa_serve.actors.formats.source import ModelSource
from pissa_serve.actors.models.transformers.discovery import empty_model
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.base import DType


def plan_nf4(source: ModelSource, every: Sequence[Projection], chosen: Sequence[Projection], dtype: DType) -> Nf4Layout:
    """As in QLoRA, all the layers' linear modules, targeted or not. Routed experts are none, but 3-D parameters."""
    import torch
    from transformers.pytorch_utils import Conv1D

    model = empty_model(source.config)
    linears = [name for name, m in model.named_modules() if type(m) is torch.nn.Linear or isinstance(m, Conv1D)]
    kept = model._keep_in_fp32_modules or ()
    loadable = {name for name in linears if not any(re.match(each, name) or name.endswith(each) for each in kept)}
    targeted = [p for p in chosen if p.expert is None]
    if not targeted:
        raise InvalidRequestError(
            "Only routed experts are targeted, and transformers does not load those in 4 bits. Target other "
            "projections too, or leave quantize out."
        )
    for p in targeted:
        if p.name not in loadable:
            reason = "keeps it in float32" if p.name in linears else "builds it as no plain Linear"
            raise InvalidRequestError(
                f"transformers cannot load {p.name} in 4 bits, since it {reason}. Leave it out of the targets, or "
                "leave quantize out."
            )
    matrices = {p.stored.tensor: p for p in every if p.name in loadable and p.name != HEAD}
    quantized = {p.name for p in matrices.values()}
    # A class that has the tower too, or a serving engine, knows modules by the checkpoint's names.
    in_layers = {p.stored.tensor for p in every if p.name != HEAD}
    others = (name for name, shape in source.shapes.items() if len(shape) == 2 and name not in in_layers)
    stored = (name.removesuffix(".weight") for name in others if name.endswith(".weight"))
    return Nf4Layout(matrices, tuple(sorted({*linears, *stored} - quantized)), dtype)
