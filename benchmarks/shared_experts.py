"""Per-expert against shared-outer adapters, LoRA and PiSSA, on Granite 3.1 1B-A400M and GSM8K. No server.

    python -m benchmarks.shared_experts FOLDER

FOLDER holds GSM8K's train.jsonl and test.jsonl (Cobbe et al., 2021; OpenAI, MIT licence). All adapters see the same
batches and take their steps in turns, each in a pass of its own, on one thread. A step's time is CPU time.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.local_trainer import DEFAULT_DTYPE, ask, local_trainer, save, step_each, succeeded
from benchmarks.matrices import GRANITE
from benchmarks.starts import INITS, held_out_batch, training_batches
from benchmarks.timing import print_table
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.actors.training.calls import RunPass
from pissa_serve.actors.training.orders import PassWork
from pissa_serve.actors.training.trainer import Trainer
from pissa_serve.clients.schemas.columns import Columns
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.training import AdamSettings, Datum, Loss

RANK, HELD_OUT = 8, 32
RATES = {"lora": "1e-3", "pissa": "2e-4"}
SHARING = {"none": "Per expert", "outer": "Shared outer"}


def held_out_loss(trainer: Trainer, name: str | None, data: list[Datum]) -> float:
    work = PassWork(name, Columns.of(data), Loss())
    return succeeded(ask(trainer, RunPass([work], False, trainer.budgets.micro_batch_tokens))[0]).loss


def saved_bytes(trainer: Trainer, name: str) -> int:
    """Of a checkpoint to sample from."""
    with tempfile.TemporaryDirectory() as folder:
        save(trainer, name, Path(folder))
        return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))


def compare(trainer: Trainer, batches: list[list[Datum]], held_out: list[Datum]) -> list[list[str]]:
    arms = {f"{init} {sharing}": (init, sharing) for init in RATES for sharing in SHARING}
    seconds, rows = {name: [] for name in arms}, []
    for name, (init, sharing) in arms.items():
        trainer.create(name, AdapterSpec(LoraSettings(rank=RANK, expert_sharing=sharing), init))
    for batch, name in itertools.product(batches, arms):
        adam = AdamSettings(learning_rate=float(RATES[arms[name][0]]), grad_clip_norm=1.0)
        start = time.process_time()
        [loss] = step_each(trainer, {name: batch}, adam)
        seconds[name].append(time.process_time() - start)
        print(json.dumps({"adapter": name, "loss": loss, "seconds": seconds[name][-1]}), flush=True)
    for name, (init, sharing) in arms.items():
        loss, size = held_out_loss(trainer, name, held_out), saved_bytes(trainer, name)
        figures = f"{loss:.3f}", f"{size / 2**20:.0f}", f"{statistics.median(seconds[name]):.2f}"
        rows.append([INITS[init], RATES[init], SHARING[sharing], *figures])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    batches = training_batches(tokenizer, options.data, options.steps, seed=0)
    held_out = held_out_batch(tokenizer, options.data, HELD_OUT)
    with local_trainer(options.model, DEFAULT_DTYPE) as trainer:
        original = held_out_loss(trainer, None, held_out)
        rows = compare(trainer, batches, held_out)
    title = f"{options.steps} steps at r={RANK} on a {DEFAULT_DTYPE} base, from a held-out loss of {original:.3f}"
    header = ["Start", "Learning rate", "Experts", "Held-out loss", "Saved for sampling, MiB", "Step, s"]
    print_table(title, header, rows)


if __name__ == "__main__":
    main()
