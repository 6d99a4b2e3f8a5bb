"""Understand a LoRA that PEFT saved, so that an adapter can start from it. No torch until factors are read."""

import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from pissa_serve.actors.adapters.peft_config import MERGE_ADVICE, PeftConfig
from pissa_serve.actors.formats.documents import parse_object
from pissa_serve.actors.formats.peft_layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, factor_key, mixtral_path
from pissa_serve.actors.formats.peft_names import FlippedExpert, module_path, path_with_tower
from pissa_serve.actors.formats.projection import MIXTRAL_NAMES, Projection
from pissa_serve.actors.formats.source import MAX_CONFIG_BYTES
from pissa_serve.actors.formats.tensor_files import FLOAT_CODES, TensorEntry, read_header
from pissa_serve.actors.models.stage import Outline
from pissa_serve.actors.pissa.plan import BASE_RECORD
from pissa_serve.actors.storage.store import ObjectStore
from pissa_serve.clients.errors import ArtifactError, NotFoundError
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.manifest import SourceRecord

if TYPE_CHECKING:
    from torch import Tensor

    from pissa_serve.actors.formats.checkpoint import Factors
    from pissa_serve.actors.formats.tensor_reader import TensorReader

_ROUTERS = (".gate", ".router", ".router.layer")


@dataclass(frozen=True)
class Found:
    """Where a projection's factors are, and what they mean."""

    path: str
    rank: int
    scale: float
    experts: int = 0
    """How many experts share the two tensors, where they are fused."""
    first_output: int = 0
    flipped: bool = False
    """Whether lora_A holds Bᵀ, and lora_B holds Aᵀ."""
    paired: bool = False
    """Whether it is a gate or an up projection that shares its A with the other."""


@dataclass(frozen=True)
class PeftAdapter:
    """The same function under one scale and two ranks: a lower rank is padded with zeros, which training leaves zero,
    and a module's own scale is folded into its B."""

    store: ObjectStore
    config: PeftConfig
    settings: LoraSettings
    entries: Mapping[str, TensorEntry]
    found: Mapping[str, Found]
    projections: tuple[Projection, ...]
    """Those that have factors, in the model's order."""
    copies: tuple[str, ...]
    """The tensors that are no factors, such as a whole output head."""
    record: Mapping[str, Any] | None
    """What an export of ours says of its base."""
    _last_b: dict[str, "Tensor"] = field(default_factory=dict)

    def read(self, reader: "TensorReader", projection: Projection, settings: LoraSettings | None = None) -> "Factors":
        """At the rank and scale of `settings`, by default its own."""
        import torch

        settings = settings or self.settings
        rank = projection.rank_under(settings)
        a, b = torch.zeros(rank, projection.in_features), torch.zeros(projection.out_features, rank)
        if found := self.found.get(projection.name):
            a[: found.rank], b[:, : found.rank] = self.stored(reader, projection)
            b *= found.scale / settings.scale
        return a, b

    def stored(self, reader: "TensorReader", projection: Projection) -> "Factors":
        """In fp32, at the rank and scale that `found` has for it."""
        found = self.found[projection.name]
        expert = (projection.expert or 0) if found.experts else 0
        rows = slice(found.first_output, found.first_output + projection.out_features)
        components, key_a = slice(expert * found.rank, (expert + 1) * found.rank), factor_key(found.path, "A")
        columns = self._whole_b(reader, factor_key(found.path, "B"))[:, expert :: found.experts or 1]
        if found.flipped:
            a, b = columns.T, reader.read(key_a, (components, rows)).T
        else:
            a, b = reader.read(key_a, (components,)), columns[rows]
        if not (a.isfinite().all() and b.isfinite().all()):
            raise ArtifactError(f"The adapter of {projection.name} holds NaN or infinite values.")
        return a.float(), b.float()

    def _whole_b(self, reader: "TensorReader", key: str) -> "Tensor":
        """An expert's columns run through all of a fused B, so a layer's two are kept while it is being read."""
        if key not in self._last_b:
            for earlier in list(self._last_b)[:-1]:
                del self._last_b[earlier]
            self._last_b[key] = reader.read(key)
        return self._last_b[key]


def read_peft_adapter(store: ObjectStore, architecture: Outline, base: SourceRecord) -> PeftAdapter:
    """One that is meant for `base` itself, as far as its documents tell. `peft_checks` looks at its numbers."""
    adapter = read_any_adapter(store, architecture, base.model)
    if adapter.config.says_pissa:
        raise unconverted(adapter, base.model, f"was initialized with {adapter.config.init}")
    # PEFT itself records only a name, which says little about a folder or a mirror.
    if adapter.record is not None and adapter.record.get("fingerprint") != base.fingerprint:
        raise ArtifactError(
            f"The adapter belongs to {str(adapter.record.get('model'))[:200]}, whose weights are not {base.model}'s."
        )
    return adapter


