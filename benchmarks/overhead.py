"""What adapters cost above the frozen base's own forward pass and input gradients. SmolLM2-135M, r=16, no server.

    python -m benchmarks.overhead [--dtype bfloat16]
    torchrun --nproc-per-node 1 -m benchmarks.overhead

Eight tenants each take a step of 8×128 tokens, the optimizer included. The base runs one such batch in transformers.
"""

import argparse
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from benchmarks.local_trainer import DEFAULT_DTYPE, local_trainer, random_batch, step_together
from benchmarks.matrices import SMOLLM2
from benchmarks.timing import in_turns, print_table
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.clients.schemas.lora import LoraSettings

TENANTS, DATA = 8, random_batch(8, 128)


def frozen_pass(model: torch.nn.Module) -> None:
    tokens, targets = (
        torch.tensor([getattr(d, name) for d in DATA]).to(model.device) for name in ("tokens", "targets")
    )
    embedded = model.get_input_embeddings()(tokens).requires_grad_()
    logits = model(inputs_embeds=embedded, use_cache=False).logits.flatten(0, 1).float()
    torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="sum").backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default=DEFAULT_DTYPE)
    dtype = parser.parse_args().dtype
    with local_trainer(SMOLLM2, dtype) as trainer:
        base = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype).requires_grad_(False)
        contenders = {"base": partial(frozen_pass, base.to(trainer.stage.groups.device))}
        contenders["base"]()
        for products in ("float32", "bfloat16"):
            names = [f"{products} {number}" for number in range(TENANTS)]
            for name in names:
                trainer.create(name, AdapterSpec(LoraSettings(rank=16), "lora", dtype=products))
            contenders[products] = partial(step_together, trainer, names, DATA)
        rates = {name: 8 * 128 / seconds for name, seconds in in_turns(contenders).items()}
    alone = rates.pop("base")
    rows = (
        [name, f"{TENANTS * rate:.0f}", f"{alone:.0f}", f"{TENANTS * rate / alone:.0%}"] for name, rate in rates.items()
    )
    header = ["Adapters' dtype", "Ours", "The frozen base", "Share"]
    print_table(f"{TENANTS} tenants, 8×128 tokens each: tokens per second on a {dtype} base", header, rows)


if __name__ == "__main__":
    main()
