"""The JSON bodies that the Tinker SDK sends. An option that cannot be honoured is refused by name."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints, model_validator

from pissa_serve.clients.schemas.base import Location, Schema, Seed, at_most
from pissa_serve.clients.schemas.lora import LoraRank
from pissa_serve.clients.schemas.sampling import MAX_TARGETS, MAX_TOP_LOGPROBS
from pissa_serve.clients.schemas.training import MAX_SEQUENCE_TOKENS, AdamSettings, Item, Listed, StepRequest
from pissa_serve.service.http.tinker.passes import MAX_CHUNKS
from pissa_serve.service.records.tinker_tables import OWN_LABELS

MAX_METADATA_BYTES = 2**14


def _unsupported(advice: str) -> AfterValidator:
    def refuse(value: Any) -> Any:
        if value:
            raise ValueError(f"this option is not supported. {advice}".rstrip(". "))
        return value

    return AfterValidator(refuse)


def _as_text(metadata: dict[str, Any]) -> dict[str, str]:
    """The SDK sends any JSON, and reads back only strings."""
    if len(json.dumps(metadata)) > MAX_METADATA_BYTES:
        raise ValueError(f"the limit is {MAX_METADATA_BYTES:,} bytes")
    if any(key.startswith(OWN_LABELS) for key in metadata):
        raise ValueError(f"keys that begin with {OWN_LABELS!r} are reserved")
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in metadata.items()}
    if any("\x00" in key + text for key, text in texts.items()):  # PostgreSQL could not search such JSON
        raise ValueError("it has a NUL character")
    json.dumps(texts, ensure_ascii=False).encode()  # raises on half a surrogate pair, which no answer could carry
    return texts


Id = Annotated[str, StringConstraints(max_length=256, pattern=r"^[^\x00]*$")]
Counter = Annotated[int, Field(ge=0, lt=2**31)]
Metadata = Annotated[dict[str, Any], AfterValidator(_as_text)]
Name = Annotated[str, StringConstraints(pattern=r"^[\w-][\w.=+@,-]*$", max_length=128)]
"""The SDK puts a checkpoint's name into URLs unescaped."""
Ttl = Annotated[int, Field(ge=1, le=3660 * 86400)]
Stops = Annotated[Listed[Item], Field(max_length=256), at_most(256)]
TopK = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Unsupported = Annotated[Any, _unsupported("")]


class Body(Schema):
    model_config = ConfigDict(protected_namespaces=())

    type: str = Field("", description="Repeats the route's name.")


class CreateSession(Body):
    sdk_version: Id
    tags: Annotated[list[Id], Field(max_length=256), at_most(256)] = Field(default_factory=list)
    user_metadata: Metadata | None = None
    display_name: Id | None = None
    project_id: Id | None = None


class InSession(Body):
    session_id: Id


class LoraConfig(Schema):
    rank: LoraRank
    seed: Seed | None = None
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True


def _adamw_only(config: dict[str, Any]) -> dict[str, Any]:
    if config != {"type": "adamw"}:
        raise ValueError(f"the optimizer {str(config.get('type'))[:50]!r} is not supported, only plain adamw")
    return config


class NewModel(InSession):
    model_seq_id: Counter
    user_metadata: Metadata | None = None
    optimizer_config: Annotated[dict[str, Any], AfterValidator(_adamw_only)] | None = None


class CreateModel(NewModel):
    base_model: Location
    lora_config: LoraConfig


class LoadWeights(NewModel):
    path: Location
    optimizer: bool
    base_model: Location | None = None


class OfModel(Body):
    model_id: Id


class InSequence(OfModel):
    seq_id: Annotated[Counter, Field(ge=1)]


class Turn(InSequence):
    """All that must be sound for a refused request's number to be used up."""

    model_config = ConfigDict(extra="ignore")


class AdamParams(AdamSettings):
    learning_rate: float = Field(1e-4, ge=0, le=1e6)
    eps: float = Field(1e-12, ge=1e-30, le=1e6)

    def settings(self) -> StepRequest:
        return StepRequest(**self.model_dump())


