"""What a user asks of `pissa train`."""

import math
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from pissa_serve.clients.schemas.adapters import Init
from pissa_serve.clients.schemas.base import Name, Schema, Seed
from pissa_serve.clients.schemas.lora import Exclusions, LoraRank, LoraSettings
from pissa_serve.clients.schemas.training import MAX_SEQUENCE_TOKENS


class TextColumns(Schema):
    """Where a line keeps its text. One that is not given is found by its usual names."""

    messages_column: Name | None = None
    prompt_column: tuple[Name, ...] = Field((), max_length=16)
    answer_column: Name | None = None

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.messages_column and (self.prompt_column or self.answer_column):
            raise ValueError("name a column of messages or the columns of a prompt and an answer, not both")
        return self


class DataSettings(TextColumns):
    """All that decides which tokens are trained on and which are held out."""

    data: Path
    eval_data: Path | None = None
    eval_share: float | None = Field(None, gt=0, lt=1)
    tokenizer: str | None = Field(None, min_length=1)
    plain: bool = False
    max_tokens: int | None = Field(None, ge=2, le=MAX_SEQUENCE_TOKENS)
    skip_long: bool = False

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.eval_data and self.eval_share:
            raise ValueError("give --eval-data or --eval-share, not both")
        return self


class Recipe(Exclusions, LoraSettings):
    """All that decides the weights, given the model and the tokens."""

    rank: LoraRank = 16
    init: Init = "pissa"
    seed: Seed = 0
    epochs: int = Field(1, ge=1, le=10**6)
    batch_size: int = Field(8, ge=1, le=4096)
    learning_rate: float = Field(1e-4, gt=0, le=1e6)
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup_steps: int = Field(0, ge=0, le=10**9)
    weight_decay: float = Field(0.0, ge=0, le=1e6)
    grad_clip_norm: float = Field(1.0, ge=0)

    def rate(self, done: int, steps: int) -> float:
        """The learning rate after so many steps. Neither the first nor the last is zero."""
        if done < self.warmup_steps:
            return self.learning_rate * (done + 1) / (self.warmup_steps + 1)
        share = (done - self.warmup_steps) / (steps - self.warmup_steps)
        factors = {"constant": 1.0, "linear": 1 - share, "cosine": (1 + math.cos(math.pi * share)) / 2}
        return self.learning_rate * factors[self.schedule]
