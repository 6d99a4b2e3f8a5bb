"""Training tokens per second, optimizer step included, beside PEFT in this process. SmolLM2-135M, r=16.

    python -m benchmarks.training [--dtype bfloat16]                          # through a real server, durable
    torchrun --nproc-per-node 1 -m benchmarks.training --no-server            # the rank code alone

There are two peers: PEFT stepping one adapter as often, and PEFT switching to each tenant's adapter and AdamW.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice

from benchmarks.local_trainer import DEFAULT_DTYPE, local_trainer, random_batch, step_together
from benchmarks.matrices import SMOLLM2
from benchmarks.peft_tenants import PeftTenants, with_new_adapters
from benchmarks.timing import in_turns, print_table
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.training import AdamSettings, Datum

RANK, RATE = 16, 1e-5
CASES = [(1, 1, 32, "lora"), (1, 8, 128, "lora"), (1, 8, 128, "pissa"), (16, 1, 32, "lora"), (16, 1, 32, "pissa")]
"""Tenants, each one's sequences per step, their length, and the initialization."""
ROUNDS = 5
SHORT_STEPS = 3
"""In one turn, since a pool waits to fill a pass only for tenants that were active a moment ago."""

Step = Callable[[list[Datum]], object]
Tenants = Callable[[int, str], Step]
"""Makes so many tenants with an initialization, and gives the function that steps them all."""


@contextmanager
def on_ranks(dtype: str) -> Iterator[Tenants]:
    with local_trainer(SMOLLM2, dtype) as trainer:

        def tenants(count: int, init: str) -> Step:
            for name in trainer.status().tiers:
                trainer.delete(name)
            names = [str(number) for number in range(count)]
            for name in names:
                trainer.create(name, AdapterSpec(LoraSettings(rank=RANK), init))
            return partial(step_together, trainer, names)

        yield tenants


@contextmanager
def on_a_server(dtype: str) -> Iterator[Tenants]:
    from benchmarks.server import running_server

    with running_server(SMOLLM2, dtype) as client:

        def tenants(count: int, init: str) -> Step:
            for old in client.list_adapters():
                client.adapter(old.id).delete()
            adapters = [client.create_adapter(SMOLLM2, rank=RANK, init=init) for _ in range(count)]

            def step(data: list[Datum]) -> None:
                results = client.wait([adapter.train_step(data, learning_rate=RATE) for adapter in adapters])
                assert all(result.loss > 0 and result.grad_norm > 0 for result in results)

            return step

        yield tenants


def with_peft(count: int, adapters: int, dtype: str) -> Step:
    """Plain LoRA stands for PiSSA too, which costs PEFT the same once it is initialized."""
    names = [str(number) for number in range(adapters)]
    peft = PeftTenants(with_new_adapters(SMOLLM2, dtype, names, RANK), AdamSettings(learning_rate=RATE))
    return lambda data: [peft.step(name, data) for name in islice(cycle(names), count)]


def rows(tenants: Tenants, dtype: str) -> Iterator[list[object]]:
    for count, sequences, length, init in CASES:
        steps = {"ours": tenants(count, init), "one": with_peft(count, 1, dtype)}
        if count > 1:
            steps["by turns"] = with_peft(count, count, dtype)
        turn = [random_batch(sequences, length)] * (SHORT_STEPS if sequences == 1 else 1)
        seconds = in_turns({name: partial(_each, step, turn) for name, step in steps.items()}, ROUNDS)
        ours, *peers = (len(turn) * count * sequences * length / seconds[name] for name in steps)
        beside = [f"{peer:.0f} ({ours / peer:.2f}×)" for peer in peers]
        yield [count, f"{sequences}×{length}", init, f"{ours:.0f}", *beside, *[""] * (2 - len(peers))]


def _each(step: Step, batches: list[list[Datum]]) -> None:
    for data in batches:
        step(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default=DEFAULT_DTYPE)
    parser.add_argument("--no-server", action="store_true")
    options = parser.parse_args()
    title = f"Training tokens per second, {options.dtype}, {'no server' if options.no_server else 'over HTTP'}"
    with (on_ranks if options.no_server else on_a_server)(options.dtype) as tenants:
        print_table(
            title,
            ["Tenants", "Batch", "Start", "Ours", "PEFT, one adapter", "PEFT, by turns"],
            rows(tenants, options.dtype),
        )


if __name__ == "__main__":
    main()
