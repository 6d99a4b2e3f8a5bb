"""Understand a LoRA that PEFT saved, so that an adapter can start from it. No torch until factors are read."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pissa_serve.actors.formats.documents import parse_object
from pissa_serve.actors.formats.peft_layout import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    KEY_PREFIX,
    factor_key,
    mixtral_path,
)
from pissa_serve.actors.formats.peft_names import FlippedExpert, module_path, path_with_tower
from pissa_serve.actors.formats.projection import MIXTRAL_NAMES, Projection
from pissa_serve.actors.formats.source import MAX_CONFIG_BYTES
from pissa_serve.actors.formats.tensor_files import FLOAT_CODES, TensorEntry, read_header
from pissa_serve.actors.models.stage import Outline
from pissa_serve.actors.storage.store import ObjectStore
from pissa_serve.clients.errors import ArtifactError, NotFoundError
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.manifest import SourceRecord

if TYPE_CHECKING:
    from pissa_serve.actors.formats.checkpoint import Factors
    from pissa_serve.actors.formats.tensor_reader import TensorReader

BASE_RECORD = "base_model.json"
# Options that change what the saved factors mean, or add weights that a pool's adapter cannot have.
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
Positive = Annotated[float, Field(gt=0)]


class _Config(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    r: Positive = 8
    lora_alpha: Positive = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Positive] | None = None
    alpha_pattern: dict[str, Positive] | None = None
    target_parameters: list[str] | None = None

    def may_adapt(self, parameter: str) -> bool:
        return not self.target_parameters or any(
            f".{parameter}".endswith(f".{name}") for name in self.target_parameters
        )

    def scale(self, module: str) -> float:
        rank = _lookup(self.rank_pattern, module, self.r)
        return _lookup(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


@dataclass(frozen=True)
class _Found:
    path: str
    rank: int
    scale: float
    experts: int = 0
    """How many experts share the two tensors, where they are fused."""
    first_output: int = 0
    flipped: bool = False
    """Whether lora_A holds Bᵀ, and lora_B holds Aᵀ."""


@dataclass(frozen=True)
class PeftAdapter:
    """The same function under one scale and two ranks: a lower rank is padded with zeros, which training leaves zero,
    and a module's own scale is folded into its B."""

    settings: LoraSettings
    entries: Mapping[str, TensorEntry]
    found: Mapping[str, _Found]

    def read(self, reader: "TensorReader", projection: Projection) -> "Factors":
        import torch

        rank = projection.rank_under(self.settings)
        a, b = torch.zeros(rank, projection.in_features), torch.zeros(projection.out_features, rank)
        if found := self.found.get(projection.name):
            expert = (projection.expert or 0) if found.experts else 0
            rows = slice(found.first_output, found.first_output + projection.out_features)
            components, columns = slice(expert * found.rank, (expert + 1) * found.rank), found.experts or 1
            key_a, key_b = factor_key(found.path, "A"), factor_key(found.path, "B")
            if found.flipped:
                a[: found.rank] = reader.read(key_b)[:, expert::columns].T
                b[:, : found.rank] = reader.read(key_a, (components, rows)).T
            else:
                a[: found.rank] = reader.read(key_a, (components,))
                b[:, : found.rank] = reader.read(key_b, (rows,))[:, expert::columns]
            if not (a.isfinite().all() and b.isfinite().all()):
                raise ArtifactError(f"The adapter of {projection.name} holds NaN or infinite values.")
            b *= found.scale / self.settings.scale
        return a, b


def read_peft_adapter(store: ObjectStore, architecture: Outline, base: SourceRecord) -> PeftAdapter:
    try:
        fields = parse_object(store.read(ADAPTER_CONFIG, MAX_CONFIG_BYTES), store.url(ADAPTER_CONFIG), ArtifactError)
        entries = read_header(store, ADAPTER_WEIGHTS)
    except NotFoundError:
        raise ArtifactError(f"{store.location} needs both {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}.") from None
    _check_kind(fields)
    _check_base(store, fields, base)
    try:
        config = _Config.model_validate(fields)
        experts = Counter(_expert_kind(p) for p in architecture.projections if p.expert is not None)
        every = {p.name: _find(p, experts, entries, config) for p in architecture.projections}
        found = {name: each for name, each in every.items() if each}
        # PEFT saves a copy of the base's head beside an adapter on it.
        known = {factor_key(each.path, factor) for each in found.values() for factor in "AB"}
        head = module_path(architecture.projections[-1])
        known |= {f"{KEY_PREFIX}{head}.base_layer.{name}" for name in ("weight", "bias")}
        if (unknown := entries.keys() - known) or not found:
            raise ArtifactError(f"{min(unknown, default=ADAPTER_WEIGHTS)[:200]} fits no projection of {base.model}.")
        return PeftAdapter(_settings([p for p in architecture.projections if p.name in found], found), entries, found)
    except ValidationError as error:
        first = error.errors()[0]
        raise ArtifactError(f"{store.url(ADAPTER_CONFIG)} has a bad {first['loc'][0]}: {first['msg']}.") from None


