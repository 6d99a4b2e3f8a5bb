"""The keys, shapes and configuration of an adapter that stock PEFT loads. No torch."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pissa_serve.actors.formats.peft_names import FlippedExpert, module_path, path_with_tower
from pissa_serve.actors.formats.projection import MIXTRAL_NAMES, Projection, select_projections
from pissa_serve.actors.formats.source import ModelSource
from pissa_serve.actors.formats.tensor_files import FLOAT_CODES, TensorSpec
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.base import DType
from pissa_serve.clients.schemas.init import ExpertFormat
from pissa_serve.clients.schemas.lora import LoraSettings

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# PEFT reads per-expert keys through transformers' rule for per-expert checkpoints. These families have that rule even
# where the checkpoint at hand is fused.
_RELEASED_PER_EXPERT = ("mixtral", "qwen2_moe", "qwen3_moe")

Grid = tuple[tuple[Projection, ...], ...]
"""[expert][part]: the projections that make one fused parameter, such as every expert's gate and up."""

KEY_PREFIX = "base_model.model."


def factor_key(path: str, factor: str) -> str:
    return f"{KEY_PREFIX}{path}.lora_{factor}.weight"


@dataclass(frozen=True, slots=True)
class PeftModule:
    """One pair of lora_A and lora_B. An ordinary module is a grid of one."""

    path: str
    grid: Grid
    rank: int
    """Of each projection."""
    flipped: bool = False
    """Whether PEFT takes the outputs for the inputs, so that it wants Bᵀ as lora_A and Aᵀ as lora_B."""

    def key(self, factor: str) -> str:
        return factor_key(self.path, factor)

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        parts = self.grid[0]
        width = len(self.grid) * len(parts) * self.rank
        inputs, outputs = parts[0].in_features, sum(part.out_features for part in parts)
        if self.flipped:
            inputs, outputs = outputs, inputs
        return {"A": (width, inputs), "B": (outputs, width)}


@dataclass(frozen=True)
class PeftLayout:
    config: dict[str, Any]
    modules: tuple[PeftModule, ...]
    adapted: frozenset[str]
    """The projections that have factors. Others that PEFT needs beside them are written as zeros."""
    dtype: DType
    expert_format: ExpertFormat | None
    """None when no expert is targeted."""

    @property
    def specs(self) -> dict[str, TensorSpec]:
        code = FLOAT_CODES[self.dtype]
        return {m.key(factor): TensorSpec(code, shape) for m in self.modules for factor, shape in m.shapes.items()}


def peft_layout(
    source: ModelSource,
    projections: Sequence[Projection],
    settings: LoraSettings,
    *,
    base: str,
    dtype: DType = "float32",
    expert_format: ExpertFormat | None = None,
    rank_multiple: int = 1,
    whole_blocks: bool = False,
    with_tower: bool = False,
) -> PeftLayout:
    """Lay out an adapter for the model named `base`, which has the shapes of `source` and all these `projections`.

    Every rank is multiplied by `rank_multiple`, and the scale stays `settings.scale`. With `whole_blocks`, a layer's
    experts have all their projections or none. `with_tower` gives the paths of the class that has the tower too.
    """

    def placed(path: str, projection: Projection) -> str:
        return path_with_tower(path, projection) if with_tower else path

    chosen = select_projections(projections, settings)
    adapted = frozenset(p.name for p in chosen)
    expert_format = _choose_format(source, projections, chosen, expert_format)
    dense = [p for p in chosen if p.expert is None]
    modules = [PeftModule(placed(module_path(p), p), ((p,),), settings.rank * rank_multiple) for p in dense]
    targets = map(placed, _module_targets(source, projections, dense), dense)
    target_modules = dict.fromkeys(targets, settings.rank * rank_multiple)
    parameters: dict[str, int] = {}
    for block, grids in _expert_grids(projections).items():
        used = {name for name, grid in grids.items() if any(p.name in adapted for row in grid for p in row)}
        # PEFT's converter looks for gate and up beneath an adapter on down.
        if (whole_blocks and used) or (expert_format == "per-expert" and "gate_up_proj" in used):
            used = set(grids)
        # PEFT wraps a module once per parameter, so the first parameter ends up innermost.
        ordered = sorted(used, key=lambda name: name == "down_proj")
        for depth, name in enumerate(ordered, 1):
            grid = grids[name]
            rank = grid[0][0].rank_under(settings) * rank_multiple
            experts = placed(block, grid[0][0])
            parameters[f"{experts}.{name}"] = rank * len(grid[0])
            if expert_format == "fused":
                path = experts + ".base_layer" * (len(ordered) - depth)
                modules.append(PeftModule(path, grid, rank, isinstance(grid[0][0], FlippedExpert)))
            else:
                modules += [PeftModule(_expert_path(source, p), ((p,),), rank) for row in grid for p in row]
    # One scale holds throughout, as vLLM assumes. rsLoRA becomes a larger alpha, which every reader understands.
    rank = max(m.rank * len(m.grid[0]) for m in modules)
    patterns = {re.escape(name): r for name, r in (target_modules | parameters).items() if r != rank}
    config = adapter_config(source, base, rank, settings.scale, list(target_modules)) | {
        "rank_pattern": patterns,
        "alpha_pattern": {name: alpha_for(settings.scale, r) for name, r in patterns.items()},
        "target_parameters": list(parameters) or None,
        "fan_in_fan_out": not parameters and any(p.stored.transposed for p in dense),
    }
    return PeftLayout(config, tuple(modules), adapted, dtype, expert_format)


