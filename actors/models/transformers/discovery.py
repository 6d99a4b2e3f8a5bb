"""Find the projections of a model that has no Megatron family, from an empty transformers model."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from pissa_serve.actors.formats.peft_names import FlippedExpert, OwnHead
from pissa_serve.actors.formats.projection import HEAD, Projection, Stored
from pissa_serve.actors.models.architecture import Shapes
from pissa_serve.actors.models.transformers.classes import causal_class
from pissa_serve.clients.errors import ModelError

_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)")
# State-space mixers hand these weights to a kernel and never call the module, so an adapter would be skipped.
_UNCALLED_IN_MIXERS = ("out_proj", "dt_proj")


def discover_projections(config: Mapping[str, Any], shapes: Shapes) -> tuple[Projection, ...]:
    """Every linear map in the decoder's layers but the routers. Towers, embeddings and heads are left out."""
    model = empty_model(config)
    return layer_projections(model, Checkpoint(model, shapes))


def empty_model(config: Mapping[str, Any]) -> Any:
    import torch

    model_class, parsed = causal_class(config)
    try:
        with torch.device("meta"):
            return model_class._from_config(parsed)
    except Exception as error:
        raise ModelError(f"transformers cannot build this model: {error}") from None


def layer_projections(model: Any, checkpoint: "Checkpoint") -> tuple[Projection, ...]:
    import torch
    from transformers.pytorch_utils import Conv1D

    projections: list[Projection] = []
    for layer, (path, block) in enumerate(decoder_layers(model)):
        for name, module in block.named_modules(prefix=path):
            if isinstance(module, torch.nn.Linear | Conv1D):
                if _takes_adapter(model, name) and _is_one_matrix(module):
                    projections.append(checkpoint.linear(name, module, layer, isinstance(module, Conv1D)))
            elif getattr(getattr(module, "down_proj", None), "ndim", 0) == 3:
                projections += checkpoint.experts(name, module, layer)
    if not projections:
        raise ModelError(f"{type(model).__name__} has no linear projection that could take an adapter.")
    return tuple(projections)


def decoder_layers(model: Any) -> list[tuple[str, Any]]:
    import torch

    paths = {module: name for name, module in model.named_modules()}
    decoder = model.get_decoder()
    if decoder is model.get_output_embeddings():  # some models call their head so
        decoder = model.base_model
    lists = [module for module in decoder.modules() if isinstance(module, torch.nn.ModuleList)]
    depth = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", None)
    layers = max(lists, key=lambda each: (len(each) == depth, sum(p.numel() for p in each.parameters())), default=())
    return [(paths[layer], layer) for layer in layers]


def _takes_adapter(model: Any, name: str) -> bool:
    parent, _, leaf = name.rpartition(".")
    in_mixer = re.search("Mamba|Mixer", type(model.get_submodule(parent)).__name__)
    return not _ROUTER.search(name) and not (in_mixer and leaf in _UNCALLED_IN_MIXERS)


def _is_one_matrix(linear: Any) -> bool:
    """A subclass of `Linear` may use its weight otherwise, such as in blocks."""
    import torch

    if not isinstance(linear, torch.nn.Linear) or type(linear).forward is torch.nn.Linear.forward:
        return True
    try:
        return bool(linear(linear.weight.new_empty(1, 3, linear.in_features)).shape == (1, 3, linear.out_features))
    except (AttributeError, RuntimeError, TypeError):
        return False


