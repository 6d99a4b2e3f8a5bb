"""A PEFT adapter on its way from a tenant's machine to the server."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field, model_validator

from pissa_serve.clients.schemas.base import Answer, Schema

UploadName = Literal["adapter_config.json", "adapter_model.safetensors", "base_model.json"]
NEEDED: tuple[UploadName, ...] = ("adapter_config.json", "adapter_model.safetensors")
MAX_PIECES = 2**16


class UploadFile(Schema):
    size: int = Field(ge=1, le=2**40)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class UploadRequest(Schema):
    files: dict[UploadName, UploadFile]

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        if lacking := [name for name in NEEDED if name not in self.files]:
            raise ValueError(f"an adapter needs {lacking[0]}")
        return self


class UploadInfo(Answer):
    id: str = Field(description="Once it is complete, an adapter can start from it as `peft`.")
    piece_bytes: int = Field(description="The size of every piece but a file's last.")
    missing: dict[str, list[int]] = Field(description="By file, the pieces that have yet to be sent, from 0.")
    complete: bool
    expires: datetime
