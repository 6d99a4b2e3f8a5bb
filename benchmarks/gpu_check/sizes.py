"""What is measured: real layer shapes on a GPU, and tiny ones on the CPU."""

from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.shapes import QWEN_8B, QWEN_30B

TENANTS = 16


@dataclass(frozen=True)
class Model:
    name: str
    config: dict[str, Any]


@dataclass(frozen=True)
class Sizes:
    models: dict[str, Model]
    dtype: str
    solver_rank: int
    lora_rank: int
    sequences: int
    """Of each tenant in a step."""
    length: int
    samples: int
    """Of each tenant."""
    prompt: int
    new_tokens: int
    rounds: int

    def describe(self) -> str:
        models = " and ".join(f"{m.config['num_hidden_layers']} layers of {m.name}" for m in self.models.values())
        return (
            f"Random {self.dtype} weights in {models}. The solver finds {self.solver_rank} triplets. Adapters have "
            f"rank {self.lora_rank}. A tenant's step is {self.sequences}×{self.length} tokens, with the optimizer. It "
            f"draws {self.samples} samples of {self.new_tokens} tokens from a prompt of {self.prompt}. Times are "
            f"medians of {self.rounds} after a warm-up; `torch.linalg.svd` runs once."
        )


def _first_layers(name: str, config: dict[str, Any], layers: int, of: int) -> Model:
    """The vocabulary shrinks with the depth. A whole output head would outweigh the layers and hide the adapters."""
    vocabulary = config["vocab_size"] * layers // of // 128 * 128
    return Model(name, config | {"num_hidden_layers": layers, "vocab_size": vocabulary})


_TINY = {"hidden_size": 64, "head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 128}
_TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

ON_A_GPU = Sizes(
    {"dense": _first_layers("Qwen3-8B", QWEN_8B, 4, 36), "moe": _first_layers("Qwen3-30B-A3B", QWEN_30B, 2, 48)},
    "bfloat16",
    solver_rank=64,
    lora_rank=16,
    sequences=4,
    length=512,
    samples=4,
    prompt=128,
    new_tokens=64,
    rounds=5,
)
ON_THE_CPU = Sizes(
    {
        "dense": Model("Tiny dense", QWEN_8B | _TINY | {"num_hidden_layers": 2, "intermediate_size": 96}),
        "moe": Model("Tiny MoE", QWEN_30B | _TINY | _TINY_EXPERTS | {"num_hidden_layers": 2}),
    },
    "float32",
    solver_rank=4,
    lora_rank=4,
    sequences=1,
    length=8,
    samples=2,
    prompt=4,
    new_tokens=3,
    rounds=1,
)


def sizes() -> Sizes:
    return ON_A_GPU if torch.cuda.is_available() else ON_THE_CPU
