"""Translate a described decoder into a `GPTModel` whose weights are not yet loaded."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.description.decoder import Decoder
from pissa_serve.actors.models.geometry import Site
from pissa_serve.actors.models.megatron.layer import DescribedLayer
from pissa_serve.actors.models.megatron.norms import RMSNorm, WideRMSNorm
from pissa_serve.actors.models.megatron.parts import Modules, Parts
from pissa_serve.actors.models.megatron.process_groups import Groups
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.layout import Layout
from pissa_serve.clients.schemas.pools import Kernels


def build_gpt(
    architecture: Architecture, sites: Mapping[str, Site], groups: Groups, dtype: torch.dtype, kernels: Kernels
) -> Any:
    decoder, place = architecture.decoder, groups.place
    if kernels == "torch":
        modules = Modules(WideRMSNorm if decoder.norm.wide else RMSNorm, ColumnParallelLinear, RowParallelLinear)
    else:
        modules = _transformer_engine(groups.device)

    def layer_class(number: int) -> type[DescribedLayer]:
        """A class is the one form that every release of Megatron builds without a complaint."""

        class Configured(DescribedLayer):
            def __init__(self, config: Any, **_: Any) -> None:
                super().__init__(number, Parts(architecture, sites, groups, modules, config, f"layers.{number}"))

        return Configured

    layers = [layer_class(number) for number in place.layers(architecture.num_layers)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Megatron's notices about its own deprecated arguments
        model = GPTModel(
            _transformer_config(decoder, place.layout, dtype, kernels),
            TransformerBlockSubmodules(layer_specs=layers, layer_norm=modules.norm),
            vocab_size=decoder.vocab_size + -decoder.vocab_size % place.layout.tp,
            max_sequence_length=1,  # only a learned position embedding reads this
            pre_process=place.first_stage,
            post_process=place.last_stage,
            position_embedding_type="none",  # the layers rotate
        )
    return model.eval().requires_grad_(False)


def _transformer_engine(device: torch.device) -> Modules:
    from megatron.core.extensions import transformer_engine as te

    if device.type != "cuda":
        raise InvalidRequestError("The kernels transformer-engine need GPUs, and the pool's ranks have none.")
    if not te.HAVE_TE:
        raise InvalidRequestError(
            "Transformer Engine is not installed. Install pissa-serve[gpu], or use kernels=torch."
        )
    return Modules(te.TENorm, te.TEColumnParallelLinear, te.TERowParallelLinear)


def _transformer_config(decoder: Decoder, layout: Layout, dtype: torch.dtype, kernels: Kernels) -> Any:
    """The layers take their shapes from their descriptions, so Megatron is told of ones that suit any layout."""
    return TransformerConfig(
        num_layers=len(decoder.layers) + -len(decoder.layers) % layout.pp,
        hidden_size=decoder.hidden_size,
        num_attention_heads=layout.tp,
        normalization="RMSNorm",
        layernorm_epsilon=decoder.norm.eps,
        layernorm_zero_centered_gamma=decoder.norm.zero_centred,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        sequence_parallel=layout.tp > 1,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        # Megatron's parameters stay untouched host pages until they are loaded. Transformer Engine's wrappers would
        # fill whole fp32 matrices there whatever they are told, so those are made on the device.
        use_cpu_initialization=kernels == "torch",
        perform_initialization=False,
    )
