"""What the commands print. Results go to standard output and progress to standard error."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from statistics import fmean

from rich import progress as bars
from rich.console import Console
from rich.filesize import decimal

from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.init import InitEstimate, Progress
from pissa_serve.clients.schemas.jobs import JobInfo
from pissa_serve.clients.schemas.lora import left_out_notice
from pissa_serve.clients.schemas.manifest import Manifest


@contextmanager
def progress_bar() -> Iterator[Callable[[Progress | None], None]]:
    """A bar on a terminal, and elsewhere a line for each stage. None stands for waiting in the queue."""
    console = Console(stderr=True)
    columns = ("{task.description:<12}", bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn())
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        shown, task = "", bar.add_task("", visible=False)

        def advance(progress: Progress | None) -> None:
            nonlocal shown, task
            stage = progress.stage.capitalize() if progress else "Queued"
            if stage != shown:
                bar.remove_task(task)
                shown, task = stage, bar.add_task(stage, total=None)
                if not console.is_terminal:
                    print(f"{stage}...", file=sys.stderr)
            if progress and progress.total:
                bar.update(task, completed=progress.done, total=progress.total)

        yield advance


def show_table(rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped or cut, so that ids and paths can be copied."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def show_list(items: Sequence[Answer], header: Sequence[str], rows: Iterable[Sequence[object]], as_json: bool) -> None:
    if as_json:
        print(json.dumps([item.model_dump(mode="json") for item in items], indent=2))
    else:
        show_table([header, *rows])


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
    return "-" if value is None else str(value)


def show_left_out(left_out: Sequence[str], rank: int) -> None:
    if left_out:
        print(left_out_notice(left_out, rank), file=sys.stderr)


def show_estimate(estimate: InitEstimate, as_json: bool) -> None:
    if as_json:
        print(estimate.model_dump_json(indent=2))
        return
    groups = [(g.target, f"{g.out_features} x {g.in_features}", g.rank, g.count) for g in estimate.matrices]
    show_table([("TARGET", "SHAPE", "RANK", "MATRICES"), *groups])
    print()
    shared = ", ".join(
        dict.fromkeys(f"{group.shared} of {group.target}" for group in estimate.matrices if group.shared)
    )
    memory = f"{decimal(estimate.solve_bytes_per_rank)} to decompose"
    if estimate.verify_bytes_per_rank:
        memory += f", {decimal(estimate.verify_bytes_per_rank)} to verify"
    show_table(
        [
            ("Matrices", sum(group.count for group in estimate.matrices)),
            *([("Left out", f"{', '.join(estimate.left_out)} (narrower than the rank)")] if estimate.left_out else []),
            *([("Shared", f"{shared}, among each layer's experts")] if shared else []),
            *([("In NF4", _in_nf4(estimate.quantized_share))] if estimate.quantized_share else []),
            ("Layout", estimate.layout),
            ("Memory per rank", memory),
            ("To write", decimal(estimate.bytes_to_write)),
        ]
    )


def _in_nf4(share: float) -> str:
    return f"{share:.0%} of the weights (never embeddings, the head or routed experts)"


def _variant_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    settings = manifest.settings
    if settings.init == "orthonormal":
        yield "  Start", "orthonormal, so there is no residual: load adapter/ onto the model itself"
    if settings.expert_sharing != "none":
        yield "  Experts", "share their outer factor; each counts with the energy of its layer's stack"
    if manifest.quantized_share:
        ours = fmean(m.nf4_error for m in manifest.matrices if m.nf4_error is not None)
        plain = fmean(m.plain_nf4_error for m in manifest.matrices if m.plain_nf4_error is not None)
        yield "  In NF4", _in_nf4(manifest.quantized_share)
        yield "  NF4's error", f"{ours:.1%} of a matrix's norm on average; plain NF4 gives {plain:.1%}"


def show_summary(manifest: Manifest, output: str, as_json: bool, *, fresh: bool = True) -> None:
    if as_json:
        print(manifest.model_dump_json(indent=2))
        return
    energy = fmean(matrix.energy for matrix in manifest.matrices)
    verified = "skipped"
    if check := manifest.verification:
        noise = "" if check.noise is None else f"; {check.dtype} alone gives {check.noise:.1e}"
        if check.nf4:
            noise = f"; plain NF4 gives {check.nf4.plain_error:.1e}"
        verified = f"mean log-probability error {check.mean_error:.1e} (limit {check.limit:.1e}{noise})"
    print(f"Published {output}" if fresh else f"{output} already holds this job's result.")
    show_table(
        [
            ("  Model", manifest.source.model),
            (
                "  Matrices",
                f"{len(manifest.matrices)} at rank {manifest.settings.rank}, with {energy:.1%} of the energy",
            ),
            *_variant_rows(manifest),
            ("  Layout", manifest.layout),
            ("  Verification", verified),
            ("  Files", f"{len(manifest.files)}, {decimal(sum(file.size for file in manifest.files.values()))}"),
            ("  Time", ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in manifest.seconds.items())),
        ]
    )


def job_state(job: JobInfo) -> str:
    if job.progress is None:
        return job.status
    share = f" {job.progress.done / job.progress.total:.0%}" if job.progress.total else ""
    return f"{job.status} ({job.progress.stage}{share})"


def show_job(job: JobInfo, as_json: bool) -> None:
    if as_json:
        print(job.model_dump_json(indent=2))
        return
    shown = ("tenant", "model", "rank", "output", "attempts", "created", "started", "finished")
    rows = [("Job", job.id), ("Status", job_state(job)), *((name.capitalize(), getattr(job, name)) for name in shown)]
    show_table([*rows, ("Error", job.error.message)] if job.error else rows)
