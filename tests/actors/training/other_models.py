"""Models without a Megatron family, and transformers with PEFT as their oracle."""

import functools
import warnings

import torch
from peft import LoraConfig, get_peft_model
from torch.func import functional_call
from transformers import AutoModelForCausalLM

from pissa_serve.actors.formats.source import resolve_source
from pissa_serve.actors.models.transformers.outline import read_whole_model
from pissa_serve.actors.training.orders import TrainerSettings
from pissa_serve.clients.schemas.layout import Layout
from tests.actors.training.oracle import AdamOracle
from tests.actors.training.pool import Pool
from tests.tiny_models import tiny_model

EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 24}
OTHERS = {
    "gpt2": {},  # fused and transposed projections, dropout, a table of positions, a tied head
    "gpt_neox": {},
    "opt": {
        "ffn_dim": 48,
        "word_embed_proj_dim": 32,
        "init_std": 0.1,
    },  # flat rows, and a head narrower than the layers
    "bloom": {},  # ALiBi
    "falcon": {},  # a linear class of its own
    "gemma2": {"head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "phi": {},  # a head with a bias
    "cohere": {"logit_scale": 0.5},
    "biogpt": {},  # a tied head under another name
    "olmoe": EXPERTS | {"num_experts": 4},
    "llama4_text": EXPERTS
    | {
        "num_local_experts": 4,
        "intermediate_size_mlp": 48,
        "head_dim": 8,
        "attention_chunk_size": 6,
        "floor_scale": 4,
        "no_rope_layers": [1, 0],
    },
    "mamba": {"state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama": {
        "max_position_embeddings": 12,
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
    },
    "phimoe": EXPERTS
    | {
        "num_local_experts": 4,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 100.0,
            "original_max_position_embeddings": 12,
            "short_factor": [1.0] * 4,
            "long_factor": [3.0] * 4,
            "short_mscale": 1.0,
            "long_mscale": 1.2,
        },
    },
}


def other_model(family):
    return tiny_model(family, **OTHERS[family])


@functools.cache
def outline(folder):
    source = resolve_source(str(folder))
    return source, read_whole_model(source.config, source.shapes)


def open_pool(folder, scratch, **settings):
    """On ranks that are already running, so that one group of them serves many models."""
    from pissa_serve.actors.training.trainer import Trainer

    layout = Layout(tp=1, pp=1, ep=1, etp=1, ranks=torch.distributed.get_world_size())
    defaults = {"dtype": "float32", "max_sequence_tokens": 256, "spill": str(scratch / "spill")}
    return Pool(Trainer(*outline(folder), TrainerSettings(layout, **defaults | settings)), scratch)


def load(folder):
    # Only eager attention applies a cap on the scores.
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def logits_alone(model, tokens, weights=None):
    """A short sequence first makes transformers forget the rotary frequencies of an earlier long one."""
    with torch.no_grad():
        model(input_ids=torch.tensor([[5]]), use_cache=False)
    inputs = {"input_ids": torch.tensor([tokens]), "use_cache": False}
    return functional_call(model, weights or {}, (), inputs, tie_weights=False).logits[0]


def scores(model, data, weights=None):
    rows = [logits_alone(model, datum.tokens, weights).log_softmax(-1) for datum in data]
    return torch.cat(rows).gather(1, torch.tensor([target for datum in data for target in datum.targets])[:, None])[
        :, 0
    ]


class PeftOracle(AdamOracle):
    """PEFT's layers on the residual, and torch's AdamW. Experts are merged by formula: PEFT ties gate's A to up's."""

    def __init__(self, folder, state, scale):
        super().__init__(state)
        self.scale, base = scale, load(folder)
        head = next(name for name, module in base.named_modules() if module is base.get_output_embeddings())
        names = [key.removesuffix(".lora_A") for key in self.weights if key.endswith(".lora_A")]
        self.experts = [name for name in names if ".experts." in name]
        self.paths = {name: head if name == "lm_head" else name for name in names if name not in self.experts}
        rank = len(self.weights[f"{names[0]}.lora_A"])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of transposed layers and tied heads, which it handles
            config = LoraConfig(r=rank, lora_alpha=scale * rank, target_modules=list(self.paths.values()))
            self.model = get_peft_model(base, config).base_model.model.eval().requires_grad_(False)

    def backward(self, data):
        logprobs = scores(self.model, data, self._weights())
        (logprobs @ -torch.tensor([weight for datum in data for weight in datum.weights])).backward()
        return logprobs.detach()

    def _weights(self):
        weights = {}
        for name, path in self.paths.items():
            layer, start = self.model.get_submodule(path), self._start(name)
            transposed = not isinstance(layer.base_layer, torch.nn.Linear)
            weights[f"{path}.base_layer.weight"] = layer.base_layer.weight - (start.T if transposed else start)
            weights |= {f"{path}.lora_{side}.default.weight": self.weights[f"{name}.lora_{side}"] for side in "AB"}
        for name in self.experts:
            block, expert, target = name.rsplit(".", 2)
            key = f"{block}.{'down_proj' if target == 'down_proj' else 'gate_up_proj'}"
            matrix = weights.setdefault(key, self.model.get_parameter(key).clone())[int(expert)]
            update = self.scale * self.weights[f"{name}.lora_B"] @ self.weights[f"{name}.lora_A"] - self._start(name)
            matrix = matrix if matrix.shape[1] == update.shape[1] and len(matrix) % len(update) == 0 else matrix.T
            first = len(update) * (target == "up_proj")
            matrix[first : first + len(update)].add_(update)
        return weights

    def _start(self, name):
        if not self.starts:
            return torch.zeros(1, 1)
        return self.scale * self.starts[f"{name}.lora_B.start"] @ self.starts[f"{name}.lora_A.start"]
