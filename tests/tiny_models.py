"""Small random models of every Megatron family, built and saved by transformers."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SHAPE = {
    "vocab_size": 131,  # a prime, so that tensor parallelism has to pad it
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32},
    "qwen2_moe": {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 48,
    },
    "granitemoe": {
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
}


def tiny_model(family, dtype="float32", *, seed=0, fused=False, shard_size="1GB", **config):
    """The folder of a saved model, shared by all tests: copy it before changing it.

    `fused` saves experts as transformers holds them in memory, in 3-D tensors.
    """
    return _saved(family, dtype, seed, fused, shard_size, json.dumps(config, sort_keys=True))


@functools.cache
def tiny_chat_model(family="qwen3", more_words=(), **config):
    """A tiny model with a tokenizer: one token for each byte, ChatML's special tokens and its template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *more_words]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(words[:3])
    template = (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    folder = tiny_model(family, vocab_size=len(words), max_position_embeddings=4096, **config)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=words[2], pad_token=words[0])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


@functools.cache
def _saved(family, dtype, seed, fused, shard_size, overrides):
    config = AutoConfig.for_model(family, **(SHAPE | FAMILIES.get(family, {}) | json.loads(overrides)))
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms of one and biases of zero would hide a wrong mapping
                parameter.add_(0.1 * torch.randn_like(parameter))
    folder = Path(tempfile.mkdtemp(prefix=f"tiny-{family}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size, save_original_format=not fused)
    return folder
