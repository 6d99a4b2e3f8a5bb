"""What tinker-cookbook's `build_hf_model` and `build_lora_adapter` read: one rank, and experts stacked as w1, w3, w2.

The head stays `lm_head`. Under Tinker's name for it, the cookbook would add a tied head's update to the embeddings.
"""

from collections.abc import Iterator

from pissa_serve.actors.formats.engines.lora import Lora
from pissa_serve.actors.formats.engines.pairs import Pair, PairTensors, adapted_stacks, peft_keys, shared_side, stacks
from pissa_serve.actors.formats.peft_format import FactorSource
from pissa_serve.actors.formats.projection import MIXTRAL_NAMES, Projection
from pissa_serve.actors.storage.store import ObjectStore
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.manifest import FileRecord

FAMILIES = {
    *("deepseek_v3", "gemma3_text", "glm4_moe", "gpt_oss", "granite", "kimi_k2", "llama", "mistral", "olmo2", "phi3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe"),
    *("qwen3_next", "smollm3"),
}
EXPERTS_LOST_IN_PEFT = {"gpt_oss", "qwen3_5_moe", "qwen3_5_moe_text"}
"""`build_lora_adapter` writes experts one by one, which PEFT drops for these."""


class CookbookAdapter:
    def __init__(self, lora: Lora) -> None:
        lora.check_family("tinker-cookbook", FAMILIES)
        written = _with_whole_experts(lora)
        for stack in written.values():
            _check_orientation(stack[0])
        self._lora = lora
        self._targets = list(dict.fromkeys(stack[0].target for stack in written.values()))
        self.rank = max(map(lora.rank_of, lora.adapted))
        self.tensors = PairTensors(lora, (pair for item in written.items() for pair in self._pairs(*item)))

    def write(self, store: ObjectStore, factors: FactorSource) -> dict[str, FileRecord]:
        return self.tensors.write_as_peft_files(store, factors, self.rank, self._targets)

    def _pairs(self, path: str, stack: list[Projection]) -> Iterator[Pair]:
        first, block = stack[0], path.rpartition(".")[0]
        shared = shared_side(first, self._lora.settings)
        if first.expert is None:
            yield Pair(peft_keys(path), stack, self.rank)
        elif first.target == "gate_up_proj":  # gpt-oss, where their rows take turns
            for start, name in enumerate(("w1", "w3")):
                rows = range(start, first.out_features, 2)
                yield Pair(peft_keys(f"{block}.{name}"), stack, self.rank, rows, shared=shared)
        else:
            yield Pair(peft_keys(f"{block}.{MIXTRAL_NAMES[first.target]}"), stack, self.rank, shared=shared)


def _with_whole_experts(lora: Lora) -> dict[str, list[Projection]]:
    """What reads the result of `build_lora_adapter` needs all projections of a layer's experts, or none."""
    adapted, layers = adapted_stacks(lora), {p.layer for p in lora.adapted if p.expert is not None}
    experts = stacks(p for p in lora.projections if p.expert is not None and p.layer in layers)
    return adapted | experts


def _check_orientation(projection: Projection) -> None:
    """It tells from a fused tensor's shape which axis has the inputs, and in a square takes the first."""
    if projection.stored.index is None or projection.stored.transposed:
        return
    rows = projection.out_features * (1 if projection.writes_hidden else 2)
    if rows == projection.in_features:
        raise InvalidRequestError(
            f"tinker-cookbook would merge the update of {projection.stored.tensor} transposed, because each expert's "
            "matrix there is square. Export a merged model."
        )
