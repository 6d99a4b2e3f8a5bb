"""A run's losses, as a file that grows with it and as a curve for the terminal."""

import csv
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from pissa_serve.clients.schemas.adapters import StepRecord
from pissa_serve.service.commands.train.run_folder import writing

FILE, HEADER = "loss.csv", "step,loss,learning_rate,held_out_loss\n"
WIDTH, HEIGHT = 60, 8


class LossLog:
    def __init__(self, folder: Path, rate_of: Callable[[int], float]) -> None:
        self._path, self._rate_of = folder / FILE, rate_of
        self.losses: dict[int, float] = {}

    def resume(self, done: int, history: Iterable[StepRecord], evaluations: Mapping[int, float]) -> None:
        """Writes the steps before `done` anew. The server knows the last ones better, and the file the first."""
        with suppress(FileNotFoundError, csv.Error), self._path.open(encoding="utf-8-sig", errors="replace") as file:
            for cells in csv.reader(file):
                with suppress(ValueError):
                    step, loss, _, _ = cells
                    self.losses[int(step)] = float(loss)
        self.losses |= {record.step: record.loss for record in history if record.loss is not None}
        unfinished = self._path.with_name(f".{FILE}.partial")
        with writing(self._path.parent):
            unfinished.write_text(HEADER + "".join(self._line(step, evaluations.get(step)) for step in range(done)))
            unfinished.replace(self._path)

    def write(self, step: int, held_out: float | None) -> None:
        with writing(self._path.parent), self._path.open("a") as file:
            file.write(self._line(step, held_out))

    def _line(self, step: int, held_out: float | None) -> str:
        values = (self.losses.get(step), self._rate_of(step) if step else None, held_out)
        cells = ["" if value is None else f"{value:.6g}" for value in values]
        return f"{step},{','.join(cells)}\n" if any(cells) else ""


def curve(losses: Mapping[int, float]) -> str:
    """Each column is the mean of its steps. Empty if there are too few for a curve."""
    steps = sorted(step for step, loss in losses.items() if math.isfinite(loss))
    if len(steps) < 2:
        return ""
    width = min(WIDTH, len(steps))
    groups = (steps[column * len(steps) // width : (column + 1) * len(steps) // width] for column in range(width))
    means = [fmean(losses[step] for step in group) for group in groups]
    low, high = min(means), max(means)
    levels = [round((high - mean) / (high - low or 1) * (HEIGHT - 1)) for mean in means]
    labels = {0: f"{high:.4f}", HEIGHT - 1: f"{low:.4f}"}
    rows = [
        f"{labels.get(row, ''):>9} |{''.join('*' if level == row else ' ' for level in levels)}".rstrip()
        for row in range(HEIGHT)
    ]
    return "\n".join([*rows, f"{'':>9} +{'-' * width}", f"{'':>10} loss at steps {steps[0]} to {steps[-1]}", ""])
