"""Runs the benchmarks one after another, and puts their tables into the docs.

    python -m benchmarks [NAME ...] [--gsm8k FOLDER] [--write]

A table's place in a page is between `<!-- NAME -->` and `<!-- end -->`.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
BENCHMARKS = {
    "decomposition": ["decomposition", "smollm2", "granite", "8b"],
    "sharded": ["decomposition", "sharded"],
    "unsloth": ["unsloth"],
    "svd_accuracy": ["svd_accuracy"],
    "whole_command": ["whole_command"],
    "real_models": ["real_models"],
    "producer_memory": ["producer_memory"],
    "precision": ["precision"],
    "qpissa": ["qpissa"],
    "training": ["training"],
    "moe_training": ["moe_training"],
    "prefixes": ["prefixes"],
    "overhead": ["overhead"],
    "adapter_store": ["adapter_store"],
    "planning": ["planning"],
    "sampling": ["sampling"],
    "logprob_gap": ["logprob_gap"],
    "main_job": ["main_job"],
    "service": ["service"],
    "chaos": ["chaos"],
    "load": ["load"],
    "finetuning": ["finetuning"],
    "reinforcement": ["reinforcement"],
    "shared_experts": ["shared_experts"],
}
NEED_GSM8K = ("finetuning", "shared_experts")
PLOTTED = ("finetuning", "reinforcement")


def run(module: str, *arguments: str) -> str:
    """What it printed from its first table on. Each has a process of its own, so that none warms up another."""
    lines = []
    command = [sys.executable, "-u", "-m", f"benchmarks.{module}", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        raise SystemExit(f"benchmarks.{module} failed.")
    return "".join(["###", "".join(lines).partition("###")[2]]).strip()


def write(name: str, tables: str) -> None:
    place = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    [page] = [page for page in DOCS.glob("*.md") if place.search(page.read_text("utf-8"))]
    page.write_text(place.sub(lambda _: f"{tables}\n", page.read_text("utf-8"), count=1), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--gsm8k", help="a folder with GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("--write", action="store_true", help="replace the tables and plots in docs/")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)}")
    if not options.gsm8k and (lacking := set(options.names) & set(NEED_GSM8K)):
        parser.error(f"{min(lacking)} needs --gsm8k")
    for name in options.names or [name for name in BENCHMARKS if options.gsm8k or name not in NEED_GSM8K]:
        data = [options.gsm8k] * (name in NEED_GSM8K)
        plot = ["--plot", str(DOCS / f"{name}.png")] * (options.write and name in PLOTTED)
        tables = run(*BENCHMARKS[name], *data, *plot)
        if options.write:
            write(name, tables)


if __name__ == "__main__":
    main()
