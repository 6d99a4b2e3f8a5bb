"""LoRA and PiSSA at three learning rates on GSM8K: six tenants of one pool, trained by the steps of examples/sft.py.

    python -m benchmarks.finetuning FOLDER [--plot docs/finetuning.png]

FOLDER holds GSM8K's train.jsonl and test.jsonl (Cobbe et al., 2021; OpenAI, MIT licence). Plotting needs matplotlib.
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from transformers import AutoTokenizer

from benchmarks.matrices import SMOLLM2
from benchmarks.server import running_server
from benchmarks.timing import print_table
from examples.sft import batch_of, evaluate, train_step
from examples.side_by_side import read_problems

RANK, BATCH_SIZE, HELD_OUT = 16, 4, 16
INITS, RATES = {"lora": "LoRA", "pissa": "PiSSA"}, ("2e-5", "2e-4", "1e-3")
Curves = dict[int, dict[str, float]]
"""Held-out loss by step and tenant."""


def run(model: str, data: str, steps: int) -> Curves:
    tokenizer, problems = AutoTokenizer.from_pretrained(model), read_problems(data, "train")
    batches = [batch_of(tokenizer, problems[step * BATCH_SIZE :][:BATCH_SIZE]) for step in range(steps)]
    held_out = batch_of(tokenizer, read_problems(data, "test")[:HELD_OUT])
    print(f"Training tokens for each tenant: {sum(len(datum.tokens) for batch in batches for datum in batch):,}")
    print(f"Held-out answer tokens: {sum(weight > 0 for datum in held_out for weight in datum.weights):,}", flush=True)
    with running_server(model, "bfloat16") as client:
        tenants = {f"{i} {rate}": client.create_adapter(model, rank=RANK, init=i) for i in INITS for rate in RATES}
        rates = {name: float(name.split()[1]) for name in tenants}
        original = next(iter(tenants.values())).forward(held_out, reference=True).result().loss
        curves = {0: dict.fromkeys(tenants, original)}
        print(json.dumps({"step": 0, "held_out": original}), flush=True)
        for step, batch in enumerate(batches, 1):
            report = {"step": step, "loss": train_step(tenants, batch, rates)}
            if step in (steps // 8, steps // 4, steps // 2, steps):
                report["held_out"] = curves[step] = evaluate(tenants, held_out)
            print(json.dumps(report), flush=True)
    return curves


def plot(curves: Curves, path: Path) -> None:
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    panels = figure.subplots(1, len(RATES), sharey=True)
    for panel, rate in zip(panels, RATES, strict=True):
        for (init, label), style in zip(INITS.items(), ("s--", "o-"), strict=True):
            losses = [each[f"{init} {rate}"] for each in curves.values()]
            panel.plot(list(curves), losses, style, label=label, markersize=4)
        panel.set(title=f"Learning rate {rate}", xlabel="Step", xticks=list(curves))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Held-out loss per answer token")
    panels[-1].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    curves = run(options.model, options.data, options.steps)
    last = curves[options.steps]
    rows = [[label, *(f"{last[f'{init} {rate}']:.3f}" for rate in RATES)] for init, label in INITS.items()]
    print_table(f"Held-out loss after {options.steps} steps", ["Learning rate", *RATES], rows)
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
