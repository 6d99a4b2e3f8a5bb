"""Three starts at two learning rates on GSM8K: six tenants of one pool, trained by the steps of examples/sft.py.

    python -m benchmarks.finetuning FOLDER [--plot docs/finetuning.png]

FOLDER holds GSM8K's train.jsonl and test.jsonl (Cobbe et al., 2021; OpenAI, MIT licence). Plotting needs matplotlib.
A seed decides the training problems and LoRA's random A.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from transformers import AutoTokenizer

from benchmarks.matrices import SMOLLM2
from benchmarks.server import running_server
from benchmarks.starts import INITS, MARKERS, SEEDS, held_out_batch, over_seeds, training_batches
from benchmarks.timing import print_table
from examples.sft import evaluate, train_step
from pissa_serve.clients import Client, Datum

RANK, HELD_OUT = 16, 16
RATES = ("2e-4", "1e-3")


@dataclass(frozen=True)
class Run:
    """One seed's losses, by tenant."""

    steps: list[dict[str, float]]
    """Each on a batch that no tenant has seen before."""
    held_out: dict[str, float]


def run(client: Client, model: str, batches: list[list[Datum]], held_out: list[Datum], seed: int) -> Run:
    tenants = {
        f"{init} {rate}": client.create_adapter(model, rank=RANK, init=init, seed=seed)
        for init in INITS
        for rate in RATES
    }
    rates, steps = {name: float(name.split()[1]) for name in tenants}, []
    for batch in batches:
        steps.append(train_step(tenants, batch, rates))
        print(json.dumps({"seed": seed, "step": len(steps), "loss": steps[-1]}), flush=True)
    result = Run(steps, evaluate(tenants, held_out))
    print(json.dumps({"seed": seed, "held_out": result.held_out}), flush=True)
    for adapter in tenants.values():
        adapter.delete()
    return result


def plot(runs: list[Run], path: Path) -> None:
    figure, steps = Figure(figsize=(8, 2.9), layout="constrained"), range(len(runs[0].steps))
    panels = figure.subplots(1, len(RATES), sharey=True)
    for panel, rate in zip(panels, RATES, strict=True):
        for init, label in INITS.items():
            losses = [fmean(each.steps[step][f"{init} {rate}"] for each in runs) for step in steps]
            panel.plot(steps, losses, marker=MARKERS[init], label=label, markersize=3)
        panel.set(title=f"Learning rate {rate}", xlabel="Steps taken")
        panel.locator_params("x", integer=True)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Loss per answer token, next batch")
    panels[-1].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    model, tokenizer = options.model, AutoTokenizer.from_pretrained(options.model)
    held_out, runs = held_out_batch(tokenizer, options.data, HELD_OUT), []
    with running_server(model, "bfloat16") as client:
        original = client.create_adapter(model, rank=1).forward(held_out, reference=True).result().loss
        for seed in SEEDS:
            runs.append(
                run(client, model, training_batches(tokenizer, options.data, options.steps, seed), held_out, seed)
            )
    rows = [
        [label, *(over_seeds([each.held_out[f"{init} {rate}"] for each in runs], 3) for rate in RATES)]
        for init, label in INITS.items()
    ]
    title = f"Held-out loss after {options.steps} steps, from {original:.3f}: mean and range of {len(SEEDS)} seeds"
    print_table(title, ["Learning rate", *RATES], rows)
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
