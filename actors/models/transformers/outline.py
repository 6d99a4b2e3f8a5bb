"""What a pool needs to know of a model that transformers runs, and the settings that such a model cannot honour."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.models.architecture import Shapes
from pissa_serve.actors.models.transformers.discovery import Checkpoint, decoder_layers, empty_model, layer_projections
from pissa_serve.clients.errors import InvalidRequestError, LayoutError
from pissa_serve.clients.schemas.pools import PoolRequest

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")


@dataclass(frozen=True)
class WholeModel:
    """The `Outline` of a model that each rank holds whole."""

    projections: tuple[Projection, ...]
    vocab_size: int
    num_layers: int
    num_experts: int
    context: int | None
    """The longest sequence that its configuration provides for."""
    extrapolates: bool
    """Whether its positions come from a formula, and not from a table that ends with the context."""

    def check(self, request: PoolRequest) -> None:
        whole = f"{request.model} runs through transformers, whole on each rank"
        for axis in ("tp", "pp", "ep", "etp"):
            if (degree := getattr(request, axis) or 1) > 1:
                raise LayoutError(f"{whole}, so {axis}={degree} is impossible. Set ranks for data-parallel replicas.")
        if request.kernels != "torch":
            raise InvalidRequestError(f"{whole}, so kernels={request.kernels} would have no effect. Leave it out.")
        if self.context and not self.extrapolates and (request.max_sequence_tokens or 0) > self.context:
            raise InvalidRequestError(
                f"{request.model} has {self.context:,} positions, so max_sequence_tokens cannot be "
                f"{request.max_sequence_tokens:,}."
            )


def read_whole_model(config: Mapping[str, Any], shapes: Shapes) -> WholeModel:
    """Imports torch and transformers, and reads no weight."""
    model = empty_model(config)
    checkpoint = Checkpoint(model, shapes)
    in_layers, head = layer_projections(model, checkpoint), checkpoint.head(model)
    text_config = model.config.get_text_config(decoder=True)
    return WholeModel(
        projections=(*in_layers, head),
        vocab_size=min(head.out_features, text_config.vocab_size),
        num_layers=len(decoder_layers(model)),
        num_experts=max((p.expert + 1 for p in in_layers if p.expert is not None), default=0),
        context=_context(model, text_config),
        extrapolates=bool(getattr(text_config, "rope_parameters", None)),
    )


def _context(model: Any, text_config: Any) -> int | None:
    import torch

    stated = (getattr(text_config, name, None) for name in _CONTEXT_NAMES)
    context = next((value for value in stated if isinstance(value, int) and value > 0), None)
    for table in model.get_decoder().modules():
        is_table = isinstance(table, torch.nn.Embedding) and table is not model.get_input_embeddings()
        if is_table and table.num_embeddings == context and table.padding_idx is not None:
            return int(table.num_embeddings - table.padding_idx - 1)  # its positions begin after the padding's row
    return context
