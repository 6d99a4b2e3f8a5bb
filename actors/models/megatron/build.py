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
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from pissa_serve.actors.models.decoder_config import DecoderConfig
from pissa_serve.actors.models.layouts import Place
from pissa_serve.actors.models.megatron import USE_TRANSFORMER_ENGINE, modules

_BUILDERS = hasattr(MLP, "as_mlp_submodule")  # newer releases take partials where 0.16 takes a ModuleSpec


@dataclass(frozen=True)
class _Kernels:
    """The modules that differ by device. None fuses a norm with a linear, so adapters see the same inputs on both."""

    norm: Any = modules.RMSNorm
    column: Any = ColumnParallelLinear
    row: Any = RowParallelLinear
    grouped_column: Any = modules.GroupedLinear
    grouped_row: Any = modules.RowGroupedLinear


def build_gpt(config: DecoderConfig, place: Place, dtype: torch.dtype, grouped_experts: bool) -> Any:
    kernels = _transformer_engine() if USE_TRANSFORMER_ENGINE else _Kernels()
    layers = [_layer(config, layer, kernels, grouped_experts) for layer in place.layers(config.num_hidden_layers)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Megatron's notices about its own deprecated arguments
        model = GPTModel(
            _transformer_config(config, place, dtype, grouped_experts),
            TransformerBlockSubmodules(layer_specs=layers, layer_norm=kernels.norm),
            vocab_size=config.vocab_size + -config.vocab_size % place.layout.tp,
            max_sequence_length=config.max_position_embeddings,
            pre_process=place.first_stage,
            post_process=place.last_stage,
            position_embedding_type="none",  # CoreAttention rotates
        )
    # Evaluation mode also keeps the router's auxiliary loss and bias updates off, which would couple tenants.
    return model.eval().requires_grad_(False)


def _transformer_engine() -> _Kernels:
    from megatron.core.extensions import transformer_engine as te

    return _Kernels(
        te.TENorm,
        te.TEColumnParallelLinear,
        te.TERowParallelLinear,
        te.TEColumnParallelGroupedLinear,
        te.TERowParallelGroupedLinear,
    )


def _transformer_config(config: DecoderConfig, place: Place, dtype: torch.dtype, grouped_experts: bool) -> Any:
    layout, experts = place.layout, config.experts
    moe = experts and {
        "num_moe_experts": experts.count,
        "moe_ffn_hidden_size": experts.width,
        "moe_router_topk": experts.top_k,
        "moe_router_pre_softmax": not experts.renormalize,
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",  # unlike allgather, it lets ranks bring different numbers of tokens
        "moe_grouped_gemm": grouped_experts,
        "moe_shared_expert_intermediate_size": experts.shared_width or None,
        "moe_shared_expert_gate": bool(experts.shared_width),
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp,
    }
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
        # Parameters stay untouched host pages until they are loaded.
        use_cpu_initialization=True,
        perform_initialization=False,
        **(moe or {}),
    )


def _layer(config: DecoderConfig, layer: int, kernels: _Kernels, grouped_experts: bool) -> Any:
    head_norm = kernels.norm if config.qk_norm else None
    add = modules.residual_add(config.multipliers.residual)
    linears = MLPSubmodules(linear_fc1=kernels.column, linear_fc2=kernels.row)
    if config.has_experts(layer):
        grouped = MLPSubmodules(linear_fc1=kernels.grouped_column, linear_fc2=kernels.grouped_row)
        experts = _spec(TEGroupedMLP, grouped) if grouped_experts else _spec(SequentialMLP, linears)
        mlp = _spec(MoELayer, MoESubmodules(experts=experts, shared_experts=_spec(SharedExpertMLP, linears)))
    else:
        mlp = _spec(MLP.as_mlp_submodule if _BUILDERS else MLP, linears)
    attention = SelfAttentionSubmodules(
        linear_qkv=kernels.column,
        core_attention=modules.CoreAttention,
        linear_proj=kernels.row,
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    return ModuleSpec(
        TransformerLayer,
        submodules=TransformerLayerSubmodules(
            input_layernorm=kernels.norm,
            self_attention=ModuleSpec(modules.StackedSelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
            self_attn_bda=add,
            pre_mlp_layernorm=kernels.norm,
            mlp=mlp,
            mlp_bda=add,
        ),
    )


def _spec(module: Any, submodules: Any) -> Any:
    return functools.partial(module, submodules=submodules) if _BUILDERS else ModuleSpec(module, submodules=submodules)
