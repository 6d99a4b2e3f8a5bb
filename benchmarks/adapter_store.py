"""The adapter store: 1,000 adapters within a memory budget, the cost of a swap, and the cost of a new adapter.

python -m benchmarks.adapter_store
torchrun --nproc-per-node 1 -m benchmarks.adapter_store
"""

import itertools
import tempfile
import time
from collections import Counter

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.local_trainer import local_trainer, random_batch, step_together
from benchmarks.matrices import SMOLLM2
from benchmarks.timing import in_turns, print_table
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.clients.schemas.lora import LoraSettings

MIB = 2**20
TINY = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SPECS = {init: AdapterSpec(LoraSettings(rank=16), init) for init in ("lora", "pissa")}


def many_adapters() -> None:
    """Every adapter is created and trained, then trained again after all the others have pushed it out."""
    data, rows = random_batch(1, 32, TINY["vocab_size"]), []
    with tempfile.TemporaryDirectory() as model:
        AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **TINY)).save_pretrained(model)
        with local_trainer(model, "float32", device_bytes=32 * MIB, host_bytes=64 * MIB) as trainer:

            def train(names: list[str]) -> list[float]:
                return step_together(trainer, names, data)

            trainer.create("alone", SPECS["pissa"])
            alone = train(["alone"]) + train(["alone"])
            trainer.delete("alone")
            idle = psutil.Process().memory_info().rss
            for count in (100, 1000):
                names, start = [str(number) for number in range(count)], time.perf_counter()
                for name in names:
                    trainer.create(name, SPECS["pissa"])
                losses, peak = [], 0
                for _, first in itertools.product(range(2), range(0, count, 10)):
                    losses += train(names[first : first + 10])
                    peak = max(peak, psutil.Process().memory_info().rss)
                seconds, status = time.perf_counter() - start, trainer.status()
                tiers = Counter(status.tiers.values())
                rows.append(
                    [
                        count,
                        " / ".join(str(tiers[tier]) for tier in ("device", "host", "storage")),
                        f"{sum(status.used_bytes.values()) / MIB:.0f} MiB",
                        f"{(peak - idle) / MIB:.0f} MiB",
                        f"{1000 * seconds / count:.0f} ms",
                        f"{max(abs(loss / alone[1] - 1) for loss in losses[count:]):.0e}",
                    ]
                )
                for name in names:
                    trainer.delete(name)
    header = ["Adapters", "Device / host / storage", "State", "Peak growth", "Time per adapter", "Loss against alone"]
    print_table("Adapters of a tiny model in 32 MiB of device and 64 MiB of host memory", header, rows)


def swaps_and_creation() -> None:
    names = map(str, itertools.count())
    with local_trainer(SMOLLM2, "bfloat16") as trainer:

        def create(init: str) -> int:
            trainer.create(name := next(names), SPECS[init])
            size = trainer.store.size(name)
            trainer.delete(name)
            return size

        create("pissa")
        size = create("lora")
        creating = in_turns({init: lambda init=init: create(init) for init in SPECS}, 9)
    with local_trainer(SMOLLM2, "bfloat16", device_bytes=size) as trainer:
        for name in "ab":
            trainer.create(name, SPECS["lora"])
        elements = sum(tensor.numel() for tensor in trainer.store.resident("b").tensors.values())
        host = torch.ones(elements, pin_memory=torch.cuda.is_available())
        device, turns = torch.ones(elements, device=trainer.stage.groups.device), itertools.cycle("ab")
        swapping = in_turns(
            {
                "swap": lambda: trainer.store.resident(next(turns)),
                "copy": lambda: (host.copy_(device), device.copy_(host)),
            },
            21,
        )
    pairs = [
        ("Creating a PiSSA adapter on a warm pool", creating["pissa"], "a LoRA adapter", creating["lora"]),
        (f"Swapping {4 * elements / MIB:.0f} MiB out and in", swapping["swap"], "a copy each way", swapping["copy"]),
    ]
    rows = [[work, f"{1000 * a:.0f} ms", peer, f"{1000 * b:.0f} ms", f"{a / b:.2f}×"] for work, a, peer, b in pairs]
    print_table("SmolLM2-135M, r=16", ["Work", "Time", "Beside", "Its time", "Ratio"], rows)


if __name__ == "__main__":
    many_adapters()
    swaps_and_creation()