def read_any_adapter(store: ObjectStore, architecture: Outline, model: str) -> PeftAdapter:
    """For the model of this name, or for a residual of it."""
    fields = _document(store, ADAPTER_CONFIG)
    try:
        entries = read_header(store, ADAPTER_WEIGHTS)
    except NotFoundError:
        entries = None
    if fields is None or entries is None:
        raise ArtifactError(f"{store.location} needs both {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}.")
    config = PeftConfig(fields, store.url(ADAPTER_CONFIG))
    experts = Counter(_expert_kind(p) for p in architecture.projections if p.expert is not None)
    every = {p.name: _find(p, experts, entries, config) for p in architecture.projections}
    found = {name: each for name, each in every.items() if each}
    others = sorted(entries.keys() - {factor_key(each.path, factor) for each in found.values() for factor in "AB"})
    if unknown := [key for key in others if ".lora_" in key]:
        raise _no_place(unknown[0], model)
    if not found:
        raise ArtifactError(f"{ADAPTER_WEIGHTS} fits no projection of {model}.")
    adapted = [p for p in architecture.projections if p.name in found]
    try:
        settings = _settings(adapted, found)
    except ValidationError as error:
        first = error.errors()[0]
        raise ArtifactError(f"{store.url(ADAPTER_CONFIG)} has a bad {first['loc'][0]}: {first['msg']}.") from None
    record = _document(store, BASE_RECORD)
    return PeftAdapter(store, config, settings, entries, found, tuple(adapted), tuple(others), record)


def unconverted(adapter: PeftAdapter, model: str, sign: str) -> ArtifactError:
    """The refusal of a PiSSA adapter, with the command that converts it."""
    uploaded = "/uploads/upload-" in adapter.store.location  # its owner has it elsewhere
    command, original = (
        f"pissa convert {'ADAPTER' if uploaded else shlex.quote(adapter.store.location)}",
        f"--model {shlex.quote(model)}",
    )
    with_initial = f"`{command} {original} --initial INITIAL_ADAPTER --output FOLDER`"
    if adapter.config.init == "pissa":
        advice = f"Convert it: `{command} {original} --output FOLDER`."
    elif adapter.config.says_pissa:
        advice = f"Convert it: {with_initial}, or with --residual in place of --initial."
    else:
        advice = (
            f"If it comes from an init job, give job= as well, or convert it: `{command} --artifact ARTIFACT --output "
            f"FOLDER`. If PEFT made its start: {with_initial}."
        )
    return ArtifactError(f"The adapter {sign}, so it belongs on a PiSSA residual, and would spoil {model}. {advice}")


def _document(store: ObjectStore, key: str) -> dict[str, Any] | None:
    try:
        return parse_object(store.read(key, MAX_CONFIG_BYTES), store.url(key), ArtifactError)
    except NotFoundError:
        return None


def _no_place(key: str, model: str) -> ArtifactError:
    module = key.partition(".lora_")[0]
    if module.endswith(_ROUTERS):
        return ArtifactError(
            f"The adapter changes a router ({key[:200]}), as PEFT's all-linear does, and routers stay frozen here. "
            f"{MERGE_ADVICE} Or train it with targets that leave the router out."
        )
    if ".lora_embedding_" in key:
        return ArtifactError(
            f"The adapter changes the embeddings ({key[:200]}), which stay frozen here. {MERGE_ADVICE}"
        )
    return ArtifactError(f"{key[:200]} fits no projection of {model}.")


def _expert_kind(p: Projection) -> tuple[str, str]:
    """Its block of experts, and its target."""
    return p.name.rsplit(".", 2)[0], p.target


def _find(
    p: Projection, experts: Mapping[tuple[str, str], int], entries: Mapping[str, TensorEntry], config: PeftConfig
) -> Found | None:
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
            # For separate experts, the configuration gives the rank of the fused parameter that PEFT makes of them.
            if p.expert is None and rank != config.rank(path):
                raise ArtifactError(f"{path} has rank {rank}, but {ADAPTER_CONFIG} gives it {config.rank(path):g}.")
            return Found(path, rank, config.scale(path))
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
    return Found(path, rank, config.scale(f"{block}.{parameter}"), count, first_output, flipped, paired)


def _settings(adapted: list[Projection], found: Mapping[str, Found]) -> LoraSettings:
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
