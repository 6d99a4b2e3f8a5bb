"""python -m tests.engines ENGINE [FAMILY ...]"""

import importlib
import multiprocessing
import sys
import tempfile
import traceback
from pathlib import Path

from tests.engines.adapters import command_in
from tests.engines.cases import cases

CHECKS = {"vllm": "vllm_loader", "sglang": "sglang_loader", "llama.cpp": "llama_server"}


def report(title, check, *arguments):
    try:
        print(f"ok       {title}: largest error {check(*arguments):.0e}", flush=True)
    except Exception:
        print(f"FAILED   {title}\n{traceback.format_exc(limit=-3)}", flush=True)
        sys.exit(1)


def passes(title, check, *arguments):
    """In a process of its own, because an engine keeps its configuration in global state."""
    process = multiprocessing.get_context("fork").Process(target=report, args=(title, check, *arguments))
    process.start()
    process.join()
    return process.exitcode == 0


def main(engine, *families):
    module, outcomes = importlib.import_module(f"tests.engines.{CHECKS[engine]}"), []
    with tempfile.TemporaryDirectory() as root:
        for number, (title, adapter) in enumerate(cases(engine, families, Path(root))):
            for written_for in (engine, "peft"):
                scratch = Path(root, f"{number}-{written_for}")
                command = command_in(adapter.export(scratch / "adapter", written_for), module.PROGRAM, adapter.model)
                if command or written_for == engine:
                    name = f"{engine}  {title}, for {written_for}"
                    outcomes.append(passes(name, module.check, adapter, command, scratch))
    print(f"{engine}: {sum(outcomes)} of {len(outcomes)} passed")
    sys.exit(not all(outcomes))


main(*sys.argv[1:])
