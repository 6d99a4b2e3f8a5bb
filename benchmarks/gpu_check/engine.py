"""Training and decoding on one model, with a pool's default settings, beside the frozen base and PEFT."""

import gc
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.gpu_check.peers import PeftRates, peft_rates
from benchmarks.gpu_check.sizes import TENANTS, Model, Sizes, sizes
from benchmarks.gpu_check.table import Row, attempt, report
from benchmarks.local_trainer import local_trainer, random_batch, sample_all, step_each, succeeded
from benchmarks.random_models import save_model
from benchmarks.timing import warmed_up
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.actors.training.trainer import Trainer
from pissa_serve.clients.schemas.adapters import Init
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.sampling import SampleRequest
from pissa_serve.clients.schemas.training import AdapterDType

FROZEN_BASE = AdapterSpec(LoraSettings(rank=1, targets=("v_proj",), layers=(0,)), "lora", dtype="bfloat16")
"""The least adapter whose gradient has to go back through every layer."""
STARTS = {"lora": "LoRA", "pissa": "PiSSA"}


@dataclass(frozen=True)
class Bench:
    trainer: Trainer
    model: Model
    sizes: Sizes
    peft: PeftRates

    def train(self, count: int, init: Init, products: AdapterDType = "float32") -> None:
        """The frozen base gets all the tenants' tokens, and takes turns with them."""
        check = f"{self.model.name}: training {count} × {STARTS[init]}, {products} adapters"
        spec = AdapterSpec(LoraSettings(rank=self.sizes.lora_rank), init, dtype=products)
        with (
            attempt(check),
            self._adapters(count, spec) as names,
            self._adapters(1, FROZEN_BASE, "base") as base,
        ):
            shape = self.sizes.sequences, self.sizes.length, self.model.config["vocab_size"]
            batches = {name: random_batch(*shape, seed) for seed, name in enumerate(names)}
            everything = {base[0]: [datum for data in batches.values() for datum in data]}
            steps = {"ours": batches, "base": everything}
            seconds = warmed_up({who: partial(step_each, self.trainer, steps[who]) for who in steps}, self.sizes.rounds)
            ours, frozen = (count * self.sizes.sequences * self.sizes.length / seconds[who] for who in steps)
            target = "85%" if count == TENANTS else ""
            report(Row(check, _rate(ours), f"the frozen base, {_rate(frozen)}", f"{ours / frozen:.0%}", target))
            if products == "float32":  # as PEFT's are
                report(_beside_peft(check, ours, self.peft.training.get(count)))

    def decode(self, count: int) -> None:
        """Whole requests, so the prompt's pass is included."""
        check = f"{self.model.name}: decoding {count} × LoRA"
        spec, sizes = AdapterSpec(LoraSettings(rank=self.sizes.lora_rank), "lora"), self.sizes
        with attempt(check), self._adapters(count, spec, frozen=True) as names:
            prompts = random_batch(count, sizes.prompt, self.model.config["vocab_size"])
            request = partial(SampleRequest, num_samples=sizes.samples, max_tokens=sizes.new_tokens, ignore_eos=True)
            works = [SampleWork(name, name, request(prompt=prompts[i].tokens), i) for i, name in enumerate(names)]
            tokens = count * sizes.samples * sizes.new_tokens

            def sample() -> None:
                ended = sample_all(self.trainer, works, sizes.new_tokens)
                assert sum(len(one.tokens) for result in ended.values() for one in succeeded(result).samples) == tokens

            seconds = warmed_up({"ours": sample}, sizes.rounds)["ours"]
            report(_beside_peft(check, tokens / seconds, self.peft.decoding.get(count)))

    @contextmanager
    def _adapters(self, count: int, spec: AdapterSpec, kind: str = "own", frozen: bool = False) -> Iterator[list[str]]:
        names = [f"{kind}{number}" for number in range(count)]
        with ExitStack() as made:
            for name in names:
                self.trainer.create(name, spec, frozen=frozen)
                made.callback(self.trainer.delete, name)
            yield names


def _rate(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.0f} tokens/s"


def _beside_peft(check: str, ours: float, peft: float | None) -> Row:
    if peft is None:
        return Row(check, _rate(ours), "PEFT failed")
    return Row(check, _rate(ours), f"PEFT, {_rate(peft)}", f"{ours / peft:.2f}×")


def main(kind: str) -> None:
    chosen = sizes()
    model = chosen.models[kind]
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), model.config)
        # PEFT goes first and leaves, since a pool takes its budgets from the memory that is free.
        peft = peft_rates(folder, model, chosen)
        gc.collect()
        torch.cuda.empty_cache()
        with local_trainer(folder, chosen.dtype) as trainer:
            bench = Bench(trainer, model, chosen, peft)
            bench.train(TENANTS, "lora")
            bench.train(1, "lora")
            bench.decode(TENANTS)
            bench.decode(1)
            # PiSSA is late because the pool must first decompose the model, which could use up the time.
            bench.train(TENANTS, "lora", "bfloat16")
            bench.train(TENANTS, "pissa")
            bench.train(1, "pissa")
            bench.train(TENANTS, "pissa", "bfloat16")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
