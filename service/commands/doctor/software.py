"""Checks the installed packages, and whether they reach the machine's devices."""

import json
import platform
import subprocess
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement

from pissa_serve.actors.launch.machine import local_gpus, usable_cores
from pissa_serve.service.commands.doctor.finding import Finding

SHOWN = ("torch", "megatron-core", "ray", "transformers")
# In a process of its own, since a broken CUDA library can crash whoever imports it.
_PROBE = """
import importlib.util, json, os, shutil, torch
import pissa_serve.actors.training.trainer
gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
engine = bool(gpus and importlib.util.find_spec("transformer_engine"))
if engine:
    import transformer_engine.pytorch
compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
triton = bool(compiler and importlib.util.find_spec("triton"))
print(json.dumps({"cuda": torch.version.cuda, "gpus": gpus, "engine": engine, "triton": triton}))
"""


def requirements() -> list[Requirement]:
    declared = map(Requirement, metadata.requires("pissa-serve") or ())
    return [each for each in declared if not each.marker or each.marker.evaluate({"extra": "server"})]


def versions(needed: Iterable[Requirement]) -> Finding:
    found, faults, wanted = {}, [], []
    for each in needed:
        try:
            found[each.name] = metadata.version(each.name)
        except metadata.PackageNotFoundError:
            faults.append(f"{each.name} is missing")
        else:
            if each.specifier.contains(found[each.name], prereleases=True):
                continue
            faults.append(f"{each.name} {found[each.name]} is not {each.specifier}")
        wanted.append(f"'{each.name}{each.specifier}'")
    if faults:
        return Finding("problem", "Versions", f"{', '.join(faults)}.", f"Run: pip install {' '.join(wanted)}")
    shown = ", ".join(f"{name} {found[name]}" for name in SHOWN if name in found)
    return Finding("ok", "Versions", f"Python {platform.python_version()}, {shown}.")


def devices() -> Iterator[Finding]:
    probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True, errors="replace")
    if probe.returncode:
        last = probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}"
        remedy = "Reinstall the package that this names. Transformer Engine must be built for the installed torch."
        yield Finding("problem", "Ranks", f"The rank code does not import: {last}", remedy)
    else:
        yield judge_devices(json.loads(probe.stdout.splitlines()[-1]), local_gpus())


def judge_devices(seen: dict[str, Any], driver_gpus: int) -> Finding:
    """`seen` is torch's view. Ray places ranks by the driver's."""
    if driver_gpus and not seen["gpus"]:
        remedy = (
            f"Update the NVIDIA driver, or install a torch built for an older CUDA than {seen['cuda']}."
            if seen["cuda"]
            else "This torch is built for CPUs. Install a CUDA build, or hide the GPUs with CUDA_VISIBLE_DEVICES=''."
        )
        return Finding("problem", "Devices", f"The driver has {driver_gpus} GPUs, and torch can use none.", remedy)
    if not seen["gpus"]:
        return Finding("ok", "Devices", f"No GPU. Ranks run on {usable_cores()} CPU cores, over gloo.")
    gpus = f"{len(seen['gpus'])} × {' or '.join(dict.fromkeys(seen['gpus']))}"
    if not seen["triton"]:
        remedy = "Install gcc, and the release of triton that this torch asks for."
        return Finding("problem", "Devices", f"{gpus}, but the kernels need Triton and a C compiler.", remedy)
    return Finding("ok", "Devices", f"{gpus}, {'with' if seen['engine'] else 'without'} Transformer Engine.")
