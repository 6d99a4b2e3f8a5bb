"""Checks and times the rank code on one GPU, and writes one table. See docs/gpu.md.

    scripts/gpu-check --prepare --python 3.12    # beforehand, with a network
    scripts/gpu-check                            # on the GPU machine

Exits with 1 if a test fails or a part does not finish. A missed target is no failure.
"""

import argparse
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_check import wheels
from benchmarks.gpu_check.parts import PARTS, ROOT, environment, run_parts
from benchmarks.gpu_check.table import Row, markdown

WHEELS = ROOT / ".wheels"
NO_ENGINE = Row("Tests with Transformer Engine", "not run: it needs a GPU and an installation that imports")


def parse() -> argparse.Namespace:
    names, packages = [part.name for part in PARTS], list(wheels.pinned())
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__, formatter_class=formatter)
    parser.add_argument("--wheels", type=Path, help="the folder of wheels; default: .wheels in the checkout, if there")
    run = parser.add_argument_group("checking")
    run.add_argument("--device", choices=["cuda", "cpu"], help="cpu: tiny shapes, to try the check itself")
    run.add_argument("--only", nargs="+", choices=names, metavar="PART", help=f"of {', '.join(names)}")
    run.add_argument("--minutes", type=float, help="the time for all parts together; default: 7.5")
    run.add_argument("--output", type=Path, help="the folder for table.md and the logs; default: out/gpu-check")
    fetch = parser.add_argument_group("preparing")
    fetch.add_argument("--prepare", action="store_true", help="fetch the wheels, in place of any in their folder")
    fetch.add_argument("--python", help="the GPU machine's version, such as 3.12; default: this one's")
    fetch.add_argument("--machine", choices=["x86_64", "aarch64"], help="its processor; default: x86_64")
    fetch.add_argument("--have", nargs="+", choices=packages, metavar="NAME", help=f"it has: {', '.join(packages)}")
    options = parser.parse_args()
    for name in ("device", "only", "minutes", "output") if options.prepare else ("python", "machine", "have"):
        if getattr(options, name) is not None:
            parser.error(f"--{name} {'does not go with' if options.prepare else 'needs'} --prepare")
    if options.minutes is not None and not options.minutes > 0:
        parser.error("--minutes must be above 0")
    if options.wheels and not options.prepare and not options.wheels.is_dir():
        parser.error(f"there is no folder {options.wheels}; --prepare makes it")
    return options


def check(options: argparse.Namespace, scratch: Path) -> bool:
    """Whether all went well. The table is written anew after each part."""
    start, device, site = time.monotonic(), options.device or "cuda", scratch / "site"
    wheels.unpack(options.wheels or WHEELS, site)
    variables = environment(scratch, site, device)

    def ask(*arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=variables, capture_output=True, text=True)

    conditions = ask("-m", "benchmarks.gpu_check.conditions", device)
    if conditions.returncode:
        raise SystemExit(conditions.stderr.strip())
    parts = [part for part in PARTS if not options.only or part.name in options.only]
    rows: list[Row] = []
    engine = [part for part in parts if part.name == "transformer-engine"]
    if engine and (device == "cpu" or ask("-c", "import transformer_engine.pytorch").returncode):
        parts.remove(engine[0])
        rows.append(NO_ENGINE)

    output = options.output or Path("out/gpu-check")
    output.mkdir(parents=True, exist_ok=True)

    def write() -> str:
        page = f"### gpu-check, {time.monotonic() - start:.0f} s\n\n{conditions.stdout}\n{markdown(rows)}\n"
        (output / "table.md").write_text(page, "utf-8")
        return page

    for new in run_parts(parts, variables, output, start + 60 * (options.minutes or 7.5)):
        rows += new
        write()
    print(write())
    return not any(row.failed for row in rows)


def main() -> None:
    options = parse()
    if options.prepare:
        python = options.python or ".".join(platform.python_version_tuple()[:2])
        wheels.prepare(options.wheels or WHEELS, python, options.machine or "x86_64", options.have or ())
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part is ended too
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if check(options, Path(scratch)) else 1)


if __name__ == "__main__":
    main()
