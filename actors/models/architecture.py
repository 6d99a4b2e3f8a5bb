"""Find every weight of a decoder in a checkpoint, and check its shape against the configuration."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pissa_serve.actors.formats.projection import HEAD, MIXTRAL_NAMES, Projection, Stored
from pissa_serve.actors.models.decoder_config import DecoderConfig, Experts
from pissa_serve.clients.errors import ModelError

Shapes = Mapping[str, tuple[int, ...]]

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"

# The spellings that checkpoints use, from the original releases to transformers 5.
_BLOCKS = ("mlp", "block_sparse_moe")
_ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
_SEPARATE_EXPERTS = (tuple(MIXTRAL_NAMES), tuple(MIXTRAL_NAMES.values()))
_FUSED_EXPERTS = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))


@dataclass(frozen=True)
class Architecture:
    """A configuration together with the place of its tensors in one checkpoint."""

    config: DecoderConfig
    projections: tuple[Projection, ...]
    """In the model's order; the output head is last."""
    routers: Mapping[int, str]
    """The router's tensor in each layer that has experts."""

    @property
    def num_layers(self) -> int:
        return self.config.num_hidden_layers

    @property
    def num_experts(self) -> int:
        return self.config.experts.count if self.config.experts else 0

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size


def locate_tensors(config: DecoderConfig, shapes: Shapes) -> Architecture:
    hidden = config.hidden_size
    _expect(shapes, EMBEDDING, config.vocab_size, hidden)
    _expect(shapes, FINAL_NORM, hidden)
    projections: list[Projection] = []
    routers = {}
    for layer in range(config.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            _expect(shapes, f"{prefix}.{norm}.weight", hidden)
        for norm in ("q_norm", "k_norm") if config.qk_norm else ():
            _expect(shapes, f"{prefix}.self_attn.{norm}.weight", config.head_size)
        projections += _dense(config, shapes, layer, f"{prefix}.self_attn", _attention_shapes(config))
        if config.experts is None or not config.has_experts(layer):
            projections += _dense(config, shapes, layer, f"{prefix}.mlp", _mlp_shapes(hidden, config.intermediate_size))
            continue
        block, routers[layer] = _find_router(shapes, prefix)
        _expect(shapes, routers[layer], config.experts.count, hidden)
        if width := config.experts.shared_width:
            _expect(shapes, f"{prefix}.mlp.shared_expert_gate.weight", 1, hidden)
            projections += _dense(config, shapes, layer, f"{prefix}.mlp.shared_expert", _mlp_shapes(hidden, width))
        projections += _routed(config.experts, hidden, shapes, layer, block)
    head = EMBEDDING if config.tie_word_embeddings and f"{HEAD}.weight" not in shapes else f"{HEAD}.weight"
    _expect(shapes, head, config.vocab_size, hidden)
    projections.append(Projection(HEAD, config.vocab_size, hidden, Stored(head), layer=None))
    return Architecture(config, tuple(projections), routers)


def _expect(shapes: Shapes, name: str, *shape: int) -> None:
    if name not in shapes:
        raise ModelError(f"The checkpoint lacks the tensor {name}.")
    if tuple(shapes[name]) != shape:
        raise ModelError(f"{name} has the shape {list(shapes[name])}, but config.json implies {list(shape)}.")


def _attention_shapes(config: DecoderConfig) -> dict[str, tuple[int, int]]:
    hidden = config.hidden_size
    queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
    return {
        "q_proj": (queries, hidden),
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "o_proj": (hidden, queries),
    }


def _mlp_shapes(hidden: int, width: int) -> dict[str, tuple[int, int]]:
    return {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}


def _dense(
    config: DecoderConfig, shapes: Shapes, layer: int, module: str, expected: Mapping[str, tuple[int, int]]
) -> Iterator[Projection]:
    for target, shape in expected.items():
        name = f"{module}.{target}"
        _expect(shapes, f"{name}.weight", *shape)
        if target in config.biased:
            _expect(shapes, f"{name}.bias", shape[0])
        yield Projection(name, *shape, Stored(f"{name}.weight"), layer)


def _find_router(shapes: Shapes, prefix: str) -> tuple[str, str]:
    """The expert block's path in this checkpoint, and its router's tensor."""
    for block in _BLOCKS:
        for router in _ROUTERS:
            if (name := f"{prefix}.{block}.{router}") in shapes:
                return f"{prefix}.{block}", name
    raise ModelError(f"The checkpoint lacks the router of {prefix}.")


def _routed(experts: Experts, hidden: int, shapes: Shapes, layer: int, block: str) -> Iterator[Projection]:
    expected = _mlp_shapes(hidden, experts.width)
    fused = next((names for names in _FUSED_EXPERTS if f"{block}.{names[0]}" in shapes), None)
    separate = next((n for n in _SEPARATE_EXPERTS if f"{block}.experts.0.{n[0]}.weight" in shapes), tuple(expected))
    for expert in range(experts.count):
        if fused:
            gate_up, down = (f"{block}.{name}" for name in fused)
            _expect(shapes, gate_up, experts.count, 2 * experts.width, hidden)
            _expect(shapes, down, experts.count, hidden, experts.width)
            places = [Stored(gate_up, expert), Stored(gate_up, expert, experts.width), Stored(down, expert)]
        else:
            places = [Stored(f"{block}.experts.{expert}.{name}.weight") for name in separate]
        for (target, shape), stored in zip(expected.items(), places, strict=True):
            if not fused:
                _expect(shapes, stored.tensor, *shape)
            name = f"model.layers.{layer}.{experts.block}.experts.{expert}.{target}"
            yield Projection(name, *shape, stored, layer, expert)
