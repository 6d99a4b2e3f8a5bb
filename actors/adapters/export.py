"""Turn a checkpoint into a PEFT LoRA for the original model, or into a merged model. One process, no ranks."""

from dataclasses import dataclass

import torch

from pissa_serve.actors.adapters.peft_import import BASE_RECORD
from pissa_serve.actors.distributed.refusals import StorageRefusedError
from pissa_serve.actors.formats.checkpoint import CheckpointReader, Factors
from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.formats.fingerprint import check_same_weights, fingerprint
from pissa_serve.actors.formats.model_layout import model_layout
from pissa_serve.actors.formats.model_writer import write_model_file
from pissa_serve.actors.formats.peft_format import FactorSource, write_adapter
from pissa_serve.actors.formats.peft_layout import peft_layout
from pissa_serve.actors.formats.peft_names import tower_warning
from pissa_serve.actors.formats.projection import select_projections
from pissa_serve.actors.formats.source import ModelSource
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.models.stage import Outline
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import ModelError, NotFoundError
from pissa_serve.clients.schemas.base import DType
from pissa_serve.clients.schemas.init import ExpertFormat
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.manifest import FileRecord, SourceRecord

VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM's `--max-lora-rank` accepts."""


@dataclass(frozen=True)
class Update:
    """An ordinary LoRA on the original model: each projection that `settings` selects gains `settings.scale·B·A`."""

    factors: FactorSource
    settings: LoraSettings
    base: SourceRecord
    rank_multiple: int = 1
    """The factors have so many times the ranks in `settings`."""
    step: int | None = None
    """Optimizer steps taken, where that is known."""


def read_update(checkpoint: str) -> Update:
    store = open_store(checkpoint)
    index = read_index(store)
    # One reader for each kind, so that each reads straight ahead.
    weights, starts = CheckpointReader(store, index), CheckpointReader(store, index)
    if index.init != "pissa":
        return Update(weights.read, index.settings, index.base, 1, index.step)
    return Update(
        lambda projection: difference(weights.read(projection), starts.read(projection, "start")),
        index.settings,
        index.base,
        2,
        index.step,
    )


def difference(trained: Factors, start: Factors) -> Factors:
    """BA − B₀A₀ = [B, B−B₀]·[A−A₀; A₀], in which no large terms cancel."""
    (a, b), (a0, b0) = trained, start
    return torch.cat((a - a0, a0)), torch.cat((b, b - b0), 1)


def export_peft(
    update: Update | str,
    source: ModelSource,
    architecture: Outline,
    output: str,
    dtype: DType = "float32",
    expert_format: ExpertFormat | None = None,
) -> dict[str, FileRecord]:
    """`update` may be a checkpoint's location. `source` must be its base. Gives the files written."""
    update, store = read_update(update) if isinstance(update, str) else update, open_store(output)
    layout = peft_layout(
        source,
        architecture.projections,
        update.settings,
        base=source.name,
        dtype=dtype,
        expert_format=expert_format,
        rank_multiple=update.rank_multiple,
    )
    serving = tower_warning(architecture.projections) or _with_vllm(layout.config["r"])
    notes = {
        "README.md": _readme(layout.config["r"], update.step, update.base.fingerprint, serving),
        BASE_RECORD: update.base.model_dump_json(indent=1),
    }
    files = {name: store.put(name, text.encode()) for name, text in notes.items()}
    return files | write_adapter(store, layout, update.factors)


def export_merged(
    update: Update | str, source: ModelSource, architecture: Outline, output: str, dtype: DType | None = None
) -> dict[str, FileRecord]:
    """Gives the files written. Unless what it has read is the update's base, it raises before the last ones."""
    update, store = read_update(update) if isinstance(update, str) else update, open_store(output)
    settings = update.settings
    layout = model_layout(source, select_projections(architecture.projections, settings), dtype)
    weights = TensorReader(source.files, source.tensors)
    store.check_room(sum(spec.nbytes for specs in layout.files.values() for spec in specs.values()))
    files, digests = {}, {}
    try:
        for file in layout.files:
            files[file], read = write_model_file(store, layout, file, weights, update.factors, settings.scale)
            digests.update(read)
    except (StorageRefusedError, NotFoundError) as error:
        if source.seems_unchanged():
            raise
        raise ModelError(f"The files of {source.name} have changed since the pool loaded them. {error}") from None
    check_same_weights(source.name, fingerprint(source.tensors, digests), update.base.fingerprint)
    documents = {name: source.files.read(name) for name in source.side_files} | layout.documents()
    return files | {name: store.put(name, data) for name, data in documents.items()}


def _with_vllm(rank: int) -> str:
    if limit := next((allowed for allowed in VLLM_RANKS if allowed >= rank), None):
        return f"```sh\nvllm serve MODEL --enable-lora --max-lora-rank {limit} --lora-modules adapter=THIS_FOLDER\n```"
    return f"vLLM takes ranks up to {VLLM_RANKS[-1]}. To serve this adapter, export a merged model."


def _readme(rank: int, step: int | None, base_fingerprint: str, serving: str) -> str:
    trained = "" if step is None else f", after {step} optimizer steps"
    return f"""\
# LoRA adapter

An ordinary LoRA of rank {rank}{trained}. **Load it onto the original model,** never onto a PiSSA
residual. `{BASE_RECORD}` names that model; its weights have the fingerprint `{base_fingerprint}`.

```python
from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained("THIS_FOLDER")
```

{serving}
"""
