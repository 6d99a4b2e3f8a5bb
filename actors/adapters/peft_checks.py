"""Judge a PEFT adapter by its numbers. PEFT records nothing reliable of the weights that it was trained on."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

import torch
from torch import Tensor

from pissa_serve.actors.adapters.peft_config import MERGE_ADVICE
from pissa_serve.actors.adapters.peft_import import PeftAdapter, unconverted
from pissa_serve.actors.formats.peft_layout import KEY_PREFIX
from pissa_serve.actors.formats.peft_names import OwnHead, module_path
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.formats.source import ModelSource
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.models.stage import Outline
from pissa_serve.actors.storage.store import CHUNK_BYTES
from pissa_serve.clients.errors import ArtifactError

SAMPLED_MATRICES = 5
SAMPLED_OUTPUTS = 1024
MOST_REPEATED = 0.25
"""Of the base, by an ordinary LoRA. benchmarks/recognition.py measures the margins."""
_WRAPPERS = ("base_layer", "modules_to_save", "original_module")


def check_plain(adapter: PeftAdapter, source: ModelSource, architecture: Outline) -> None:
    """Refuse an adapter unless its factors, added to this model, make the model that was trained."""
    if (share := repeated_share(adapter, source, adapter.projections)) > MOST_REPEATED:
        raise unconverted(adapter, source.name, f"repeats {share:.0%} of the model's own largest components")
    check_copies(adapter, source, architecture)


def repeated(a: Tensor, b: Tensor, weight: Tensor) -> float:
    """How much of what `weight` does to the inputs that A reads is also done by B·A: a coefficient of regression.

    PiSSA starts at 1, since its B·A is the weight on those inputs. What training adds has little to do with the weight.
    A large update to a small matrix can resemble it by chance, so three standard errors are taken off.
    """
    inputs = torch.linalg.qr(a.double().T).Q
    by_base, by_adapter = (weight.float() @ inputs.float()).double(), b.double() @ (a.double() @ inputs)
    energy = float(by_base.square().sum())
    share = coefficient(float((by_adapter * by_base).sum()), energy)
    variance = coefficient(float((by_adapter - share * by_base).square().mean()), energy)
    return share - 3 * math.sqrt(variance)


def coefficient(product: float, energy: float) -> float:
    return product / energy if energy else 0.0


def repeated_share(adapter: PeftAdapter, source: ModelSource, projections: Sequence[Projection]) -> float:
    """The median of `repeated` within each of the `samples` of these, and the largest of those."""
    factors, weights = TensorReader(adapter.store, adapter.entries), TensorReader(source.files, source.tensors)

    def share(projection: Projection) -> float:
        a, b = adapter.stored(factors, projection)
        weight = read_weight(weights, projection, SAMPLED_OUTPUTS)
        return adapter.found[projection.name].scale * repeated(a, b[:SAMPLED_OUTPUTS], weight)

    return max((median(map(share, sample)) for sample in samples(projections)), default=0.0)


def samples(projections: Sequence[Projection]) -> list[list[Projection]]:
    """A few of each target, since an adapter may have PiSSA factors for only some."""
    kinds = defaultdict(list)
    for projection in projections:
        kinds[projection.expert is None, projection.target].append(projection)
    chosen = []
    for kind in kinds.values():
        places = random.Random(0).sample(range(len(kind)), min(SAMPLED_MATRICES, len(kind)))
        chosen.append([kind[place] for place in sorted(places)])
    return chosen


def read_weight(weights: TensorReader, projection: Projection, outputs: int | None = None) -> Tensor:
    """[out, in] in fp32, or only its first so many outputs."""
    stored, rows = projection.stored, range(projection.out_features)[:outputs]
    weight = weights.read(stored.tensor, stored.region(rows, range(projection.in_features))).float()
    return weight.T if stored.transposed else weight


def check_copies(adapter: PeftAdapter, source: ModelSource, architecture: Outline) -> None:
    """PEFT often saves a whole head or the embeddings beside the factors. Unchanged ones do no harm."""
    saved, weights = TensorReader(adapter.store, adapter.entries), TensorReader(source.files, source.tensors)
    for key in adapter.copies:
        originals = _originals(key, source, architecture.projections[-1])
        if not originals:
            raise ArtifactError(f"The adapter's {key[:200]} fits no projection or tensor of {source.name}.")
        if not any(_is_copy(saved, key, weights, name) for name in originals):
            raise ArtifactError(
                f"The adapter has its own {key[:200]}, which differs from {originals[0]} in {source.name}. Only "
                f"low-rank factors can be taken. {MERGE_ADVICE}"
            )


def _originals(key: str, source: ModelSource, head: Projection) -> list[str]:
    """The model's tensors that this may be a copy of. A checkpoint may have its decoder under another name."""
    name = ".".join(part for part in key.removeprefix(KEY_PREFIX).split(".") if part not in _WRAPPERS)
    if name == f"{module_path(head)}.weight":
        return [head.stored.tensor]
    tied = dict(head.borrowed) if isinstance(head, OwnHead) else {}
    tensors = {each: each for each in source.tensors} | tied
    if name in tensors:
        return [tensors[name]]
    ending = "." + name.removeprefix("model.").removeprefix("language_model.").removeprefix("transformer.")
    return [stored for each, stored in tensors.items() if f".{each}".endswith(ending)]


def _is_copy(saved: TensorReader, key: str, weights: TensorReader, name: str) -> bool:
    """Exactly, but for the rounding of a model that was loaded in 16 bits."""
    shape = saved.entries[key].shape
    if shape != weights.entries[name].shape:
        return False
    step = max(1, CHUNK_BYTES // (4 * max(1, math.prod(shape[1:]))))
    regions = [(slice(start, start + step),) for start in range(0, shape[0], step)] if shape else [()]
    for region in regions:
        copy, original = saved.read(key, region), weights.read(name, region)
        loaded = (original.to(dtype) for dtype in (copy.dtype, torch.bfloat16, torch.float16))
        if not any(torch.equal(copy, each.to(copy.dtype)) for each in loaded):
            return False
    return True
