"""`manifest.json`: written last and once. Without it there is no artifact."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from pissa_serve.clients.schemas.base import ADDED, Answer, DType
from pissa_serve.clients.schemas.init import InitRequest
from pissa_serve.clients.schemas.layout import Layout

MANIFEST_NAME = "manifest.json"


class _Grown(Answer):
    """Its added fields are written only where they apply, so a manifest of version 1 stays as it was."""

    @model_serializer(mode="wrap")
    def _without_unused_additions(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        fields = type(self).model_fields
        return {name: v for name, v in serialize(self).items() if v is not None or ADDED not in fields[name].metadata}


class FileRecord(Answer):
    size: int = Field(ge=0)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class SourceRecord(Answer):
    """The model that an artifact was made from and must be used with."""

    model: str
    revision: str | None = Field(description="The commit, for a Hub model.")
    model_type: str
    fingerprint: str = Field(description="SHA-256 over every tensor's name, dtype, shape and bytes.")


class MatrixRecord(_Grown):
    """One decomposed matrix. Experts that share a factor have the singular values and energy of their stack."""

    name: str
    layer: int | None
    expert: int | None
    out_features: int
    in_features: int
    singular_values: tuple[float, ...]
    energy: float = Field(description="The share of the squared Frobenius norm that the adapter holds.")
    error: float = Field(description="The largest residual of a singular triplet, relative to σ₁.")
    route: str = Field(description="The solver that gave the result.")
    nf4_error: Annotated[float | None, ADDED] = Field(
        None, description="If it is quantized: how far residual + adapter is from it, relative to its Frobenius norm."
    )
    plain_nf4_error: Annotated[float | None, ADDED] = Field(None, description="The same for the matrix itself in NF4.")


class Nf4Verification(Answer):
    """Mean log-probability errors that tell quantization's share from a fault's."""

    plain_error: float = Field(description="Of the source in plain NF4, which is QLoRA's start.")
    unexplained_error: float = Field(description="Of residual + adapter against the source plus the intended rounding.")
    unexplained_limit: float


class Verification(_Grown):
    """Absolute log-probability errors of residual + adapter against the source."""

    verifier: Literal["megatron", "transformers"]
    dtype: DType
    tokens: int
    mean_error: float
    max_error: float
    noise: float | None = Field(description="In a 16-bit dtype, the source's own mean error against fp32.")
    limit: float = Field(description="The mean error above which nothing is published.")
    nf4: Annotated[Nf4Verification | None, ADDED] = None


class Manifest(_Grown):
    version: Literal[1, 2] = Field(1, description="2 for a quantized residual, an orthonormal start or shared experts.")
    created: datetime
    source: SourceRecord
    source_stamp: str = Field("", description="A hash of the source files' versions, which spares hashing them again.")
    settings: InitRequest = Field(description="The request, with its defaults filled in.")
    layout: Layout
    matrices: tuple[MatrixRecord, ...]
    quantized_share: Annotated[float | None, ADDED] = Field(None, description="The share of all weights in 4 bits.")
    verification: Verification | None
    seconds: dict[str, float] = Field(description="Wall time by stage.")
    files: dict[str, FileRecord] = Field(description="Every other file, by its path within the artifact.")
