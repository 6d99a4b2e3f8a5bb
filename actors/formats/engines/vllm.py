"""What vLLM reads: PEFT's files, with a layer's experts complete and in the one form that the model's class takes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from pissa_serve.actors.formats.engines.lora import Lora
from pissa_serve.actors.formats.peft_layout import PeftLayout, PeftModule, alpha_for, mixtral_path, peft_layout
from pissa_serve.actors.formats.projection import HEAD
from pissa_serve.clients.errors import InvalidRequestError

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that `--max-lora-rank` accepts."""
MAX_HEAD_ROWS = 258_048

_WITHOUT_HEAD = ("deepseek_v3", "gemma3", "gemma3_text", "glm4_moe", "gpt_oss", "kimi_k2", "mistral", "qwen3_next")
_OUT_OF_REACH = {**dict.fromkeys(_WITHOUT_HEAD, (HEAD,)), "phi3": ("qkv_proj",)}
FAMILIES = {
    *_OUT_OF_REACH,
    *("granite", "granitemoe", "llama", "mixtral", "olmo2", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "smollm3"),
}
_FUSED_EXPERTS = {"gpt_oss", "qwen3_5_moe"}


def vllm_layout(lora: Lora) -> PeftLayout:
    lora.check_family("vLLM", FAMILIES)
    lora.refuse_targets("vLLM", _OUT_OF_REACH.get(lora.family, ()))
    if lora.projections[-1].out_features > MAX_HEAD_ROWS:
        lora.refuse_targets("vLLM", [HEAD])
    layout = peft_layout(
        lora.source,
        lora.projections,
        lora.settings,
        base=lora.source.name,
        dtype=lora.dtype,
        expert_format="fused" if lora.adapts_experts else None,
        rank_multiple=lora.rank_multiple,
        whole_blocks=True,
        with_tower=True,
    )
    if lora.adapts_experts and lora.family not in _FUSED_EXPERTS:
        return _per_expert(lora, layout)
    return layout


def vllm_command(lora: Lora, layout: PeftLayout) -> str:
    rank = max([layout.config["r"], *layout.config["rank_pattern"].values()])
    if rank > RANKS[-1]:
        raise InvalidRequestError(
            f"vLLM takes ranks up to {RANKS[-1]}, and this adapter needs {rank}. Export a merged model."
        )
    limit = next(allowed for allowed in RANKS if allowed >= rank)
    head = " --enable-lora-embedding-modules" if lora.adapts_head else ""
    return f"vllm serve MODEL --enable-lora --max-lora-rank {limit}{head} --lora-modules adapter=THIS_FOLDER"


def _per_expert(lora: Lora, fused: PeftLayout) -> PeftLayout:
    """vLLM takes a module's rank from its tensors, so a lower one needs no entry in the configuration."""
    modules = tuple(single for module in fused.modules for single in _one_by_one(lora, module))
    rank = max(module.rank for module in modules)
    config: dict[str, Any] = fused.config | {
        "r": rank,
        "lora_alpha": alpha_for(lora.settings.scale, rank),
        "rank_pattern": {},
        "alpha_pattern": {},
        "target_modules": list(dict.fromkeys(module.path.rpartition(".")[2] for module in modules)),
        "target_parameters": None,
    }
    return dataclasses.replace(fused, config=config, modules=modules, expert_format="per-expert")


def _one_by_one(lora: Lora, module: PeftModule) -> Iterator[PeftModule]:
    if module.grid[0][0].expert is None:
        yield module
        return
    for parts in module.grid:
        for p in parts:
            yield PeftModule(mixtral_path(p) if lora.family == "mixtral" else p.name, ((p,),), module.rank)
