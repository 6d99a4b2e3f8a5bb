"""The folder of wheels: fetched where there is a network, and unpacked where the GPU is."""

import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Collection
from pathlib import Path

OLDEST_GLIBC, NEWEST_GLIBC = 17, 28
MOST_MEBIBYTES = 40
LARGE_FILE = 2**18


def pinned() -> dict[str, list[str]]:
    """Each package that the check imports, with the pins of it and of what it needs."""
    lines = Path(__file__).with_name("wheels.txt").read_text().splitlines()
    return {line.partition("==")[0]: line.split() for line in lines if not line.startswith("#")}


def prepare(folder: Path, python: str, machine: str, have: Collection[str]) -> None:
    """Replace the folder's wheels with those for another machine's Python, without the packages that it has."""
    pins = sorted({pin for name, line in pinned().items() if name not in have for pin in line})
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(OLDEST_GLIBC, NEWEST_GLIBC + 1))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += [f"--python-version={python}", *(f"--platform={system}_{machine}" for system in systems)]
    with tempfile.TemporaryDirectory() as fetched:
        if pins and subprocess.run([*command, "--dest", fetched, *pins]).returncode:
            raise SystemExit(f"pip could not fetch the wheels for Python {python} on {machine}.")
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob("*.whl"):
            old.unlink()
        copy = _shrink if _mebibytes(Path(fetched)) > MOST_MEBIBYTES else shutil.copyfile
        for wheel in Path(fetched).glob("*.whl"):
            copy(wheel, folder / wheel.name)
    print(f"{folder} holds {_mebibytes(folder):.1f} MiB of wheels for Python {python} on {machine}.")


def unpack(folder: Path, site: Path) -> None:
    """Unzipping is all the installation that they need, so the machine needs no pip."""
    own = f"cp{sys.version_info.major}{sys.version_info.minor}"
    for wheel in folder.glob("*.whl"):
        built_for = re.search(r"-(cp\d+)-cp\d+", wheel.name)
        if built_for and built_for[1] != own:
            version = f"{sys.version_info.major}.{sys.version_info.minor}"
            raise SystemExit(f"{wheel.name} is for another Python. Use --prepare --python {version}.")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)


def _mebibytes(folder: Path) -> float:
    return sum(wheel.stat().st_size for wheel in folder.glob("*.whl")) / 2**20


def _shrink(wheel: Path, smaller: Path) -> None:
    """The same files, the large ones under LZMA, which Python and pip read too."""
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(smaller, "w") as target:
        for entry in source.infolist():
            method = zipfile.ZIP_LZMA if entry.file_size > LARGE_FILE else zipfile.ZIP_DEFLATED
            target.writestr(entry, source.read(entry), method)
