"""GRPO on a task that SmolLM2-135M can learn, by the steps of examples/grpo.py, with a LoRA and a PiSSA tenant.

    python -m benchmarks.reinforcement [--plot docs/reinforcement.png]

The model continues "After 37 comes" for four tokens, and earns 1 if the last number in them is 38. Every seventh number
is held out. Plotting needs matplotlib.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from transformers import AutoTokenizer

from benchmarks.matrices import SMOLLM2
from benchmarks.server import running_server
from benchmarks.timing import print_table
from examples.grpo import learn, roll_out

RANK, BATCH_SIZE, KL_WEIGHT = 16, 4, 0.04
SAMPLING = {"num_samples": 8, "max_tokens": 4}
TENANTS = {"LoRA": ("lora", 2e-4), "PiSSA": ("pissa", 4e-5)}
History = list[dict[str, float]]


def run(model: str, steps: int) -> tuple[dict[str, History], list[list[object]]]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    tasks = {n: (tokenizer.encode(f"After {n} comes"), str(n + 1)) for n in range(10, 99)}
    seen, held_out = [task for n, task in tasks.items() if n % 7], [task for n, task in tasks.items() if not n % 7]
    histories, rows = {}, []
    with running_server(model, "float32") as client:
        for name, (init, rate) in TENANTS.items():
            adapter = client.create_adapter(model, rank=RANK, init=init)
            before = fmean(each.reward for each in roll_out(adapter, tokenizer, held_out, 0, **SAMPLING))
            history = histories[name] = []
            for step in range(1, steps + 1):
                rollouts = roll_out(adapter, tokenizer, random.Random(step).sample(seen, BATCH_SIZE), step, **SAMPLING)
                history.append(learn(adapter, rollouts, rate, KL_WEIGHT))
                print(json.dumps({"step": step, name: history[-1]}), flush=True)
            after = fmean(each.reward for each in roll_out(adapter, tokenizer, held_out, 0, **SAMPLING))
            kl = fmean(each["kl"] for each in history[-5:])
            rows.append([name, f"{rate:g}", f"{before:.2f}", f"{after:.2f}", f"{kl:.2f}"])
    return histories, rows


def plot(histories: dict[str, History], path: Path) -> None:
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    titles = {"reward": "Mean reward", "kl": "KL per token from the original"}
    for panel, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for (name, history), style in zip(histories.items(), ("s--", "o-"), strict=True):
            panel.plot(range(1, len(history) + 1), [each[key] for each in history], style, label=name, markersize=3)
        panel.set(title=title, xlabel="Step", ylim=(0, None))
        panel.locator_params("x", integer=True)
        panel.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    histories, rows = run(options.model, options.steps)
    header = ["Tenant", "Learning rate", "Held-out reward before", "After", "KL, last 5 steps"]
    print_table(f"GRPO, {options.steps} steps", header, rows)
    if options.plot:
        plot(histories, options.plot)


if __name__ == "__main__":
    main()
