"""Sixteen tenants on a mixture of experts, beside PEFT serving them by turns. Granite 3.1 1B-A400M in fp32, no server.

    python -m benchmarks.moe_training [--model MODEL]

Attention and every expert have adapters of rank 4. Each tenant takes three steps on 32 tokens, and the first is not
timed. PEFT starts from our factors and takes only two tenants' turns, since all turns cost it the same. The two sides
run one after the other, since they do not fit in 12 GiB together. Exits with 1 if their losses differ.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoConfig

from benchmarks.local_trainer import ADAM, local_trainer, random_batch, save, step_each
from benchmarks.matrices import GRANITE
from benchmarks.peft_tenants import PeftTenants, with_our_starts
from benchmarks.timing import in_own_process, print_table
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.clients.schemas.adapters import Init
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.training import Datum

TENANTS, PEFT_TENANTS, RANK, TOKENS, STEPS = 16, 2, 4, 32, 3
LOSS_BOUND = 1e-3
"""For each token."""

Batches = dict[str, list[Datum]]


@dataclass(frozen=True)
class Run:
    tokens_per_second: float
    losses: list[list[float]]
    """By step and tenant."""


def timed_steps(step: Callable[[], list[float]]) -> Run:
    losses, seconds = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - start)
    return Run(len(losses[0]) * TOKENS / statistics.median(seconds[1:]), losses)


def ours(model: str, init: Init, batches: Batches, starts: dict[str, Path]) -> Run:
    with local_trainer(model, "float32") as trainer:
        for seed, name in enumerate(batches):
            trainer.create(name, AdapterSpec(LoraSettings(rank=RANK), init, seed))
        for name, folder in starts.items():
            save(trainer, name, folder)
        return timed_steps(lambda: step_each(trainer, batches))


def by_turns(model: str, batches: Batches, starts: dict[str, Path]) -> Run:
    peft = PeftTenants(with_our_starts(model, starts), ADAM)
    return timed_steps(lambda: [peft.step(name, batches[name]).item() for name in starts])


def compare(model: str, init: Init) -> tuple[float, float, float]:
    """Our tokens per second, PEFT's, and the largest difference of a loss for each token."""
    vocabulary = AutoConfig.from_pretrained(model).vocab_size
    batches = {f"tenant{seed}": random_batch(1, TOKENS, vocabulary, seed) for seed in range(TENANTS)}
    with tempfile.TemporaryDirectory() as folder:
        starts = {name: Path(folder, name) for name in list(batches)[:PEFT_TENANTS]}
        own = in_own_process(ours, model, init, batches, starts)
        peer = in_own_process(by_turns, model, batches, starts)
    differences = [
        abs(own.losses[step][tenant] - peer.losses[step][tenant]) / TOKENS
        for step in range(STEPS)
        for tenant in range(PEFT_TENANTS)
    ]
    return own.tokens_per_second, peer.tokens_per_second, max(differences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=GRANITE)
    model = parser.parse_args().model
    results = {init: compare(model, init) for init in ("lora", "pissa")}
    rows = [
        [init, f"{own:.1f}", f"{peer:.1f}", f"{own / peer:.1f}×", f"{difference:.0e}"]
        for init, (own, peer, difference) in results.items()
    ]
    title = f"{TENANTS} tenants on {Path(model).name}, r={RANK}: training tokens per second, float32"
    print_table(title, ["Start", "Ours", "PEFT", "Ratio", "Largest loss difference"], rows)
    if not all(difference <= LOSS_BOUND for _, _, difference in results.values()):
        raise SystemExit(f"A loss differs from PEFT's by more than {LOSS_BOUND} for each token.")


if __name__ == "__main__":
    main()
