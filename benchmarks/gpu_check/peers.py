"""PEFT's tokens per second in training and in decoding, on the work that the engine is given."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from benchmarks.gpu_check.sizes import TENANTS, Model, Sizes
from benchmarks.gpu_check.table import attempt
from benchmarks.local_trainer import ADAM, random_batch
from benchmarks.peft_tenants import PeftTenants, with_new_adapters
from benchmarks.timing import warmed_up

NAMES = [f"tenant{number}" for number in range(TENANTS)]


@dataclass
class PeftRates:
    """By the number of tenants. What PEFT failed at is absent."""

    training: dict[int, float] = field(default_factory=dict)
    decoding: dict[int, float] = field(default_factory=dict)


def peft_rates(folder: str, model: Model, sizes: Sizes) -> PeftRates:
    rates = PeftRates()
    with attempt(f"{model.name}: PEFT"):
        adapted = with_new_adapters(folder, sizes.dtype, NAMES, sizes.lora_rank)
        peft = PeftTenants(adapted, ADAM)
        for count in (1, TENANTS):
            rates.training[count] = _training(peft, NAMES[:count], model, sizes)
        adapted.eval()
        # By turns, many tenants get the rate of one. PEFT can also batch them, unless experts have adapters.
        rates.decoding = dict.fromkeys((1, TENANTS), _decoding(adapted, NAMES[:1], model, sizes))
        if "num_experts" not in model.config:
            rates.decoding[TENANTS] = max(rates.decoding[1], _decoding(adapted, NAMES, model, sizes))
    return rates


def _training(peft: PeftTenants, names: list[str], model: Model, sizes: Sizes) -> float:
    vocabulary = model.config["vocab_size"]
    batches = {name: random_batch(sizes.sequences, sizes.length, vocabulary, seed) for seed, name in enumerate(names)}
    seconds = warmed_up({"turns": lambda: [peft.step(name, data) for name, data in batches.items()]}, sizes.rounds)
    return len(names) * sizes.sequences * sizes.length / seconds["turns"]


def _decoding(adapted: Any, names: list[str], model: Model, sizes: Sizes) -> float:
    """Several tenants are served in one batch."""
    each_row = [name for name in names for _ in range(sizes.samples)]
    prompts = torch.randint(model.config["vocab_size"], (len(each_row), sizes.prompt), device=adapted.device)
    options: dict[str, object] = {"adapter_names": each_row} if len(names) > 1 else {}
    options |= {"min_new_tokens": sizes.new_tokens, "max_new_tokens": sizes.new_tokens, "do_sample": True, "top_k": 0}
    generate = partial(adapted.generate, prompts, attention_mask=torch.ones_like(prompts), pad_token_id=0, **options)
    return len(each_row) * sizes.new_tokens / warmed_up({"generate": generate}, sizes.rounds)["generate"]
