"""Tiny Qwen3.5 models under names that the cookbook knows, and what its recipes leave behind."""

import json
import re

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tests.actors.formats.test_engine_exports import read
from tests.tiny_models import SHAPE

DENSE, MOE = "Qwen/Qwen3.5-4B", "Qwen/Qwen3.5-35B-A3B"
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
_PLAIN = [*_SPECIAL, "\n", *map(chr, range(32, 127))]
TWOS = range(len(_PLAIN), SHAPE["vocab_size"])
"""Tokens that each answer 1 + 1, so that a random model is sometimes right."""


def tokenizer():
    words = _PLAIN + [f"{token}: 2" for token in TWOS]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(_SPECIAL)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_SPECIAL[2])


def logged(folder, metric):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row[metric] for row in rows if metric in row]


@torch.no_grad()
def logprobs_after(model, tokens):
    """[position, token]"""
    return model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)


@torch.no_grad()
def with_factors_added(model, adapter):
    """Adds an adapter that names experts one by one to a Qwen3.5, which holds them fused. PEFT would drop those."""
    for path, (a, b) in read(adapter)[1].items():
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj", path):
            experts, number = model.get_submodule(found[1]), int(found[2])
            gate, up = experts.gate_up_proj[number].chunk(2)
            weight = {"gate": gate, "up": up, "down": experts.down_proj[number]}[found[3]]
        else:
            weight = model.get_submodule(path).weight
        weight += b @ a
    return model
