"""`manifest.json`: written last and once. Without it there is no artifact."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from pissa_serve.clients.schemas.base import Answer, DType
from pissa_serve.clients.schemas.init import InitRequest
from pissa_serve.clients.schemas.layout import Layout

MANIFEST_NAME = "manifest.json"


class FileRecord(Answer):
    size: int = Field(ge=0)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class SourceRecord(Answer):
    """The model that an artifact was made from and must be used with."""

    model: str
    revision: str | None = Field(description="The commit, for a Hub model.")
    model_type: str
    fingerprint: str = Field(description="SHA-256 over every tensor's name, dtype, shape and bytes.")


class MatrixRecord(Answer):
    """One decomposed matrix."""

    name: str
    layer: int | None
    expert: int | None
    out_features: int
    in_features: int
    singular_values: tuple[float, ...]
    energy: float = Field(description="The share of the squared Frobenius norm that the adapter holds.")
    error: float = Field(description="The largest residual of a singular triplet, relative to σ₁.")
    route: str = Field(description="The solver that gave the result.")


class Verification(Answer):
    """Absolute log-probability errors of residual + adapter against the source."""

    verifier: Literal["megatron", "transformers"]
    dtype: DType
    tokens: int
    mean_error: float
    max_error: float
    noise: float | None = Field(description="In a 16-bit dtype, the source's own mean error against fp32.")
    limit: float = Field(description="The mean error above which nothing is published.")


class Manifest(Answer):
    version: Literal[1] = 1
    created: datetime
    source: SourceRecord
    source_stamp: str = Field("", description="A hash of the source files' versions, which spares hashing them again.")
    settings: InitRequest = Field(description="The request, with its defaults filled in.")
    layout: Layout
    matrices: tuple[MatrixRecord, ...]
    verification: Verification | None
    seconds: dict[str, float] = Field(description="Wall time by stage.")
    files: dict[str, FileRecord] = Field(description="Every other file, by its path within the artifact.")
