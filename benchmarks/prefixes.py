"""A training step on answers to one prompt, beside the same step on unrelated sequences. No server.

    python -m benchmarks.prefixes [--model MODEL] [--dtype float32]

The two take turns on one thread, and the time is CPU time.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch

from benchmarks.local_trainer import DEFAULT_DTYPE, local_trainer, random_batch, step_together
from benchmarks.matrices import SMOLLM2
from benchmarks.timing import print_table
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.training import Datum

ANSWERS, PROMPT_TOKENS, ANSWER_TOKENS, RANK, ROUNDS = 16, 512, 32, 16, 3


def with_one_prompt(data: list[Datum]) -> list[Datum]:
    texts = [[*data[0].tokens[:PROMPT_TOKENS], *each.tokens[PROMPT_TOKENS:], each.targets[-1]] for each in data]
    return [Datum(tokens=text[:-1], targets=text[1:]) for text in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--dtype", default=DEFAULT_DTYPE)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with local_trainer(options.model, options.dtype) as trainer:
        unrelated = random_batch(ANSWERS, PROMPT_TOKENS + ANSWER_TOKENS, trainer.stage.architecture.vocab_size)
        batches = {"one prompt": with_one_prompt(unrelated), "unrelated": unrelated}
        trainer.create("adapter", AdapterSpec(LoraSettings(rank=RANK), "lora"))
        step_together(trainer, ["adapter"], batches["one prompt"])
        seconds = {name: [] for name in batches}
        for _ in range(ROUNDS):
            for name, data in batches.items():
                start = time.process_time()
                step_together(trainer, ["adapter"], data)
                seconds[name].append(time.process_time() - start)
    shared, apart = map(statistics.median, seconds.values())
    model = f"{Path(options.model).name}, {options.dtype}, r={RANK}"
    title = f"{ANSWERS} answers of {ANSWER_TOKENS} tokens after {PROMPT_TOKENS}: CPU seconds for a step ({model})"
    print_table(
        title, ["One prompt", "Unrelated", "Ratio"], [[f"{shared:.1f}", f"{apart:.1f}", f"{apart / shared:.1f}×"]]
    )


if __name__ == "__main__":
    main()
