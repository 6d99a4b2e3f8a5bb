"""Sampling beside transformers' `generate` with PEFT, on SmolLM2-135M with r=16 adapters.

    python -m benchmarks.sampling [--dtype float32]

Each tenant draws 4 samples of 32 tokens from a 32-token prompt. PEFT serves several tenants in the faster of its two
ways: by turns, or in one batch through `adapter_names`.
"""

import argparse
from collections.abc import Iterator

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.local_trainer import local_trainer, random_batch, sample_all
from benchmarks.matrices import SMOLLM2
from benchmarks.timing import in_turns, print_table
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.actors.training.trainer import Trainer
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.sampling import SampleRequest

TENANTS = [f"tenant{number}" for number in range(8)]
REQUEST = SampleRequest(prompt=random_batch(1, 32)[0].tokens, num_samples=4, max_tokens=32, ignore_eos=True)


def rows(trainer: Trainer, dtype: str) -> Iterator[list[object]]:
    device = trainer.stage.groups.device
    config = LoraConfig(r=16, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype), config)
    for name in TENANTS:
        model.add_adapter(name, config)
        trainer.create(name, AdapterSpec(LoraSettings(rank=16), "lora"), frozen=True)
    model.to(device).eval()

    def generate(sequences: int, **options: object) -> None:
        prompts = torch.tensor([REQUEST.prompt] * sequences, device=device)
        length = {"min_new_tokens": REQUEST.max_tokens, "max_new_tokens": REQUEST.max_tokens}
        mask = torch.ones_like(prompts)
        model.generate(prompts, attention_mask=mask, do_sample=True, top_k=0, pad_token_id=0, **length, **options)

    def by_turns(names: list[str]) -> None:
        for name in names:
            if len(names) > 1:
                model.set_adapter(name, inference_mode=True)
            generate(REQUEST.num_samples)

    def ours(names: list[str]) -> None:
        ended = sample_all(trainer, [SampleWork(name, name, REQUEST, 0) for name in names], REQUEST.max_tokens)
        assert [len(sample.tokens) for name in names for sample in ended[name].samples] == [32] * 4 * len(names)

    for names in (TENANTS[:1], TENANTS):
        contenders = {"ours": lambda names=names: ours(names), "by turns": lambda names=names: by_turns(names)}
        if len(names) > 1:
            each_row = [name for name in names for _ in range(REQUEST.num_samples)]
            contenders["in one batch"] = lambda rows=each_row: generate(len(rows), adapter_names=rows)
        tokens = len(names) * REQUEST.num_samples * REQUEST.max_tokens
        rates = {
            name: tokens / seconds
            for name, seconds in in_turns(contenders, once=["by turns"] * (len(names) > 1)).items()
        }
        own = rates.pop("ours")
        peers = ", ".join(f"{rate:.0f} {name}" for name, rate in rates.items())
        yield [len(names), f"{own:.0f}", peers, f"{own / max(rates.values()):.2f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32")
    dtype = parser.parse_args().dtype
    with local_trainer(SMOLLM2, dtype) as trainer:
        print_table(f"Sampled tokens per second, {dtype}", ["Tenants", "Ours", "PEFT", "Ratio"], rows(trainer, dtype))


if __name__ == "__main__":
    main()