class Checkpoint:
    """Which of a checkpoint's tensors transformers would load into each parameter."""

    def __init__(self, model: Any, shapes: Shapes) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        state, prefix = model.state_dict(), model.base_model_prefix
        self._shapes = shapes
        self._sources: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self._part = {pattern: index for each in converters for index, pattern in enumerate(each.source_patterns)}
        for tensor in shapes:
            key, pattern = rename_source_key(tensor, renamings, converters, prefix, state)
            if key not in state and tensor in state:
                key, pattern = tensor, None
            self._sources[key].append((tensor, pattern))
        if all(len(each.target_patterns) == 1 for each in converters):
            self._check_complete(model)

    def _check_complete(self, model: Any) -> None:
        """transformers would fill a missing parameter with random numbers."""
        optional = model._keys_to_ignore_on_load_missing or ()
        for names in _tied_names(model):
            if not any(name in self._sources or any(re.search(each, name) for each in optional) for name in names):
                raise ModelError(f"The checkpoint lacks the tensor {names[0]}.")

    def linear(self, name: str, module: Any, layer: int, transposed: bool) -> Projection:
        tensor = self._plain(f"{name}.weight", tuple(module.weight.shape))
        out_features, in_features = module.weight.shape[:: -1 if transposed else 1]
        return Projection(name, out_features, in_features, Stored(tensor, transposed=transposed), layer)

    def head(self, model: Any) -> OwnHead:
        import torch

        head = model.get_output_embeddings()
        if not isinstance(head, torch.nn.Linear):
            raise ModelError(f"{type(model).__name__} has no single linear output head.")
        path = next(name for name, module in model.named_modules() if module is head)
        lenders: dict[str, str] = {}
        for names in _tied_names(model):
            stored = [name for name in names if name in self._sources]
            lenders |= {name: stored[0] for name in names if stored and name not in stored}
        key = f"{path}.weight"
        tensor = self._plain(lenders.get(key, key), tuple(head.weight.shape))
        borrowed = tuple((name, self._sources[lender][0][0]) for name, lender in lenders.items())
        return OwnHead(HEAD, head.out_features, head.in_features, Stored(tensor), None, module=path, borrowed=borrowed)

    def experts(self, name: str, module: Any, layer: int) -> Iterator[Projection]:
        """One projection for each expert of a module that holds them in 3-D parameters."""
        first = "gate_up_proj" if hasattr(module, "gate_up_proj") else "up_proj"
        transposed = experts_are_transposed(module)
        places = []
        for parameter in (first, "down_proj"):
            shape = tuple(getattr(module, parameter).shape)
            out_features, in_features = shape[:0:-1] if transposed else shape[1:]
            # Where gate and up alternate feature by feature, they stay one projection.
            halves = parameter == "gate_up_proj" and getattr(module, "is_concatenated", True)
            targets = ("gate_proj", "up_proj") if halves else (parameter,)
            size = (out_features // len(targets), in_features)
            for part, target in enumerate(targets):
                places.append((target, size, self._expert_places(f"{name}.{parameter}", shape, part, size, transposed)))
        kind = FlippedExpert if transposed and not hasattr(module, "is_transposed") else Projection
        for expert in range(len(module.down_proj)):
            for target, size, stored in places:
                yield kind(f"{name}.{expert}.{target}", *size, stored[expert], layer, expert)

    def _expert_places(
        self, key: str, shape: tuple[int, ...], part: int, size: tuple[int, int], transposed: bool
    ) -> list[Stored]:
        sources = self._sources.get(key, [])
        if all(len(self._shapes[tensor]) == 3 for tensor, _ in sources):
            tensor = self._plain(key, shape)
            return [Stored(tensor, expert, part * size[0], transposed) for expert in range(shape[0])]
        tensors = [tensor for tensor, pattern in sources if pattern and self._part[pattern] == part]
        tensors.sort(key=lambda tensor: [int(number) for number in re.findall(r"\d+", tensor)])
        if len(tensors) != shape[0] or any(self._shapes[tensor] != size for tensor in tensors):
            raise ModelError(f"The checkpoint does not hold {shape[0]} experts of {size[0]}×{size[1]} for {key}.")
        return [Stored(tensor) for tensor in tensors]

    def _plain(self, key: str, shape: tuple[int, ...]) -> str:
        sources = self._sources.get(key, [])
        if len(sources) != 1 or sources[0][1] is not None:
            raise ModelError(
                f"The checkpoint does not hold {key} as one plain tensor. Save the model again with "
                "transformers' save_pretrained(…, save_original_format=False)."
            )
        tensor = sources[0][0]
        if tuple(self._shapes[tensor]) != shape:
            raise ModelError(
                f"{tensor} has the shape {list(self._shapes[tensor])}, but config.json implies {list(shape)}."
            )
        return tensor


def _tied_names(model: Any) -> list[list[str]]:
    """All the names of each parameter."""
    aliases = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases[parameter].append(name)
    return list(aliases.values())


def experts_are_transposed(module: Any) -> bool:
    """Whether a module of fused experts holds [experts, in, out]."""
    if hasattr(module, "is_transposed"):
        return bool(module.is_transposed)
    return hasattr(module, "gate_up_proj") and bool(module.gate_up_proj.shape[2] == 2 * module.down_proj.shape[1])