def adapter_config(source: ModelSource, base: str, rank: int, scale: float, targets: list[str]) -> dict[str, Any]:
    """For ordinary modules of one rank."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": source.revision if base == source.name else None,
        "r": rank,
        "lora_alpha": alpha_for(scale, rank),
        "rank_pattern": {},
        "alpha_pattern": {},
        "target_modules": targets,
        "target_parameters": None,
        "use_rslora": False,
        # "pissa" would make PEFT run the SVD on loading and subtract a second time.
        "init_lora_weights": True,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": False,
        "inference_mode": True,
    }


def _choose_format(
    source: ModelSource, projections: Sequence[Projection], chosen: Sequence[Projection], asked: ExpertFormat | None
) -> ExpertFormat | None:
    if all(p.expert is None for p in chosen):
        if asked == "fused":
            raise InvalidRequestError("Fused expert adapters were asked for, but no expert is targeted.")
        return None
    gates = [p for p in projections if p.expert is not None and p.target == "gate_proj"]
    if gates and (gates[0].stored.index is None or source.model_type in _RELEASED_PER_EXPERT):
        return asked or "per-expert"
    if asked == "per-expert":
        raise InvalidRequestError(
            f"PEFT would silently drop per-expert adapters of a {source.model_type} model. Use the fused format."
        )
    return "fused"


def _module_targets(source: ModelSource, projections: Sequence[Projection], dense: list[Projection]) -> Iterator[str]:
    """A short name such as q_proj where PEFT can take it for nothing else, and otherwise full paths."""
    names, tensors = {p.name for p in dense}, {p.stored.tensor for p in dense}
    ambiguous = {p.target for p in projections if p.name not in names}
    # Towers and extra heads have no projections, only tensors.
    weights = (name.removesuffix(".weight") for name in source.tensors if name not in tensors)
    ambiguous.update(name.rpartition(".")[2] for name in weights)
    plain = (p for p in dense if module_path(p) == p.name)
    short = {p.name: p.target for p in plain if p.target not in ambiguous and not p.target.isdigit()}
    return (short.get(p.name, module_path(p)) for p in dense)


def _expert_grids(projections: Sequence[Projection]) -> dict[str, dict[str, Grid]]:
    """For each block of experts, its fused parameters as transformers names them."""
    blocks: dict[str, dict[int, dict[str, Projection]]] = defaultdict(lambda: defaultdict(dict))
    for p in projections:
        if p.expert is not None:
            blocks[p.name.rsplit(".", 2)[0]][p.expert][p.target] = p
    grids = {}
    for block, experts in blocks.items():
        pair = ("gate_proj", "up_proj") if {"gate_proj", "up_proj"} <= experts[0].keys() else ()
        fusions: dict[str, tuple[str, ...]] = {"gate_up_proj": pair} if pair else {}
        fusions |= {name: (name,) for name in experts[0] if name not in pair}
        grids[block] = {
            name: tuple(tuple(experts[expert][part] for part in parts) for expert in sorted(experts))
            for name, parts in fusions.items()
        }
    return grids


def _expert_path(source: ModelSource, projection: Projection) -> str:
    """An expert's module in the family's released checkpoints, which is what PEFT and vLLM look for."""
    if source.model_type == "mixtral":
        return mixtral_path(projection)
    return projection.stored.tensor.removesuffix(".weight") if projection.stored.index is None else projection.name


def mixtral_path(projection: Projection) -> str:
    """What Mixtral's releases call an expert's projection."""
    block = f"model.layers.{projection.layer}.block_sparse_moe"
    return f"{block}.experts.{projection.expert}.{MIXTRAL_NAMES[projection.target]}"


def alpha_for(scale: float, rank: int) -> float:
    alpha = float(f"{scale * rank:.15g}")
    return int(alpha) if alpha.is_integer() else alpha
