"""Runs the tests that need one rank, and keeps their row up to date while they run."""

import os
import sys
from collections import Counter

import pytest

from benchmarks.gpu_check.table import Row, report

FOLDERS = {
    "torch": ["training", "sampling", "kernels", "adapters", "models", "svd"],
    "transformer-engine": ["training", "sampling", "adapters", "models"],
}
LABELS = {"torch": "Tests", "transformer-engine": "Tests with Transformer Engine"}
A_FEW = "test_a_zero_matrix or test_layouts[experts_on_one_rank]"
"""On the CPU all are imported, and only these run."""
MOST_WORKERS, MOST_NAMED = 8, 5


class Tally:
    def __init__(self, label: str) -> None:
        self._label = label
        self._outcomes: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._note(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._note(report)

    def _note(self, result: pytest.TestReport | pytest.CollectReport) -> None:
        if result.failed:  # pytest's own account comes at the end, which a run that is stopped does not reach
            print(f"\nFAILED {result.nodeid}\n{result.longreprtext}")
        self._outcomes[result.nodeid] = result.outcome
        counts = Counter(self._outcomes.values())
        text = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
        failures = [f"`{name.rpartition('/')[2]}`" for name, outcome in self._outcomes.items() if outcome == "failed"]
        report(Row(self._label, "; ".join([text, *failures[:MOST_NAMED]]), failed=bool(failures)))


def main(kernels: str) -> None:
    # Most of a test's time on a GPU is the start of its rank, so several run at once, with a thread each.
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)))
    os.environ.update(PISSA_TEST_KERNELS=kernels, OMP_NUM_THREADS="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    arguments = [f"tests/actors/{folder}" for folder in FOLDERS[kernels]]
    arguments += ["-p", "xdist", "-p", "timeout", "-p", "no:cacheprovider", "-p", "benchmarks.gpu_check.selection"]
    arguments += ["--verbose", "--tb=short", "--show-capture=no", "--continue-on-collection-errors", "--durations=10"]
    on_a_gpu = bool(os.environ.get("CUDA_VISIBLE_DEVICES", "all"))  # torch is not asked, which might start CUDA
    arguments += [f"--numprocesses={workers}", "--dist=worksteal"] if on_a_gpu else ["-k", A_FEW]
    status = pytest.main(arguments, plugins=[Tally(LABELS[kernels] + ("" if on_a_gpu else ", a few of them"))])
    sys.exit(0 if status == pytest.ExitCode.TESTS_FAILED else status)  # the row tells of those


if __name__ == "__main__":
    main(sys.argv[1])
