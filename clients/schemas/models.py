"""What can be sampled by name, as OpenAI's protocol lists it."""

from typing import Literal

from pydantic import Field

from pissa_serve.clients.schemas.base import Answer


class ModelCard(Answer):
    id: str = Field(description="What a request passes as `model`.")
    object: Literal["model"] = "model"
    created: int
    owned_by: str
    parent: str | None = Field(description="For an adapter or a checkpoint, its pool's name.")
    max_model_len: int = Field(description="The most tokens of a prompt and its answer together.")


class ModelList(Answer):
    object: Literal["list"] = "list"
    data: list[ModelCard]
