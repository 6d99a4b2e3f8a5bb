"""What a tenant sends to train, and what it gets back."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from pissa_serve.clients.schemas.base import ADDED, Answer, GrownSchema, Schema, at_most

MAX_SEQUENCE_TOKENS = 2**20
MAX_SEQUENCES = 2**16


def _as_list(value: Any) -> Any:
    """Accepts NumPy arrays and torch tensors without importing either."""
    return value.tolist() if hasattr(value, "tolist") else value


def _named(loss: Any) -> Any:
    return {"name": loss} if isinstance(loss, str) else loss


Item = TypeVar("Item")
Listed = Annotated[list[Item], Field(fail_fast=True)]
"""Refused at its first bad item: describing millions of them would stall the server."""
PerToken = Annotated[
    Listed[Item],
    Field(min_length=1, max_length=MAX_SEQUENCE_TOKENS),
    at_most(MAX_SEQUENCE_TOKENS),
    BeforeValidator(_as_list),
]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Routing = Annotated[str, StringConstraints(pattern=r"^(?:[0-9a-f]{2})+$")]
"""Hexadecimal, and equally long for each token, so that two are joined as strings."""
LossName = Literal["cross_entropy", "importance_sampling", "ppo", "cispo", "dro", "gspo", "dpo"]
AdapterDType = Literal["float32", "bfloat16"]

_LOSS_DEFAULTS: dict[LossName, dict[str, float]] = {
    "cross_entropy": {},
    "importance_sampling": {},
    "ppo": {"clip_low": 0.8, "clip_high": 1.2},
    "cispo": {"clip_low": 0.0, "clip_high": 4.0},
    "dro": {"beta": 0.05},
    "gspo": {"clip_low": 0.9997, "clip_high": 1.0004},
    "dpo": {"beta": 0.1},
}


class Datum(GrownSchema):
    """One sequence. `targets[i]` is the token to predict after `tokens[: i + 1]`; all lists are equally long."""

    tokens: PerToken[TokenId]
    targets: PerToken[TokenId]
    weights: PerToken[float] | None = Field(None, description="Multiplies each token's loss. Default: ones.")
    logprobs: PerToken[float] | None = Field(None, description="For RL losses: the targets' under the sampling policy.")
    advantages: PerToken[float] | None = Field(None, description="For RL losses.")
    routing: Annotated[Routing | None, ADDED] = Field(
        None, description="The experts that the sampler chose for these tokens. The pass takes the same.", repr=False
    )

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        for name in ("targets", "weights", "logprobs", "advantages"):
            if (values := getattr(self, name)) is not None and len(values) != len(self.tokens):
                raise ValueError(f"there are {len(self.tokens)} tokens but {len(values)} {name}")
        if self.routing and len(self.routing) % (2 * len(self.tokens)):
            raise ValueError(f"routing is not that of {len(self.tokens)} tokens")
        return self


class Loss(Schema):
    """A loss and its settings. Every loss is a sum: over tokens, or for dpo over pairs of sequences."""

    name: LossName = "cross_entropy"
    clip_low: float | None = Field(
        None, ge=0, description="The ratio's lower bound. Default: 0.8 (ppo), 0 (cispo), 0.9997 (gspo)."
    )
    clip_high: float | None = Field(
        None, ge=0, description="The ratio's upper bound. Default: 1.2 (ppo), 4 (cispo), 1.0004 (gspo)."
    )
    beta: float | None = Field(
        None, ge=0, description="The weight of dro's quadratic penalty, by default 0.05, or of dpo's margin, 0.1."
    )

    @property
    def settings(self) -> dict[str, float]:
        return _LOSS_DEFAULTS[self.name] | self.model_dump(exclude={"name"}, exclude_none=True)

    @property
    def together(self) -> int:
        """How many consecutive sequences make one example: in dpo, the chosen one and then the rejected one."""
        return 2 if self.name == "dpo" else 1

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        settings = self.settings
        if unused := settings.keys() - _LOSS_DEFAULTS[self.name].keys():
            raise ValueError(f"the loss {self.name} has no setting {min(unused)}")
        if settings.get("clip_low", 0) > settings.get("clip_high", 0):
            raise ValueError("clip_low is above clip_high")
        return self


LossOrName = Annotated[Loss, BeforeValidator(_named, json_schema_input_type=Loss | LossName)]


class PassRequest(Schema):
    """A `forward_backward`."""

    data: Annotated[Listed[Datum], Field(min_length=1, max_length=MAX_SEQUENCES), at_most(MAX_SEQUENCES)]
    loss: LossOrName = Loss()
    return_logprobs: bool = Field(True, description="False: the result's logprobs are left empty.")


class ForwardRequest(PassRequest):
    reference: bool = Field(False, description="Turn the adapter off, which leaves the original model.")


class AdamSettings(Schema):
    """One step of torch's AdamW."""

    learning_rate: float = Field(ge=0, le=1e6)
    beta1: float = Field(0.9, ge=0, le=0.999999)
    beta2: float = Field(0.95, ge=0, le=0.999999)
    eps: float = Field(1e-8, ge=1e-30, le=1e6)
    weight_decay: float = Field(0.0, ge=0, le=1e6)
    grad_clip_norm: float = Field(0.0, ge=0, description="Scales the gradient down to this norm. 0: no clipping.")


class StepRequest(AdamSettings):
    """An `optim_step`."""

    strict: bool = Field(
        False, description="If a pass sent since the last step has failed, drop the pending gradient and fail."
    )


class TrainStepRequest(PassRequest, StepRequest):
    """A pass and its step, all or nothing."""


class PassResult(Answer):
    loss: float = Field(description="The sum over all tokens.")
    logprobs: list[list[float]] = Field(description="For each datum, each target's log-probability.")


class StepResult(Answer):
    grad_norm: float = Field(description="Before clipping.")
    step: int = Field(description="The adapter's steps so far. With no gradient pending, none is taken.")
    passes: int | None = Field(None, description="How many passes the gradient held. Null from an older server.")


class TrainStepResult(PassResult, StepResult):
    pass
