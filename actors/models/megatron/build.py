"""Translate a decoder's configuration into a `GPTModel` whose weights are not yet loaded."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from pissa_serve.actors.models.decoder_config import DecoderConfig, Experts
from pissa_serve.actors.models.megatron import modules
from pissa_serve.actors.models.megatron.mixture import Mixture
from pissa_serve.actors.models.megatron.process_groups import Groups
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.layout import Layout
from pissa_serve.clients.schemas.pools import Kernels

_BUILDERS = hasattr(MLP, "as_mlp_submodule")  # newer releases take partials where 0.16 takes a ModuleSpec


@dataclass(frozen=True)
class _Modules:
    """What the `kernels` setting chooses. None fuses a norm with a linear, so adapters always see the same inputs."""

    norm: Any = modules.RMSNorm
    column: Any = ColumnParallelLinear
    row: Any = RowParallelLinear


def build_gpt(config: DecoderConfig, groups: Groups, dtype: torch.dtype, kernels: Kernels) -> Any:
    place = groups.place
    chosen = _Modules() if kernels == "torch" else _transformer_engine(groups.device)
    layers = [_layer(config, layer, chosen, groups) for layer in place.layers(config.num_hidden_layers)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Megatron's notices about its own deprecated arguments
        model = GPTModel(
            _transformer_config(config, place.layout, dtype, kernels),
            TransformerBlockSubmodules(layer_specs=layers, layer_norm=chosen.norm),
            vocab_size=config.vocab_size + -config.vocab_size % place.layout.tp,
            max_sequence_length=config.max_position_embeddings,
            pre_process=place.first_stage,
            post_process=place.last_stage,
            position_embedding_type="none",  # CoreAttention rotates
        )
    return model.eval().requires_grad_(False)


def _transformer_engine(device: torch.device) -> _Modules:
    from megatron.core.extensions import transformer_engine as te

    if device.type != "cuda":
        raise InvalidRequestError("The kernels transformer-engine need GPUs, and the pool's ranks have none.")
    if not te.HAVE_TE:
        raise InvalidRequestError(
            "Transformer Engine is not installed. Install pissa-serve[gpu], or use kernels=torch."
        )
    return _Modules(te.TENorm, te.TEColumnParallelLinear, te.TERowParallelLinear)


def _transformer_config(config: DecoderConfig, layout: Layout, dtype: torch.dtype, kernels: Kernels) -> Any:
    """Megatron is told of no experts: `Mixture` holds them."""
    return TransformerConfig(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.kv_heads,
        kv_channels=config.head_size,
        normalization="RMSNorm",
        layernorm_epsilon=config.rms_norm_eps,
        qk_layernorm=config.qk_norm,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_qkv_bias="q_proj" in config.biased,
        add_bias_linear=bool(config.biased & {"o_proj", "down_proj"}),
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


def _layer(config: DecoderConfig, layer: int, chosen: _Modules, groups: Groups) -> Any:
    head_norm = chosen.norm if config.qk_norm else None
    add = modules.residual_add(config.multipliers.residual)
    linears = MLPSubmodules(linear_fc1=chosen.column, linear_fc2=chosen.row)
    if config.experts and config.has_experts(layer):
        mlp: Any = _mixture_of(config.experts, groups, linears)
    elif _BUILDERS:
        mlp = functools.partial(MLP.as_mlp_submodule, submodules=linears)
    else:
        mlp = ModuleSpec(MLP, submodules=linears)
    attention = SelfAttentionSubmodules(
        linear_qkv=chosen.column,
        core_attention=modules.CoreAttention,
        linear_proj=chosen.row,
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    return ModuleSpec(
        TransformerLayer,
        submodules=TransformerLayerSubmodules(
            input_layernorm=chosen.norm,
            self_attention=ModuleSpec(modules.StackedSelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
            self_attn_bda=add,
            pre_mlp_layernorm=chosen.norm,
            mlp=mlp,
            mlp_bda=add,
        ),
    )


def _mixture_of(experts: Experts, groups: Groups, linears: Any) -> type[Mixture]:
    """A class is the one form that every release of Megatron builds without a complaint."""

    class Configured(Mixture):
        def __init__(self, config: Any, **_: Any) -> None:
            super().__init__(config, experts, groups, linears)

    return Configured
