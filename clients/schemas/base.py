"""What all schemas share."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

DType = Literal["float32", "bfloat16", "float16"]
Location = Annotated[str, StringConstraints(min_length=1, max_length=2048, pattern=r"^[^\x00-\x1f]+$")]
"""A Hub id, a folder or an `s3://` prefix."""
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Schema(BaseModel):
    """An input. Unknown keys are refused, so that no setting is ever ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Answer(BaseModel):
    """An output. Unknown keys are dropped, so that an older client can read a newer server's answers."""

    model_config = ConfigDict(frozen=True, extra="ignore")
