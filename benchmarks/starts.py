"""What the comparisons of starts share: their names and marks, the seeds, and GSM8K in a seed's order."""

import random
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from examples.sft import batch_of
from examples.side_by_side import read_problems
from pissa_serve.clients import Datum

INITS = {"lora": "LoRA", "pissa": "PiSSA", "orthonormal": "Orthonormal"}
MARKERS = {"lora": "s", "pissa": "o", "orthonormal": "^"}
SEEDS = range(3)
BATCH_SIZE = 4


def training_batches(tokenizer: Any, data: str, steps: int, seed: int) -> list[list[Datum]]:
    problems = random.Random(seed).sample(read_problems(data, "train"), steps * BATCH_SIZE)
    return [batch_of(tokenizer, problems[step * BATCH_SIZE :][:BATCH_SIZE]) for step in range(steps)]


def held_out_batch(tokenizer: Any, data: str, problems: int) -> list[Datum]:
    return batch_of(tokenizer, read_problems(data, "test")[:problems])


def over_seeds(values: Sequence[float], digits: int) -> str:
    """The mean, and the range."""
    return f"{fmean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
