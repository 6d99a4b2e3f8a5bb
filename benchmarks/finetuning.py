"""Three starts at three learning rates on GSM8K: nine tenants of one pool, trained by the steps of examples/sft.py.

    python -m benchmarks.finetuning FOLDER [--plot docs/finetuning.png]

FOLDER holds GSM8K's train.jsonl and test.jsonl (Cobbe et al., 2021; OpenAI, MIT licence). Plotting needs matplotlib.
A seed decides the training problems and LoRA's random A.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from transformers import AutoTokenizer

from benchmarks.matrices import SMOLLM2
from benchmarks.server import running_server
from benchmarks.starts import INITS, MARKERS, SEEDS, held_out_batch, over_seeds, training_batches
from benchmarks.timing import print_table
from examples.sft import evaluate, train_step
from pissa_serve.clients import Client

RANK, HELD_OUT = 16, 24
RATES = ("4e-5", "2e-4", "1e-3")
Curves = dict[int, dict[str, float]]
"""Held-out loss by step and tenant."""


def run(client: Client, model: str, data: str, steps: int, seed: int) -> Curves:
    tokenizer = AutoTokenizer.from_pretrained(model)
    held_out = held_out_batch(tokenizer, data, HELD_OUT)
    tenants = {
        f"{init} {rate}": client.create_adapter(model, rank=RANK, init=init, seed=seed)
        for init in INITS
        for rate in RATES
    }
    rates = {name: float(name.split()[1]) for name in tenants}
    original = next(iter(tenants.values())).forward(held_out, reference=True).result().loss
    curves = {0: dict.fromkeys(tenants, original)}
    print(json.dumps({"seed": seed, "step": 0, "held_out": original}), flush=True)
    for step, batch in enumerate(training_batches(tokenizer, data, steps, seed), 1):
        report = {"seed": seed, "step": step, "loss": train_step(tenants, batch, rates)}
        if step in (steps // 4, steps):
            report["held_out"] = curves[step] = evaluate(tenants, held_out)
        print(json.dumps(report), flush=True)
    for adapter in tenants.values():
        adapter.delete()
    return curves


def plot(runs: list[Curves], path: Path) -> None:
    figure, steps = Figure(figsize=(8, 2.9), layout="constrained"), list(runs[0])
    panels = figure.subplots(1, len(RATES), sharey=True)
    for panel, rate in zip(panels, RATES, strict=True):
        for init, label in INITS.items():
            losses = [fmean(curves[step][f"{init} {rate}"] for curves in runs) for step in steps]
            panel.plot(steps, losses, marker=MARKERS[init], label=label, markersize=4)
        panel.set(title=f"Learning rate {rate}", xlabel="Step", xticks=steps)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Held-out loss per answer token")
    panels[-1].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    with running_server(options.model, "bfloat16") as client:
        runs = [run(client, options.model, options.data, options.steps, seed) for seed in SEEDS]
    rows = [
        [label, *(over_seeds([curves[options.steps][f"{init} {rate}"] for curves in runs], 3) for rate in RATES)]
        for init, label in INITS.items()
    ]
    title = f"Held-out loss after {options.steps} steps: mean and range of {len(SEEDS)} seeds"
    print_table(title, ["Learning rate", *RATES], rows)
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
