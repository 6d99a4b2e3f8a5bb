"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "warning", "problem"]
    subject: str
    text: str
    remedy: str = ""
