"""What a user asks of `pissa train`."""

import math
from itertools import combinations
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from pissa_serve.clients.schemas.base import ADDED, Location, Name, Schema, Seed
from pissa_serve.clients.schemas.lora import Exclusions, LoraRank, LoraSettings
from pissa_serve.clients.schemas.training import MAX_SEQUENCE_TOKENS
from pissa_serve.service.commands.train.starts import read_start, stored_start

_FORMS = ({"prompt", "answer", "reasoning"}, {"prompt", "chosen", "rejected"}, {"messages", "chosen", "rejected"})
"""The columns that may be named together."""
_SHAPE = {*LoraSettings.model_fields, "exclude_targets", "train_head"}


class TextColumns(Schema):
    """Where a row keeps its text. One that is not given is found by its usual names."""

    messages_column: Name | None = None
    prompt_column: tuple[Name, ...] = Field((), max_length=16)
    answer_column: Name | None = None
    reasoning_column: Name | None = None
    chosen_column: Name | None = None
    rejected_column: Name | None = None
    text_column: Name | None = None
    ignore_column: tuple[Name, ...] = Field((), max_length=256)

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        named = [name.removesuffix("_column") for name in TextColumns.model_fields if getattr(self, name)]
        for pair in combinations([name for name in named if name != "ignore"], 2):
            if not any(set(pair) <= form for form in _FORMS):
                raise ValueError(f"give --{pair[0]}-column or --{pair[1]}-column, not both")
        return self


class DataSettings(TextColumns):
    """All that decides which tokens are trained on and which are held out."""

    data: Location
    subset: Name | None = None
    split: Name | None = None
    eval_data: Location | None = None
    eval_split: Name | None = None
    eval_share: float | None = Field(None, gt=0, lt=1)
    tokenizer: str | None = Field(None, min_length=1)
    plain: bool = False
    allow_special_tokens: bool = False
    max_tokens: int | None = Field(None, ge=2, le=MAX_SEQUENCE_TOKENS)
    skip_long: bool = False
    skip_invalid: bool = False

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_data or self.eval_split or self.eval_share)

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.eval_share and (self.eval_data or self.eval_split):
            raise ValueError(f"give --eval-{'data' if self.eval_data else 'split'} or --eval-share, not both")
        return self


class Outputs(Schema):
    """What a run measures and writes. None of it changes the weights."""

    eval_every: int | None = Field(None, ge=1)
    save_every: int | None = Field(None, ge=1)
    save_limit: int | None = Field(None, ge=1)
    merged: bool = False
    keep: bool = False

    @model_validator(mode="after")
    def _check_limit(self) -> Self:
        if self.save_limit and not self.save_every:
            raise ValueError("--save-limit needs --save-every")
        return self


class Recipe(Exclusions, LoraSettings):
    """All that decides the weights, given the model and the tokens."""

    rank: LoraRank = 16
    init: Annotated[Location, AfterValidator(read_start)] = "pissa"
    train_head: Annotated[bool, ADDED] = False
    seed: Seed = 0
    epochs: int = Field(1, ge=1, le=10**6)
    batch_size: int = Field(8, ge=1, le=4096)
    learning_rate: float = Field(1e-4, gt=0, le=1e6)
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup_steps: int = Field(0, ge=0, le=10**9)
    weight_decay: float = Field(0.0, ge=0, le=1e6)
    grad_clip_norm: float = Field(1.0, ge=0)
    beta: Annotated[float | None, ADDED] = Field(None, gt=0)

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        shape = _SHAPE & self.model_fields_set - (set() if self.rslora else {"rslora"})  # that flag is always given
        if shape and stored_start(self.init):
            raise ValueError(f"--{min(shape).replace('_', '-')} is decided by the weights that --init names")
        return self

    @property
    def recorded(self) -> dict[str, Any]:
        """What a resumed run must agree with."""
        return self.model_dump(mode="json", exclude=_SHAPE if stored_start(self.init) else None)

    @property
    def adapter_settings(self) -> dict[str, Any]:
        """For `create_adapter`. A run counts its own steps, so a checkpoint gives only its weights."""
        if stored := stored_start(self.init):
            return stored | {"optimizer": False}
        return self.model_dump(include={*_SHAPE, "init", "seed"})

    def rate(self, done: int, steps: int) -> float:
        """The learning rate after so many steps. Neither the first nor the last is zero."""
        if done < self.warmup_steps:
            return self.learning_rate * (done + 1) / (self.warmup_steps + 1)
        share = (done - self.warmup_steps) / (steps - self.warmup_steps)
        factors = {"constant": 1.0, "linear": 1 - share, "cosine": (1 + math.cos(math.pi * share)) / 2}
        return self.learning_rate * factors[self.schedule]
