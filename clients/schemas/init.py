"""An init job's request, plan and progress."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pissa_serve.clients.schemas.base import ADDED, Answer, DType, Location, Seed
from pissa_serve.clients.schemas.layout import Layout, LayoutOptions
from pissa_serve.clients.schemas.lora import Exclusions, LoraSettings

ExpertFormat = Literal["per-expert", "fused"]
Stage = Literal["planning", "downloading", "starting", "decomposing", "writing", "verifying", "publishing"]
QUANTIZE_ITERATIONS = 5


class InitRequest(LayoutOptions, Exclusions, LoraSettings):
    """Split a model into a residual, an adapter and a step-zero checkpoint."""

    model: Location = Field(description="A Hub id, a folder or an s3:// prefix.")
    revision: str | None = Field(None, min_length=1, max_length=200, description="A Hub branch, tag or commit.")
    output: Location | None = Field(None, description="A folder or an s3:// prefix. Default: the server's store.")
    init: Annotated[Literal["pissa", "orthonormal"], ADDED] = Field(
        "pissa", description="orthonormal: A is the top right singular vectors and B is zero, so there is no residual."
    )
    dtype: DType | None = Field(None, description="The residual's dtype. Default: the checkpoint's.")
    quantize: Annotated[Literal["nf4"] | None, ADDED] = Field(
        None, description="nf4: write the residual in 4 bits, for transformers and bitsandbytes (QPiSSA)."
    )
    quantize_iterations: Annotated[int | None, ADDED] = Field(
        None, ge=1, le=100, description=f"How often QPiSSA decomposes each matrix. Default: {QUANTIZE_ITERATIONS}."
    )
    adapter_dtype: DType = "float32"
    expert_format: ExpertFormat | None = Field(
        None, description="How expert adapters are written. Default: per expert where PEFT can load that, else fused."
    )
    seed: Seed = 0
    verify: bool = Field(True, description="Compare residual + adapter with the source before publishing.")

    @model_validator(mode="after")
    def _check_residual(self) -> Self:
        if self.quantize_iterations is not None and self.quantize is None:
            raise ValueError("quantize_iterations has no effect without quantize")
        if self.init == "orthonormal" and self.quantize is not None:
            raise ValueError(
                "the orthonormal start writes no residual to quantize. Leave quantize out, and load the original "
                "model in 4 bits"
            )
        if self.init == "orthonormal" and self.dtype is not None:
            raise ValueError("dtype is the residual's, and the orthonormal start writes none. See adapter_dtype")
        return self


class MatrixGroup(Answer):
    """Targeted matrices of one name and shape."""

    target: str
    out_features: int
    in_features: int
    rank: int
    count: int
    shared: Literal["A", "B"] | None = Field(None, description="The factor that a layer's experts have in common.")


class InitEstimate(Answer):
    """What a job would do: the answer to a dry run."""

    layout: Layout
    matrices: tuple[MatrixGroup, ...]
    solve_bytes_per_rank: int = Field(description="Working memory of a rank, above its idle size.")
    verify_bytes_per_rank: int = Field(description="Memory that verification needs on a rank; 0 without it.")
    bytes_to_write: int
    left_out: tuple[str, ...] = Field((), description="Default targets that are narrower than the rank.")
    quantized_share: float | None = Field(None, description="With quantize, the share of all weights in 4 bits.")


class Progress(Answer):
    """How far a running job has come within its current stage."""

    stage: Stage
    done: int = 0
    total: int = 0
