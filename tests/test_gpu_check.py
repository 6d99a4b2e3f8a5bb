"""`scripts/gpu-check`, on the CPU and without the server's packages."""

import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from unittest import mock

import pytest

from benchmarks.gpu_check import parts, wheels

SCRIPT = Path(__file__).parents[1] / "scripts" / "gpu-check"
ABSENT = ("ray", "sqlalchemy", "boto3", "botocore", "fastapi", "pydantic_settings", "kernels")


def gpu_check(folder, *arguments):
    """With no wheels but those in `folder`, so that the installed packages serve."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n")
    variables = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    command = [SCRIPT, "--wheels", folder, *arguments]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def test_the_cpu_form_fills_the_table(tmp_path):
    done = gpu_check(tmp_path, "--device", "cpu", "--minutes", "60")
    logs = "\n".join(log.read_text()[-3000:] for log in tmp_path.glob("out/gpu-check/*.log"))
    assert done.returncode == 0, done.stdout + done.stderr + logs
    table = (tmp_path / "out/gpu-check/table.md").read_text("utf-8")
    assert table in done.stdout
    assert "3 passed, 0 failed" in table
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| Tiny")]
    ratios = {(check, beside.partition(",")[0]): float(ratio.rstrip("×%")) for check, _, beside, ratio, *_ in rows}
    for model in ("Tiny dense", "Tiny MoE"):
        assert (f"{model}: solving a layer, summed from those", "`torch.linalg.svd`") in ratios
        for count in (1, 16):
            assert (f"{model}: decoding {count} × LoRA", "PEFT") in ratios
            for start in ("LoRA", "PiSSA"):
                check = f"{model}: training {count} × {start}, float32 adapters"
                assert {(check, "the frozen base"), (check, "PEFT")} <= ratios.keys()


def part(name, *lines):
    return parts.Part(name, ["-c", "\n".join(["from benchmarks.gpu_check.table import *", *lines])], 1)


def test_an_error_a_crash_and_a_hang_lose_no_other_row(tmp_path):
    reported = tmp_path / "reported"
    chosen = [
        part("raises", "with attempt('a'): 1 / 0", "report(Row('b', '1'))"),
        part("crashes", "report(Row('c', '2'))", "import os; os._exit(3)"),
        part("hangs", "report(Row('d', '3'))", f"open({str(reported)!r}, 'w')", "import time; time.sleep(3600)"),
        part("works", "report(Row('e', 'so far'))", "report(Row('e', '4'))"),
    ]
    real_wait = subprocess.Popen.wait

    def wait(process, timeout=None):
        """The hanging part's time is up once it has reported, however slow the machine."""
        if timeout is None or "sleep" not in process.args[-1]:
            return real_wait(process, timeout)
        while not reported.exists():
            time.sleep(0.01)
        return real_wait(process, 0)

    with mock.patch.object(subprocess.Popen, "wait", wait):
        rows = [row for new in parts.run_parts(chosen, os.environ, tmp_path, time.monotonic() + 3600) for row in new]
    assert [(row.check, row.ours) for row in rows if not row.failed] == [("b", "1"), ("c", "2"), ("d", "3"), ("e", "4")]
    assert [(row.check, row.ours.split()[0]) for row in rows if row.failed] == [
        ("a", "ZeroDivisionError:"),
        ("The rest of `crashes`", "ended"),
        ("The rest of `hangs`", "stopped"),
    ]


@pytest.mark.parametrize("most", [0, 40], ids=["shrunk", "as fetched"])
def test_prepared_wheels_replace_the_old_ones_and_unpack(most, tmp_path, monkeypatch):
    index, folder, content = tmp_path / "index", tmp_path / "wheels", "# a large file\n" * wheels.LARGE_FILE
    index.mkdir()
    folder.mkdir()
    (folder / "old-1-py3-none-any.whl").touch()
    with zipfile.ZipFile(index / "wanted-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("wanted.py", content)
        wheel.writestr("wanted-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: wanted\nVersion: 1\n")
        wheel.writestr("wanted-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    monkeypatch.setattr(wheels, "pinned", lambda: {"wanted": ["wanted==1"], "there": ["there==1", "its-need==1"]})
    monkeypatch.setattr(wheels, "MOST_MEBIBYTES", most)
    wheels.prepare(folder, "3.12", "x86_64", have=["there"])
    assert [wheel.name for wheel in folder.iterdir()] == ["wanted-1-py3-none-any.whl"]
    wheels.unpack(folder, tmp_path / "site")
    assert (tmp_path / "site/wanted.py").read_text() == content


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([], "sees no GPU"),
        (["--python", "3.12"], "--python needs --prepare"),
        (["--prepare", "--device", "cpu"], "--device does not go with --prepare"),
        (["--wheels", "nowhere"], "there is no folder nowhere"),
    ],
)
def test_what_cannot_be_done_is_refused(arguments, reason, tmp_path):
    done = gpu_check(tmp_path, *arguments)
    assert done.returncode != 0
    assert reason in done.stderr


def test_wheels_for_another_python_are_refused(tmp_path):
    (tmp_path / "numpy-1-cp39-cp39-manylinux2014_x86_64.whl").touch()
    assert "is for another Python" in gpu_check(tmp_path, "--device", "cpu").stderr
