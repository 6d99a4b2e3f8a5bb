"""What SGLang reads: PEFT's two files, with one rank throughout and a layer's experts stacked in 3-D tensors.

It finds a tensor's place by the layer's number and the last part of its name, and adapts only what `target_modules`
lists. Projections that it computes as one must all be there.
"""

from collections.abc import Iterator, Sequence

from pissa_serve.actors.formats.engines.lora import Lora
from pissa_serve.actors.formats.engines.pairs import Pair, PairTensors, adapted_stacks, peft_keys, shared_side, stacks
from pissa_serve.actors.formats.peft_format import FactorSource
from pissa_serve.actors.formats.peft_layout import PeftLayout
from pissa_serve.actors.formats.projection import HEAD, Projection
from pissa_serve.actors.storage.store import ObjectStore
from pissa_serve.clients.schemas.manifest import FileRecord

_DELTA_NET = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "in_proj_qkvz", "in_proj_ba", "out_proj")
_OUT_OF_REACH: dict[str, Sequence[str]] = {
    **dict.fromkeys(("gemma3", "gemma3_text"), (HEAD,)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), ("in_proj_a", "in_proj_b")),
    # These classes do not tell it the sizes of their delta nets, or of their gated attention.
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), (*_DELTA_NET, "q_proj", "k_proj", "v_proj")),
}
FAMILIES = {
    *_OUT_OF_REACH,
    *("deepseek_v3", "glm4_moe", "gpt_oss", "granite", "granitemoe", "kimi_k2", "llama", "mistral", "mixtral"),
    *("olmo2", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
}
_COMPUTED_AS_ONE = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
)


class SglangAdapter:
    def __init__(self, lora: Lora) -> None:
        lora.check_family("SGLang", FAMILIES)
        lora.refuse_targets("SGLang", _OUT_OF_REACH.get(lora.family, ()))
        targets = {p.target for p in lora.projections}
        if "kv_a_proj_with_mqa" in targets and "q_a_proj" not in targets:  # it adapts the two only as one
            lora.refuse_targets("SGLang", ("q_proj", "kv_a_proj_with_mqa"))
        self._lora = lora
        self.rank = max(map(lora.rank_of, lora.adapted))
        self._stacks = _with_siblings(lora)
        self.tensors = PairTensors(lora, (pair for item in self._stacks.items() for pair in self._pairs(*item)))

    @property
    def command(self) -> str:
        flags = [f"--max-lora-rank {self.rank}", "--lora-strict-loading"]
        if self._lora.adapts_experts and self._lora.settings.expert_sharing == "outer":
            flags.append("--experts-shared-outer-loras")
        if any(".shared_expert" in p.name for p in self._lora.projections):
            flags.append("--disable-shared-experts-fusion")  # or it would become a routed one, without its adapter
        return f"sglang serve --model-path MODEL --enable-lora {' '.join(flags)} --lora-paths adapter=THIS_FOLDER"

    def reads(self, layout: PeftLayout) -> bool:
        """Whether it also takes this layout for PEFT, whose `target_modules` name each projection."""
        names = {target.rpartition(".")[2] for target in layout.config["target_modules"]}
        return layout.specs == self.tensors.specs and names == set(self._target_modules())

    def write(self, store: ObjectStore, factors: FactorSource) -> dict[str, FileRecord]:
        return self.tensors.write_as_peft_files(store, factors, self.rank, self._target_modules())

    def _target_modules(self) -> list[str]:
        targets = [stack[0].target for stack in self._stacks.values()]
        if self._lora.adapts_experts:
            targets += ["gate_up_proj", "down_proj"]  # with only one of them, it leaves the experts alone
        return list(dict.fromkeys("in_proj_qkvz" if t in ("in_proj_qkv", "in_proj_z") else t for t in targets))

    def _pairs(self, path: str, stack: list[Projection]) -> Iterator[Pair]:
        first, shared = stack[0], shared_side(stack[0], self._lora.settings)
        if first.target == "in_proj_qkv":
            config = self._lora.decoder_config
            keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
            parts = {"q": range(keys), "k": range(keys, 2 * keys), "v": range(2 * keys, first.out_features)}
            for letter, rows in parts.items():
                yield Pair(peft_keys(path.removesuffix("qkv") + letter), stack, self.rank, rows)
        elif self._lora.family == "gpt_oss" and first.target == "gate_up_proj":
            # The model's rows take turns. SGLang wants those of the gate first, and interleaves them itself.
            rows_apart = [*range(0, first.out_features, 2), *range(1, first.out_features, 2)]
            yield Pair(peft_keys(path), stack, self.rank, rows_apart, shared=shared)
        else:
            yield Pair(peft_keys(path), stack, self.rank, shared=shared)


def _with_siblings(lora: Lora) -> dict[str, list[Projection]]:
    """What is adapted, and whatever SGLang computes together with it."""
    wanted = set(adapted_stacks(lora))
    for path in list(wanted):
        parent, _, target = path.rpartition(".")
        wanted.update(f"{parent}.{sibling}" for group in _COMPUTED_AS_ONE if target in group for sibling in group)
    return {path: stack for path, stack in stacks(lora.projections).items() if path in wanted}
