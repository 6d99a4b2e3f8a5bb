"""The table's rows. A part prints each as soon as it has it, so that they outlive a crash."""

import json
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass

MARK = "gpu-check row: "
HEADER = ("Check", "Ours", "Beside", "Ratio", "Target on an H100")


@dataclass(frozen=True)
class Row:
    check: str
    ours: str
    beside: str = ""
    ratio: str = ""
    target: str = ""
    failed: bool = False
    """A wrong result or an error. A missed target is neither."""


def report(row: Row) -> None:
    """A later row for the same check and peer replaces the earlier one."""
    print(f"\n{MARK}{json.dumps(astuple(row))}", flush=True)


@contextmanager
def attempt(check: str) -> Iterator[None]:
    """An error becomes this check's row, and the part goes on."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        report(Row(check, f"{type(error).__name__}: {error}"[:200], failed=True))


def rows_in(log: str) -> list[Row]:
    rows = [Row(*json.loads(line.removeprefix(MARK))) for line in log.splitlines() if line.startswith(MARK)]
    return list({(row.check, row.beside): row for row in rows}.values())


def markdown(rows: Iterable[Row]) -> str:
    lines = [_line(HEADER), "|---" * len(HEADER) + "|"]
    for row in rows:
        ours = f"**Failed:** {row.ours}" if row.failed else row.ours
        lines.append(_line([row.check, ours, row.beside, row.ratio, row.target]))
    return "\n".join(lines)


def _line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(" ".join(cell.replace("|", "/").split()) for cell in cells) + " |"