def _check_kind(fields: Mapping[str, Any]) -> None:
    if str(fields.get("peft_type")).upper() != "LORA":
        raise ArtifactError(f"Only LoRA adapters can be loaded, not {str(fields.get('peft_type'))[:50]}.")
    if used := [option for option in _UNSUPPORTED if fields.get(option)]:
        raise ArtifactError(f"The adapter uses {used[0]}, which pools do not support.")
    if (init := str(fields.get("init_lora_weights")).lower()).startswith(_CHANGES_THE_BASE):
        raise ArtifactError(
            f"The adapter was initialized with {init[:50]}, so it belongs to a changed base. Convert it to a plain "
            "LoRA with PEFT's path_initial_model_for_weight_conversion."
        )


def _check_base(store: ObjectStore, fields: Mapping[str, Any], base: SourceRecord) -> None:
    named = str(fields.get("base_model_name_or_path")).rstrip("/")
    if "residual" in named.rpartition("/")[2].lower() and "residual" not in base.model.rpartition("/")[2].lower():
        raise ArtifactError(
            f"The adapter belongs to a PiSSA residual, not to {base.model}. Start from the init job's checkpoint."
        )
    try:
        record = parse_object(store.read(BASE_RECORD, MAX_CONFIG_BYTES), store.url(BASE_RECORD), ArtifactError)
    except NotFoundError:
        return  # PEFT itself records only a name, which says little about a folder or a mirror
    if record.get("fingerprint") != base.fingerprint:
        raise ArtifactError(
            f"The adapter belongs to {str(record.get('model'))[:200]}, whose weights are not {base.model}'s."
        )


def _expert_kind(p: Projection) -> tuple[str, str]:
    """Its block of experts, and its target."""
    return p.name.rsplit(".", 2)[0], p.target


def _find(
    p: Projection, experts: Mapping[tuple[str, str], int], entries: Mapping[str, TensorEntry], config: _Config
) -> _Found | None:
    """`experts` says how many there are of each `_expert_kind`."""

    def rank_at(path: str, inputs: int, outputs: int, count: int = 1) -> int:
        a, b = entries.get(factor_key(path, "A")), entries.get(factor_key(path, "B"))
        if not (a and b and a.shape and {a.dtype, b.dtype} <= set(FLOAT_CODES.values())):
            return 0
        fits = (a.shape, b.shape) == ((a.shape[0], inputs), (outputs, a.shape[0])) and a.shape[0] % count == 0
        return a.shape[0] // count if fits else 0

    paths = [module_path(p)]
    if p.layer is not None:  # a tied head's tensor has the embedding's name
        paths.append(p.stored.tensor.removesuffix(".weight"))
    if p.expert is not None and p.target in MIXTRAL_NAMES:
        paths.append(mixtral_path(p))
    for path in paths:
        if rank := rank_at(path, p.in_features, p.out_features):
            return _Found(path, rank, config.scale(path))
    if p.expert is None:
        return None
    # Fused: PEFT wraps the module once for each parameter, the first one innermost.
    block, count, flipped = _expert_kind(p)[0], experts[_expert_kind(p)], isinstance(p, FlippedExpert)
    paired = p.target in ("gate_proj", "up_proj") and (block, "gate_proj") in experts
    parameter, outputs = ("gate_up_proj", 2 * p.out_features) if paired else (p.target, p.out_features)
    if factor_key(path_with_tower(block, p), "A") in entries:
        block = path_with_tower(block, p)
    inner = f"{block}.base_layer"
    path = inner if parameter != "down_proj" and factor_key(inner, "A") in entries else block
    features = (outputs, p.in_features) if flipped else (p.in_features, outputs)
    # Where gate and up together are as wide as down, shapes do not tell whose a single wrapper is.
    if not (rank := rank_at(path, *features, count)) or not config.may_adapt(f"{block}.{parameter}"):
        return None
    first_output = p.out_features * (paired and p.target == "up_proj")
    return _Found(path, rank, config.scale(f"{block}.{parameter}"), count, first_output, flipped)


def _settings(adapted: list[Projection], found: Mapping[str, _Found]) -> LoraSettings:
    expert_rank = max((found[p.name].rank for p in adapted if p.expert is not None), default=None)
    rank = max((found[p.name].rank for p in adapted if p.expert is None), default=expert_rank or 1)
    targets = (p.target if p.expert is not None else ".".join(p.name.split(".")[-2:]) for p in adapted)
    return LoraSettings(
        rank=rank,
        alpha=found[adapted[0].name].scale * rank,
        targets=tuple(dict.fromkeys(targets)),
        layers=tuple(sorted({p.layer for p in adapted if p.layer is not None})) or None,
        expert_rank=expert_rank,
    )


def _lookup(patterns: Mapping[str, float] | None, module: str, default: float) -> float:
    """PEFT takes these keys as regular expressions. Only plain names are honoured, so that none can run for ever."""
    for pattern, value in (patterns or {}).items():
        name = pattern.removeprefix(".*").replace("\\.", ".").lstrip(".")
        if not re.fullmatch(r"\^?[\w.]+", name):
            raise ArtifactError(f"The adapter's rank or alpha pattern {pattern[:100]!r} is more than a module name.")
        if f".^{module}".endswith(f".{name}") or module == name:
            return value
    return default
