"""The main job on real weights, checked against PEFT: `pissa init`, ten shared steps, and a greedy sample. In fp32.

    python -m benchmarks.main_job [MODEL ...]

Three adapters share every pass: LoRA, PiSSA from the init job's checkpoint, and PiSSA that the pool decomposes. PEFT
then trains each alone from the same factors; for the second it loads the job's own `residual/` and `adapter/`.
Exits with 1 if a loss differs by more than 0.001 for each token, or a sampled token differs.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoTokenizer, GenerationConfig

from benchmarks.local_trainer import local_trainer, sample_all, save, step_each, succeeded
from benchmarks.matrices import GRANITE, SMOLLM2
from benchmarks.peft_tenants import PeftTenants, with_our_starts, with_saved_adapters
from benchmarks.timing import in_own_process, print_table
from pissa_serve.actors.adapters.spec import AdapterSpec, FromCheckpoint
from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.sampling import SampleRequest
from pissa_serve.clients.schemas.training import AdamSettings, Datum
from tests.pissa_server import pissa

STEPS, PROMPT_TOKENS, NEW_TOKENS, JOB_RANK = 10, 4, 12, 16
ADAM = AdamSettings(learning_rate=1e-4)
LOSS_BOUND = 1e-3
LABELS = {"lora": "LoRA, r=8", "job": f"PiSSA from the job, r={JOB_RANK}", "pool": "PiSSA from the pool, r=4"}
TEXTS = {
    "lora": "A baker makes 48 rolls and sells them in bags of 6, so she fills 8 bags.",
    "job": "The train leaves at nine and arrives at noon, so the journey takes three hours in all.",
    "pool": "Singular values tell how far a matrix stretches each of its principal directions.",
}


@dataclass(frozen=True)
class Outcome:
    losses: list[float]
    """For each token, by step."""
    sample: list[int]


def initialize(model: str, output: Path) -> float:
    """Gives the mean error that the job's verification found."""
    done = pissa("init", model, "--rank", JOB_RANK, "--dtype", "float32", "--output", output)
    if done.returncode:
        raise SystemExit(f"pissa init failed:\n{done.stderr}")
    return float(json.loads((output / "manifest.json").read_text())["verification"]["mean_error"])


def together(model: str, data: dict[str, Datum], folder: Path) -> dict[str, Outcome]:
    """Leaves the starting factors of the adapters that are not the job's in `folder`."""
    checkpoint = str(folder / "job" / "checkpoint")
    with local_trainer(model, "float32") as trainer:
        trainer.create("lora", AdapterSpec(LoraSettings(rank=8), "lora"))
        of_the_job = AdapterSpec(read_index(open_store(checkpoint)).settings, "pissa")
        trainer.create("job", of_the_job, FromCheckpoint(checkpoint))
        trainer.create("pool", AdapterSpec(LoraSettings(rank=4), "pissa"))
        for name in ("lora", "pool"):
            save(trainer, name, folder / name)
        steps = [step_each(trainer, {name: [datum] for name, datum in data.items()}, ADAM) for _ in range(STEPS)]
        works = []
        for name, datum in data.items():
            trainer.freeze(name, f"trained {name}")
            prompt = datum.tokens[:PROMPT_TOKENS]
            request = SampleRequest(prompt=prompt, max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)
            works.append(SampleWork(name, f"trained {name}", request, 0))
        ended = sample_all(trainer, works, NEW_TOKENS)
    return {
        name: Outcome([step[index] / len(datum.tokens) for step in steps], succeeded(ended[name]).samples[0].tokens)
        for index, (name, datum) in enumerate(data.items())
    }


def alone(model: str, name: str, datum: Datum, folder: Path) -> Outcome:
    if name == "job":
        adapted = with_saved_adapters(str(folder / "job" / "residual"), {name: folder / "job" / "adapter"})
    else:
        adapted = with_our_starts(model, {name: folder / name})
    peft = PeftTenants(adapted, ADAM)
    losses = [peft.step(name, [datum]).item() / len(datum.tokens) for _ in range(STEPS)]
    merged = adapted.merge_and_unload()  # or PEFT would add the experts' adapters to their weights for every token
    merged.generation_config = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False)  # no token ends a sample
    prompt = torch.tensor([datum.tokens[:PROMPT_TOKENS]])
    tokens = merged.generate(prompt, attention_mask=torch.ones_like(prompt))
    return Outcome(losses, tokens[0, PROMPT_TOKENS:].tolist())


def compare(model: str) -> Iterator[tuple[list[object], bool]]:
    """For each adapter, its row and whether it equals PEFT's."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    encoded = {name: tokenizer(text).input_ids for name, text in TEXTS.items()}
    data = {name: Datum(tokens=ids[:-1], targets=ids[1:]) for name, ids in encoded.items()}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        error = initialize(model, folder / "job")
        for name, ours in in_own_process(together, model, data, folder).items():
            peft = in_own_process(alone, model, name, data[name], folder)
            difference = max(abs(own - peer) for own, peer in zip(ours.losses, peft.losses, strict=True))
            equal = sum(own == peer for own, peer in zip(ours.sample, peft.sample, strict=True))
            row: list[object] = [Path(model).name, f"{error:.0e}", LABELS[name]]
            row += [f"{ours.losses[0]:.2f} → {ours.losses[-1]:.2f}", f"{difference:.0e}", f"{equal} of {NEW_TOKENS}"]
            yield row, difference <= LOSS_BOUND and equal == NEW_TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=[SMOLLM2, GRANITE])
    models, agreed = parser.parse_args().models, []

    def rows() -> Iterator[list[object]]:
        for model in models:
            for row, equal in compare(model):
                agreed.append(equal)
                yield row

    header = ["Model", "The job's mean error", "Adapter", "Loss", "Largest difference", "Greedy tokens equal"]
    print_table(f"{STEPS} shared steps and a sample, against PEFT", header, rows())
    if not all(agreed):
        raise SystemExit("An adapter differs from PEFT's.")


if __name__ == "__main__":
    main()
