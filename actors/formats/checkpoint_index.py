"""`checkpoint.json`, and the names and shapes of a checkpoint's tensors. No torch."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from pissa_serve.actors.distributed.refusals import OtherBaseError
from pissa_serve.actors.formats.documents import read_document
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.formats.tensor_files import TensorSpec
from pissa_serve.actors.storage.store import ObjectStore
from pissa_serve.clients.schemas.adapters import Init
from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.manifest import FileRecord, SourceRecord

CHECKPOINT_NAME = "checkpoint.json"

Kind = Literal["weight", "exp_avg", "exp_avg_sq", "start", "grad"]
"""What is kept of a factor: its value, Adam's two moments, PiSSA's starting value, and a gradient not yet applied."""
ShardName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,200}$")]


class ShardFile(FileRecord):
    projections: tuple[str, ...] = Field(description="The projections whose tensors, of every kind, are in the file.")


def _lowest_version(fields: dict[str, Any]) -> Literal[1, 2]:
    """Version 2 has added shared experts and the orthonormal start. Without them, a reader of version 1 will do."""
    settings = fields.get("settings")
    return 2 if fields.get("init") == "orthonormal" or (settings and settings.uses_additions) else 1


class CheckpointIndex(Answer):
    """Written last. Without it there is no checkpoint."""

    base: SourceRecord = Field(description="The original model, also for PiSSA.")
    settings: LoraSettings
    init: Init
    step: int = Field(ge=0, le=2**24, description="Optimizer steps taken, as far as Adam's fp32 counter goes.")
    earlier_steps: int = Field(
        0, ge=0, le=2**24, description="Steps that shaped the weights before that counter began at 0."
    )
    kinds: tuple[Kind, ...] = Field(description="The tensors stored for each factor.")
    start_is_weight: bool = Field(False, description="PiSSA's starting factors equal the weights and are not stored.")
    shards: dict[ShardName, ShardFile]
    version: Literal[1, 2] = Field(default_factory=_lowest_version)

    @model_validator(mode="after")
    def _check_contents(self) -> Self:
        if "weight" not in self.kinds or ("exp_avg" in self.kinds) != ("exp_avg_sq" in self.kinds):
            raise ValueError("a checkpoint has weights, and both moments or neither")
        if ("start" in self.kinds) + self.start_is_weight != (self.init == "pissa"):
            raise ValueError("a PiSSA checkpoint, and no other, has starting factors, once")
        names = [name for shard in self.shards.values() for name in shard.projections]
        if len(names) != len(set(names)):
            raise ValueError("a projection is in two shards")
        return self

    def check_base(self, model: str, fingerprint: str) -> None:
        """Refuse use with any model but the one that the checkpoint was made from."""
        if fingerprint != self.base.fingerprint:
            raise OtherBaseError(self.mismatch(model, fingerprint))

    def mismatch(self, model: str, fingerprint: str) -> str:
        return (
            f"The checkpoint belongs to {self.base.model} (fingerprint {self.base.fingerprint[:12]}), "
            f"not to {model} ({fingerprint[:12]})."
        )

    def encode(self) -> bytes:
        return self.model_dump_json(indent=1).encode()


def read_index(store: ObjectStore) -> CheckpointIndex:
    return read_document(store, CHECKPOINT_NAME, CheckpointIndex)


def write_index(store: ObjectStore, index: CheckpointIndex) -> FileRecord:
    return store.put(CHECKPOINT_NAME, index.encode())


def shard_name(number: int) -> str:
    return f"shard-{number:05}.safetensors"


def factor_specs(projection: Projection, settings: LoraSettings, kind: Kind) -> dict[str, TensorSpec]:
    """A [r, in] and B [out, r]: whole and in fp32, whatever layout wrote them.

    A factor that experts share has one name, so a shard holds it once.
    """
    rank, (owner_of_a, owner_of_b) = projection.rank_under(settings), projection.factor_owners(settings)
    return {
        f"{owner_of_a}.lora_A.{kind}": TensorSpec("F32", (rank, projection.in_features)),
        f"{owner_of_b}.lora_B.{kind}": TensorSpec("F32", (projection.out_features, rank)),
    }


def shard_specs(
    projections: Sequence[Projection], settings: LoraSettings, kinds: Sequence[Kind]
) -> dict[str, TensorSpec]:
    """Kind by kind, so that a reader of weights alone reads one run of bytes."""
    return {name: spec for kind in kinds for p in projections for name, spec in factor_specs(p, settings, kind).items()}
