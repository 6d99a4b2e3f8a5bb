"""`pissa init` from start to exit, beside a PEFT script and beside a bare loop of `torch.linalg.svd`.

python -m benchmarks.whole_command
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.matrices import SMOLLM2
from benchmarks.random_models import save_model
from benchmarks.shapes import QWEN_8B
from benchmarks.timing import in_turns, print_table

PEFT_SCRIPT = """
import sys
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

name, output = sys.argv[1:]
config = LoraConfig(r=32, lora_alpha=32, target_modules="all-linear", init_lora_weights="pissa")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)
model.peft_config["default"].init_lora_weights = True
model.save_pretrained(f"{output}/adapter")
model.unload().save_pretrained(f"{output}/residual")
"""
INIT = [str(Path(sys.executable).with_name("pissa")), "init"]
TWO_8B_LAYERS = QWEN_8B | {"num_hidden_layers": 2, "vocab_size": 1024}  # the loop would copy no embedding


def command(words: list[str], stages: dict[str, float]) -> None:
    with tempfile.TemporaryDirectory() as output:
        subprocess.run([*words, output], check=True, capture_output=True)
        if (manifest := Path(output, "manifest.json")).exists():
            stages.update(json.loads(manifest.read_text())["seconds"])


def svd_loop(weights: list[torch.Tensor]) -> None:
    for weight in weights:
        torch.linalg.svd(weight.float(), full_matrices=False)


def compare(
    model: str, arguments: dict[str, list[str]], peer: str, run_peer: object, *, slow: bool = False
) -> Iterator[list[object]]:
    stages = {name: {} for name in arguments}
    ours = {name: partial(command, [*INIT, *words, "--output"], stages[name]) for name, words in arguments.items()}
    seconds = in_turns(ours | {peer: run_peer}, 3, once=[peer]) if slow else in_turns(ours | {peer: run_peer}, 5)
    for name in arguments:
        parts = [f"{stage} {time:.1f}" for stage, time in stages[name].items() if time >= 0.05]
        beside = f"{peer}, {seconds[peer]:.1f} s"
        yield [model, name, f"{seconds[name]:.1f} s", beside, f"{seconds[peer] / seconds[name]:.1f}×", ", ".join(parts)]


def rows() -> Iterator[list[object]]:
    small = [SMOLLM2, "--rank", "32"]
    script = partial(command, [sys.executable, "-c", PEFT_SCRIPT, SMOLLM2], {})
    arguments = {"`pissa init`": small, "`--no-verify`": [*small, "--no-verify"]}
    yield from compare("SmolLM2-135M, r=32", arguments, "a PEFT script", script)
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), TWO_8B_LAYERS)
        weights = [w.clone() for name, w in load_file(f"{folder}/model.safetensors").items() if "_proj" in name]
        arguments = {"`--no-verify`": [folder, "--rank", "64", "--no-verify"]}
        yield from compare(
            "Two Qwen3-8B-shaped layers, r=64", arguments, "the SVD loop", partial(svd_loop, weights), slow=True
        )


if __name__ == "__main__":
    print_table("Whole commands", ["Model", "Command", "Time", "Beside", "Ratio", "Stages of the last run"], rows())
