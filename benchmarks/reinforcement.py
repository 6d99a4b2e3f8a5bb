"""GRPO on a task that SmolLM2-135M can learn, by the steps of examples/grpo.py, from three starts at two rates.

    python -m benchmarks.reinforcement [--plot docs/reinforcement.png]

The model continues "After 37 comes" for four tokens, and earns 1 if the last number in them is 38. Every seventh number
is held out. A seed decides the prompts, the samples and LoRA's random A. Plotting needs matplotlib.
"""

import argparse
import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from transformers import AutoTokenizer

from benchmarks.matrices import SMOLLM2
from benchmarks.server import running_server
from benchmarks.starts import BATCH_SIZE, INITS, MARKERS, SEEDS, over_seeds
from benchmarks.timing import print_table
from examples.grpo import learn, roll_out
from pissa_serve.clients import Adapter

RANK, KL_WEIGHT, LAST_STEPS = 16, 0.04, 5
SAMPLING = {"num_samples": 8, "max_tokens": 4}
RATES = ("2e-4", "1e-3")


@dataclass(frozen=True)
class Run:
    history: list[dict[str, float]]
    held_out_reward: float


Runs = dict[tuple[str, str], list[Run]]
"""By start and rate, one for each seed."""


def train(adapter: Adapter, tokenizer: Any, rate: float, steps: int, seed: int) -> Run:
    tasks = {n: (tokenizer.encode(f"After {n} comes"), str(n + 1)) for n in range(10, 99)}
    seen, held_out = [task for n, task in tasks.items() if n % 7], [task for n, task in tasks.items() if not n % 7]
    history = []
    for step in range(seed * steps + 1, (seed + 1) * steps + 1):
        rollouts = roll_out(adapter, tokenizer, random.Random(step).sample(seen, BATCH_SIZE), step, **SAMPLING)
        history.append(learn(adapter, rollouts, rate, KL_WEIGHT))
    reward = fmean(each.reward for each in roll_out(adapter, tokenizer, held_out, 0, **SAMPLING))
    adapter.delete()
    return Run(history, reward)


def run(model: str, steps: int) -> Runs:
    """A seed's tenants train at the same time, so that they share passes."""
    tokenizer, runs = AutoTokenizer.from_pretrained(model), {arm: [] for arm in itertools.product(INITS, RATES)}
    with running_server(model, "float32") as client, ThreadPoolExecutor(len(runs)) as threads:
        for seed in SEEDS:
            adapters = {arm: client.create_adapter(model, rank=RANK, init=arm[0], seed=seed) for arm in runs}
            started = {arm: threads.submit(train, adapters[arm], tokenizer, float(arm[1]), steps, seed) for arm in runs}
            for arm, future in started.items():
                runs[arm].append(future.result())
                print(json.dumps({"seed": seed, "tenant": arm, **vars(future.result())}), flush=True)
    return runs


def plot(runs: Runs, path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    measures = {"reward": "Mean reward", "kl": "KL per token from the original"}
    for panels, (key, measure) in zip(figure.subplots(2, len(RATES), sharey="row"), measures.items(), strict=True):
        for panel, rate in zip(panels, RATES, strict=True):
            for init, label in INITS.items():
                steps = zip(*(each.history for each in runs[init, rate]), strict=True)
                means = [fmean(report[key] for report in step) for step in steps]
                panel.plot(range(1, len(means) + 1), means, marker=MARKERS[init], label=label, markersize=3)
            panel.set(title=f"Learning rate {rate}", xlabel="Step")
            panel.locator_params("x", integer=True)
            panel.grid(alpha=0.3)
        panels[0].set_ylabel(measure)
    figure.axes[-1].set_yscale("symlog")  # one rare token can make a step's KL hundreds of times the usual
    figure.axes[-1].set_ylim(bottom=0)
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    runs, rows = run(options.model, options.steps), []
    for (init, rate), by_seed in runs.items():
        rewards = [each.held_out_reward for each in by_seed]
        divergences = [fmean(report["kl"] for report in each.history[-LAST_STEPS:]) for each in by_seed]
        rows.append([INITS[init], rate, over_seeds(rewards, 2), over_seeds(divergences, 2)])
    header = ["Start", "Learning rate", "Held-out reward", f"KL, last {LAST_STEPS} steps"]
    print_table(f"GRPO after {options.steps} steps: mean and range of {len(SEEDS)} seeds", header, rows)
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
