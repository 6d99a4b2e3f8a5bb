"""`pissa init` from start to exit, beside a script that initializes and saves with PEFT.

python -m benchmarks.whole_command
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.matrices import SMOLLM2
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
INIT = [str(Path(sys.executable).with_name("pissa")), "init", SMOLLM2, "--rank", "32"]
COMMANDS = {
    "`pissa init`": [*INIT, "--output"],
    "`pissa init --no-verify`": [*INIT, "--no-verify", "--output"],
    "PEFT script": [sys.executable, "-c", PEFT_SCRIPT, SMOLLM2],
}


def main() -> None:
    stages = dict.fromkeys(COMMANDS, "")

    def run(name: str) -> None:
        with tempfile.TemporaryDirectory() as output:
            subprocess.run([*COMMANDS[name], output], check=True, capture_output=True)
            if (manifest := Path(output, "manifest.json")).exists():
                seconds = json.loads(manifest.read_text())["seconds"]
                stages[name] = ", ".join(f"{stage} {time:.1f}" for stage, time in seconds.items() if time >= 0.05)

    seconds = in_turns({name: lambda name=name: run(name) for name in COMMANDS})
    rows = (
        [name, f"{seconds[name]:.1f} s", f"{seconds['PEFT script'] / seconds[name]:.2f}×", stages[name]]
        for name in COMMANDS
    )
    print_table(f"{SMOLLM2}, r=32", ["Command", "Time", "Speed against PEFT", "Stages of the last run"], rows)


if __name__ == "__main__":
    main()
