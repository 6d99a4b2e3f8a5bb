"""How far the trainer's log-probabilities lie from the sampler's for the same tokens, in bf16. No server.

    python -m benchmarks.logprob_gap

An adapter takes one step, samples at temperature 1, and then scores its samples in a pass, as RL does.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.local_trainer import ask, local_trainer, sample_all, step_each, succeeded
from benchmarks.matrices import GRANITE, SMOLLM2
from benchmarks.timing import print_table
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.actors.models.routing import routing_shape
from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.actors.training.calls import RunPass
from pissa_serve.actors.training.orders import PassWork
from pissa_serve.clients.schemas.columns import Columns
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.sampling import SampleRequest
from pissa_serve.clients.schemas.training import Datum, Loss

PROMPTS = ("To bake a loaf of bread, first", "The sum of the first ten odd numbers is", "def merge(left, right):")
SAMPLES, TOKENS, RANK = 8, 48, 8


def rows(model: str, dtype: str) -> Iterator[list[str]]:
    prompts = AutoTokenizer.from_pretrained(model)(list(PROMPTS)).input_ids
    with local_trainer(model, dtype) as trainer:
        routed = routing_shape(trainer.stage.architecture) is not None
        trainer.create("policy", AdapterSpec(LoraSettings(rank=RANK), "lora"))
        step_each(trainer, {"policy": [Datum(tokens=ids[:-1], targets=ids[1:]) for ids in prompts]})
        trainer.freeze("policy", "sampler")
        settings = {"num_samples": SAMPLES, "max_tokens": TOKENS, "ignore_eos": True, "routing": routed}
        works = [
            SampleWork(str(n), "sampler", SampleRequest(prompt=ids, **settings), n) for n, ids in enumerate(prompts)
        ]
        results, data, sampled = sample_all(trainer, works, TOKENS), [], []
        for work in works:
            result = succeeded(results[work.id])
            for sample in result.samples:
                ids, routing = work.request.prompt + sample.tokens, routed and result.prompt_routing + sample.routing
                data.append(Datum(tokens=ids[:-1], targets=ids[1:], routing=routing or None))
                sampled.append(sample.logprobs)
        batches = {"the pass's own" if routed else "": [each.model_copy(update={"routing": None}) for each in data]}
        for label, batch in (batches | ({"replayed": data} if routed else {})).items():
            columns = Columns.of(batch)
            call = RunPass([PassWork("policy", columns, Loss())], True, trainer.budgets.micro_batch_tokens)
            scores = np.frombuffer(succeeded(ask(trainer, call)[0]).logprobs, "<f4")
            gaps = np.array([scores[end - TOKENS : end] for end in columns.starts[1:]]) - np.array(sampled)
            sizes = np.abs(gaps).mean(), np.quantile(np.abs(gaps), 0.99), np.abs(gaps).max()
            divergence = (np.expm1(gaps) - gaps).mean()
            yield [Path(model).name, label, *(f"{size:.3f}" for size in sizes), f"{divergence:.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=[SMOLLM2, GRANITE])
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    torch.set_num_threads(1)
    title = f"Trainer less sampler, over {len(PROMPTS) * SAMPLES * TOKENS:,} tokens on a {options.dtype} base"
    header = ["Model", "Routing", "Mean size", "99th percentile", "Largest", "KL a token"]
    print_table(title, header, [row for model in options.models for row in rows(model, options.dtype)])


if __name__ == "__main__":
    main()
