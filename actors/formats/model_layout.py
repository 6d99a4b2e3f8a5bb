"""The files of a model that is a source plus low-rank updates: a residual, or a merged export. No torch."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pissa_serve.actors.formats.documents import encode_object
from pissa_serve.actors.formats.nf4_layout import Nf4Layout, weight_of
from pissa_serve.actors.formats.peft_names import OwnHead, module_path
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.formats.quantized_entries import QuantizedEntry
from pissa_serve.actors.formats.source import CONFIG, ModelSource
from pissa_serve.actors.formats.tensor_files import FLOAT_CODES, ITEM_BYTES, TensorSpec
from pissa_serve.actors.formats.weight_files import NAMED_WEIGHTS, WEIGHTS, WEIGHTS_INDEX
from pissa_serve.clients.errors import ModelError
from pissa_serve.clients.schemas.base import DType

# Enough files for several ranks to share and for a rerun to reuse. They depend on the model, never on the layout.
FILES_WANTED = 16
MIN_FILE_BYTES = 64 * 2**20
MAX_FILE_BYTES = 2 * 2**30
_NEVER_CAST = (".e_score_correction_bias", ".A_log", ".dt_bias")
"""Models use these in fp32 whatever their dtype. Rounding would change a token's experts, or its decay."""


@dataclass(frozen=True)
class ModelLayout:
    files: dict[str, dict[str, TensorSpec]]
    updates: dict[str, list[Projection]]
    """The projections that change, by the tensor written."""
    copies: dict[str, str]
    """Tensors that the source lacks because it ties them, each with the one that it is read from."""
    config: dict[str, Any]
    nf4: Nf4Layout | None = None

    def sources(self, file: str) -> set[str]:
        """The source's tensors that a file is made from."""
        return {self.copies.get(name, weight_of(name) if self.nf4 else name) for name in self.files[file]}

    def documents(self) -> dict[str, bytes]:
        """The files that make the folder loadable, to be written after the weights and in this order."""
        index = {
            "metadata": {"total_size": sum(spec.nbytes for specs in self.files.values() for spec in specs.values())},
            "weight_map": {name: file for file, specs in self.files.items() for name in specs},
        }
        sharded = {} if WEIGHTS in self.files else {WEIGHTS_INDEX: encode_object(index)}
        return sharded | {CONFIG: encode_object(self.config)}


def model_layout(
    source: ModelSource, updated: Sequence[Projection], dtype: DType | None = None, nf4: Nf4Layout | None = None
) -> ModelLayout:
    """Exactly the source's tensors, except that nothing is tied once the head is updated.

    Tensors keep their own dtypes unless `dtype` differs from the source's. Quantized ones are written in `dtype`,
    and so are updated ones that are narrower. With `nf4`, each of its matrices is written as four tensors.
    """
    head = next((projection for projection in updated if isinstance(projection, OwnHead)), None)
    updates, copies = defaultdict(list), dict(head.borrowed if head else ())
    for projection in updated:
        if (code := source.tensors[projection.stored.tensor].dtype) not in FLOAT_CODES.values():
            raise ModelError(
                f"{projection.stored.tensor} is stored as {code}, and config.json names no quantization. Only "
                "float32, bfloat16 and float16 weights can be adapted."
            )
        own_copy = f"{module_path(projection)}.weight"
        updates[own_copy if own_copy in copies else projection.stored.tensor].append(projection)
    dtype = dtype or source.dtype
    casts = {} if dtype == source.dtype else dict.fromkeys(FLOAT_CODES.values(), FLOAT_CODES[dtype])
    specs = {}
    for name in sorted({*source.tensors, *copies}):
        entry, wanted = source.tensors[copies.get(name, name)], FLOAT_CODES[dtype]
        narrower = name in updates and ITEM_BYTES[entry.dtype] < ITEM_BYTES[wanted]
        code = wanted if narrower or isinstance(entry, QuantizedEntry) else casts.get(entry.dtype, entry.dtype)
        spec = TensorSpec(entry.dtype if name.endswith(_NEVER_CAST) else code, entry.shape)
        specs[name] = nf4.specs(name) if nf4 and name in nf4.matrices else {name: spec}
    config = _with_dtype(copy.deepcopy(source.config), dtype)
    config.pop(NAMED_WEIGHTS, None)  # it would point at a file of the source
    for part in (config, config.get("text_config")) if head else ():
        if isinstance(part, dict):
            part["tie_word_embeddings"] = False
    if nf4:
        config["quantization_config"] = nf4.config
    return ModelLayout(_split_into_files(specs), dict(updates), copies, config, nf4)


def _with_dtype(config: dict[str, Any], dtype: DType) -> dict[str, Any]:
    if "torch_dtype" not in config:
        config["dtype"] = dtype
    for part in (config, *(value for key, value in config.items() if key.endswith("_config"))):
        if isinstance(part, dict):
            part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part})
    return config


def _split_into_files(parts: dict[str, dict[str, TensorSpec]]) -> dict[str, dict[str, TensorSpec]]:
    """The tensors that stand for one of the source's stay in one file."""
    sizes = {name: sum(spec.nbytes for spec in specs.values()) for name, specs in parts.items()}
    limit = min(max(sum(sizes.values()) // FILES_WANTED, MIN_FILE_BYTES), MAX_FILE_BYTES)
    groups: list[dict[str, TensorSpec]] = [{}]
    size = 0
    for name, specs in parts.items():
        if size and size + sizes[name] > limit:
            groups.append({})
            size = 0
        groups[-1] |= specs
        size += sizes[name]

    def alignment(name: str, spec: TensorSpec) -> int:
        """NF4 codes go with the fp32 tensors where they can, just before their scales. One pass then makes both."""
        are_codes = len(parts.get(name, ())) > 1
        return 4 if are_codes and spec.nbytes % 4 == 0 else ITEM_BYTES[spec.dtype]

    files = {}
    for number, specs in enumerate(groups, 1):
        file = WEIGHTS if len(groups) == 1 else f"model-{number:05}-of-{len(groups):05}.safetensors"
        files[file] = dict(sorted(specs.items(), key=lambda item: -alignment(*item)))  # so that every tensor is aligned
    return files
