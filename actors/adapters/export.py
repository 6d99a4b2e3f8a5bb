"""Turn a checkpoint into a PEFT LoRA for the original model, or into a merged model. One process, no ranks."""

import torch

from pissa_serve.actors.adapters.peft_import import BASE_RECORD
from pissa_serve.actors.distributed.refusals import StorageRefusedError
from pissa_serve.actors.formats.checkpoint import CheckpointReader, Factors
from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.formats.fingerprint import check_same_weights, fingerprint
from pissa_serve.actors.formats.model_layout import model_layout
from pissa_serve.actors.formats.model_writer import write_model_file
from pissa_serve.actors.formats.peft_format import write_adapter
from pissa_serve.actors.formats.peft_layout import peft_layout
from pissa_serve.actors.formats.peft_names import tower_warning
from pissa_serve.actors.formats.projection import Projection, select_projections
from pissa_serve.actors.formats.source import ModelSource
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.models.stage import Outline
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import ModelError, NotFoundError
from pissa_serve.clients.schemas.base import DType
from pissa_serve.clients.schemas.init import ExpertFormat
from pissa_serve.clients.schemas.manifest import FileRecord

VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM's `--max-lora-rank` accepts."""


class _Update:
    """A checkpoint as an ordinary LoRA on the original model. For PiSSA, BA − B₀A₀ = [B, B−B₀]·[A−A₀; A₀]."""

    def __init__(self, checkpoint: str) -> None:
        store = open_store(checkpoint)
        self.index = read_index(store)
        # One reader for each kind, so that each reads straight ahead.
        self._weights, self._starts = CheckpointReader(store, self.index), CheckpointReader(store, self.index)

    def __call__(self, projection: Projection) -> Factors:
        a, b = self._weights.read(projection)
        if self.index.init != "pissa":
            return a, b
        a0, b0 = self._starts.read(projection, "start")
        return torch.cat((a - a0, a0)), torch.cat((b, b - b0), 1)


def export_peft(
    checkpoint: str,
    source: ModelSource,
    architecture: Outline,
    output: str,
    dtype: DType = "float32",
    expert_format: ExpertFormat | None = None,
) -> dict[str, FileRecord]:
    """`source` must be the checkpoint's base. Gives the files written."""
    update, store = _Update(checkpoint), open_store(output)
    layout = peft_layout(
        source,
        architecture.projections,
        update.index.settings,
        base=source.name,
        dtype=dtype,
        expert_format=expert_format,
        rank_multiple=2 if update.index.init == "pissa" else 1,
    )
    serving = tower_warning(architecture.projections) or _with_vllm(layout.config["r"])
    notes = {
        "README.md": _readme(layout.config["r"], update.index.step, update.index.base.fingerprint, serving),
        BASE_RECORD: update.index.base.model_dump_json(indent=1),
    }
    files = {name: store.put(name, text.encode()) for name, text in notes.items()}
    return files | write_adapter(store, layout, update)


def export_merged(
    checkpoint: str, source: ModelSource, architecture: Outline, output: str, dtype: DType | None = None
) -> dict[str, FileRecord]:
    """Gives the files written. Unless what it has read is the checkpoint's base, it raises before the last ones."""
    update, store = _Update(checkpoint), open_store(output)
    settings = update.index.settings
    layout = model_layout(source, select_projections(architecture.projections, settings), dtype)
    weights = TensorReader(source.files, source.tensors)
    store.check_room(sum(spec.nbytes for specs in layout.files.values() for spec in specs.values()))
    files, digests = {}, {}
    try:
        for file in layout.files:
            files[file], read = write_model_file(store, layout, file, weights, update, settings.scale)
            digests.update(read)
    except (StorageRefusedError, NotFoundError) as error:
        if source.seems_unchanged():
            raise
        raise ModelError(f"The files of {source.name} have changed since the pool loaded them. {error}") from None
    check_same_weights(source.name, fingerprint(source.tensors, digests), update.index.base.fingerprint)
    documents = {name: source.files.read(name) for name in source.side_files} | layout.documents()
    return files | {name: store.put(name, data) for name, data in documents.items()}


def _with_vllm(rank: int) -> str:
    if limit := next((allowed for allowed in VLLM_RANKS if allowed >= rank), None):
        return f"```sh\nvllm serve MODEL --enable-lora --max-lora-rank {limit} --lora-modules adapter=THIS_FOLDER\n```"
    return f"vLLM takes ranks up to {VLLM_RANKS[-1]}. To serve this adapter, export a merged model."


def _readme(rank: int, step: int, base_fingerprint: str, serving: str) -> str:
    return f"""\
# LoRA adapter

An ordinary LoRA of rank {rank}, after {step} optimizer steps. **Load it onto the original model,** never onto a PiSSA
residual. `{BASE_RECORD}` names that model; its weights have the fingerprint `{base_fingerprint}`.

```python
from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained("THIS_FOLDER")
```

{serving}
"""
