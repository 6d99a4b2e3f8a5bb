"""Find every weight of a described decoder in a checkpoint, and check its shape."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass

from pissa_serve.actors.formats.peft_names import OwnHead
from pissa_serve.actors.formats.projection import HEAD, MIXTRAL_NAMES, Projection, Stored
from pissa_serve.actors.models.description.decoder import Decoder
from pissa_serve.actors.models.description.feed_forward import Experts
from pissa_serve.clients.errors import ModelError

Shapes = Mapping[str, tuple[int, ...]]

EMBEDDING = "embed_tokens.weight"
FINAL_NORM = "norm.weight"

# The spellings that checkpoints use, from the original releases to transformers 5.
_DECODERS = ("model.", "model.language_model.", "language_model.model.", "")
_HEADS = (f"{HEAD}.weight", f"language_model.{HEAD}.weight")
_BLOCKS = ("mlp", "block_sparse_moe")
_ROUTERS = ("gate", "router", "router.layer")
_FUSED_EXPERTS = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))


@dataclass(frozen=True)
class Architecture:
    """A description together with the place of its tensors in one checkpoint."""

    decoder: Decoder
    projections: tuple[Projection, ...]
    """In the model's order; the output head is last."""
    vectors: Mapping[str, str]
    """The checkpoint's names of all other tensors, by their paths within the decoder."""

    @property
    def num_layers(self) -> int:
        return len(self.decoder.layers)

    @property
    def num_experts(self) -> int:
        return self.decoder.experts.count if self.decoder.experts else 0

    @property
    def vocab_size(self) -> int:
        return self.decoder.vocab_size

    @property
    def shares_embedding(self) -> bool:
        """Whether the output head is the embedding's tensor."""
        return self.projections[-1].stored.tensor == self.vectors[EMBEDDING]


def locate_tensors(decoder: Decoder, shapes: Shapes | None) -> Architecture | None:
    """None if the checkpoint has its decoder under an unknown name. Without `shapes`, the usual names are assumed."""
    prefix = next((each for each in _DECODERS if shapes is None or each + FINAL_NORM in shapes), None)
    return None if prefix is None else _Checkpoint(decoder, shapes, prefix).architecture()


class _Checkpoint:
    def __init__(self, decoder: Decoder, shapes: Shapes | None, prefix: str) -> None:
        self._decoder, self._shapes, self._prefix = decoder, shapes, prefix
        self._vectors: dict[str, str] = {}

    def architecture(self) -> Architecture:
        decoder = self._decoder
        embedding, head = self._prefix + EMBEDDING, next(filter(self._has, _HEADS), _HEADS[0])
        borrowed: tuple[tuple[str, str], ...] = ()
        if decoder.tied and (self._shapes is None or not self._has(head)):
            borrowed, head = ((head, embedding),), embedding
        elif decoder.tied and not self._has(embedding):
            borrowed, embedding = ((embedding, head),), head
        self._vector(EMBEDDING, (decoder.vocab_size, decoder.hidden_size), embedding)
        self._vector(FINAL_NORM, (decoder.hidden_size,))
        projections = [projection for number in range(len(decoder.layers)) for projection in self._layer(number)]
        self._expect(head, decoder.vocab_size, decoder.hidden_size)
        projections.append(
            OwnHead(HEAD, decoder.vocab_size, decoder.hidden_size, Stored(head), None, borrowed=borrowed)
        )
        return Architecture(decoder, tuple(projections), self._vectors)

    def _layer(self, number: int) -> Iterator[Projection]:
        layer, hidden = self._decoder.layers[number], self._decoder.hidden_size
        for norm in filter(None, astuple(layer.norms)):
            self._vector(f"layers.{number}.{norm}.weight", (hidden,))
        for name, block in layer.dense_blocks():
            path = f"layers.{number}.{name}"
            for vector, shape in block.vectors(hidden).items():
                self._vector(f"{path}.{vector}", shape)
            for linear in block.linears(hidden):
                for target, outputs in linear.outputs.items():
                    self._expect(tensor := f"{self._prefix}{path}.{target}.weight", outputs, linear.inputs)
                    if target in block.biased:
                        self._vector(f"{path}.{target}.bias", (outputs,))
                    module = f"{self._decoder.path}.{path}.{target}"
                    yield Projection(module, outputs, linear.inputs, Stored(tensor), number)
        if isinstance(layer.feed_forward, Experts):
            yield from self._mixture(number, layer.feed_forward)

    def _mixture(self, number: int, experts: Experts) -> Iterator[Projection]:
        hidden, (block, router) = self._decoder.hidden_size, self._find_router(f"{self._prefix}layers.{number}")
        for vector, shape in experts.vectors(hidden).items():
            stored = router + vector.removeprefix("gate") if vector.startswith("gate.") else vector
            self._vector(f"layers.{number}.{experts.name}.{vector}", shape, f"{block}.{stored}")
        linears = experts.expert_linears(hidden)
        fused = next((names for names in _FUSED_EXPERTS if self._has(f"{block}.{names[0]}")), None)
        if experts.interleaved:
            fused = _FUSED_EXPERTS[0]
        for name, linear in zip(fused or (), linears, strict=False):
            shape = sum(linear.outputs.values()), linear.inputs
            self._expect(f"{block}.{name}", experts.count, *(shape[::-1] if experts.interleaved else shape))
        spelling = MIXTRAL_NAMES if self._has(f"{block}.experts.0.w1.weight") else {}
        path = f"{self._decoder.layer_path(number)}.{experts.name}.experts"
        for expert in range(experts.count):
            for index, linear in enumerate(linears):
                for part, (target, outputs) in enumerate(linear.outputs.items()):
                    if fused:
                        place = Stored(f"{block}.{fused[index]}", expert, part * outputs, experts.interleaved)
                    else:
                        place = Stored(f"{block}.experts.{expert}.{spelling.get(target, target)}.weight")
                        self._expect(place.tensor, outputs, linear.inputs)
                    yield Projection(f"{path}.{expert}.{target}", outputs, linear.inputs, place, number, expert)

    def _find_router(self, layer: str) -> tuple[str, str]:
        """The expert block's path in this checkpoint, and its router's name."""
        for block in _BLOCKS:
            for router in _ROUTERS:
                if self._has(f"{layer}.{block}.{router}.weight"):
                    return f"{layer}.{block}", router
        raise ModelError(f"The checkpoint lacks the router of {layer}.")

    def _vector(self, path: str, shape: tuple[int, ...], tensor: str | None = None) -> None:
        self._vectors[path] = tensor or self._prefix + path
        self._expect(self._vectors[path], *shape)

    def _has(self, name: str) -> bool:
        return self._shapes is None or name in self._shapes

    def _expect(self, name: str, *shape: int) -> None:
        if not self._has(name):
            raise ModelError(f"The checkpoint lacks the tensor {name}.")
        if self._shapes is not None and (found := tuple(self._shapes[name])) != shape:
            raise ModelError(f"{name} has the shape {list(found)}, but config.json implies {list(shape)}.")