class OptimStep(InSequence):
    optimizer_params: Annotated[Any, _unsupported("The only optimizer is AdamW.")] = None
    adam_params: AdamParams


class Save(InSequence):
    path: Name | None = None
    ttl_seconds: Ttl | None = None
    user_metadata: Metadata | None = None


class SaveWeights(Save):
    path: Name
    overwrite: bool = False


class SaveForSampler(Save):
    sampling_session_seq_id: Counter | None = None
    kind: Literal["snapshot", "inflight"] = "snapshot"

    @model_validator(mode="after")
    def _check_purpose(self) -> Self:
        if (self.path is None) == (self.sampling_session_seq_id is None):
            raise ValueError("give either path or sampling_session_seq_id")
        if self.kind == "inflight" and (self.path or self.ttl_seconds):
            raise ValueError("an inflight save has no path and no ttl_seconds")
        return self


class SaveExternal(Save):
    path: Name
    age_encryption_recipients: Annotated[list[Location], Field(min_length=1, max_length=32), at_most(32)] | None = None


class CreateSamplingSession(InSession):
    sampling_session_seq_id: Counter
    base_model: Location | None = None
    model_path: Location | None = None


def _text_only(kind: str) -> str:
    if kind != "encoded_text":
        raise ValueError(f"chunks of the type {kind[:50]} are not supported, only encoded_text")
    return kind


class TextChunk(Schema):
    type: Annotated[str, AfterValidator(_text_only)] = "encoded_text"
    tokens: Annotated[Listed[int], Field(max_length=MAX_SEQUENCE_TOKENS), at_most(MAX_SEQUENCE_TOKENS)]


class Prompt(Schema):
    chunks: Annotated[Listed[TextChunk], Field(max_length=MAX_CHUNKS), at_most(MAX_CHUNKS)]


class SamplingParams(Schema):
    max_tokens: int | None = None
    seed: int | None = None
    stop: str | Stops[int] | Stops[str] | None = None
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0


Number = Annotated[int, Field(ge=-1, lt=2**31)]
Numbers = Annotated[Listed[Number], Field(max_length=4 * MAX_TARGETS), at_most(4 * MAX_TARGETS)]
Indices = Annotated[Listed[Number], Field(max_length=MAX_TARGETS), at_most(MAX_TARGETS)]


class TargetTensor(Schema):
    """Row i has the tokens to score at position i + 1 of the prompt. -1 asks for nothing."""

    dtype: Literal["int64"]
    shape: tuple[Counter, Counter]
    data: Numbers
    sparse_crow_indices: Numbers | None = None
    sparse_col_indices: Indices | None = None


def _as_targets(value: Any) -> TargetTensor | None:
    """Anything empty asks for nothing."""
    return TargetTensor.model_validate(value) if value else None


class SampleBody(Body):
    sampling_session_id: Id
    seq_id: Annotated[int, Field(ge=0, lt=2**63)]
    prompt: Prompt
    sampling_params: SamplingParams
    num_samples: int = 1
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: Annotated[int, Field(ge=1)] | None = None
    record_stability_info: Annotated[
        Any, _unsupported("It serves the loss stable_reinforce. Set loss_fn to importance_sampling or cispo.")
    ] = None
    topk_prompt_logprobs: TopK | None = None
    topk_sample_logprobs: TopK | None = None
    target_prompt_logprobs: Annotated[Any, AfterValidator(_as_targets)] = None
    prompt_alt_tokens_k: Unsupported = None


class RetrieveFuture(Body):
    request_id: Id
    allow_metadata_only: bool = False


class CancelFuture(Body):
    request_id: Id


class WeightsInfo(Body):
    tinker_path: Location


class CopyWeights(Body):
    source_path: Location
    destination_project_id: Id
    ttl_seconds: Ttl | None = None


class SetTtl(Body):
    ttl_seconds: Ttl | None = None
