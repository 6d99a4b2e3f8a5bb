"""Prints the machine, the versions and the sizes that head the table, or says why the check cannot run."""

import sys
from importlib.metadata import PackageNotFoundError, version

from benchmarks.gpu_check.wheels import pinned

OLDEST_TORCH = "2.11"


def installed(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def main(device: str) -> None:
    if not installed("torch"):
        raise SystemExit(f"{sys.executable} has no torch. Set PYTHON to an interpreter that has.")
    if missing := [name for name in pinned() if not installed(name)]:
        raise SystemExit(f"Neither installed nor among the wheels: {', '.join(missing)}. See --prepare in --help.")
    import torch

    from benchmarks.gpu_check.sizes import sizes
    from benchmarks.timing import hardware

    if torch.__version__ < OLDEST_TORCH:  # torch's version compares as a version, not as text
        raise SystemExit(f"The check needs torch {OLDEST_TORCH} or newer, not {torch.__version__}.")
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no GPU. To try the check without one, use --device cpu.")
    names = ("triton", "megatron-core", "transformer-engine", "transformers", "peft")
    versions = ", ".join(f"{name} {installed(name)}" for name in names if installed(name))
    print(f"*{hardware()}, {versions}*\n\n{sizes().describe()}")


if __name__ == "__main__":
    main(sys.argv[1])
