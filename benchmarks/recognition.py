"""How far apart ordinary and unconverted PiSSA adapters stay under training, by the measure that tells them apart.

PEFT trains the last layers of a real model. So that a CPU can take many steps, the layers before them run once, and the
loss is over the tokens that occur in the data.

    python -m benchmarks.recognition FOLDER
"""

import argparse
import copy
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.timing import print_table
from pissa_serve.actors.adapters.conversion import difference
from pissa_serve.actors.adapters.peft_checks import SAMPLED_OUTPUTS, repeated
from pissa_serve.actors.adapters.pissa_starts import held

MODEL = "HuggingFaceTB/SmolLM2-135M"
LAYERS, SEQUENCES, LENGTH = 3, 200, 48
RANK, STEPS = 16, 1000
RUNS = [  # start, learning rate, weight decay
    ("pissa", 1e-3, 0.0),
    ("pissa", 1e-2, 0.0),
    ("lora", 1e-2, 0.0),
    ("orthonormal", 1e-2, 0.0),
    ("pissa", 1e-2, 0.1),
]
COLUMNS = ("Update", "Repeats", "Converted, repeats", "Of its start", "Of its residual")
Factors = dict[str, tuple[Tensor, Tensor]]


@torch.no_grad()
def last_layers(data: Path) -> tuple[torch.nn.Module, Tensor, Tensor, Tensor]:
    """A decoder of the last layers, their inputs, the head's rows, and the targets among those rows."""
    text = "\n".join(" ".join(json.loads(line).values()) for line in data.read_text("utf-8").splitlines()[:SEQUENCES])
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids[: SEQUENCES * (LENGTH + 1)])
    tokens = tokens.view(SEQUENCES, -1)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    decoder, parts = model.model, tokens[:, :-1].split(10)
    inputs = torch.cat([decoder(part, output_hidden_states=True).hidden_states[-LAYERS - 1] for part in parts])
    decoder.layers, decoder.embed_tokens = decoder.layers[-LAYERS:], None
    used, targets = tokens[:, 1:].unique(return_inverse=True)
    return decoder, inputs, model.lm_head.weight[used], targets


def train(
    decoder: torch.nn.Module, inputs: Tensor, head: Tensor, targets: Tensor, start: str, rate: float, decay: float
) -> Iterator[Factors]:
    """The factors before and after training, at scale 1."""
    torch.manual_seed(0)
    names = [name for name, module in decoder.named_modules() if isinstance(module, torch.nn.Linear)]
    init = start if start == "pissa" else True
    config = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=names, init_lora_weights=init)
    model = get_peft_model(copy.deepcopy(decoder), config).base_model.model
    modules = {name: model.get_submodule(name) for name in names}
    factors = {name: (each.lora_A.default.weight, each.lora_B.default.weight) for name, each in modules.items()}
    if start == "orthonormal":
        for name, (a, _) in factors.items():
            a.data = torch.linalg.svd(modules[name].weight, full_matrices=False).Vh[:RANK].contiguous()
    yield {name: (a.detach().clone(), b.detach().clone()) for name, (a, b) in factors.items()}
    optimizer = torch.optim.AdamW([f for pair in factors.values() for f in pair], rate, weight_decay=decay, fused=True)
    for sequence in torch.randint(SEQUENCES, (STEPS,)):
        hidden = model(inputs_embeds=inputs[sequence][None], use_cache=False).last_hidden_state[0]
        torch.nn.functional.cross_entropy(hidden @ head.T, targets[sequence]).backward()
        optimizer.step()
        optimizer.zero_grad()
    yield {name: (a.detach(), b.detach()) for name, (a, b) in factors.items()}


def row(run: tuple[str, float, float], weights: dict[str, Tensor], before: Factors, after: Factors) -> list[object]:
    """Each measure's median over the matrices, and its range."""
    measures: dict[str, list[float]] = {name: [] for name in COLUMNS}
    for name, weight in weights.items():
        (a, b), (a0, b0) = after[name], before[name]
        measures["Update"].append(float((b @ a - b0 @ a0).norm() / torch.linalg.svdvals(weight)[:RANK].norm()))
        measures["Repeats"].append(repeated(a, b[:SAMPLED_OUTPUTS], weight[:SAMPLED_OUTPUTS]))
        if run[0] == "pissa":
            right, left = difference((a, b), (a0, b0))
            measures["Converted, repeats"].append(repeated(right, left[:SAMPLED_OUTPUTS], weight[:SAMPLED_OUTPUTS]))
            shares = held((a, b[:SAMPLED_OUTPUTS]), (a0, b0[:SAMPLED_OUTPUTS]), weight[:SAMPLED_OUTPUTS])
            for column, share in zip(COLUMNS[-2:], shares, strict=True):
                measures[column].append(share)
    cells = (f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})" if each else "" for each in measures.values())
    return [*run, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with GSM8K's train.jsonl")
    decoder, *data = last_layers(parser.parse_args().data / "train.jsonl")
    weights = {n: each.weight.detach() for n, each in decoder.named_modules() if isinstance(each, torch.nn.Linear)}
    rows = (row(run, weights, *train(decoder, *data, *run)) for run in RUNS)
    print_table(f"After {STEPS:,} steps", ["Start", "Learning rate", "Weight decay", *COLUMNS], rows)


if __name__ == "__main__":
    main()
